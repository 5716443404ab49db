"""Trains the runs that a work directory lacks: groups them, places them, and saves as it goes."""

import dataclasses
import functools
import json
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from research.config import RunConfig, varying
from research.errors import InputError
from research.plan import PlannedRun, Planner
from research.programs import Programs
from research.provenance import provenance
from research.records import Records
from research.store import workdir as store
from research.store.folder import Folder, exclusive
from research.store.runs import Runs
from research.train import Trainer

MOST_MEMBERS = 64  # Seeds of a tiny net that train as one.
SEGMENT_BYTES = 2**26  # Measurements are saved once this much is waiting,
SAVE_SECONDS = 120  # or this long has passed.
# On CPU, two smaller runs at once hide each other's compilation and serial stretches.
MOST_PARAMETERS_SIDE_BY_SIDE = 5 * 10**6

Place = tuple[str, int]  # A folder's name, and a member of it.


@dataclasses.dataclass(eq=False)
class Job:
    """One folder's worth of training."""

    run: PlannedRun  # Any of its members.
    configs: list[RunConfig]
    path: Path
    folder: Folder | None = None
    step: int = 0
    error: Exception | None = None


class Sweep:
    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self.jobs: list[Job] = []
        self.stopping = threading.Event()  # Set it, and every job saves and returns.
        folders = {folder.path.name: folder for folder in store.folders(workdir)}
        self._unfinished = {name: f for name, f in folders.items() if not f.manifest["done"]}
        self._places = {
            identity: (name, member)
            for name, folder in folders.items()
            for member, identity in enumerate(folder.identities())
        }
        self._programs: dict[Any, Programs] = {}

    def add(self, runs: Sequence[PlannedRun]) -> list[Place]:
        """Queues whichever of `runs` are not done, and says where each is or will be stored."""
        arms: dict[Any, dict[str, PlannedRun]] = {}
        for run in runs:
            if run.config.train.precision != "float32" and jax.default_backend() == "cpu":
                raise InputError("A CPU has only float32. Leave train.precision at that.")
            if run.identity not in self._places:
                arm = _key(run.config.set(seed=0)) if run.task.is_tiny else run.identity
                arms.setdefault(arm, {})[run.identity] = run
            elif folder := self._unfinished.pop(self._places[run.identity][0], None):
                step = folder.manifest["step"]
                self.jobs.append(Job(run, folder.configs, folder.path, folder, step))
        named = [path for path in varying(run.config for run in runs) if path != "seed"]
        for by_identity in arms.values():
            seeds = list(by_identity.values())
            for start in range(0, len(seeds), MOST_MEMBERS):
                self._add_job(seeds[start : start + MOST_MEMBERS], named)
        return [self._places[run.identity] for run in runs]

    def _add_job(self, members: list[PlannedRun], named: list[str]) -> None:
        first = members[0]
        values = (first.config.get(path) for path in named)
        words = [str(value)[:16] for value in values if isinstance(value, str | float)][:5]
        seeds = f"seed{first.config.seed}" if len(members) == 1 else f"{len(members)}seeds"
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join([*words, seeds])).strip("-.")
        path = self.workdir / f"{name}-{first.identity[:10]}"
        while path.exists():  # A damaged folder is left for its owner to look at.
            path = path.with_name(f"{path.name}_")
        self.jobs.append(Job(first, [member.config for member in members], path))
        self._places |= {member.identity: (path.name, i) for i, member in enumerate(members)}

    def train(self, finished: Callable[[Job], None] = lambda job: None) -> None:
        """Runs every job, on all local devices. A job that raises keeps its error to itself."""
        waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
        for job in self.jobs:
            waiting.put(job)

        def work(device: Any) -> None:
            while not self.stopping.is_set():
                try:
                    job = waiting.get_nowait()
                except queue.Empty:
                    return
                try:
                    with jax.default_device(device):
                        self._train(job, device)
                except Exception as error:
                    job.error = error
                finished(job)

        devices = self._devices()
        with ThreadPoolExecutor(len(devices)) as workers:
            try:
                list(workers.map(work, devices))
            except KeyboardInterrupt:
                self.stopping.set()
                raise

    def trainer(self, run: PlannedRun, configs: Sequence[RunConfig], device: Any) -> Trainer:
        task = dataclasses.replace(run.task, config=_what_compiles(run))
        shapes = task.input_shape, task.outputs, task.batch_size, run.source, len(configs)
        programs = self._programs.setdefault((_key(task.config), shapes, device), Programs(task))
        return Trainer(configs, programs, *run.source.splits(device))

    def _devices(self) -> list[Any]:
        devices = jax.local_devices()
        largest = max((job.run.task.parameters for job in self.jobs), default=0)
        shared = jax.default_backend() == "cpu" and len(devices) == 1 and (os.cpu_count() or 1) > 1
        return devices * (2 if shared and largest <= MOST_PARAMETERS_SIDE_BY_SIDE else 1)

    def _train(self, job: Job, device: Any) -> None:
        trainer = self.trainer(job.run, job.configs, device)
        folder = job.folder or Folder.create(
            job.path,
            job.configs,
            data=job.run.facts._asdict(),
            code_digest=job.run.code_digest,
            layers=list(job.run.task.specs),
        )
        if folder.manifest["checkpoint"]:
            trainer.restore(folder.manifest["step"], folder.restore(list(trainer.checkpoint())))
            trainer.diverged_at = list(folder.manifest["diverged_at"])
        history = [*folder.manifest["provenance"], provenance(device, trainer.step)]
        train = job.run.config.train
        every, saved_at = train.cadence(train.checkpoint_every), time.monotonic()
        with _Writer(folder, history) as writer:
            for _ in trainer.chunks():
                job.step = trainer.step
                stopping = self.stopping.is_set()
                if (
                    trainer.done
                    or stopping
                    or (every and trainer.step % every == 0 and trainer.step < train.steps)
                    or trainer.collected_bytes >= SEGMENT_BYTES
                    or time.monotonic() - saved_at >= SAVE_SECONDS
                ):
                    writer.save(trainer)
                    saved_at = time.monotonic()
                if stopping:
                    return


def run_sweep(
    configs: Sequence[RunConfig],
    workdir: str | os.PathLike[str],
    data_dir: str | os.PathLike[str] | None = None,
) -> Runs:
    """Trains whichever of `configs` the work directory lacks, and returns all their runs."""
    planned = Planner(data_dir).plan(configs)
    path = Path(workdir).expanduser()
    with exclusive(path):
        sweep = Sweep(path)
        launched = store.Launched(path.name, None, sweep.add(planned), "custom", [], [])
        store.record_launch(path, [launched])
        sweep.train()
    for job in sweep.jobs:
        if job.error:
            raise job.error
    return store.launched_runs(path)[0][1]


class _Writer:
    """Saves in the background, one segment at a time, so that memory stays flat."""

    def __init__(self, folder: Folder, history: list[dict[str, Any]]) -> None:
        self._append = functools.partial(folder.append, provenance=history)
        self._thread = ThreadPoolExecutor(1)
        self._buffers: dict[str, np.ndarray] = {}
        self._writing: Future[None] | None = None

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._wait()

    def save(self, trainer: Trainer) -> None:
        records, state = trainer.collect(), trainer.checkpoint()
        progress = {"step": trainer.step, "done": trainer.done}
        self._wait()
        self._writing = self._thread.submit(
            self._write, records, state, diverged_at=list(trainer.diverged_at), **progress
        )

    def _write(self, records: Records, state: dict[str, Any], **progress: Any) -> None:
        arrays = {name: np.asarray(array) for name, array in state.items()}
        self._append(records.tracks(self._buffers), arrays, **progress)

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()


def _key(config: RunConfig) -> str:
    return json.dumps(config.flat())


def _what_compiles(run: PlannedRun) -> RunConfig:
    """The run's config, with every field that its programs never read put back to its default."""
    config = run.config
    if run.code_digest:  # The user's own parts may read anything.
        return config.set(seed=0)
    unread = ["seed", "tag", "learning_rate", "init", "init_scale", "layer_init", "probes"]
    unread += ["log_every", "eval_every", "weights_every", "checkpoint_every"]
    unread += ["steps"] * (config.optimizer.schedule == "constant")
    default = RunConfig()
    return config.set({path: default.get(path) for path in unread})
