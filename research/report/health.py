"""What went wrong in a section's runs: the findings of their diagnoses, and their errors."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import pandas as pd

from research.store.runs import Runs

Findings = list[dict[str, str]]
COLUMNS = ["arm", "seed", "step", "kind", "layer", "message"]


class Diagnosed(NamedTuple):
    """A run that was diagnosed, as the page lists it."""

    arm: str  # The label of its arm.
    seed: int  # Which of the arm's seeds it is.
    by_step: dict[int, Findings]  # The findings at each step that was diagnosed.
    healthy: bool  # Whether there are none.
    at_start: str  # The kinds of finding at step 0.
    at_end: str  # The kinds of finding at the last step.


def diagnoses(arms: Mapping[str, Runs]) -> Iterator[Diagnosed]:
    """Yields each run that was diagnosed."""
    for label, arm in arms.items():
        for run in arm:
            if found := dict(sorted(run.findings.items())):
                ends = _kinds(found.get(0)), _kinds(found.get(max(found) or -1))
                yield Diagnosed(label, run.config.seed, found, not any(found.values()), *ends)


def findings_table(diagnosed: list[Diagnosed]) -> pd.DataFrame:
    """Returns one row for each finding. A healthy step has a row with no kind."""
    rows = [
        {"arm": run.arm, "seed": run.seed, "step": step, **finding}
        for run in diagnosed
        for step, findings in run.by_step.items()
        for finding in findings or [{}]
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def raised(arms: Mapping[str, Runs]) -> dict[str, list[str]]:
    """Returns each error, with the runs that raised it. The seeds of one folder share theirs."""
    places: dict[str, list[str]] = {}
    for label, arm in arms.items():
        for (error, folder), runs in groupby(arm, lambda run: (run.error, run.path.name)):
            if error:
                seeds = [str(run.config.seed) for run in runs]
                which = f"{'seeds' if len(seeds) > 1 else 'seed'} {', '.join(seeds)}"
                places.setdefault(error, []).append(f"{label}, {which}, in {folder}")
    return places


def _kinds(findings: Findings | None) -> str:
    if findings is None:
        return "not diagnosed"
    counts = Counter(finding["kind"].replace("_", " ") for finding in findings)
    return ", ".join(kind if n == 1 else f"{kind} ({n})" for kind, n in counts.items()) or "none"
