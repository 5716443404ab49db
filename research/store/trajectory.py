"""A saved parameter through time, read only where it is indexed."""

import functools
import math
from typing import Any

import numpy as np

from research.store.folder import Folder

READ_AHEAD_BYTES = 2**26


class Trajectory:
    """Indexed like a NumPy array of shape (saved step, *parameter shape)."""

    def __init__(self, folder: Folder, key: str, member: int) -> None:
        self._folder, self._key, self._member = folder, key, member
        self._segments = folder.open_track(key, "values")
        self._ends = np.cumsum([segment.shape[0] for segment in self._segments])
        self.dtype = self._segments[0].dtype.numpy_dtype
        diverged_at = folder.manifest["diverged_at"][member]
        self._length = int(self._ends[-1])
        if diverged_at is not None:
            self._length = int(np.searchsorted(self.steps, diverged_at, side="right"))
            self.steps = self.steps[: self._length]
        self.shape = (self._length, *folder.manifest["tracks"][key]["shape"])

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """The training step of each saved state."""
        return self._folder.read_track(self._key, "steps")[: self._length]

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Trajectory({self._key!r}, shape={self.shape})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        """The first index picks states; the others pick from each state, as NumPy would."""
        when, *where = index if isinstance(index, tuple) else (index,)
        if when is Ellipsis:
            when, where = slice(None), [Ellipsis, *where]
        rows = np.arange(self._length)[when]
        cells = np.arange(math.prod(self.shape[1:])).reshape(self.shape[1:])[tuple(where)]
        values = np.empty((rows.size, cells.size), self.dtype)
        if values.size:
            self._fill(values, rows.reshape(-1), cells.reshape(-1))
        return values.reshape(rows.shape + cells.shape)[()]

    def _fill(self, values: np.ndarray, rows: np.ndarray, cells: np.ndarray) -> None:
        first, last = int(cells.min()), int(cells.max())
        whole_span = np.array_equal(cells, np.arange(first, last + 1))
        columns = slice(None) if whole_span else cells - first
        owners = np.searchsorted(self._ends, rows, side="right")
        pending, pending_bytes = [], 0
        for owner in np.unique(owners):
            segment, wanted = self._segments[owner], np.flatnonzero(owners == owner)
            local = rows[wanted] - (self._ends[owner] - segment.shape[0])
            span = segment[local.min() : local.max() + 1, self._member, first : last + 1]
            pending.append((wanted, local - local.min(), span.read()))
            pending_bytes += span.size * self.dtype.itemsize
            if pending_bytes > READ_AHEAD_BYTES or owner == owners.max():
                for into, picked, future in pending:
                    block = future.result()[:, columns]
                    is_whole = np.array_equal(picked, np.arange(len(block)))
                    values[into] = block if is_whole else block[picked]
                pending, pending_bytes = [], 0
