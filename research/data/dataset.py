"""The one form in which data reaches the trainer."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from research.errors import InputError

MAX_BYTES = 4 * 2**30  # a data set is held whole in memory, and again on the device


@dataclass(frozen=True, eq=False)
class Dataset:
    """A whole data set in memory. `from_arrays` builds one from arrays in looser forms.

    Inputs are uint8 images (N, H, W, C), still to be scaled, or float32 (N, ...). Targets are
    int32 labels (N,) from 0 or, when `classes` is None, float32 (N, outputs).
    """

    name: str
    x_train: np.ndarray = field(repr=False)
    y_train: np.ndarray = field(repr=False)
    x_test: np.ndarray | None = field(default=None, repr=False)
    y_test: np.ndarray | None = field(default=None, repr=False)
    classes: int | None = None
    credit: str = ""

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the content alone: renaming, moving or compressing a file keeps it."""
        digest = hashlib.sha256(f"{self.classes}".encode())
        for array in (self.x_train, self.y_train, self.x_test, self.y_test):
            if array is not None:
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def check_size(size: int, what: str, fix: str = "Use a subset, or store images as uint8.") -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{what} take {size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES / 2**30:g} GiB. "
            + fix
        )
