"""Trains the runs that a work directory lacks: groups them, places them, and saves as it goes."""

import contextlib
import dataclasses
import json
import math
import os
import queue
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
from research.store.writer import Writer
from research.training.parts import users_parts
from research.training.plan import PlannedRun, Planner
from research.training.programs import Programs
from research.training.provenance import provenance
from research.training.trainer import Trainer

MOST_MEMBERS = 64  # Seeds of a tiny net that train as one.
# On CPU, two smaller runs at once hide each other's compilation and serial stretches.
MOST_PARAMETERS_SIDE_BY_SIDE = 5 * 10**6

Place = tuple[str, int]  # A folder's name, and a member of it.


@dataclasses.dataclass(eq=False)
class Job:
    """One folder's worth of training."""

    run: PlannedRun  # Any of its members.
    configs: list[RunConfig]
    path: Path
    step: int = 0
    error: Exception | None = None

    def work(self, start: int, stop: int | None = None) -> float:
        """In multiplications. A step also has a fixed cost, which is all that a tiny net pays."""
        steps = (self.run.config.train.steps if stop is None else stop) - start
        return steps * len(self.configs) * (self.run.task.multiplications + 5e4)


class Sweep:
    def __init__(self, workdir: Path, shard_batch: bool = False) -> None:
        """Runs spread over the local devices or, with `shard_batch`, each batch does."""
        self.workdir = workdir
        self._mesh = Mesh(jax.local_devices(), ("batch",)) if shard_batch else None
        self.jobs: list[Job] = []
        self.stopping = threading.Event()  # Set it, and every job saves and returns.
        folders = {folder.path.name: folder for folder in store.folders(workdir, to_resume=True)}
        self._unfinished = {name: f for name, f in folders.items() if not f.manifest["done"]}
        self._places = {
            identity: (name, member)
            for name, folder in folders.items()
            for member, identity in enumerate(folder.identities())
        }
        self._programs: dict[Any, dict[Any, Programs]] = {}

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
                self.jobs.append(Job(run, folder.configs, folder.path, step))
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
        # A damaged folder is left for its owner to look at.
        while (path / MANIFEST).exists() or any(path.glob("segment_*")):
            path = path.with_name(f"{path.name}_")
        self.jobs.append(Job(first, [member.config for member in members], path))
        self._places |= {member.identity: (path.name, i) for i, member in enumerate(members)}

    def check_room(self) -> None:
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
        waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
        for job in self.jobs:
            waiting.put(job)
        keys = {job: _programs_key(job.run, len(job.configs)) for job in self.jobs}
        last_users = {key: job for job, key in keys.items()}

        def work(device: Any) -> None:
            while not self.stopping.is_set():
                try:
                    job = waiting.get_nowait()
                except queue.Empty:
                    return
                try:
                    self._attempt(job, device)
                except Exception as error:
                    traceback.clear_frames(error.__traceback__)  # They hold the run's arrays.
                    job.error = error
                    if is_out_of_room(error):
                        self.stopping.set()
                if last_users[keys[job]] is job and not waiting.empty():
                    self._programs.pop(keys[job], None)  # Or memory would grow with the arms.
                finished(job)

        devices = self._devices()
        with ThreadPoolExecutor(len(devices)) as workers:
            try:
                list(workers.map(work, devices))
            except KeyboardInterrupt:
                self.stopping.set()
                raise

    def trainer(self, run: PlannedRun, configs: Sequence[RunConfig], device: Any) -> Trainer:
        task = dataclasses.replace(run.task, config=_what_compiles(run), mesh=self._mesh)
        by_device = self._programs.setdefault(_programs_key(run, len(configs)), {})
        programs = by_device.setdefault(device, Programs(task))
        return Trainer(configs, programs, *run.source.splits(programs.placement or device))

    def _devices(self) -> list[Any]:
        """One entry for each job that trains at a time."""
        devices = jax.local_devices()
        if self._mesh:
            return devices[:1]
        largest = max((job.run.task.parameters for job in self.jobs), default=0)
        shared = jax.default_backend() == "cpu" and len(devices) == 1 and (os.cpu_count() or 1) > 1
        return devices * (2 if shared and largest <= MOST_PARAMETERS_SIDE_BY_SIDE else 1)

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
        trainer = self.trainer(job.run, job.configs, device)
        if folder.manifest["checkpoint"]:
            trainer.restore(folder.manifest["step"], folder.restore(list(trainer.checkpoint())))
            trainer.diverged_at = list(folder.manifest["diverged_at"])
        train = job.run.config.train
        every = train.cadence(train.checkpoint_every)
        devices = list(self._mesh.devices) if self._mesh else [device]
        with contextlib.closing(Writer(folder, provenance(devices, trainer.step))) as writer:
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
    left = (1 - job.step / job.run.config.train.steps for job in jobs)
    sizes = (job.run.disk_bytes * len(job.configs) for job in jobs)
    return round(sum(share * size for share, size in zip(left, sizes, strict=True)))


def _open_or_create(job: Job) -> Folder:
    if (job.path / MANIFEST).exists():
        return Folder(job.path)
    run = job.run
    facts = {"data": run.facts._asdict(), "layers": list(run.task.net.layers)}
    return Folder.create(job.path, job.configs, code_digest=run.code_digest, **facts)


def run_sweep(
    configs: Sequence[RunConfig],
    workdir: str | os.PathLike[str],
    data_dir: str | os.PathLike[str] | None = None,
    *,
    shard_batch: bool = False,
) -> Runs:
    """Trains whichever of `configs` the work directory lacks, and returns all their runs."""
    check_run_count(len(configs))
    planned = Planner(data_dir).plan(configs)
    path = Path(workdir).expanduser()
    with exclusive(path):
        sweep = Sweep(path, shard_batch)
        launched = store.Launched(path.name, None, sweep.add(planned), "custom", [], [])
        sweep.check_room()
        store.record_launch(path, [launched])
        sweep.train()
        for job in sweep.jobs:
            if job.error:
                raise job.error
        return store.launched_runs(path)[0][1]


def _key(config: RunConfig) -> str:
    return json.dumps(config.flat())


def _programs_key(run: PlannedRun, members: int) -> tuple[Any, ...]:
    return _key(_what_compiles(run)), run.task.net, run.task.batch_size, run.source, members


def _what_compiles(run: PlannedRun) -> RunConfig:
    """The run's config, with every field that its programs never read put back to its default."""
    config = run.config
    # The user's own probes, optimizers and schedules may read anything.
    if any(path.startswith(("probes", "optimizer")) for path, _ in users_parts(config)):
        return config.set(seed=0)
    unread = ["seed", "tag", "learning_rate", "init", "init_scale", "layer_init", "probes"]
    unread += ["log_every", "eval_every", "weights_every", "checkpoint_every"]
    unread += ["steps"] * (config.optimizer.schedule == "constant")
    default = RunConfig()
    return config.set({path: default.get(path) for path in unread})
