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
from research.afterwards import SURFACE_OPTIONS, Replay
from research.config import RunConfig, Scale
from research.data import default_data_dir
from research.errors import InputError
from research.plan import Planner
from research.provenance import source_digest
from research.report import Runs, Section, arms, summary_table, write_report
from research.report.write import withdraw_report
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
        settings = scale, overrides.describe(), list(overrides.swept)
        entries = [
            store.Launched(study.name, study.reference, sweep.add(runs), *settings)
            for (study, _), runs in zip(studies, planned, strict=True)
        ]
        _check_space(sweep)
        if store.last_launch(workdir):
            withdraw_report(workdir)
        store.record_launch(workdir, entries)
        total, left = sum(map(len, planned)), sum(len(job.configs) for job in sweep.jobs)
        print(f"Training {left} of {total} runs on {jax.devices()[0].device_kind} into {workdir}")
        _cache_compilations()
        with _stopping_on_signals(sweep):
            terminal.train_with_progress(sweep)
        errors = [_error(job.path, job.error) for job in sweep.jobs if job.error]
        if sweep.stopping.is_set():
            print("Stopped, and saved. The same command goes on from here.")
            return INTERRUPTED
        opened = {study.name: study for study, _ in studies}
        errors += _probe_afterwards(workdir, opened, probes, {}, planner)
        return int(bool(errors + _report(workdir, opened)))


def analyze(
    workdir: Path, overrides: Overrides, probes: Sequence[str], data_dir: Path | None
) -> int:
    entries = store.last_launch(workdir)
    if not entries:
        raise InputError(f"Nothing was launched into {workdir}. Run without --analyze_only first.")
    options = {path: value for path, value in overrides.fixed.items() if path in SURFACE_OPTIONS}
    for flag in overrides.describe():
        if flag not in entries[0].overrides and not any(f" {path}=" in flag for path in options):
            raise InputError(
                f"The last launch into {workdir} had no {flag}. Drop it, or drop --analyze_only."
            )
    with exclusive(workdir):
        opened = {entry.name: open_studies(entry.config)[0] for entry in entries if entry.config}
        errors = []
        if probes:
            _cache_compilations()
            errors = _probe_afterwards(workdir, opened, probes, options, Planner(data_dir))
        return int(bool(errors + _report(workdir, opened)))


def _probe_afterwards(
    workdir: Path,
    opened: Mapping[str, StudyFile],
    probes: Sequence[str],
    options: Mapping[str, str],
    planner: Planner,
) -> list[str]:
    errors = []
    for entry, runs in store.launched_runs(workdir):
        for run in runs:
            own = opened[entry.name].afterwards(run.config) if entry.name in opened else ()
            names = list(dict.fromkeys([*own, *probes]))
            if names and run.folder.manifest["done"]:
                print(f"Probing {run.path.name}: {', '.join(names)}", flush=True)
                replay = Replay(run, planner)
                for name in names:
                    try:
                        replay.probe(name, **options)
                    except Exception as error:  # The other runs, and the report, still count.
                        errors.append(_error(f"{name} of {run.path}", error))
    return errors


def _report(workdir: Path, opened: Mapping[str, StudyFile]) -> list[str]:
    sections = []
    for entry, runs in store.launched_runs(workdir):
        study = opened[entry.name].analysis() if entry.name in opened else None
        settings = entry.scale, entry.overrides, entry.swept
        sections.append(Section(entry.name, study, runs, *settings, len(entry.runs) - len(runs)))
    report = write_report(workdir, sections)
    for section in sections:
        table = summary_table(section.runs)
        terminal.print_table(section.name, list(table.columns), table.itertuples(index=False))
        sources = {launch.get("source") for run in section.runs for launch in run.provenance}
        if sources - {source_digest()}:
            print("Some of these runs were trained before the package's code last changed.\n")
    errors = [_error("the analysis", error) for error in report.errors]
    print(f"Report: {report.path}")
    return errors


def _error(place: object, error: Exception | str) -> str:
    cause = error if isinstance(error, str | InputError) else f"{type(error).__name__}: {error}"
    message = f"Error in {place}: {cause}"
    print(message, file=sys.stderr)
    return message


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
