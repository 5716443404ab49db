"""Sums up runs that have no claims in a sentence or two, for the top of the page."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from research.report.evidence import number
from research.report.grouping import final_values, has_failed
from research.report.health import outcome
from research.report.views import curve_name, headline_series
from research.store.runs import Runs


def overview(runs: Runs, every: Mapping[str, Runs]) -> str:
    """Says how the runs of `every` arm ended, and how many failed or are unfinished."""
    if not runs:
        return "No runs are stored."
    names = headline_series(runs)
    ending = (
        (_compared(every, names[0]) if len(every) > 1 else _alone(runs, names)) if names else ""
    )
    counts = Counter(outcome(run) for run in runs if has_failed(run))
    counts.update(
        "raised an error" if run.error else "did not finish"
        for run in runs
        if run.status == "unfinished"
    )
    if len(runs) == 1:
        trouble = "".join(f"The run {what}." for what in counts)
    else:
        listed = ", ".join(f"{n:,} {what}" for what, n in counts.items())
        trouble = listed and f"Of {len(runs):,} runs, {listed}."
    return " ".join(filter(None, (ending, trouble)))


def caution(every: Mapping[str, Runs]) -> str:
    """Says how far such a summary can be trusted."""
    most = max(map(len, every.values()), default=0)
    if most > 1:
        untested = " No difference between arms was tested." * (len(every) > 1)
        return f"Values are medians over the seeds that finished.{untested}"
    if len(every) > 1:
        return "Each arm has one seed, so a difference between arms may be chance."
    return "This is one seed, and another may end elsewhere." if every else ""


def _alone(arm: Runs, names: list[str]) -> str:
    ended = [
        f"the {curve_name(name)} ended at {_value(name, np.median(values))}"
        for name in names
        if (values := final_values(arm, name))
    ]
    return f"After {max(run.step for run in arm):,} steps, {' and '.join(ended)}." if ended else ""


def _compared(every: Mapping[str, Runs], name: str) -> str:
    finals = {label: final_values(arm, name) for label, arm in every.items()}
    medians = {label: np.median(values) for label, values in finals.items() if values}
    ranked = sorted((x, label) for label, x in medians.items() if not np.isnan(x))
    if not ranked:
        return ""
    (low, lowest), (high, highest) = ranked[0], ranked[-1]
    if low == high:
        return f"Every arm that finished ended with a {curve_name(name)} of {_value(name, low)}."
    return (
        f"The final {curve_name(name)} was lowest with “{lowest}” ({_value(name, low)}), and "
        f"highest with “{highest}” ({_value(name, high)})."
    )


def _value(name: str, value: float) -> str:
    is_share = name.endswith("accuracy") and 0 <= value <= 1  # A loop may log it in percent.
    return f"{value:.1%}" if is_share else number(float(f"{value:.3g}"))
