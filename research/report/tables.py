"""Tables, which are text on the page and in LaTeX, and numbers in their CSV."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from research.report.evidence import number
from research.report.grouping import NOT_CONVERGED, arms, failures, final_values, metrics
from research.store.runs import Runs

Format = Callable[[float], str]


@dataclass(frozen=True)
class Cell:
    """A cell that reads as text, such as "0.5 ± 0.1", and gives its numbers to the CSV."""

    text: str  # What the page and LaTeX show.
    value: float  # What the CSV has in this column.
    more: Mapping[str, float] = field(default_factory=dict)  # Columns beside it, such as "sd".

    def __str__(self) -> str:
        return self.text


def spread(
    values: ArrayLike, *, mean: Format = "{:.1f}".format, deviation: Format = "{:.1f}".format
) -> Cell:
    """Returns "mean ± standard deviation", each in its own format. One value has no deviation."""
    seeds = np.asarray(values, float)
    with np.errstate(invalid="ignore"):
        middle, sd = seeds.mean(), seeds.std(ddof=1) if len(seeds) > 1 else np.nan
    if np.isnan(sd):
        return Cell(mean(middle), middle)
    return Cell(f"{mean(middle)} ± {deviation(sd)}", middle, {"sd": sd})


def plus_minus(values: ArrayLike, **formats: Format) -> str:
    """Returns `spread` as plain text."""
    return spread(values, **formats).text


def summary_table(runs: Runs) -> pd.DataFrame:
    """Returns one row for each arm. Final values are text: mean ± standard deviation over seeds.

    Runs that diverged or are unfinished have no final value, and are only counted.
    """
    return summary_cells(runs).map(lambda cell: cell.text if isinstance(cell, Cell) else cell)


def summary_cells(runs: Runs) -> pd.DataFrame:
    """Returns `summary_table` with each final value as a `Cell`."""
    columns = {
        "final loss" if name == "train/loss" else name.replace("/", " "): name
        for name in ("train/loss", *metrics(runs))
    }
    rows = [
        {
            "arm": label,
            "seeds": len(arm),
            **{heading: _final(arm, name) for heading, name in columns.items()},
            NOT_CONVERGED: failures(arm),
            "unfinished": sum(run.status == "unfinished" for run in arm),
        }
        for label, arm in arms(runs).items()
    ]
    table = pd.DataFrame(rows)
    return table.drop(columns="unfinished") if rows and not table["unfinished"].any() else table


def _final(arm: Runs, name: str) -> Cell:
    if not (values := final_values(arm, name)):
        return Cell("diverged" if name == "train/loss" and failures(arm) else "", np.nan)
    if name.endswith("accuracy") and max(values) <= 1:
        return spread(values, mean="{:.1%}".format, deviation=lambda x: f"{100 * x:.1f}")
    return spread(values, mean=number, deviation=lambda x: number(float(f"{x:.2g}")))


def flatten(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the table with one row of headings, and any telling index as a column."""
    table = table.copy()
    table.columns = [" ".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in table]
    if table.index.names == [None] and pd.api.types.is_integer_dtype(table.index):
        return table
    names = [name or "" for name in table.index.names]
    return table.reset_index(names=names, allow_duplicates=True)


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Returns each cell as the page shows it."""

    def shown(cell: Any) -> str:
        if pd.isna(cell) is True:
            return ""
        return number(cell) if isinstance(cell, float) else str(cell)

    return table.map(shown)


def as_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the table with each column of `Cell`s spread over columns of numbers."""
    columns = [part for name, column in table.items() for part in _numbers(str(name), column)]
    return pd.concat(columns, axis=1) if columns else table


def _numbers(name: str, column: pd.Series) -> Iterator[pd.Series]:
    def parts(cell: Any) -> dict[str, Any]:
        if isinstance(cell, Cell):
            return {name: cell.value} | {f"{name} {key}": x for key, x in cell.more.items()}
        return {name: np.nan, f"{name} note": cell} if isinstance(cell, str) else {name: cell}

    if any(isinstance(cell, Cell) for cell in column):
        yield from (part for _, part in pd.DataFrame(map(parts, column), column.index).items())
    else:
        yield column


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Writes a table whose text no spreadsheet will run as a formula."""
    words = table.select_dtypes(exclude="number").to_numpy().ravel()
    formulas = {word: f"'{word}" for word in {*words, *table.columns} if _is_formula(word)}
    safe = table.replace(formulas).rename(columns=formulas)
    safe.to_csv(path, index=False, float_format="%.9g", lineterminator="\n")


def write_latex(path: Path, table: pd.DataFrame) -> None:
    """Writes a table for the booktabs package, with its text escaped."""
    style = table.style.hide().format(escape="latex").format_index(escape="latex", axis="columns")
    path.write_text(style.to_latex(hrules=True), encoding="utf-8")


def _is_formula(cell: Any) -> bool:
    """Spreadsheets run text that starts like a formula, unless it follows an apostrophe."""
    return isinstance(cell, str) and bool(re.match(r"[=+@\t\r]|-(?![\d.e ±%,-]*$)", cell))
