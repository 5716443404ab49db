"""Arms: the runs that differ only in their seed."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from research.report.evidence import number
from research.store.runs import Run, Runs

NOT_CONVERGED = "did not converge"


def text(value: Any) -> str:
    """A config value, short enough for a label."""
    if isinstance(value, Mapping):
        return " ".join(f"{key}:{text(inner)}" for key, inner in value.items()) or "none"
    if isinstance(value, tuple):
        if len(value) > 3 and len(set(value)) == 1:
            return f"{len(value)} x {text(value[0])}"
        return "-".join(map(text, value)) or "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value) or "none"


def split(runs: Runs, paths: Iterable[str]) -> list[tuple[dict[str, Any], Runs]]:
    """Each combination of the fields' values that occurs, with its runs."""
    groups: list[tuple[dict[str, Any], Runs]] = [({}, runs)]
    for path in paths:
        groups = [
            ({**values, path: inner[0].config.get(path)}, inner)
            for values, group in groups
            for inner in group.by(path).values()
        ]
    return groups


def describe(values: Mapping[str, Any]) -> str:
    """Names such as "relu" speak for themselves. Numbers, and "none", get their field."""
    words = []
    for path, value in values.items():
        field, word = path.rpartition(".")[2], text(value)
        if path == "model.name" and not value:
            word = "built-in net"
        words.append(word if isinstance(value, str) and word != "none" else f"{field}={word}")
    return ", ".join(words)


def differences(runs: Runs) -> list[str]:
    """The fields that vary, besides the seed."""
    return [path for path in runs.varying() if path != "seed"]


def arms(runs: Runs, *, named_by: str | None = None) -> dict[str, Runs]:
    """Every arm, by a label that tells it from the others, and starts with the field `named_by`."""
    labelled: dict[str, Runs] = {}
    groups, paths = split(runs, [named_by] if named_by else []), differences(runs)
    for values, arm in (found for known, group in groups for found in _arms(group, known, paths)):
        label = describe(values) or arm[0].config.tag or "all runs"
        labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = arm
    return labelled


def _arms(
    runs: Runs, known: dict[str, Any], paths: list[str]
) -> Iterator[tuple[dict[str, Any], Runs]]:
    # One field at a time, so that a field which only follows from another stays out of the label.
    for i, path in enumerate(paths):
        if len(groups := split(runs, [path])) > 1:
            for values, group in groups:
                yield from _arms(group, known | values, paths[i + 1 :])
            return
    # A config may come twice, as when a loop is recorded again. Those are not seeds of one arm.
    seen, repeats = Counter[int](), dict[int, list[Run]]()
    for run in runs:
        seen[run.config.seed] += 1
        repeats.setdefault(seen[run.config.seed], []).append(run)
    yield from ((known, Runs(arm)) for arm in repeats.values())


def failures(runs: Runs) -> int:
    """How many did not converge. An unfinished run still may, and one with no loss cannot tell."""
    judged = (run for run in runs if run.status == "diverged" or _has_ended(run, "train/loss"))
    return sum(not run.converged for run in judged)


def _has_ended(run: Run, series: str) -> bool:
    return run.status == "finished" and series in run.series_names


def with_outcome(label: str, runs: Runs) -> str:
    """The label, and how many of the runs did not converge, if any."""
    failed = failures(runs)
    share = "" if failed == len(runs) else f"{failed} of {len(runs)} "
    return f"{label} ({share}{NOT_CONVERGED})" if failed else label


def without_outcome(label: str) -> str:
    return re.sub(rf" \((\d+ of \d+ )?{NOT_CONVERGED}\)$", "", label)


def summary_table(runs: Runs) -> pd.DataFrame:
    """One row an arm, as text. Values are mean ± standard deviation over seeds.

    Runs that diverged or are unfinished have no final value, and are only counted.
    """
    rows = [
        {
            "arm": label,
            "seeds": len(arm),
            "final loss": _final(arm, "train/loss"),
            "train accuracy": _final(arm, "train/accuracy"),
            "test accuracy": _final(arm, "test/accuracy"),
            NOT_CONVERGED: failures(arm),
            "unfinished": sum(run.status == "unfinished" for run in arm),
        }
        for label, arm in arms(runs).items()
    ]
    table = pd.DataFrame(rows)
    unused = {"train accuracy": "", "test accuracy": "", "unfinished": 0}
    return table.drop(columns=[c for c, v in unused.items() if rows and (table[c] == v).all()])


def final_values(arm: Runs, series: str) -> list[float]:
    """One for each seed that finished."""
    return [run.final(series) for run in arm if _has_ended(run, series)]


def plus_minus(
    values: ArrayLike,
    *,
    mean: Callable[[float], str] = "{:.1f}".format,
    deviation: Callable[[float], str] = "{:.1f}".format,
) -> str:
    """Mean ± standard deviation, each in its own format. One value has no deviation."""
    seeds = np.asarray(values, float)
    spread = seeds.std(ddof=1) if len(seeds) > 1 else np.nan
    return mean(seeds.mean()) + ("" if np.isnan(spread) else f" ± {deviation(spread)}")


def _final(arm: Runs, name: str) -> str:
    values = np.array(final_values(arm, name))
    if not len(values):
        return "diverged" if name == "train/loss" and failures(arm) else ""
    if name.endswith("accuracy"):
        return plus_minus(100 * values, mean="{:.1f}%".format)
    return plus_minus(values, mean=number, deviation=lambda x: number(float(f"{x:.2g}")))
