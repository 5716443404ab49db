"""Measurements on their way from the trainer to the store."""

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

    def __init__(self) -> None:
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
        if dims:
            self._dims[name] = dims

    def tracks(self, buffers: dict[str, np.ndarray] | None = None) -> dict[str, Track]:
        """Empties the records into tracks, whose values last until `buffers` is passed again.

        Reusing the buffers saves the page faults of fresh memory, which cost more than the copy.
        """
        tracks, buffers = {}, {} if buffers is None else buffers
        for name in list(self._entries):
            entries = self._entries.pop(name)
            steps = np.concatenate([np.atleast_1d(at) for at, _ in entries])
            blocks = [values if np.ndim(at) else np.asarray(values)[None] for at, values in entries]
            if len(buffers.get(name, ())) < len(steps):
                room = 2 * len(steps)  # Untouched, it costs nothing, and later saves vary in size.
                buffers[name] = np.empty((room, *blocks[0].shape[1:]), blocks[0].dtype)
            joined = np.concatenate(blocks, out=buffers[name][: len(steps)])
            unnamed = tuple(f"axis_{i}" for i in range(joined.ndim - 2))
            tracks[name] = Track(steps, joined, self._dims.get(name, unnamed))
        return tracks
