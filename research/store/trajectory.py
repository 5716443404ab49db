"""A saved parameter through time, read only where it is indexed."""

import math
from typing import Any

import numpy as np

from research.store.folder import Folder


class Trajectory:
    """One run's parameter at each saved step, indexed like a NumPy array.

    Attributes:
      steps: The training step of each saved state.
      shape: The number of saved states, and then the parameter's own shape.
      dtype: The parameter's type.
    """

    def __init__(self, folder: Folder, key: str, member: int, last_step: int) -> None:
        steps = folder.read_track(key, "steps")
        self.steps = steps[steps <= last_step]
        self._key, self._values = key, folder.open_track(key, "values")[:, member]
        self.shape = (len(self.steps), *folder.manifest["tracks"][key]["shape"])
        self.dtype = self._values.dtype.numpy_dtype

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        return f"Trajectory({self._key!r}, shape={self.shape})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        """The first index picks states. The others pick from each state, as NumPy would."""
        when, *where = index if isinstance(index, tuple) else (index,)
        if when is Ellipsis:
            when, where = slice(None), [Ellipsis, *where]
        rows = np.arange(len(self))[when]
        cells = np.arange(math.prod(self.shape[1:])).reshape(self.shape[1:])[tuple(where)]
        values = self._values.oindex[_as_index(rows), _as_index(cells)].read().result()
        return values.reshape(rows.shape + cells.shape)[()]


def _as_index(positions: np.ndarray) -> slice | np.ndarray:
    """A slice if the positions are consecutive, since TensorStore reads that much faster."""
    flat = positions.reshape(-1)
    return slice(flat[0], flat[-1] + 1) if flat.size and (np.diff(flat) == 1).all() else flat
