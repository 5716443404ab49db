"""Draws the report of a work directory's last launch, and sums it up. None of this needs JAX."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from research.config import SURFACE_OPTIONS
from research.errors import InputError
from research.launching import terminal
from research.launching.studies import Overrides, StudyFile, built_in, open_studies
from research.report import Section, summary_table, write_report
from research.report.chapter import Chapter
from research.store import workdir as store
from research.store.folder import exclusive

NO_OVERRIDES = Overrides({}, {})


def analyze(
    workdir: Path,
    overrides: Overrides = NO_OVERRIDES,
    given: Sequence[StudyFile] = (),
    patience: float = 0,
) -> int:
    """Draws the report again from the stored runs, and returns the exit status."""
    with reopened(workdir, overrides, given, patience) as opened:
        return int(bool(report(workdir, opened, [])))


@contextlib.contextmanager
def reopened(
    workdir: Path, overrides: Overrides, given: Sequence[StudyFile], patience: float = 0
) -> Iterator[dict[str, StudyFile]]:
    """Holds the work directory, and gives the studies of its last launch by name.

    `given` are those that --config names. One of them stands in for a file that has moved.
    """
    entries = store.last_launch(workdir)
    if not entries:
        raise InputError(f"Nothing was launched into {workdir}. Run without --analyze_only first.")
    for flag in overrides.describe():
        if flag not in entries[0].overrides:
            is_option = any(f" {path}=" in flag for path in SURFACE_OPTIONS)
            fix = "add --probe=surface" if is_option else "drop --analyze_only"
            raise InputError(f"The last launch into {workdir} had no {flag}. Drop it, or {fix}.")
    with exclusive(workdir, patience):
        files = {e.name: _file_of(e, given, len(entries) == 1) for e in entries if e.config}
        moved = [e._replace(config=files[e.name].reference) if e.config else e for e in entries]
        if moved != entries:
            store.record_launch(workdir, moved)
        yield files


def _file_of(entry: store.Launched, given: Sequence[StudyFile], is_alone: bool) -> StudyFile:
    config = str(entry.config)
    is_gone = config.endswith(".py") and not Path(config).is_file()
    for file in given:
        is_own = config.endswith(".py") and file.reference.endswith(".py")
        if is_own and (file.name == entry.name or (is_gone and is_alone)):
            return file
    if is_gone:
        raise InputError(
            f"The last launch used {config}, which is gone. Give --config its new path."
        )
    return open_studies(config)[0]


def report(workdir: Path, opened: Mapping[str, StudyFile], failures: Sequence[str]) -> list[str]:
    """Writes the report, and returns its analyses' errors. The page also shows `failures`."""
    sections = []
    for entry, runs in store.launched_runs(workdir):
        study = opened[entry.name].analysis() if entry.name in opened else None
        settings = entry.scale, entry.overrides, entry.swept, len(entry.runs) - len(runs)
        own = [text for text in failures if any(run.path.name in text for run in runs)]
        # A built-in study has chosen its figures. Those of the user's own add to the usual ones.
        compare = entry.config not in built_in()
        sections.append(Section(entry.name, study, runs, *settings, own, entry.config, compare))
    report = write_report(workdir, sections)
    for chapter in report.chapters:
        table = summary_table(chapter.section.runs)
        terminal.print_table(chapter.section.name, list(table), table.itertuples(index=False))
        _print_outcomes(chapter)
    errors = [terminal.print_error("the analysis", error) for error in report.errors]
    print(f"Report: {report.path}")
    return errors


def _print_outcomes(chapter: Chapter) -> None:
    for variant, answer in chapter.answers if chapter.verdicts else ():
        print(f"With {variant}: {answer}\n" if variant else f"{answer}\n")
    kinds = Counter(
        kind
        for arm in chapter.arms.values()
        for kind in {f["kind"]: 1 for run in arm for found in run.findings.values() for f in found}
    )
    for title, counts in (("Verdicts", chapter.verdicts), ("Arms with findings", kinds)):
        if counts:
            print(f"{title}: {', '.join(f'{what} {n}' for what, n in counts.items())}\n")
