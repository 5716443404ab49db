"""Any image classification set of tensorflow-datasets, decoded once and then kept as arrays."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from numpy.lib.npyio import NpzFile

from research.data.arrays import from_arrays
from research.data.dataset import Dataset
from research.data.npz import DAMAGE
from research.data.tfds.decode import decode
from research.data.tfds.names import Name
from research.data.tfds.prepare import prepared_folder
from research.errors import InputError

DECODER_VERSION = 1  # Raise it when `decode` changes its result, to set kept arrays aside.


def read_tfds(text: str, name: Name, data_dir: Path) -> Dataset:
    """Loads the set that the user wrote as `text`, whose parts are `name`."""
    try:
        contents = _kept_or_decoded(prepared_folder(name, data_dir), name, data_dir / "decoded")
        return from_arrays(**contents, name=text, regression=False, images=True)
    except InputError as error:
        raise InputError(f"{text}: {error}") from error.__cause__
    except ImportError as error:
        raise InputError(f"{text} needs a package that is not installed. {error}") from error


def _kept_or_decoded(folder: Path, name: Name, cache: Path) -> dict[str, Any]:
    """The arrays and the credit. A kept file that is cut short fails its checks, and is redone."""
    files = [(file.name, file.stat().st_size, file.stat().st_mtime) for file in folder.iterdir()]
    key = hashlib.sha256(repr((DECODER_VERSION, name.side, sorted(files))).encode()).hexdigest()
    path = cache / f"{name.set}-{key[:16]}.npz"
    with suppress(OSError, KeyError, *DAMAGE), path.open("rb") as file, NpzFile(file) as kept:
        return {**kept, "credit": str(kept["credit"])}

    try:
        builder = tfds.builder_from_directory(folder)
        arrays, note = decode(builder, name.side)
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # TFDS, protobuf, ArrayRecord and Pillow share no base class.
        raise InputError(
            f"Cannot read {folder} ({error}). If damaged, remove it to have it prepared again."
        ) from error
    contents: dict[str, Any] = {**arrays, "credit": _credit(builder.info) + note}
    with suppress(OSError):  # The data directory may be read-only.
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(path, **contents)
    return contents


def _credit(info: tfds.core.DatasetInfo) -> str:
    cited = [_bibtex_field(info.citation, field) for field in ("author", "title", "year")]
    source = ", ".join(filter(None, cited)) or " ".join(info.citation.split()) or info.homepage
    return f"{source.rstrip('.')}. From tensorflow-datasets, {info.full_name}."


def _bibtex_field(citation: str, field: str) -> str:
    # A value ends where the next field, or the entry, does.
    pattern = rf"\b{field}\s*=\s*(.*?)(?:,\s*[\w-]+\s*=|,?\s*\}}\s*(?:@|\Z))"
    match = re.search(pattern, citation, re.IGNORECASE | re.DOTALL)
    return " ".join(re.sub(r"\\\W|[{}\"]", "", match[1]).split()) if match else ""
