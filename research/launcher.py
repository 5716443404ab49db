"""What a launch does: plan, train, and report."""

import contextlib
import math
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from rich.filesize import decimal

from research import terminal
from research.afterwards import Replay
from research.config import RunConfig, Scale
from research.data import default_data_dir
from research.errors import InputError
from research.plan import Planner
from research.report import Runs, Section, arms, summary_table, write_report
from research.store import workdir as store
from research.store.folder import exclusive
from research.studies import Overrides, StudyFile, open_studies
from research.sweep import Job, Sweep

Studies = Sequence[tuple[StudyFile, list[RunConfig]]]
INTERRUPTED = 130


def dry_run(studies: Studies, workdir: Path, data_dir: Path | None) -> int:
    sweep, planner = Sweep(workdir), Planner(data_dir)
    for study, configs in studies:
        runs = planner.plan(configs)
        sweep.add(runs)
        rows = []
        # Arms are told apart by their configs, which planned runs have too.
        labelled: dict[str, Any] = arms(Runs(runs))  # type: ignore[arg-type]
        for arm, seeds in labelled.items():
            steps, parameters = seeds[0].config.train.steps, seeds[0].task.parameters
            disk = decimal(sum(run.disk_bytes for run in seeds))
            rows.append((arm, len(seeds), f"{steps:,}", f"{parameters:,}", disk))
        terminal.print_table(study.name, ["arm", "seeds", "steps", "parameters", "disk"], rows)
    left, disk = sum(len(job.configs) for job in sweep.jobs), decimal(_bytes(sweep.jobs))
    print(f"{left} runs to train into {workdir}: {disk} before compression.")
    return 0


def launch(
    studies: Studies,
    scale: Scale,
    overrides: Overrides,
    probes: Sequence[str],
    workdir: Path,
    data_dir: Path | None,
) -> int:
    planner = Planner(data_dir)
    planned = [planner.plan(configs) for _, configs in studies]
    with exclusive(workdir):
        sweep = Sweep(workdir)
        entries = [
            {
                "name": study.name,
                "config": study.reference,
                "scale": scale,
                "overrides": overrides.describe(),
                "swept": list(overrides.swept),
                "runs": sweep.add(runs),
            }
            for (study, _), runs in zip(studies, planned, strict=True)
        ]
        _check_space(sweep)
        store.record_launch(workdir, entries)
        total, left = sum(map(len, planned)), sum(len(job.configs) for job in sweep.jobs)
        print(f"Training {left} of {total} runs on {jax.devices()[0].device_kind} into {workdir}")
        _cache_compilations()
        with _stopping_on_signals(sweep):
            terminal.train_with_progress(sweep)
        failed = [job for job in sweep.jobs if job.error]
        for job in failed:
            print(f"Error in {job.path}: {type(job.error).__name__}: {job.error}", file=sys.stderr)
        if sweep.stopping.is_set():
            print("Stopped, and saved. The same command goes on from here.")
            return INTERRUPTED
        opened = {study.name: study for study, _ in studies}
        _probe_afterwards(workdir, opened, probes, planner)
        return max(_report(workdir, opened), bool(failed))


def analyze(workdir: Path, probes: Sequence[str], data_dir: Path | None) -> int:
    if not store.last_launch(workdir):
        raise InputError(f"Nothing was launched into {workdir}. Run without --analyze_only first.")
    with exclusive(workdir):
        entries = store.last_launch(workdir)
        opened = {entry["name"]: open_studies(entry["config"])[0] for entry in entries}
        if probes:
            _cache_compilations()
            _probe_afterwards(workdir, opened, probes, Planner(data_dir))
        return _report(workdir, opened)


def _probe_afterwards(
    workdir: Path, opened: Mapping[str, StudyFile], probes: Sequence[str], planner: Planner
) -> None:
    for entry, runs in store.launched_runs(workdir):
        study = opened[entry["name"]]
        for run in runs:
            names = [*study.afterwards(run.config), *probes]
            if not names or not run.folder.manifest["done"]:
                continue
            print(f"Probing {run.path.name}: {', '.join(names)}", flush=True)
            replay = Replay(run, planner)
            for name in names:
                replay.probe(name)


def _report(workdir: Path, opened: Mapping[str, StudyFile]) -> int:
    sections = []
    for entry, runs in store.launched_runs(workdir):
        settings = entry["scale"], entry["overrides"], entry["swept"]
        sections.append(Section(entry["name"], opened[entry["name"]].analysis(), runs, *settings))
    report = write_report(workdir, sections)
    for section in sections:
        table = summary_table(section.runs)
        terminal.print_table(section.name, list(table.columns), table.itertuples(index=False))
    for error in report.errors:
        print(f"Error in the analysis: {error}", file=sys.stderr)
    print(f"Report: {report.path}")
    return int(bool(report.errors))


def _bytes(jobs: Sequence[Job]) -> int:
    left = (1 - job.step / job.run.config.train.steps for job in jobs)
    sizes = (job.run.disk_bytes * len(job.configs) for job in jobs)
    return round(sum(share * size for share, size in zip(left, sizes, strict=True)))


def _check_space(sweep: Sweep) -> None:
    # Units that all start at zero stay equal, and compress more than a hundredfold.
    jobs = [job for job in sweep.jobs if job.run.config.model.init != "zeros"]
    needed, free = _bytes(jobs), shutil.disk_usage(sweep.workdir).free
    if needed > free:
        train = max(jobs, key=lambda job: job.run.disk_bytes).run.config.train
        every = math.ceil(train.cadence(train.weights_every) * needed / max(0.9 * free, 1))
        fix = f"--set train.weights_every={every}" if 0 < every < train.steps else "fewer runs"
        raise InputError(
            f"These runs need about {decimal(needed)}, and {sweep.workdir} has {decimal(free)} "
            f"free. Use another --workdir, or {fix}."
        )


def _cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(default_data_dir().parent / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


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
