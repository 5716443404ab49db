"""Measurements on their way from the trainer to the store."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Tracks whose names start so hold the state at saved steps; all others are series.
WEIGHTS = "weights/"
OPTIMIZER = "optimizer/"


class Track(NamedTuple):
    """One quantity at several steps, for all the runs that train together.

    Attributes:
      steps: The training steps at which it was measured.
      values: Its values, with the axes (step, member, *dims).
      dims: The names of the quantity's own axes, such as "layer".
    """

    steps: np.ndarray
    values: np.ndarray
    dims: tuple[str, ...]


class Records:
    """Keeps measurements where they are, so that adding one never waits for the device."""

    def __init__(self, listener: Callable[..., None] | None = None) -> None:
        """`listener` is given all that `add` is given."""
        self._listener = listener
        self.nbytes = 0  # The size of all that has been added.
        self._entries: dict[str, list[tuple[Any, Any]]] = {}
        self._dims: dict[str, tuple[str, ...]] = {}

    def add(
        self, name: str, steps: int | np.ndarray, values: Any, dims: tuple[str, ...] | None = None
    ) -> None:
        """Takes (member, *dims) values at one step, or (step, member, *dims) values at several."""
        if values.size:
            self._entries.setdefault(name, []).append((steps, values))
            self.nbytes += values.nbytes
            if self._listener:
                self._listener(name, steps, values, dims)
        if dims:
            self._dims[name] = dims

    def tracks(self) -> dict[str, Track]:
        """Empties the records into one track for each name."""
        tracks = {}
        for name in list(self._entries):
            entries = self._entries.pop(name)
            steps = np.hstack([at for at, _ in entries])
            values = np.concatenate(
                [x if np.ndim(at) else np.asarray(x)[None] for at, x in entries]
            )
            unnamed = tuple(f"axis_{i}" for i in range(values.ndim - 2))
            tracks[name] = Track(steps, values, self._dims.get(name, unnamed))
        return tracks
