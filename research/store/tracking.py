"""Passes a run's records on while it trains: to TensorBoard, the terminal and the user's tracker.

Adding a record only queues it. A thread does the rest once a second, so training never waits.
"""

import collections
import contextlib
import logging
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from research.config import RunConfig
from research.data import tfrecord
from research.errors import explain
from research.store.records import OPTIMIZER, WEIGHTS
from research.store.thinning import thin

# It is called with a run's config, a step, and the numbers that were recorded at that step.
OnRecord = Callable[[RunConfig, int, dict[str, float]], object]

EVENTS = "tensorboard"
EVENT_FILE = "events.out.tfevents"  # TensorBoard knows its files by this.
LIVE = "live"  # The ending of an event file that was written during training.
LOSS = "train/loss"
FLUSH_SECONDS = 1.0
MAX_NAME_BYTES = 120
MAX_EVENTS = 1000  # Of one curve at a time, since TensorBoard shows no more.
# These place other series on their axes, or repeat them for single units.
SUPPORTING = (
    "layer_stats/units",
    "step_sweep/step_size",
    "sharpness/converged",
    "activations/low",
    "activations/high",
    "activations/unit_",
    "activations/next_unit_",
)
_one_call_at_a_time = threading.Lock()  # Runs train side by side, and trackers may not expect it.


class Curves(NamedTuple):
    """One series of one run at some steps, as one curve for each entry of its own axis."""

    tags: list[str]  # The name of each curve, such as "drift/l2/layer_1".
    steps: np.ndarray  # The steps at which they were measured.
    times: np.ndarray  # When that was, in seconds since 1970.
    values: np.ndarray  # They have the axes (step, curve).


def tags(
    name: str, dims: Sequence[str], size: int, config: RunConfig, layers: list[str]
) -> list[str]:
    """Names the curves of a series that has `size` numbers a step. A histogram has none."""
    if name.startswith(SUPPORTING) or len(dims) > 1:
        return []
    if not dims and size == 1:
        return [name]
    known: dict[Any, Any] = {("layer",): layers, ("size",): config.probe_options.step_sizes}
    places = known.get(tuple(dims), ())
    return [f"{name}/{place}" for place in (places if len(places) == size else range(size))]


def scalar_events(series: Iterable[Curves]) -> list[Event]:
    """Returns one event a step. A long curve is thinned, the more so if its series has many."""
    values: dict[int, dict[str, float]] = collections.defaultdict(dict)
    times: dict[int, float] = {}
    for curves in series:
        most = int(np.clip(20 * MAX_EVENTS // len(curves.tags), 100, MAX_EVENTS))
        for tag, curve in zip(curves.tags, curves.values.T, strict=True):
            if len(curves.tags) > 1 and np.isnan(curve).all():
                continue  # It is not measured for this layer.
            kept = thin(curve, most=most)
            columns = (x[kept].tolist() for x in (curves.steps, curves.times, curve))
            for step, moment, value in zip(*columns, strict=True):
                values[step][tag] = value
                if tag == LOSS or step not in times:  # A probe is queued before it is computed.
                    times[step] = moment
    return [
        Event(
            step=step,
            wall_time=times[step],
            summary=Summary(value=[{"tag": tag, "simple_value": x} for tag, x in found.items()]),
        )
        for step, found in sorted(values.items())
    ]


def safe_name(*words: str) -> str:
    """Joins words into a name that any file system takes."""
    name = "-".join(re.sub(r"[^\w.=+-]+", "_", word).strip("._") for word in words if word)
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip(".-=+") or "unnamed"


class Board(NamedTuple):
    """Says which run of a folder TensorBoard shows, and under what name."""

    study: str  # The name of the run's study.
    arm: str  # The label of its arm.
    member: int  # Its position in its folder.

    def folder(self, run_folder: Path) -> Path:
        """Returns the run's own folder of events, which follows when its arm's label changes."""
        code = f"{zlib.crc32(f'{run_folder.name}:{self.member}'.encode()):08x}"
        wanted = run_folder.parent / EVENTS / f"{safe_name(self.study, self.arm)}-{code}"
        if (known := next(wanted.parent.glob(f"*-{code}"), wanted)) != wanted:
            if not known.name.startswith(f"{safe_name(self.study)}-"):
                return known  # Two studies share this run.
            known.rename(wanted)
        wanted.mkdir(parents=True, exist_ok=True)
        return wanted


class Tracker:
    """Follows the runs of one folder as they train. No failure of its own stops them.

    Attributes:
      label: What the terminal calls these runs.
      board: Which of them TensorBoard shows, if any.
      on_record: The user's callback, if any. It gets each run's steps in order.
      loss: The latest training loss, or its median over the runs; None unless they are training.
    """

    def __init__(self, board: Board | None = None, on_record: OnRecord | None = None) -> None:
        self.label, self.board, self.on_record = "", board, on_record
        self.loss: float | None = None
        self._queue: collections.deque[tuple[Any, ...]] = collections.deque()
        self._times: dict[str, float] = {}  # When each series last got a record.
        self._rows: dict[tuple[int, int], dict[str, float]] = {}  # By step and run.
        self._whole_before = 0  # Steps before this one have all their records.
        self._file: Path | None = None

    def add(self, name: str, steps: Any, values: Any, dims: Sequence[str] | None = None) -> None:
        """Takes what `Records.add` takes. The values may still be on their way from the device."""
        if name.endswith("@0") or not name.startswith((WEIGHTS, OPTIMIZER)):
            self._queue.append((name.removesuffix("@0"), steps, values, dims or (), time.time()))

    @contextlib.contextmanager
    def following(
        self, path: Path, configs: Sequence[RunConfig], layers: list[str], step: int = 0
    ) -> Iterator[None]:
        """Passes records on while the block runs, for the folder at `path`, from `step` on."""
        self._path, self._configs, self._layers, self._first_step = path, configs, layers, step
        self._began, ended = time.time(), threading.Event()

        def keep_flushing() -> None:
            while not ended.wait(FLUSH_SECONDS):
                self._flush()

        thread = threading.Thread(target=keep_flushing, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self._flush(last=True)
            self.loss = None

    def _flush(self, last: bool = False) -> None:
        series = []
        with self._guard("follow the run"):
            series = list(self._drain())
        if self.board and series:
            with self._guard("write TensorBoard's events", "board"):
                self._write(self.board, series)
        if self.on_record:
            with self._guard("call on_record", "on_record"):
                self._call(self.on_record, series, last)

    def _drain(self) -> Iterator[Curves]:
        """Yields what is queued, with values that have the axes (step, run, curve)."""
        blocks = collections.defaultdict(list)
        for _ in range(len(self._queue)):
            name, steps, values, dims, now = self._queue.popleft()
            steps = np.atleast_1d(steps)
            # The steps of a chunk arrive together, and each took about as long as the others.
            before, self._times[name] = self._times.get(name, self._began), now
            times = before + (now - before) * np.arange(1, len(steps) + 1) / len(steps)
            values = np.asarray(values, float).reshape(len(steps), len(self._configs), -1)
            blocks[name, tuple(dims)].append((steps, times, values))
            if name == LOSS:
                latest = np.sort(values[-1, :, 0])
                self.loss, self._whole_before = float(latest[len(latest) // 2]), int(steps[0])
        for (name, dims), parts in blocks.items():
            steps, times, values = map(np.concatenate, zip(*parts, strict=True))
            if names := tags(name, dims, values.shape[-1], self._configs[0], self._layers):
                yield Curves(names, steps, times, values)

    def _write(self, board: Board, series: list[Curves]) -> None:
        events = scalar_events(x._replace(values=x.values[:, board.member]) for x in series)
        # The report of another loop may have renamed the folder since the last time.
        if self._file is None or not self._file.exists():
            name = f"{EVENT_FILE}.{self._began:.3f}.{LIVE}"
            self._file = board.folder(self._path) / name
        if not self._file.exists():
            # TensorBoard then forgets any later steps, which a killed launch had not saved.
            start = SessionLog(status=SessionLog.START)
            events[:0] = [
                Event(wall_time=self._began, file_version="brain.Event:2"),
                Event(wall_time=self._began, step=self._first_step, session_log=start),
            ]
        with self._file.open("ab") as file:
            file.write(tfrecord.encode(event.SerializeToString() for event in events))

    def _call(self, on_record: OnRecord, series: list[Curves], last: bool) -> None:
        for curves in series:
            for step, runs in zip(curves.steps.tolist(), curves.values.tolist(), strict=True):
                for run, row in enumerate(runs):
                    self._rows.setdefault((step, run), {}).update(
                        zip(curves.tags, row, strict=True)
                    )
        for step, run in sorted(self._rows):
            if last or step < self._whole_before:
                with _one_call_at_a_time:
                    on_record(self._configs[run], step, self._rows.pop((step, run)))

    @contextlib.contextmanager
    def _guard(self, what: str, attribute: str = "") -> Iterator[None]:
        """Reports a failure, and switches off the attribute that led to it."""
        try:
            yield
        except Exception as error:
            if attribute:
                setattr(self, attribute, None)
            message = "Could not %s for %s, which trains on without it: %s"
            logging.getLogger(__name__).warning(message, what, self._path.name, explain(error))
