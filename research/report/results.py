"""Runs a study's functions, each on its own, so that one that breaks loses nothing else."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import pandas as pd
from matplotlib.figure import Figure

from research.errors import MissingRuns, explain
from research.report.evidence import Evidence, inconclusive
from research.report.files import FIGURES, Files
from research.report.points import points
from research.report.study import Claim, Exhibit, Study
from research.report.style import allow_math, finish, paper_style
from research.report.tables import as_numbers, as_text, flatten, write_csv, write_latex
from research.store.runs import Run, Runs

T = TypeVar("T")


@dataclass
class Judged:
    """A claim with its verdict."""

    id: str  # It is unique in the report, as "study/claim".
    claim: Claim  # What was claimed.
    evidence: Evidence  # What was found.
    is_fair: bool  # Whether this scale is a fair test of it.


@dataclass
class Shown:
    """A figure or table as the page needs it, or the reason why it is absent."""

    exhibit: Exhibit[Any]  # Its title and caption.
    stem: str  # The path of its files, without an ending.
    formats: tuple[str, ...] = ()  # Their endings.
    png: str = ""  # A figure's image, in base 64.
    cells: pd.DataFrame | None = None  # A table's text.
    absent: str = ""  # Why it is not shown.


@dataclass
class Results:
    """One study on one set of runs."""

    study: Study  # The analysis.
    variant: str  # The values of the fields that the user swept.
    claims: list[Judged]  # In the study's order.
    exhibits: list[Shown]  # The tables, and then the figures.
    untested: list[Claim]  # The claims whose runs only a larger scale has.

    @property
    def answer(self) -> str:
        """The study's answer in words, or nothing if it has no claims."""
        return self.study.answer({judged.claim.id: judged.evidence for judged in self.claims})


class _Unfinished(Run):
    """Refuses to be read, so that only the claims and figures that need it go without."""

    def __init__(self, run: Run) -> None:
        vars(self).update(vars(run))

    def _refuse(self, name: str) -> NoReturn:
        at = f"at step {self.step:,} of {self.config.train.steps:,}"
        if self.error:
            raise MissingRuns(f"The run {self.path.name} raised an error {at}: {self.error}")
        raise MissingRuns(
            f"The run {self.path.name} is unfinished, {at}. Launch again to finish it."
        )

    arrays = final = series = weights = _refuse


def finished_only(runs: Runs) -> Runs:
    """Returns the same runs, of which the unfinished raise `MissingRuns` when they are read."""
    return Runs(_Unfinished(run) if run.status == "unfinished" else run for run in runs)


@dataclass
class Analyst:
    """Calls studies' functions, saves what they return, and collects what they raise."""

    files: Files  # Where to save.
    errors: list[str] = field(default_factory=list)  # One line for each function that raised.

    def analyse(
        self, study: Study, runs: Runs, name: str, scale: str, variant: str = ""
    ) -> Results:
        """Judges a study's claims, and makes its figures and tables."""
        place = f"{name}[{variant}]" if variant else name
        claims, untested = [], []
        for claim in study.claims:
            id = f"{place}/{claim.id}"
            found = self.attempt(id, partial(_evidence, claim, runs, scale))
            if found is None:
                untested.append(claim)
            else:
                is_fair = not (claim.fair and claim.fair.rules_out(scale))
                evidence = inconclusive(found) if isinstance(found, str) else found
                claims.append(Judged(id, claim, evidence, is_fair))

        of_untested = {claim.figure for claim in untested}

        def show(exhibit: Exhibit[T], save: Callable[[Shown, T], None]) -> Shown:
            shown = Shown(exhibit, self.files.stem(FIGURES, name, variant, exhibit.name))
            what = f"{place}/{exhibit.name}"
            errors = len(self.errors)
            outcome = self.attempt(what, lambda: save(shown, exhibit.make(runs)))
            if isinstance(outcome, str):
                # Where runs are missing by design, the name of the missing one helps nobody.
                expected = len(self.errors) == errors and exhibit.name in of_untested
                shown.absent = "It needs the runs of a larger scale." if expected else outcome
            return shown

        with paper_style():
            figures = [show(figure, partial(self._save_figure, runs)) for figure in study.figures]
        tables = [show(table, self._save_table) for table in study.tables]
        return Results(study, variant, claims, tables + figures, untested)

    def attempt(self, what: str, action: Callable[[], T]) -> T | str:
        """Returns the action's result, or why there is none."""
        try:
            return action()
        except MissingRuns as missing:
            return str(missing) or "The runs that it needs are missing."
        except Exception as error:
            self.errors.append(f"{what}: {explain(error)}")
            return f"The analysis raised {explain(error)}"

    def _save_figure(self, runs: Runs, shown: Shown, figure: Figure) -> None:
        drawn = points(_expect(Figure, figure))  # While its labels are still whole.
        allow_math(figure, runs)
        finish(figure)
        png = io.BytesIO()
        figure.savefig(png, format="png")  # A figure that cannot be drawn leaves no file.
        self.files.path(f"{shown.stem}.png").write_bytes(png.getvalue())
        metadata = {"Title": shown.exhibit.title, "CreationDate": None}
        figure.savefig(self.files.path(f"{shown.stem}.pdf"), metadata=metadata)
        write_csv(self.files.path(f"{shown.stem}.csv"), drawn)
        shown.png = base64.b64encode(png.getvalue()).decode()
        shown.formats = "pdf", "png", "csv"

    def _save_table(self, shown: Shown, table: pd.DataFrame) -> None:
        table = flatten(_expect(pd.DataFrame, table))
        shown.cells, shown.formats = as_text(table), ("csv", "tex")
        write_csv(self.files.path(f"{shown.stem}.csv"), as_numbers(table))
        write_latex(self.files.path(f"{shown.stem}.tex"), shown.cells)


def _evidence(claim: Claim, runs: Runs, scale: str) -> Evidence | None:
    checked = replace(claim, judge=lambda runs: _expect(Evidence, claim.judge(runs)))
    return checked.evidence(runs, scale)


def _expect(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"the function returned {type(value).__name__}, not {kind.__name__}")
    return value
