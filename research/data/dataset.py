"""The one form in which data reaches the trainer."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from research.errors import InputError

MAX_BYTES = 4 * 2**30  # a data set is held whole in memory, and again on the device


@dataclass(frozen=True, eq=False)
class Dataset:
    """A data set. Build one with `from_arrays`, `from_examples` or `from_function`.

    Attributes:
      x_train: The inputs: uint8 images (N, H, W, C), still to be scaled, or float32 (N, ...).
        With no `y_train`, it is any pytree of arrays with one row for each example.
      y_train: The targets: int32 labels (N,) from 0, or float32 (N, outputs).
      x_test: Held-out inputs, or None.
      y_test: Their targets, or None.
      classes: The number of classes, or None if the targets are not labels.
      credit: Whom to cite for the data.
      draw: In place of all arrays, a function that makes each batch.
      given: The arguments of `from_arrays`, so that a run can read them with another meaning.
    """

    name: str
    x_train: Any = field(repr=False)
    y_train: Any = field(default=None, repr=False)
    x_test: Any = field(default=None, repr=False)
    y_test: Any = field(default=None, repr=False)
    classes: int | None = None
    credit: str = ""
    draw: Callable[..., Any] | None = None
    given: Any = field(default=None, repr=False)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the content alone: renaming, moving or compressing a file keeps it."""
        digest = hashlib.sha256(f"{self.classes}".encode())
        parts = self.x_train, self.y_train, self.x_test, self.y_test
        for array in (leaf for part in parts for leaf in _leaves(part)):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        return digest.hexdigest()


def _leaves(tree: Any) -> list[np.ndarray]:
    if tree is None or isinstance(tree, np.ndarray):  # Loading arrays does not wait for JAX.
        return [] if tree is None else [tree]
    import jax

    return jax.tree.leaves(tree)


def check_size(size: int, what: str, fix: str = "Use a subset, or store images as uint8.") -> None:
    """Refuses data of more than `MAX_BYTES`. `what` names it in the message."""
    if size > MAX_BYTES:
        raise InputError(
            f"{what} take {size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES / 2**30:g} GiB. "
            + fix
        )
