"""Measurements on their way from the trainer to the store."""

from typing import Any, NamedTuple

import numpy as np

# Tracks whose names start so hold the state at saved steps; all others are series.
WEIGHTS = "weights/"
OPTIMIZER = "optimizer/"


class Track(NamedTuple):
    """One quantity at several steps, for all the runs that train together."""

    steps: np.ndarray
    values: np.ndarray  # (step, member, *dims)
    dims: tuple[str, ...]


class Records:
    """Keeps measurements where they are, so that adding one never waits for the device."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._blocks: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        self._points: dict[str, list[tuple[int, Any]]] = {}
        self._dims: dict[str, tuple[str, ...]] = {}

    def add(self, name: str, step: int, value: Any, dims: tuple[str, ...] | None = None) -> None:
        """Takes a (member, *dims) array that was measured at one step."""
        self._points.setdefault(name, []).append((step, value))
        self.nbytes += value.nbytes
        if dims:
            self._dims[name] = dims

    def extend(self, name: str, steps: np.ndarray, values: np.ndarray) -> None:
        """Takes a (step, member) array."""
        if len(steps):
            self._blocks.setdefault(name, []).append((steps, values))
            self.nbytes += steps.nbytes + values.nbytes

    def tracks(self, buffers: dict[str, np.ndarray] | None = None) -> dict[str, Track]:
        """Empties the records into tracks, whose values last until `buffers` is passed again.

        Reusing the buffers saves the page faults of fresh memory, which cost more than the copy.
        """
        tracks, buffers = {}, {} if buffers is None else buffers
        for name, blocks in self._blocks.items():
            steps, values = map(np.concatenate, zip(*blocks, strict=True))
            tracks[name] = Track(steps, values, ())
        for name in list(self._points):
            at, arrays = zip(*self._points.pop(name), strict=True)
            if len(buffers.get(name, ())) < len(at):
                buffers[name] = np.empty((len(at), *arrays[0].shape), arrays[0].dtype)
            values = np.stack([np.asarray(a) for a in arrays], out=buffers[name][: len(at)])
            unnamed = tuple(f"axis_{i}" for i in range(values.ndim - 2))
            tracks[name] = Track(np.array(at), values, self._dims.get(name, unnamed))
        return tracks
