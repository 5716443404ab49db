"""A study's analysis: its question, and the functions that draw and judge its runs."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, get_args

import pandas as pd
from matplotlib.figure import Figure

from research.config import Scale, full_path
from research.errors import MissingRuns, unknown
from research.report.evidence import Evidence, number
from research.store.runs import Runs

T = TypeVar("T")
Analysis = Callable[[Runs], T]
Decorator = Callable[[Analysis[T]], Analysis[T]]
SCALES: tuple[str, ...] = get_args(Scale)  # From the smallest to the largest.


@dataclass(frozen=True)
class Exhibit(Generic[T]):
    """A figure or a table."""

    name: str  # Its files are named after this.
    title: str
    caption: str
    make: Analysis[T]  # Draws the figure, or builds the table, from the study's runs.


@dataclass(frozen=True)
class Fair:
    """The smallest scale that is a fair test of a claim."""

    scale: Scale
    reason: str  # Why that scale is enough, or why a smaller one is not, as a whole sentence.

    def __post_init__(self) -> None:
        if self.scale not in SCALES:
            raise unknown("scale", self.scale, SCALES)

    def rules_out(self, scale: str) -> bool:
        """Whether `scale` is too small. Runs that were not launched at a scale are never so."""
        return scale in SCALES[: SCALES.index(self.scale)]


@dataclass(frozen=True)
class Claim:
    """A statement, and the function that judges it on stored runs."""

    id: str  # Names the claim in claims.json.
    statement: str
    source: str  # Who made the claim.
    threshold: str  # What decides it, in words.
    figure: str | None  # The name of the figure that it stands beside.
    judge: Analysis[Evidence]
    fair: Fair | None = None  # None if every scale is a fair test.
    note: str = ""  # What a larger scale found, if that differs, and why.

    def evidence(self, runs: Runs, scale: str) -> Evidence | None:
        """Judges the claim at a scale. Below its fair one, it is measured but not decided.

        Gives None if that scale also lacks the runs to measure it, and so does not test it at all.
        """
        if not (self.fair and self.fair.rules_out(scale)):
            return self.judge(runs)
        try:
            found = self.judge(runs)
        except MissingRuns:
            return None
        reason = f"{self.fair.reason} This needs --scale={self.fair.scale}, and not more seeds."
        return found._replace(verdict="inconclusive", reason=reason, seeds_needed=None)


class Headline(NamedTuple):
    """How a study's answer words one of its claims. Each text is a clause, with no full stop."""

    claim: str  # Its id.
    holds: str
    fails: str
    # Follows in brackets. It may use the {estimate}, {passing} and {seeds} of one check.
    numbers: str = ""
    check: int = 0  # The position of that check among the claim's.

    def clause(self, evidence: Evidence) -> str:
        """The words for this verdict, with the numbers if they were measured."""
        words = {"holds": self.holds, "fails": self.fails}
        clause = words.get(evidence.verdict, f"it is still open whether {self.holds}")
        if not (self.numbers and evidence.checks):
            return clause
        check = evidence.checks[self.check]
        rounded = float(f"{check.estimate:.2g}")
        estimate = f"{rounded:#.2g}" if abs(rounded) < 10 else number(rounded)
        counts = {"passing": check.passing, "seeds": len(check.values)}
        return f"{clause} ({self.numbers.format(estimate=estimate, **counts)})"


@dataclass
class Study:
    """What an analysis file defines as `study`. Its decorators leave the functions callable.

    ```
    study = Study("Depth", "Does depth slow learning?", axes=("model.hidden",))

    @study.figure("Loss by depth")
    def loss(runs):
        "Training loss against step."
        figure, (ax,) = panels(x="step", y="loss")
        bands(ax, runs.by("hidden"), "train/loss")
        return figure

    @study.claim(threshold="final loss below 0.1", figure=loss)
    def shallow_learns(runs):
        "One hidden layer is enough."
        return below("final loss", per_seed(lambda r: r.final_loss, runs.where(hidden=(5,))), 0.1)
    ```
    """

    title: str
    question: str
    # The fields that the functions tell apart by themselves, besides the seed. If the user sweeps
    # another, they are called once for each of its values.
    axes: tuple[str, ...] = ()
    source: str = ""  # Of every claim that names no other.
    notes: str = ""  # What a reader should know about the protocol.
    headlines: tuple[Headline, ...] = ()  # The two or three claims that answer the question.
    trust: Mapping[str, str] = field(default_factory=dict)  # How far each scale can be trusted.
    terms: Mapping[str, str] = field(default_factory=dict)  # What each technical term means.
    links: Mapping[str, str] = field(default_factory=dict)  # The URL of each work that is cited.
    figures: list[Exhibit[Figure]] = field(default_factory=list, init=False)
    tables: list[Exhibit[pd.DataFrame]] = field(default_factory=list, init=False)
    claims: list[Claim] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.axes = tuple(map(full_path, self.axes))

    def answer(self, evidence: Mapping[str, Evidence | None]) -> str:
        """The study's answer in one or two sentences, from each claim's evidence by its id.

        A study with no headlines answers with the verdicts on its first two claims.
        """
        if not self.headlines:
            words = {"holds": "holds", "fails": "fails", "inconclusive": "is inconclusive"}
            return " ".join(
                f"The claim “{claim.statement.rstrip('.')}” {words[found.verdict]}."
                for claim in self.claims[:2]
                if (found := evidence.get(claim.id))
            )
        judged = [(h, found) for h in self.headlines if (found := evidence.get(h.claim))]
        # A clause that followed "it is still open whether" would seem to be open too.
        judged[1:] = sorted(judged[1:], key=lambda pair: pair[1].verdict == "inconclusive")
        clauses = [headline.clause(found) for headline, found in judged]
        sentences = filter(None, [*clauses[:1], ", and ".join(clauses[1:])])
        return " ".join(f"{text[0].upper()}{text[1:]}." for text in sentences)

    def figure(self, title: str, *, name: str = "", caption: str = "") -> Decorator[Figure]:
        """Adds a figure. By default its files take the function's name, and its caption the doc."""
        return _exhibit(self.figures, title, name, caption)

    def table(self, title: str, *, name: str = "", caption: str = "") -> Decorator[pd.DataFrame]:
        """Adds a table, which is shown in the report and saved as CSV and LaTeX."""
        return _exhibit(self.tables, title, name, caption)

    def claim(
        self,
        *,
        threshold: str,
        figure: Analysis[Figure] | str | None = None,
        source: str = "",
        id: str = "",
        statement: str = "",
        fair: Fair | None = None,
        note: str = "",
    ) -> Decorator[Evidence]:
        """Adds a claim. By default its id is the function's name, and its statement the doc.

        `threshold` says in words what decides it. `figure` is the one that it stands beside.
        Below the scale that `fair` names, the claim shows its measurement and is inconclusive.
        `note` is shown with the verdict, for instance to say what a larger scale found.
        """
        beside = next((f.name for f in self.figures if figure in (f.make, f.name)), None)
        if figure is not None and beside is None:
            raise ValueError(f"{figure!r} is not a figure of this study. Add it before its claims.")

        def add(judge: Analysis[Evidence]) -> Analysis[Evidence]:
            name = id or judge.__name__
            _require_new(name, [claim.id for claim in self.claims])
            text = statement or _doc(judge) or name
            cited = source or self.source
            self.claims.append(Claim(name, text, cited, threshold, beside, judge, fair, note))
            return judge

        return add


def _exhibit(shelf: list[Exhibit[T]], title: str, name: str, caption: str) -> Decorator[T]:
    if not isinstance(title, str):
        raise TypeError('Give a title, as in @study.figure("Loss by depth").')

    def add(make: Analysis[T]) -> Analysis[T]:
        exhibit = Exhibit(name or make.__name__, title, caption or _doc(make), make)
        _require_new(exhibit.name, [other.name for other in shelf])
        shelf.append(exhibit)
        return make

    return add


def _doc(function: Callable[..., object]) -> str:
    return " ".join((inspect.getdoc(function) or "").split())


def _require_new(name: str, taken: list[str]) -> None:
    if name in taken:
        raise ValueError(f"This study already has {name!r}.")
