"""Saves a run in the background, one segment at a time, so that memory stays flat."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from research.store.folder import Folder
from research.store.records import Records

SEGMENT_BYTES = 2**26  # Measurements are saved once this much is waiting,
SAVE_SECONDS = 120  # or this long has passed.


class Writer:
    """Appends to a run folder from a thread, with at most one save under way."""

    def __init__(self, folder: Folder, provenance: dict[str, Any]) -> None:
        self._folder, self._history = folder, [*folder.manifest["provenance"], provenance]
        self._thread = ThreadPoolExecutor(1)
        self._writing = self._thread.submit(lambda: None)
        self._saved_at = time.monotonic()

    def is_due(self, waiting_bytes: int) -> bool:
        """Whether enough is waiting, or enough time has passed, to be worth a save."""
        return waiting_bytes >= SEGMENT_BYTES or time.monotonic() - self._saved_at >= SAVE_SECONDS

    def save(self, records: Records, state: Mapping[str, Any], **progress: Any) -> None:
        """Starts a save once the one before has ended, and raises that one's error if it failed."""
        self._writing.result()
        self._writing = self._thread.submit(self._write, records, state, progress)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Waits for the last save, and raises its error if it failed."""
        with self._thread:
            self._writing.result()

    def _write(self, records: Records, state: Mapping[str, Any], progress: dict[str, Any]) -> None:
        arrays = {name: np.asarray(array) for name, array in state.items()}
        self._folder.append(records.tracks(), arrays, provenance=self._history, **progress)
