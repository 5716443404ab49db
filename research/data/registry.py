"""Data sets by name."""

import os
from collections.abc import Callable
from pathlib import Path

from research.data import official, small
from research.data.dataset import Dataset
from research.data.npz import read_npz
from research.errors import InputError, unknown

# A loader takes the data directory, which it is free to ignore.
DATASETS: dict[str, Callable[[Path], Dataset]] = {
    "xor": small.xor,
    "linear": small.linear,
    "mnist_5k": small.mnist_5k,
    "mnist": official.mnist,
    "fashion_mnist": official.fashion_mnist,
    "cifar10": official.cifar10,
}


def load(
    name: str, data_dir: str | os.PathLike[str] | None = None, *, regression: bool = False
) -> Dataset:
    """The data set in `DATASETS` called `name`, or the .npz file at that path.

    `regression` says how to read a file's targets; a named set knows what its own are.
    """
    check_name(name)
    if name not in DATASETS:
        return read_npz(Path(name).expanduser(), regression=regression)
    dataset = DATASETS[name](Path(data_dir or default_data_dir()).expanduser())
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"The loader of {name!r} returned a {type(dataset).__name__}, not a Dataset. "
            "Build one with research.data.from_arrays."
        )
    return dataset


def check_name(name: str) -> None:
    """Refuse a name that `load` would not know. Opens no file, so that a stored run's config
    stays valid after its data has moved."""
    if name not in DATASETS and not name.lower().endswith(".npz"):
        raise InputError(f"{unknown('data set', name, DATASETS)} Or give an .npz file's path.")


def default_data_dir() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "dynamics-lab", "data")
