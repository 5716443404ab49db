"""What went wrong in a section's runs: how each ended, the cause that was found, and any error."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import pandas as pd

from research.config import RECORDED
from research.report.grouping import has_failed
from research.store.runs import Run, Runs

COLUMNS = ["arm", "seed", "outcome", "step", "kind", "layer", "message"]
NO_CAUSE, GUESSING = "cause not found", "stayed at guessing"
# A diagnosis takes longer than a tiny net's training, so a larger arm has only a sample diagnosed.
MAX_SEEDS, SAMPLED_SEEDS = 64, 4
WORSE_MARGIN = 0.1  # A loss that ends this share above that of guessing has not stayed at it.


class Case(NamedTuple):
    """The seeds of one arm that ended alike, with the same kinds of finding."""

    arm: str  # The arm's label.
    outcome: str  # How they ended, such as "diverged".
    cause: str  # The kinds of finding, the earliest first.
    runs: list[Run]  # The seeds.
    of: int  # How many seeds the arm has.


def outcome(run: Run) -> str:
    """Says in a few words how a run ended."""
    if not has_failed(run):
        return (
            "converged"
            if run.status == "finished" and "train/loss" in run.series_names
            else run.status
        )
    if run.status == "diverged":
        return "diverged"
    if (chance := run.data.chance_loss) is None or run.config.model.name == RECORDED:
        return "did not improve on its first loss"
    is_worse = not run.final_loss <= chance + WORSE_MARGIN * abs(chance)
    return "ended worse than guessing" if is_worse else GUESSING


def worth_diagnosing(arm: Runs) -> list[tuple[Run, bool]]:
    """Returns the arm's first seed and its failed ones, each with whether a brief look will do."""
    failed = [run for run in arm[1:] if has_failed(run)]
    chosen = failed if len(arm) <= MAX_SEEDS else failed[:SAMPLED_SEEDS]
    return [(arm[0], False), *((run, outcome(run) == GUESSING) for run in chosen)]


def cases(arms: Mapping[str, Runs], *, failed: bool) -> list[Case]:
    """Returns every run that did not converge, or else every other one that has a finding."""
    alike: dict[tuple[str, str, str], list[Run]] = {}
    for label, arm in arms.items():
        for run in arm:
            if has_failed(run) == failed and (failed or any(run.findings.values())):
                alike.setdefault((label, outcome(run), _cause(run)), []).append(run)
    return [Case(*key, runs, len(arms[key[0]])) for key, runs in alike.items()]


def _cause(run: Run) -> str:
    """Findings are stored with the most likely cause first."""
    kinds = (x["kind"] for _, findings in sorted(run.findings.items()) for x in findings)
    found = ", ".join(dict.fromkeys(kinds)).replace("_", " ")
    return found or (NO_CAUSE if run.findings else f"{NO_CAUSE} (not diagnosed)")


def findings_table(arms: Mapping[str, Runs]) -> pd.DataFrame:
    """Returns one row for each finding, and rows with no kind for what has none.

    Such a row stands for a healthy step or, with no step, for a failed run that was not diagnosed.
    """
    rows = [
        {"arm": label, "seed": run.config.seed, "outcome": outcome(run), "step": step, **finding}
        for label, arm in arms.items()
        for run in arm
        if run.findings or has_failed(run)
        for step, findings in sorted(run.findings.items()) or [(pd.NA, [])]
        for finding in findings or [{}]
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def raised(arms: Mapping[str, Runs]) -> dict[str, list[str]]:
    """Returns each error, with the runs that raised it. The seeds of one folder share theirs."""
    places: dict[str, list[str]] = {}
    for label, arm in arms.items():
        for (error, folder), runs in groupby(arm, lambda run: (run.error, run.path.name)):
            if error:
                places.setdefault(error, []).append(f"{label}, {seeds(list(runs))}, in {folder}")
    return places


def seeds(runs: list[Run] | Runs) -> str:
    """Names the runs' seeds, as "seed 3" or "seeds 0 to 5, 8, 9"."""
    numbers, words = sorted({run.config.seed for run in runs}), []
    for _, places in groupby(range(len(numbers)), lambda i: numbers[i] - i):
        stretch = [str(numbers[i]) for i in places]
        words += [f"{stretch[0]} to {stretch[-1]}"] if len(stretch) > 2 else stretch
    return f"{'seeds' if len(numbers) > 1 else 'seed'} {', '.join(words)}"
