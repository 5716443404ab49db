"""Data sets by name."""

import difflib
import os
import re
from collections.abc import Callable
from pathlib import Path

from research.data import official, small
from research.data.dataset import Dataset
from research.data.npz import read_npz
from research.data.tfds import names as tfds_names
from research.errors import InputError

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
    name: str | os.PathLike[str],
    data_dir: str | os.PathLike[str] | None = None,
    *,
    regression: bool | None = False,
) -> Dataset:
    """The set called `name` in `DATASETS` or in tensorflow-datasets, or the .npz file at that path.

    `regression` says how to read a file's targets, and None leaves that open. A named set knows.
    """
    name = os.fspath(name)
    check_name(name)
    if is_file(name):
        return read_npz(Path(name).expanduser(), regression=regression)
    data_dir = Path(data_dir or default_data_dir()).expanduser()
    if name not in DATASETS and (parsed := tfds_names.parse(name)):
        from research.data.tfds.sets import read_tfds  # other names need not wait for TFDS

        return read_tfds(name, parsed, data_dir)
    dataset = DATASETS[name](data_dir)
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"The loader of {name!r} returned a {type(dataset).__name__}, not a Dataset. "
            "Build one with research.data.from_arrays."
        )
    return dataset


def is_file(name: str) -> bool:
    """Whether a `data.name` is the path of a file."""
    return name not in DATASETS and name.lower().endswith(".npz")


def check_name(name: str) -> None:
    """Refuse a name that `load` would not know. Looks at no data, so that a stored run's config
    stays valid after its data has moved."""
    if name in DATASETS or is_file(name):
        return
    parsed = tfds_names.parse(name)
    # A version marks a set that the user may have built, which only the data directory knows.
    if parsed and (parsed.version or parsed.set in tfds_names.catalogue()):
        return
    stem = re.split("[/:@]", name)[0].lower()
    nearest = difflib.get_close_matches(stem, [*DATASETS, *tfds_names.catalogue()], n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(
        f"Unknown data set {name!r}.{hint} Choose from: {', '.join(DATASETS)}. Or give an .npz "
        "file's path, or a tensorflow-datasets image set as name[/config][:1.2.3][@side]; "
        "one that you built yourself needs its version."
    )


def default_data_dir() -> Path:
    """Where data sets are kept if `--data_dir` is not given."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "dynamics-lab", "data")
