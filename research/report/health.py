"""What went wrong in a section's runs: the findings of their diagnoses, and their errors."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby

import pandas as pd

from research.store.runs import Run, Runs

COLUMNS = ["arm", "seed", "step", "kind", "layer", "message"]


def findings_table(diagnosed: list[tuple[str, Run]]) -> pd.DataFrame:
    """Returns one row for each finding. A healthy step has a row with no kind."""
    rows = [
        {"arm": label, "seed": run.config.seed, "step": step, **finding}
        for label, run in diagnosed
        for step, findings in sorted(run.findings.items())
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


def kinds(findings: list[dict[str, str]] | None) -> str:
    """Sums up the findings at one step, as "dead units (2), step too large"."""
    if findings is None:
        return "not diagnosed"
    counts = Counter(finding["kind"].replace("_", " ") for finding in findings)
    return ", ".join(kind if n == 1 else f"{kind} ({n})" for kind, n in counts.items()) or "none"
