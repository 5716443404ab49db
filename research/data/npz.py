"""The user's own .npz file."""

import math
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from research.data.arrays import from_arrays
from research.data.dataset import Dataset, check_size
from research.errors import InputError

KEYS = ("x_train", "y_train", "x_test", "y_test")
SAVE_HINT = "Save it with np.savez(path, x_train=..., y_train=...)."
# What zipfile and NumPy's header parser raise, between them, on damaged bytes.
DAMAGE = (BadZipFile, EOFError, RuntimeError, SyntaxError, TokenError, ValueError, zlib.error)


def read_npz(path: Path, *, regression: bool | None = False) -> Dataset:
    """Reads `x_train`, `y_train` and, if it has them, `x_test` and `y_test`. It never unpickles."""
    try:
        arrays = _read_arrays(path)
        credit = f"Your own file, {path.name}."
        return from_arrays(**arrays, name=path.stem, regression=regression, credit=credit)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_arrays(path: Path) -> dict[str, Any]:
    try:
        with ZipFile(path) as archive:
            members = _members(archive)
            check_size(sum(_size(archive, member) for member in members.values()), "Its arrays")
            return {key: _read_array(archive, member) for key, member in members.items()}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read it ({error.strerror or error}). Check the path.") from error
    except DAMAGE as error:
        raise InputError(f"It is truncated, corrupt or not an .npz file. {SAVE_HINT}") from error


def _members(archive: ZipFile) -> dict[str, str]:
    # A zip's index has no checksum, and one bad length makes an entry swallow the later ones.
    if any(
        b"PK\x01\x02" in entry.filename.encode() + entry.comment for entry in archive.infolist()
    ):
        raise BadZipFile("the index is damaged")
    # Case is ignored, or scikit-learn's customary `X_test` would be dropped in silence.
    members = {member.removesuffix(".npy").lower(): member for member in archive.namelist()}
    if missing := [key for key in KEYS[:2] if key not in members]:
        found = ", ".join(members) or "nothing"
        raise InputError(f"It has no {' or '.join(missing)}; it holds {found}. {SAVE_HINT}")
    return {key: members[key] for key in KEYS if key in members}


def _size(archive: ZipFile, member: str) -> int:
    """An array's size in bytes, from its header alone."""
    with archive.open(member) as file:
        short = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(
            f"{member.removesuffix('.npy')} holds pickled Python objects, which can run code and "
            "are never loaded. Convert it with .astype(float) or .astype(str) before saving."
        )
    return math.prod(shape) * dtype.itemsize


def _read_array(archive: ZipFile, member: str) -> np.ndarray:
    with archive.open(member) as file:
        array = npy.read_array(file, allow_pickle=False)
        if file.read(1):  # A damaged header can stop the read short of zipfile's CRC check.
            raise BadZipFile(f"{member} is longer than its header says")
    return array
