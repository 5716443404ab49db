"""What went wrong in a section's runs: the findings of their diagnoses, and their errors."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from research.store.runs import Runs

Findings = list[dict[str, str]]
COLUMNS = ["arm", "seed", "step", "kind", "layer", "message"]


class Diagnosed(NamedTuple):
    arm: str
    seed: int
    by_step: dict[int, Findings]

    @property
    def healthy(self) -> bool:
        return not any(self.by_step.values())

    @property
    def at_start(self) -> str:
        return _kinds(self.by_step.get(0))

    @property
    def at_end(self) -> str:
        last = max(self.by_step)
        return _kinds(self.by_step[last] if last else None)


def diagnoses(arms: Mapping[str, Runs]) -> list[Diagnosed]:
    return [
        Diagnosed(label, run.config.seed, dict(sorted(run.findings.items())))
        for label, arm in arms.items()
        for run in arm
        if run.findings
    ]


def findings_table(diagnosed: list[Diagnosed]) -> pd.DataFrame:
    """One row a finding. A healthy step has a row with no kind, to tell it from a skipped one."""
    rows = [
        {"arm": run.arm, "seed": run.seed, "step": step, **finding}
        for run in diagnosed
        for step, findings in run.by_step.items()
        for finding in findings or [{}]
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def raised(arms: Mapping[str, Runs]) -> dict[str, list[str]]:
    """Each error, with the runs that raised it. Seeds that share a folder share its error."""
    seeds: dict[tuple[str, str, str], list[str]] = {}
    for label, arm in arms.items():
        for run in arm:
            if run.error:
                seeds.setdefault((run.error, label, run.path.name), []).append(str(run.config.seed))
    places: dict[str, list[str]] = {}
    for (error, label, folder), found in seeds.items():
        which = f"{'seeds' if len(found) > 1 else 'seed'} {', '.join(found)}"
        places.setdefault(error, []).append(f"{label}, {which}, in {folder}")
    return places


def _kinds(findings: Findings | None) -> str:
    if findings is None:
        return "not diagnosed"
    counts = Counter(finding["kind"].replace("_", " ") for finding in findings)
    return ", ".join(kind if n == 1 else f"{kind} ({n})" for kind, n in counts.items()) or "none"
