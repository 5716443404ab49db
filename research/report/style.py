"""The one look of every figure: fonts, colours, panels and legends."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from research.errors import MissingRuns
from research.report.fitting import NOTE, lay_out, wrap
from research.report.fonts import families, inches
from research.report.grouping import NOT_CONVERGED, without_outcome

PAGE_WIDTH = 7.0  # Inches.
# Okabe and Ito's colour-blind safe set, with Tol's wine in place of a yellow too pale for lines.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#333333")
_FAMILIES = (
    ("relu", "sigmoid", "tanh", "leaky_relu", "elu", "maxout", "very_leaky_relu", "gelu"),
    ("batch", "none", "noisy_batch", "l1", "l2", "linf", "layer", "noise"),
    ("glorot", "zeros", "he", "orthogonal", "uniform", "scaled_orthogonal", "lsuv", "normal"),
)
_OWN_COLOUR = {name: PALETTE[i] for family in _FAMILIES for i, name in enumerate(family)}
_SUPERSCRIPT = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def paper_style() -> contextlib.AbstractContextManager[None]:
    """The report draws inside this. Use it to get the same look in a notebook."""
    return mpl.rc_context(_settings())


@functools.cache
def _settings() -> Any:
    sheet = Path(__file__).with_name("paper.mplstyle")
    return {
        **mpl.rc_params_from_file(sheet, use_default_template=False),
        "font.family": families(),
        "axes.prop_cycle": rcsetup.cycler(color=PALETTE),
    }


def colours(arms: Iterable[Any]) -> dict[Any, str]:
    """A colour for each arm. Activations, norms and initializers keep theirs in every figure."""
    names = list(arms)
    if len(names) > len(PALETTE):
        return dict(zip(names, shades(len(names)), strict=True))
    owners = {_OWN_COLOUR[name]: name for name in reversed(names) if name in _OWN_COLOUR}
    own = {name: colour for colour, name in owners.items()}
    spare = (colour for colour in PALETTE if colour not in owners)
    return {name: own.get(name) or next(spare) for name in names}


def shades(count: int) -> list[str]:
    """Dark to light, for things in order, such as layers."""
    return [to_hex(shade) for shade in mpl.colormaps["viridis"](np.linspace(0, 0.88, count))]


def small_font() -> FontProperties:
    """That of legends and tick labels."""
    return FontProperties(size=mpl.rcParams["legend.fontsize"])


def page(height: float, width: float = PAGE_WIDTH) -> Figure:
    """An empty figure, for a layout that is not a plain grid. Sizes are in inches."""
    figure = Figure((width, height), layout="constrained")
    FigureCanvasAgg(figure)
    return figure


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
    """A page-wide figure, and its axes row by row. `height` is that of a row, in inches.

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
    """One legend below all panels, with each label once. The figure grows to make room."""
    found: dict[str, dict[str, Any]] = {}
    for ax in figure.axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            found.setdefault(without_outcome(label), {}).setdefault(label, handle)
    entries, font = {}, small_font()
    for arm, handles in found.items():  # An arm may converge in one panel, and not in another.
        label = next(iter(handles)) if len(handles) == 1 else f"{arm} (some {NOT_CONVERGED})"
        entries[wrap(label, figure.get_figwidth() - 1, font)] = next(iter(handles.values()))
    if not entries:
        return
    longest = max(inches(line, font) for label in entries for line in label.split("\n"))
    fit = max(1, int(figure.get_figwidth() / (0.45 + longest)))
    rows = math.ceil(len(entries) / fit)
    lines = rows * max(label.count("\n") + 1 for label in entries) + bool(title)
    figure.set_figheight(figure.get_figheight() + 0.16 * lines)
    columns = math.ceil(len(entries) / rows)
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, title=title)


def note(ax: Axes, text: str, *, y: float = 0.97) -> None:
    """A remark inside a panel, on the left, at height `y` from 0 to 1."""
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1.5}
    remark = ax.text(0.06, y, text, transform=ax.transAxes, va="top", size=7.5, bbox=backing)
    remark.set(in_layout=False, label=NOTE)


def log_scale(*axes: Axes) -> None:
    """A logarithmic y axis for panels already drawn, unless they show nothing above 0."""
    for ax in axes:
        if ax.dataLim.y1 > 0:
            ax.set_yscale("log")


def finish(figure: Figure) -> None:
    """Tidies the ticks, fits the labels and fixes the layout."""
    for ax in figure.axes:
        for axis in (ax.xaxis, ax.yaxis):
            _tidy_ticks(axis)
    figure.align_ylabels()
    lay_out(figure)


def _tidy_ticks(axis: Axis) -> None:
    low, high = sorted(axis.get_view_interval())
    if isinstance(axis.get_major_formatter(), ticker.LogFormatter):
        # Matplotlib's own labels are mathtext, which is off; and ticks are most of drawing time.
        narrow = 0 < high < 8 * low
        plain = narrow or (low > 1e-3 and high < 1e4)
        axis.set_major_formatter("{x:g}" if plain else ticker.FuncFormatter(_power_of_ten))
        axis.set_minor_locator(ticker.NullLocator())
        if type(axis.get_major_locator()) is ticker.LogLocator and high < 100 * low:
            axis.set_major_locator(
                ticker.MaxNLocator(4) if narrow else ticker.LogLocator(subs=(1, 3))
            )
    elif type(locator := axis.get_major_locator()) is ticker.AutoLocator:
        counts = axis.get_label_text().partition(",")[0] in ("step", "layer")
        bins = 4 if axis is axis.axes.xaxis else 5
        locator.set_params(nbins=bins, integer=counts, min_n_ticks=1 if counts else 2)
        extreme = not 1e-3 < max(-low, high) < 1e6
        if extreme and type(axis.get_major_formatter()) is ticker.ScalarFormatter:
            # Matplotlib would print a common factor above the axis, where the title is.
            axis.set_major_formatter(_power_of_ten)


def _power_of_ten(value: float, _position: float | None) -> str:
    if value in (-1, 0, 1):
        return ticker.Formatter.fix_minus(f"{value:g}")
    mantissa, exponent = f"{value:.5e}".split("e")
    factor = {"1": "", "-1": "-"}.get(digits := f"{float(mantissa):g}", f"{digits}·")
    return ticker.Formatter.fix_minus(f"{factor}10{str(int(exponent)).translate(_SUPERSCRIPT)}")
