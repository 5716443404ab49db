"""Saves a recorded loop from threads of its own, so that it goes on while the loop is stalled.

Every second, what has been measured goes into the journal. Once that is large, it becomes a
segment. A save that fails is reported and tried again, and never raises into the loop.
"""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from research.store import journal
from research.store.folder import Folder
from research.store.records import WEIGHTS, Track
from research.store.writer import SEGMENT_BYTES

LOSS = "train/loss"
JOURNAL_SECONDS = 1.0
MAX_ENTRIES = 4000  # About an hour's worth, all of which a reader of the run must go through.


class _Measured(NamedTuple):
    step: int
    values: Mapping[str, Any]  # They may still be being computed.
    dims: Mapping[str, tuple[str, ...] | None]


@dataclasses.dataclass
class _Entry:
    """The series, or the weights, that were measured between two saves."""

    tracks: dict[str, Track]
    has_weights: bool
    in_journal: bool = False

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(track.values.nbytes for track in self.tracks.values())


class LoopWriter:
    """Stores what one loop measures.

    Args:
      create: Makes the run's folder. If it fails, it is called again at the next save.
      progress: The keys of the manifest that change as the run goes on, given its step.
      guard: Makes a context that reports any error in it, and does not raise it.
      listener: Is given the track, step, value and axes of all that is added.

    Attributes:
      step: The step that the loop has reached, which the loop keeps up to date.
      folder: Returns the run's folder, and makes it if need be.
    """

    def __init__(
        self,
        create: Callable[[], Folder],
        progress: Callable[[int], dict[str, Any]],
        guard: Callable[[], AbstractContextManager[None]],
        listener: Callable[..., None] = lambda *record: None,
    ) -> None:
        self.step, self.folder = 0, functools.cache(create)
        self._progress, self._guard, self._listener = progress, guard, listener
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._queue, self._queued_bytes = collections.deque[_Measured](), 0
        self._saved_step = 0
        self._journal = 0  # The number of the file that is being added to.
        self._entries: list[_Entry] = []  # Those since a segment was last begun.
        self._left_over: list[_Entry] = []  # Those of segments that failed.
        self._segments = ThreadPoolExecutor(1)
        self._writing: Future[list[_Entry]] | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._timer = threading.Thread(target=self._save_regularly, daemon=True)
        self._timer.start()

    def add(
        self,
        step: int,
        values: Mapping[str, Any],
        dims: Mapping[str, tuple[str, ...] | None] | None = None,
    ) -> None:
        """Queues arrays by track, which are saved together. It waits only for a disk that lags."""
        for key, value in values.items():
            if not _is_number(key) and self._shapes.setdefault(key, value.shape) != value.shape:
                raise ValueError(f"{key} had the shape {self._shapes[key]}, and now {value.shape}")
        self._queue.append(_Measured(step, values, dims or {}))
        for key, value in values.items():
            self._listener(key, step, value, (dims or {}).get(key))
        self._queued_bytes += sum(value.nbytes for value in values.values())
        if self._queued_bytes >= SEGMENT_BYTES:
            self.save()

    def save(self) -> None:
        """Returns when all that was added is in the journal, or in a segment that is under way."""
        for measured in list(self._queue):  # Outside the lock, so that the timer goes on saving.
            with self._guard():
                for value in measured.values.values():
                    np.asarray(value)
        self._queued_bytes = 0
        self._save_ready(wait=True)

    def close(self) -> None:
        """Moves all the rest into a segment, and ends the threads."""
        with self._segments:
            try:
                self.save()
            finally:
                self._closing.set()
                self._timer.join()
            self._end_segment()
            with self._guard():
                self._begin_segment()

    def _save_regularly(self) -> None:
        while not self._closing.wait(JOURNAL_SECONDS):
            self._save_ready(wait=False)

    def _save_ready(self, wait: bool) -> None:
        with self._lock, self._guard():
            if self._writing and self._writing.done():
                self._end_segment()
            self._take_ready()
            is_large = sum(entry.nbytes for entry in self._entries) >= SEGMENT_BYTES
            is_due = is_large or len(self._entries) >= MAX_ENTRIES
            self._write_journal(weights=False)
            self._write_journal(weights=True)
            if is_due and (wait or not self._writing):
                self._end_segment()
                self._begin_segment()

    def _take_ready(self) -> None:
        """Moves values from the queue into entries, as far as they have been computed."""
        reached = self.step
        pieces: dict[bool, list[dict[str, Track]]] = {False: [], True: []}
        while self._queue:
            with self._guard():  # A computation that failed raises when its result is read.
                if not all(map(_is_ready, self._queue[0].values.values())):
                    reached = self._queue[0].step
                    break
            measured = self._queue.popleft()
            reached = max(reached, measured.step)
            with self._guard():
                tracks = _tracks(measured)
                pieces[any(key.startswith(WEIGHTS) and "@" not in key for key in tracks)] += [
                    tracks
                ]
        for has_weights, found in pieces.items():
            if found or (reached > self._saved_step and not has_weights):
                self._entries.append(_Entry(journal.join(found), has_weights))
        self._saved_step = max(self._saved_step, reached)

    def _write_journal(self, weights: bool) -> None:
        with self._guard():
            for entry in (*self._left_over, *self._entries):
                is_own_segment = entry.nbytes >= SEGMENT_BYTES  # It is not worth writing twice.
                if entry.has_weights == weights and not (entry.in_journal or is_own_segment):
                    progress = self._progress(self._saved_step)
                    journal.append(self.folder().path, self._journal, entry.tracks, progress)
                    entry.in_journal = True

    def _begin_segment(self) -> None:
        entries, self._left_over, self._entries = self._left_over + self._entries, [], []
        self._journal += 1
        progress = self._progress(self._saved_step) | {"journal": self._journal}
        self._writing = self._segments.submit(self._write_segment, entries, progress)

    def _end_segment(self) -> None:
        if self._writing:
            self._left_over, self._writing = self._writing.result(), None

    def _write_segment(self, entries: list[_Entry], progress: dict[str, Any]) -> list[_Entry]:
        """Returns the entries to try again."""
        with self._guard():
            self.folder().append(journal.join(e.tracks for e in entries), {}, **progress)
            return []
        # While the disk stays full, weights must not fill the memory of the user's job as well.
        sizes = np.cumsum([entry.nbytes * entry.has_weights for entry in entries])
        return [
            entry
            for entry, size in zip(entries, sizes, strict=True)
            if size <= SEGMENT_BYTES or not entry.has_weights
        ]


def _is_number(key: str) -> bool:
    """Whether this is the track of the loss, or of a number that the loop logged."""
    return key == LOSS or key.endswith("@0")


def _is_ready(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or value.is_ready()


def _tracks(measured: _Measured) -> dict[str, Track]:
    tracks, steps = {}, np.array([measured.step], np.int64)
    for key, value in measured.values.items():
        array = np.asarray(value)
        if _is_number(key):  # Its type may change from step to step, and these two hold any.
            dtype = np.int64 if array.dtype.kind in "iu" and array.item() < 2**63 else np.float64
            array = array.astype(dtype).reshape(())
        dims = measured.dims.get(key) or tuple(f"axis_{i}" for i in range(array.ndim))
        if array.size:
            tracks[key] = Track(steps, array[None, None], dims)
    return tracks
