"""The one look of every figure: fonts, colours, panels and legends."""

import contextlib
import logging
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager, rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from research.errors import MissingRuns
from research.report.fitting import LINE_INCHES, SMALL, inches, lay_out, wrap
from research.report.grouping import NOT_CONVERGED, text
from research.report.points import series_name
from research.store.runs import Runs

PAGE_WIDTH = 7.0  # Inches.
# Okabe and Ito's colour-blind safe set, with Tol's wine in place of a yellow too pale for lines.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#333333")
_FAMILIES = (
    ("relu", "sigmoid", "tanh", "leaky_relu", "elu", "maxout", "very_leaky_relu", "gelu"),
    ("batch", "none", "noisy_batch", "l1", "l2", "linf", "layer", "noise"),
    ("glorot", "zeros", "he", "orthogonal", "uniform", "scaled_orthogonal", "lsuv", "normal"),
)
_OWN_COLOUR = {name: PALETTE[i] for family in _FAMILIES for i, name in enumerate(family)}
# The first matches the Times of most papers, and a PDF embeds it three times as fast as the second.
FONTS = ("STIXGeneral", "DejaVu Sans")
_CJK_FONTS = {"NanumGothic", "Malgun Gothic", "AppleGothic", "Noto Sans CJK JP"}
# It would remark on that font's date each time that a PDF is saved.
logging.getLogger("fontTools.ttLib.tables").setLevel(logging.ERROR)


def paper_style() -> contextlib.AbstractContextManager[None]:
    """Returns the context that the report draws in. Use it to get the same look in a notebook."""
    fonts = [*FONTS, *sorted(_CJK_FONTS.intersection(font_manager.get_font_names()))]
    settings: Any = {"font.family": fonts, "axes.prop_cycle": rcsetup.cycler(color=PALETTE)}
    return mpl.rc_context(settings, Path(__file__).with_name("paper.mplstyle"))


def colours(arms: Iterable[Any]) -> dict[Any, str]:
    """Gives each arm a colour. Activations, norms and initializers keep theirs in every figure."""
    names = list(arms)
    if len(names) > len(PALETTE):
        return dict(zip(names, shades(len(names)), strict=True))
    owners = {_OWN_COLOUR[name]: name for name in reversed(names) if name in _OWN_COLOUR}
    own = {name: colour for colour, name in owners.items()}
    spare = (colour for colour in PALETTE if colour not in owners)
    return {name: own.get(name) or next(spare) for name in names}


def shades(count: int) -> list[str]:
    """Returns colours from dark to light, for things that have an order, such as layers."""
    return [to_hex(shade) for shade in mpl.colormaps["viridis"](np.linspace(0, 0.88, count))]


def page(height: float, width: float = PAGE_WIDTH) -> Figure:
    """Returns an empty figure, for a layout that is not a plain grid. Sizes are in inches."""
    return FigureCanvasAgg(Figure((width, height), layout="constrained")).figure


def panels(
    titles: Sequence[str] | int = 1,
    *,
    columns: int = 3,
    x: str = "",
    y: str = "",
    height: float | None = None,
    sharex: Any = False,
    sharey: Any = False,
    **subplot: Any,
) -> tuple[Figure, list[Axes]]:
    """Returns a page-wide figure, and its axes row by row. `height` is a row's, in inches.

    `x` and `y` label the outer axes. Other keywords, such as `yscale="log"`, go to every panel.
    """
    titles = [""] * titles if isinstance(titles, int) else titles
    if not titles:
        raise MissingRuns("There is nothing to draw.")
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = page(rows * (height or 2.2) + 0.3) if len(titles) > 1 else page(height or 3.0, 5.6)
    grid = figure.subplots(
        rows, columns, squeeze=False, sharex=sharex, sharey=sharey, subplot_kw=subplot
    )
    axes = list(grid.flat)
    for spare in axes[len(titles) :]:
        spare.remove()
    for i, (ax, title) in enumerate(zip(axes, titles, strict=False)):
        ax.set_title(title)
        if i % columns == 0:
            ax.set_ylabel(y)
        if i + columns >= len(titles):
            ax.set_xlabel(x)
            ax.tick_params(labelbottom=True)
    return figure, axes[: len(titles)]


def legend(figure: Figure, title: str | None = None) -> None:
    """Adds one legend below all panels, with each label once. The figure grows to make room."""
    found: dict[str, dict[str, Any]] = {}
    for ax in figure.axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            found.setdefault(series_name(handle), {}).setdefault(label, handle)
    entries = {}
    for arm, handles in found.items():  # An arm may converge in one panel, and not in another.
        label = next(iter(handles)) if len(handles) == 1 else f"{arm} (some {NOT_CONVERGED})"
        entries[wrap(label, figure.get_figwidth() - 1)] = next(iter(handles.values()))
    if not entries:
        return
    fit = max(1, int(figure.get_figwidth() / (0.45 + max(map(inches, entries)))))
    rows = math.ceil(len(entries) / fit)
    lines = rows * max(label.count("\n") + 1 for label in entries) + bool(title)
    figure.set_figheight(figure.get_figheight() + LINE_INCHES * lines)
    columns = math.ceil(len(entries) / rows)
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, title=title)


def note(ax: Axes, text: str, *, y: float = 0.97) -> None:
    """Writes a remark inside a panel, on the left, at height `y` from 0 to 1."""
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1.5}
    remark = ax.text(0.06, y, text, transform=ax.transAxes, va="top", size=SMALL, bbox=backing)
    remark.set_in_layout(False)


def log_scale(*axes: Axes) -> None:
    """Gives panels that are already drawn a logarithmic y axis, if they show anything above 0."""
    for ax in axes:
        if ax.dataLim.y1 > 0:
            ax.set_yscale("log")


def allow_math(figure: Figure, runs: Runs) -> None:
    """Sets `$...$` as math in titles, axis labels, legends and notes, unless it came from the runs.

    A label that holds a word with a dollar sign from a config, a layer or a series stays text.
    """
    labels = [*figure.texts, *(entry for key in figure.legends for entry in key.texts)]
    for ax in figure.axes:
        labels += [ax.title, ax.xaxis.label, ax.yaxis.label, *ax.texts]
        labels += key.texts if (key := ax.get_legend()) else []
    if not (labels := [label for label in labels if "$" in label.get_text()]):
        return
    given = " ".join(
        " ".join(
            [*map(text, run.config.flat().values()), run.data.name, *run.layers, *run.series_names]
        )
        for run in runs
    )
    words = {word for word in re.split(r"[\s/_:-]", given) if "$" in word}
    for label in labels:
        if not any(word in label.get_text().replace("\n", "") for word in words):
            label.set_parse_math(True)


def finish(figure: Figure) -> None:
    """Tidies the ticks, fits the labels and fixes the layout."""
    for ax in figure.axes:
        for axis in (ax.xaxis, ax.yaxis):
            _tidy_ticks(axis)
    figure.align_ylabels()
    lay_out(figure)


def _tidy_ticks(axis: Axis) -> None:
    """Ticks are most of the drawing time, so there are few, and none is labelled with math."""
    low, high = sorted(axis.get_view_interval())
    locator, formatter = axis.get_major_locator(), axis.get_major_formatter()
    # A ScalarFormatter would print a common factor above the axis, where the title is.
    if isinstance(formatter, ticker.LogFormatter | ticker.ScalarFormatter):
        axis.set_major_formatter(tick_label)
        axis.set_minor_locator(ticker.NullLocator())
    if type(locator) is ticker.LogLocator and high < 100 * low:
        few = ticker.MaxNLocator(4) if high < 8 * low else ticker.LogLocator(subs=(1, 3))
        axis.set_major_locator(few)
    elif type(locator) is ticker.AutoLocator:
        locator.set_params(nbins=np.clip(axis.get_tick_space(), 2, 6), steps=[1, 2, 5])
        if axis.get_label_text().startswith(("step", "layer")) and high >= 1:
            locator.set_params(integer=True, min_n_ticks=1)


def tick_label(value: float, _position: float | None = None) -> str:
    """Writes a number for a tick, as 0.25, 2000 or 3e-5."""
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return f"{value:.8g}"
    return np.format_float_scientific(value, 7, trim="-", exp_digits=1).replace("+", "")
