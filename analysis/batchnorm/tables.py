"""The BatchNorm studies' tables. A cell is the median over seeds, with their range."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from research.errors import MissingRuns
from research.report.evidence import per_seed
from research.report.grouping import NOT_CONVERGED, failures, with_outcome
from research.report.tables import Cell
from research.store.runs import Runs

from . import measures
from .arms import LP, NAMES, PAIR, rates
from .measures import Statistic


class Reference(NamedTuple):
    """A value from the paper, with the statistic and the arm that give ours."""

    quantity: str
    statistic: Statistic
    norm: str
    rate: float
    paper: str


def beside_paper(runs: Runs, references: Iterable[Reference]) -> pd.DataFrame:
    """One row for each reference, with the paper's value and ours."""

    def ours(statistic: Statistic, norm: str, rate: float) -> Cell | str:
        try:
            seeds = runs.where(norm=norm, learning_rate=rate)
        except MissingRuns:
            return "not run"
        cell = _cell(seeds, statistic)
        if failures(seeds) == len(seeds):
            return NOT_CONVERGED
        text = with_outcome(str(cell), seeds)
        return replace(cell, text=text) if isinstance(cell, Cell) else text

    rows = [
        (quantity, NAMES[norm], rate, paper, ours(statistic, norm, rate))
        for quantity, statistic, norm, rate, paper in references
    ]
    return pd.DataFrame(rows, columns=["quantity", "net", "rate", "paper", "ours"])


def smoothness(runs: Runs) -> pd.DataFrame:
    """The loss range, the gradient change and β are 90% quantiles over probes, as in the claims.
    Settled β is the median over the second half of training. Cells are medians over seeds, with
    their range."""
    columns = {
        "loss range": measures.near_worst(measures.loss_range),
        "gradient change": measures.near_worst(measures.gradient_change),
        "β": measures.near_worst(measures.beta),
        "settled β, all sizes": measures.settled(measures.beta),
        "settled β, up to the rate": measures.settled(measures.beta_within_step),
    }
    rows = []
    for rate in rates(runs):
        found = runs.where(learning_rate=rate).by("norm")
        for norm in filter(found.__contains__, (*PAIR, *LP)):
            rows.append(
                {"net": with_outcome(NAMES[norm], found[norm]), "rate": rate}
                | {name: _cell(found[norm], statistic) for name, statistic in columns.items()}
                | {"2 / rate": 2 / rate if rate else np.nan}
            )
    return pd.DataFrame(rows)


def _cell(seeds: Runs, statistic: Statistic) -> Cell | str:
    sound = Runs(run for run in seeds if run.status != "diverged")
    if not sound:
        return ""
    try:
        values = per_seed(statistic, sound)
    except MissingRuns:
        return "not measured"
    defined = values[~np.isnan(values)]
    if not len(defined):
        return "NaN"
    remarks = [f"{_short(defined.min())} to {_short(defined.max())}"] if len(defined) > 1 else []
    if undefined := len(values) - len(defined):
        remarks.append(f"NaN in {undefined} of {len(values)}")
    median = float(np.median(defined))
    text = _short(median) + (f" ({'; '.join(remarks)})" if remarks else "")
    return Cell(text, median, {"low": defined.min(), "high": defined.max()})


def _short(value: float) -> str:
    """Shorter than the claims' numbers, since a cell holds three."""
    if 1e3 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e")
