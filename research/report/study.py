"""A study's analysis: its question, and the functions that draw and judge its runs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import pandas as pd
from matplotlib.figure import Figure

from research.config import full_path
from research.report.evidence import Evidence
from research.store.runs import Runs

T = TypeVar("T")
Analysis = Callable[[Runs], T]
Decorator = Callable[[Analysis[T]], Analysis[T]]


@dataclass(frozen=True)
class Exhibit(Generic[T]):
    """A figure or a table."""

    name: str  # Its files are named after this.
    title: str
    caption: str
    make: Analysis[T]  # Draws the figure, or builds the table, from the study's runs.


@dataclass(frozen=True)
class Claim:
    """A statement, and the function that judges it on stored runs."""

    id: str  # Names the claim in claims.json.
    statement: str
    source: str  # Who made the claim.
    threshold: str  # What decides it, in words.
    figure: str | None  # The name of the figure that it stands beside.
    judge: Analysis[Evidence]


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
    figures: list[Exhibit[Figure]] = field(default_factory=list, init=False)
    tables: list[Exhibit[pd.DataFrame]] = field(default_factory=list, init=False)
    claims: list[Claim] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.axes = tuple(map(full_path, self.axes))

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
    ) -> Decorator[Evidence]:
        """Adds a claim. By default its id is the function's name, and its statement the doc.

        `threshold` says in words what decides it. `figure` is the one that it stands beside.
        """
        beside = next((f.name for f in self.figures if figure in (f.make, f.name)), None)
        if figure is not None and beside is None:
            raise ValueError(f"{figure!r} is not a figure of this study. Add it before its claims.")

        def add(judge: Analysis[Evidence]) -> Analysis[Evidence]:
            name = id or judge.__name__
            _require_new(name, [claim.id for claim in self.claims])
            text = statement or _doc(judge) or name
            self.claims.append(Claim(name, text, source or self.source, threshold, beside, judge))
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
