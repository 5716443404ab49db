"""Trains the runs that a work directory lacks: groups them, places them, and saves as it goes."""

import contextlib
import dataclasses
import math
import os
import re
import shutil
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from rich.filesize import decimal

from research.config import RunConfig, check_run_count, varying
from research.errors import InputError, explain, is_out_of_room
from research.store import workdir as store
from research.store.folder import MANIFEST, Folder, exclusive
from research.store.runs import Runs
from research.store.tracking import OnRecord, Tracker
from research.store.writer import Writer
from research.training.identity import computes_the_same, digests, name_of_code
from research.training.plan import PlannedRun, Planner
from research.training.provenance import provenance
from research.training.trainer import Trainer

MAX_SEEDS_TOGETHER = 64  # Of a tiny net, which train as one.
# On CPU, two smaller runs at once hide each other's compilation and serial stretches.
MAX_PARAMETERS_SIDE_BY_SIDE = 5 * 10**6

Place = tuple[str, int]  # A folder's name, and a run's position in it.


@dataclasses.dataclass(eq=False)
class Job:
    """One folder's worth of training."""

    run: PlannedRun  # Any of its runs.
    configs: list[RunConfig]  # Those of all its runs, which differ only in their seed.
    path: Path  # Its folder.
    step: int = 0  # How far it has come.
    error: Exception | None = None  # What it raised.
    tracker: Tracker = dataclasses.field(default_factory=Tracker)  # Follows it as it trains.

    def work(self, start: int, stop: int | None = None) -> float:
        """In multiplications. A step also has a fixed cost, which is all that a tiny net pays."""
        steps = (self.run.config.train.steps if stop is None else stop) - start
        return steps * len(self.configs) * (self.run.task.multiplications + 5e4)


class Sweep:
    """The jobs that a work directory needs.

    Attributes:
      jobs: What is left to train.
      stopping: Set it, and every job saves and returns.
      outdated: How many of those runs are stored already, by code that computed something else.
    """

    def __init__(self, workdir: Path, shard_batch: bool = False) -> None:
        """Runs spread over the local devices or, with `shard_batch`, each batch does."""
        self.workdir = workdir
        self._mesh = Mesh(jax.local_devices(), ("batch",)) if shard_batch else None
        self.jobs: list[Job] = []
        self.stopping, self.outdated = threading.Event(), 0
        self._stored: dict[str, list[Folder]] = {}
        for folder in store.folders(workdir, to_resume=True):
            for identity in folder.identities():
                self._stored.setdefault(identity, []).append(folder)
        self._places: dict[str, Place] = {}
        self._matched: dict[Folder, PlannedRun | None] = {}

    def add(self, runs: Sequence[PlannedRun]) -> list[Place]:
        """Queues whichever of `runs` are not done, and says where each is or will be stored."""
        arms: dict[Any, dict[str, PlannedRun]] = {}
        for run in runs:
            stored = self._stored.get(run.identity, ())
            if run.identity not in self._places and not any(self._take_up(f, run) for f in stored):
                arm = run.programs if run.task.is_tiny else run.identity
                arms.setdefault(arm, {})[run.identity] = run
                self.outdated += bool(stored)
        named = [path for path in varying(run.config for run in runs) if path != "seed"]
        for by_identity in arms.values():
            seeds = list(by_identity.values())
            for start in range(0, len(seeds), MAX_SEEDS_TOGETHER):
                self._add_job(seeds[start : start + MAX_SEEDS_TOGETHER], named)
        return [self._places[run.identity] for run in runs]

    @property
    def runs_left(self) -> int:
        """How many runs the jobs hold."""
        return sum(len(job.configs) for job in self.jobs)

    def record(self, studies: Sequence[store.Launched]) -> None:
        """Writes down the launch, and that today's code computes the stored runs that it uses."""
        store.record_launch(self.workdir, studies)
        for folder, run in self._matched.items():
            if run and folder.manifest["segments"]:
                _record_code(folder, run)

    def _take_up(self, folder: Folder, run: PlannedRun) -> bool:
        """Uses a folder that has the run's config and data, if it also has the run's code."""
        if folder not in self._matched:
            self._matched[folder] = run if _has_code_of(folder, run) else None
            if self._matched[folder] and not folder.manifest["done"]:
                self.jobs.append(Job(run, folder.configs, folder.path, folder.manifest["step"]))
        if self._matched[folder]:
            self._places[run.identity] = folder.path.name, folder.identities().index(run.identity)
        return bool(self._matched[folder])

    def _add_job(self, members: list[PlannedRun], named: list[str]) -> None:
        first = members[0]
        values = (first.config.get(path) for path in named)
        words = [str(value)[:16] for value in values if isinstance(value, str | float)][:5]
        seeds = f"seed{first.config.seed}" if len(members) == 1 else f"{len(members)}seeds"
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join([*words, seeds])).strip("-.")
        path = self.workdir / f"{name}-{first.identity[:10]}"
        # The folder of other code stays, and a damaged one is left for its owner to look at.
        while (path / MANIFEST).exists() or any(path.glob("segment_*")):
            path = path.with_name(f"{path.name}_")
        self.jobs.append(Job(first, [member.config for member in members], path))
        self._places |= {member.identity: (path.name, i) for i, member in enumerate(members)}

    def check(self) -> None:
        """Refuses jobs that this machine cannot train, or whose weights do not fit on its disk."""
        precisions = {job.run.config.train.precision for job in self.jobs}
        if precisions - {"float32"} and jax.default_backend() == "cpu":
            raise InputError("A CPU has only float32. Leave train.precision at that.")
        # Equal units compress more than a hundredfold.
        jobs = [job for job in self.jobs if not job.run.stays_symmetric]
        needed, free = disk_bytes(jobs), shutil.disk_usage(self.workdir).free
        if needed > free:
            train = max(jobs, key=lambda job: job.run.disk_bytes).run.config.train
            every = math.ceil(train.cadence(train.weights_every) * needed / max(0.9 * free, 1))
            fix = f"--set train.weights_every={every}" if 0 < every < train.steps else "fewer runs"
            raise InputError(
                f"These runs need about {decimal(needed)}, and {self.workdir} has {decimal(free)} "
                f"free. Use another --workdir, or {fix}."
            )

    def train(self, finished: Callable[[Job], None] = lambda job: None) -> None:
        """Runs every job, on all local devices. A job that raises keeps its error to itself."""
        waiting = iter(self.jobs)

        def work(device: Any) -> None:
            while not self.stopping.is_set() and (job := next(waiting, None)):
                try:
                    self._attempt(job, device)
                except Exception as error:
                    traceback.clear_frames(error.__traceback__)  # They hold the run's arrays.
                    job.error = error
                    if is_out_of_room(error):
                        self.stopping.set()
                finished(job)

        devices = self._devices()
        with ThreadPoolExecutor(len(devices)) as workers:
            try:
                list(workers.map(work, devices))
            except KeyboardInterrupt:
                self.stopping.set()
                raise

    def _devices(self) -> list[Any]:
        """One entry for each job that trains at a time."""
        devices = jax.local_devices()
        if self._mesh:
            return devices[:1]
        largest = max((job.run.task.parameters for job in self.jobs), default=0)
        shared = jax.default_backend() == "cpu" and len(devices) == 1 and (os.cpu_count() or 1) > 1
        return devices * (2 if shared and largest <= MAX_PARAMETERS_SIDE_BY_SIDE else 1)

    def _attempt(self, job: Job, device: Any) -> None:
        job.path.mkdir(exist_ok=True)
        # A process of a launch that was killed may outlive the one that held the work directory.
        with exclusive(job.path), jax.default_device(device):
            folder = _open_or_create(job)
            try:
                if not folder.manifest["done"]:
                    self._train(job, folder, device)
            except Exception as error:
                with contextlib.suppress(OSError):
                    folder.update(error=explain(error))
                raise

    def _train(self, job: Job, folder: Folder, device: Any) -> None:
        trainer = Trainer(job.configs, job.run.programs, self._mesh or device, job.tracker.add)
        _record_code(folder, job.run)
        if folder.manifest["checkpoint"]:
            trainer.restore(folder.manifest["step"], folder.restore(list(trainer.checkpoint())))
            trainer.diverged_at = list(folder.manifest["diverged_at"])
        train = job.run.config.train
        every = train.cadence(train.checkpoint_every)
        devices = list(self._mesh.devices) if self._mesh else [device]
        with (
            job.tracker.following(job.path, job.configs, folder.manifest["layers"], trainer.step),
            contextlib.closing(Writer(folder, provenance(devices, trainer.step))) as writer,
        ):
            for _ in trainer.chunks():
                job.step = trainer.step
                stopping = self.stopping.is_set()
                due = every and trainer.step % every == 0 and trainer.step < train.steps
                if trainer.done or stopping or due or writer.is_due(trainer.collected_bytes):
                    records = trainer.collect()  # This is what finds a divergence.
                    progress = {"step": trainer.step, "diverged_at": list(trainer.diverged_at)}
                    writer.save(records, trainer.checkpoint(), done=trainer.done, **progress)
                if stopping:
                    return


def disk_bytes(jobs: Sequence[Job]) -> int:
    """What is still to be written, before compression."""
    left = (len(job.configs) * (1 - job.step / job.run.config.train.steps) for job in jobs)
    return round(sum(runs * job.run.disk_bytes for runs, job in zip(left, jobs, strict=True)))


def _open_or_create(job: Job) -> Folder:
    if (job.path / MANIFEST).exists() and (folder := Folder(job.path)).manifest["segments"]:
        return folder
    facts = {"data": job.run.facts._asdict(), "layers": list(job.run.task.layers)}
    return Folder.create(job.path, job.configs, statistics=list(job.run.task.shapes[1]), **facts)


def _has_code_of(folder: Folder, run: PlannedRun) -> bool:
    if not folder.manifest["segments"]:
        return True  # Nothing was saved, so it starts afresh.
    try:
        digests(run.programs, run.config.probes)
    except Exception:  # It is raised again in training, and a new folder keeps the error.
        return False
    return computes_the_same(folder, run.programs, run.config.probes)


def _record_code(folder: Folder, run: PlannedRun) -> None:
    known, now = folder.manifest.get("code", []), name_of_code(run.programs, run.config.probes)
    if now not in known:
        folder.update(code=[*known, now])


def run_sweep(
    configs: Sequence[RunConfig],
    workdir: str | os.PathLike[str],
    data_dir: str | os.PathLike[str] | None = None,
    *,
    shard_batch: bool = False,
    on_record: OnRecord | None = None,
) -> Runs:
    """Trains whichever of `configs` the work directory lacks, and returns all their runs.

    `on_record(config, step, values)` is given the numbers of each step while a run trains.
    """
    check_run_count(len(configs))
    planned = Planner(data_dir).plan(configs)
    path = Path(workdir).expanduser()
    with exclusive(path):
        sweep = Sweep(path, shard_batch)
        launched = store.Launched(path.name, None, sweep.add(planned), "custom", [], [])
        sweep.check()
        sweep.record([launched])
        for job in sweep.jobs:
            job.tracker.on_record = on_record
        sweep.train()
        for job in sweep.jobs:
            if job.error:
                raise job.error
        return store.launched_runs(path)[0][1]
