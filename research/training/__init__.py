"""From configs to stored runs: the task, its step, and the loops around them."""
