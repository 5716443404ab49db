"""What a launch does: plan, train, and report."""

import contextlib
import functools
import signal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from rich.filesize import decimal

from research.config import SURFACE_OPTIONS, RunConfig, Scale
from research.errors import InputError
from research.launching import reporting, terminal
from research.launching.cache import programs_on_disk
from research.launching.findings import store_findings
from research.launching.following import follow
from research.launching.studies import Overrides, StudyFile
from research.report import Run, Runs, arms
from research.report.health import worth_diagnosing
from research.store import workdir as store
from research.store.folder import exclusive
from research.tracing.program import digest
from research.training.hosts import Hosts
from research.training.plan import Planner
from research.training.replay import Replay
from research.training.sweep import Sweep, disk_bytes

Studies = Sequence[tuple[StudyFile, list[RunConfig]]]
INTERRUPTED = 130


class Launcher:
    """What a command does to its work directory. Each public method returns the exit status."""

    def __init__(self, workdir: Path, data_dir: str | None, overrides: Overrides) -> None:
        self.workdir, self.overrides = workdir, overrides
        self.planner, self.hosts = Planner(data_dir), Hosts(workdir)

    def dry_run(self, studies: Studies) -> int:
        """Prints the runs that a launch would train, and their disk use."""
        sweep = Sweep(self.workdir)
        for study, configs in studies:
            runs: Any = self.planner.plan(configs, self.overrides.of_optimizer)
            sweep.add(runs)
            rows = []
            # Arms are told apart by their configs, which planned runs have too.
            for arm, seeds in arms(Runs(runs)).items():
                run: Any = seeds[0]
                sizes = f"{run.config.train.steps:,}", f"{run.task.parameters:,}"
                rows.append((arm, len(seeds), *sizes, decimal(len(seeds) * run.disk_bytes)))
            terminal.print_table(study.name, ["arm", "seeds", "steps", "parameters", "disk"], rows)
        left, disk = sweep.runs_left, decimal(disk_bytes(sweep.jobs))
        print(f"{left} run{'s' * (left != 1)} to train into {self.workdir}: at most {disk}.")
        return 0

    @programs_on_disk()
    def launch(self, studies: Studies, scale: Scale, probes: list[str], shard_batch: bool) -> int:
        """Plans, trains, probes, diagnoses and reports the studies."""
        hosts, overrides = self.hosts, self.overrides
        with contextlib.ExitStack() as held:
            with hosts.together():
                planned = [self.planner.plan(runs, overrides.of_optimizer) for _, runs in studies]
                if hosts.leads:
                    held.enter_context(exclusive(self.workdir))
            with hosts.together() as plans:
                sweep = Sweep(self.workdir, shard_batch)
                settings = scale, overrides.describe(), list(overrides.swept)
                entries = [
                    store.Launched(study.name, study.reference, sweep.add(runs), *settings)
                    for (study, _), runs in zip(studies, planned, strict=True)
                ]
                for (study, _), runs, entry in zip(studies, planned, entries, strict=True):
                    follow(sweep.jobs, study, runs, entry.runs)
                sweep.check()
                plans.append(digest([(job.path.name, job.step) for job in sweep.jobs]))
            if len(set(plans)) > 1:
                raise InputError(
                    "The processes have different runs. Give all one command and data."
                )
            with hosts.together():
                if hosts.leads:
                    sweep.record(entries)
            errors = self._train(sweep, sum(map(len, planned)))
            if sweep.stopping.is_set():
                if errors:
                    return 1
                print("Stopped, and saved. The same command goes on from here.")
                return INTERRUPTED
            opened = {study.name: study for study, _ in studies}
            with hosts.together() as unprobed:
                unprobed += self._probe(opened, probes, {})
            with (
                hosts.together() as undiagnosed
            ):  # Nobody asked for it, so it cannot fail a launch.
                undiagnosed += self._diagnose()
            with hosts.together() as unreported:
                if hosts.leads:
                    unreported += reporting.report(self.workdir, opened, unprobed + undiagnosed)
            return int(bool(errors + unprobed + unreported))

    @programs_on_disk()
    def probe_stored(self, given: Sequence[StudyFile], probes: list[str]) -> int:
        """Probes the runs of the last launch, and draws its report again."""
        fixed = dict(self.overrides.fixed)
        options = {path: fixed.pop(path) for path in SURFACE_OPTIONS if path in fixed}
        with reporting.reopened(
            self.workdir, replace(self.overrides, fixed=fixed), given
        ) as opened:
            errors = self._probe(opened, probes, options)
            return int(bool(errors + reporting.report(self.workdir, opened, errors)))

    def _train(self, sweep: Sweep, total: int) -> list[str]:
        """Returns the errors of every process."""
        hosts, devices = self.hosts, jax.local_devices()
        sweep.jobs = hosts.share(sweep.jobs, lambda job: job.work(job.step))
        where = f"{len(devices)} x " * (len(devices) > 1) + devices[0].device_kind
        where += f" of process {hosts.index}" * (hosts.count > 1)
        if sweep.outdated:
            print(f"{sweep.outdated} of these runs were trained by other code. Those stay apart.")
        with (
            _stopping_on_signals(sweep),
            hosts.stopping_as_one(sweep.stopping),
            hosts.together() as errors,
        ):
            print(
                f"Training {sweep.runs_left} of {total} runs on {where} into {self.workdir}",
                flush=True,
            )
            terminal.train_with_progress(sweep)
            errors += [terminal.print_error(job.path, job.error) for job in sweep.jobs if job.error]
        return errors

    def _probe(self, opened: Mapping[str, StudyFile], probes: list[str], options: Any) -> list[str]:
        """Takes, at their saved steps, these probes of all runs and those that a study asks for."""
        wanted, errors = [], []
        for entry, runs in store.launched_runs(self.workdir):
            for run in runs:
                own = opened[entry.name].afterwards(run.config) if entry.name in opened else ()
                if run.folder.manifest["done"]:
                    wanted.append((run, dict.fromkeys([*own, *probes])))
        for run, names in self.hosts.share([pair for pair in wanted if pair[1]]):
            print(f"Probing {run.path.name}: {', '.join(names)}", flush=True)
            replay = functools.cache(functools.partial(Replay, run, self.planner))  # It may raise.
            for name in names:
                try:
                    replay().probe(name, **options)
                except Exception as error:  # The other runs, and the report, still count.
                    errors.append(terminal.print_error(f"{name} of {run.path}", error))
        return errors

    def _diagnose(self) -> list[str]:
        """Diagnoses the first seed of each arm, and its others that did not converge."""
        studies = store.launched_runs(self.workdir)
        every = [arm for _, runs in studies for arm in arms(runs).values()]
        wanted = [task for arm in every for task in worth_diagnosing(arm)]

        def attempt(task: tuple[Run, bool]) -> str | None:
            run, brief = task
            try:
                if run.folder.manifest["done"] and not run.findings:
                    store_findings(Replay(run, self.planner), brief)
            except Exception as error:
                return terminal.print_error(f"the diagnosis of {run.path}", error)
            return None

        # On CPU, one compiles while the other traces. An accelerator has less memory to spare.
        with ThreadPoolExecutor(2 if jax.default_backend() == "cpu" else 1) as workers:
            return list(filter(None, workers.map(attempt, self.hosts.share(wanted))))


@contextlib.contextmanager
def _stopping_on_signals(sweep: Sweep) -> Iterator[None]:
    def stop(number: int, frame: Any) -> None:
        sweep.stopping.set()
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.

    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
