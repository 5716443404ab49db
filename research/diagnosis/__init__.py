"""Why a network does not train: measurements of each layer, and findings in words."""
