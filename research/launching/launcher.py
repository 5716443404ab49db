"""What a launch does: plan, train, and report."""

import contextlib
import functools
import signal
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from rich.filesize import decimal

from research.config import SURFACE_OPTIONS, RunConfig, Scale
from research.errors import InputError
from research.launching import reporting, terminal
from research.launching.cache import programs_on_disk
from research.launching.findings import store_findings
from research.launching.studies import Overrides, StudyFile
from research.report import Run, Runs, arms
from research.store import workdir as store
from research.store.folder import exclusive
from research.training.hosts import Hosts
from research.training.plan import Planner
from research.training.replay import Replay
from research.training.sweep import Sweep, disk_bytes

Studies = Sequence[tuple[StudyFile, list[RunConfig]]]
INTERRUPTED = 130


def dry_run(studies: Studies, overrides: Overrides, workdir: Path, data_dir: Path | None) -> int:
    """Prints the runs that a launch would train, and their disk use. Returns the exit status."""
    sweep, planner = Sweep(workdir), Planner(data_dir)
    for study, configs in studies:
        runs = planner.plan(configs, overrides.of_optimizer)
        sweep.add(runs)
        rows = []
        # Arms are told apart by their configs, which planned runs have too.
        labelled: dict[str, Any] = arms(Runs(runs))  # type: ignore[arg-type]
        for arm, seeds in labelled.items():
            steps, parameters = seeds[0].config.train.steps, seeds[0].task.parameters
            disk = decimal(sum(run.disk_bytes for run in seeds))
            rows.append((arm, len(seeds), f"{steps:,}", f"{parameters:,}", disk))
        terminal.print_table(study.name, ["arm", "seeds", "steps", "parameters", "disk"], rows)
    left, disk = sum(len(job.configs) for job in sweep.jobs), decimal(disk_bytes(sweep.jobs))
    print(f"{left} run{'s' * (left != 1)} to train into {workdir}: {disk} before compression.")
    return 0


def launch(
    studies: Studies,
    scale: Scale,
    overrides: Overrides,
    probes: Sequence[str],
    workdir: Path,
    data_dir: Path | None,
    shard_batch: bool,
) -> int:
    """Plans, trains, probes, diagnoses and reports the studies. Returns the exit status."""
    hosts, planner = Hosts(workdir), Planner(data_dir)
    with programs_on_disk(), contextlib.ExitStack() as held:
        with hosts.together():
            planned = [planner.plan(configs, overrides.of_optimizer) for _, configs in studies]
            if hosts.leads:
                held.enter_context(exclusive(workdir))
        with hosts.together() as plans:
            sweep = Sweep(workdir, shard_batch)
            settings = scale, overrides.describe(), list(overrides.swept)
            entries = [
                store.Launched(study.name, study.reference, sweep.add(runs), *settings)
                for (study, _), runs in zip(studies, planned, strict=True)
            ]
            sweep.check_room()
            plans.append(zlib.crc32(repr([(j.path.name, j.step) for j in sweep.jobs]).encode()))
        if len(set(plans)) > 1:
            raise InputError("The processes have different runs. Give all one command and data.")
        with hosts.together():
            if hosts.leads:
                sweep.record(entries)
        errors, stopped = _train(sweep, hosts, sum(map(len, planned)))
        if stopped:
            if errors:
                return 1
            print("Stopped, and saved. The same command goes on from here.")
            return INTERRUPTED
        opened = {study.name: study for study, _ in studies}
        with hosts.together() as unprobed:
            unprobed += _probe_saved_steps(workdir, opened, probes, {}, planner, hosts)
        with hosts.together() as undiagnosed:  # Nobody asked for it, so it cannot fail a launch.
            undiagnosed += _diagnose(workdir, planner, hosts)
        with hosts.together() as unreported:
            if hosts.leads:
                unreported += reporting.report(workdir, opened, unprobed + undiagnosed)
        return int(bool(errors + unprobed + unreported))


def _train(sweep: Sweep, hosts: Hosts, total: int) -> tuple[list[str], bool]:
    """The errors of every process, and whether any stopped short."""
    sweep.jobs = hosts.share(sweep.jobs, lambda job: job.work(job.step))
    left, devices = sum(len(job.configs) for job in sweep.jobs), jax.local_devices()
    where = f"{len(devices)} x " * (len(devices) > 1) + devices[0].device_kind
    where += f" of process {hosts.index}" * (hosts.count > 1)
    with (
        _stopping_on_signals(sweep),
        hosts.stopping_as_one(sweep.stopping),
        hosts.together() as outcomes,
    ):
        if sweep.outdated:
            print(f"{sweep.outdated} of these runs were trained by other code. Those stay apart.")
        print(f"Training {left} of {total} runs on {where} into {sweep.workdir}", flush=True)
        terminal.train_with_progress(sweep)
        errors = [terminal.print_error(job.path, job.error) for job in sweep.jobs if job.error]
        outcomes.append((errors, sweep.stopping.is_set()))
    return [error for errors, _ in outcomes for error in errors], any(s for _, s in outcomes)


def probe_stored(
    workdir: Path, overrides: Overrides, probes: Sequence[str], data_dir: Path | None
) -> int:
    """Probes the runs of the last launch, and draws its report again."""
    options = {path: value for path, value in overrides.fixed.items() if path in SURFACE_OPTIONS}
    others = {path: value for path, value in overrides.fixed.items() if path not in options}
    with (
        programs_on_disk(),
        reporting.reopened(workdir, Overrides(others, overrides.swept)) as opened,
    ):
        planner, hosts = Planner(data_dir), Hosts(workdir)
        errors = _probe_saved_steps(workdir, opened, probes, options, planner, hosts)
        return int(bool(errors + reporting.report(workdir, opened, errors)))


def _probe_saved_steps(
    workdir: Path,
    opened: Mapping[str, StudyFile],
    probes: Sequence[str],
    options: Mapping[str, str],
    planner: Planner,
    hosts: Hosts,
) -> list[str]:
    wanted = []
    for entry, runs in store.launched_runs(workdir):
        for run in runs:
            own = opened[entry.name].afterwards(run.config) if entry.name in opened else ()
            if (own or probes) and run.folder.manifest["done"]:
                wanted.append((run, list(dict.fromkeys([*own, *probes]))))
    errors = []
    for run, names in hosts.share(wanted):
        print(f"Probing {run.path.name}: {', '.join(names)}", flush=True)
        replay = functools.cache(functools.partial(Replay, run, planner))  # Opening it may raise.
        for name in names:
            try:
                replay().probe(name, **options)
            except Exception as error:  # The other runs, and the report, still count.
                errors.append(terminal.print_error(f"{name} of {run.path}", error))
    return errors


def _diagnose(workdir: Path, planner: Planner, hosts: Hosts) -> list[str]:
    """The first seed of each arm."""
    firsts = [arm[0] for _, runs in store.launched_runs(workdir) for arm in arms(runs).values()]
    # Shared out before the choice, which another process's progress would change.
    mine = [run for run in hosts.share(firsts) if run.folder.manifest["done"] and not run.findings]

    def attempt(run: Run) -> str | None:
        try:
            store_findings(Replay(run, planner))
        except Exception as error:
            return terminal.print_error(f"the diagnosis of {run.path}", error)
        return None

    # On CPU, one compiles while the other traces. An accelerator has less memory to spare.
    with ThreadPoolExecutor(2 if jax.default_backend() == "cpu" else 1) as workers:
        return list(filter(None, workers.map(attempt, mine)))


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
