"""Image sets of tensorflow-datasets."""
