"""A name or a file in, arrays out."""

from research.data.arrays import from_arrays, from_examples, from_function
from research.data.dataset import Dataset
from research.data.loading import DATASETS, check_name, default_data_dir, is_file, load

__all__ = [
    "DATASETS",
    "Dataset",
    "check_name",
    "default_data_dir",
    "from_arrays",
    "from_examples",
    "from_function",
    "is_file",
    "load",
]
