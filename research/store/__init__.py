"""The work directory: stored runs, and the only code that uses orbax."""
