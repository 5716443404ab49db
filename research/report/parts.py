"""What figures are made of. Each part also says what goes into the figure's CSV."""

import math
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from research.report.fitting import inches
from research.report.grouping import NOT_CONVERGED, text, with_outcome
from research.report.points import record
from research.report.style import PALETTE, colours, note, shades
from research.store.runs import Run, Runs, one_arm
from research.store.thinning import MAX_POINTS, thin

# A series' name, or a function that gives a run's curve over one axis.
Measure = str | Callable[[Run], xr.DataArray | pd.Series]


def line(ax: Axes, x: ArrayLike, y: ArrayLike, **style: Any) -> Line2D:
    """Calls `ax.plot`, with a long curve thinned and a lone point made visible."""
    x, y = np.asarray(x), _finite(y)
    kept = thin(y)
    if np.isfinite(y).sum() == 1:
        style.setdefault("marker", "o")
    (drawn,) = ax.plot(x[kept], y[kept], **style)
    record(drawn, x=x, y=y)
    return drawn


def band(ax: Axes, x: ArrayLike, values: ArrayLike, **style: Any) -> Line2D:
    """Draws the median of (seed, x) values, in a band that shows their spread.

    The band spans all seeds, or the middle 80% of more than ten.
    Both are of the finite values. An infinite one is a triangle on the panel's edge.
    """
    seeds = np.atleast_2d(np.asarray(values, float))
    low, median, high = summarize(seeds)
    if len(seeds) == 1:
        drawn = line(ax, x, median, **style)
    else:
        drawn = envelope(ax, x, low, high, median, **style)
    _mark_infinite(ax, np.asarray(x), seeds, drawn)
    return drawn


def summarize(seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a band's low edge, the median and the high edge, over the first axis."""
    if not len(seeds):
        seeds = np.full((1, *seeds.shape[1:]), np.nan)
    ordered = np.sort(_finite(seeds), axis=0)  # NaN sorts last.
    last = np.maximum(np.isfinite(ordered).sum(0) - 1, 0)
    ranks = np.stack([last // 10, last // 2, (last + 1) // 2, last - last // 10])
    low, lower, upper, high = np.take_along_axis(ordered, ranks, axis=0)
    return low, lower / 2 + upper / 2, high


def _mark_infinite(ax: Axes, x: np.ndarray, values: np.ndarray, curve: Line2D) -> None:
    for infinity, edge, marker in ((np.inf, 1, "^"), (-np.inf, 0, "v")):
        if len(places := x[(values == infinity).any(0)]):
            places = places[:: math.ceil(len(places) / MAX_POINTS)]
            name = str(curve.get_label())
            (marks,) = ax.plot(
                places,
                np.full(len(places), edge),
                marker,
                color=curve.get_color(),
                markersize=4,
                label="infinite" if name.startswith("_") else f"{name}: infinite",
                transform=ax.get_xaxis_transform(),
                clip_on=False,
            )
            record(marks, x=places, y=infinity)


def envelope(
    ax: Axes, x: ArrayLike, low: ArrayLike, high: ArrayLike, middle: ArrayLike, **style: Any
) -> Line2D:
    """Draws a line at `middle`, in a shaded range."""
    low, high, middle = _finite(low), _finite(high), _finite(middle)
    kept = thin(low, high, middle)
    x = np.asarray(x)
    drawn = line(ax, x[kept], middle[kept], **style)
    ax.fill_between(x[kept], low[kept], high[kept], color=drawn.get_color(), alpha=0.18, lw=0)
    record(drawn, x=x, y=middle, low=low, high=high)
    return drawn


def bands(
    ax: Axes,
    arms: Mapping[Any, Runs],
    measure: Measure,
    *,
    colour: Mapping[Any, str] | None = None,
    **style: Any,
) -> None:
    """Draws a seed band for each arm, as in `bands(ax, runs.by("norm"), "train/loss")`.

    Labels say how many runs did not converge. Those that diverged stay out of the band: they are
    dotted, and may leave the panel.
    """

    def curve(run: Run) -> pd.Series:
        found = run.series(measure) if isinstance(measure, str) else measure(run)
        return found if isinstance(found, pd.Series) else found.to_series()

    colour = colour or colours(arms)
    diverged = [(arm, run) for arm in arms for run in arms[arm] if run.status == "diverged"]
    for arm, runs in arms.items():
        look: dict[str, Any] = {
            "color": colour[arm],
            "label": with_outcome(text(arm), runs),
            **style,
        }
        if sound := [curve(run) for run in one_arm(runs) if run.status != "diverged"]:
            drawn = band(ax, *aligned(sound), **look)
        else:
            drawn = line(ax, [], [], **look | {"linestyle": ":"})
        record(drawn, series=style.get("label", text(arm)))
    alone = not np.isfinite(ax.dataLim.y1)
    for arm, run in diverged:
        _runaway(
            ax, curve(run), colour[arm], alone, series=text(arm), diverged_seed=run.config.seed
        )


def aligned(curves: list[pd.Series]) -> tuple[pd.Index, np.ndarray]:
    """Returns every x, and (curve, x) values that are NaN where a curve has no such x."""
    table = pd.concat(curves, axis=1, sort=pd.api.types.is_numeric_dtype(curves[0].index))
    return table.index, table.to_numpy().T


def _runaway(ax: Axes, curve: pd.Series, colour: str, alone: bool, **columns: Any) -> None:
    x, y = curve.index.to_numpy(), _finite(curve)
    if curve.index.name != "step" or np.isnan(y).all():
        return
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    kept = thin(y)
    drawn = Line2D(x[kept], y[kept], color=colour, ls=":", lw=1, marker="x", markevery=[-1])
    if alone:
        ax.add_line(drawn)
        ax.autoscale_view()
    else:
        ax.add_artist(drawn)  # Leaves the limits to the runs that did not blow up.
    drawn.set_in_layout(False)
    record(drawn, x=x, y=y, **columns)


def bundle(ax: Axes, x: ArrayLike, values: ArrayLike, *, color: str = PALETTE[0]) -> None:
    """Draws the columns of (x, curve) values. Equal ones are drawn once, and the panel says so."""
    x, columns = np.asarray(x), np.asarray(values).T
    alike: dict[bytes, list[int]] = {}
    for i, column in enumerate(columns):
        alike.setdefault((column + 0.0).tobytes(), []).append(i)  # Adding 0 turns -0 into 0.
    curves = [_finite(columns[first]) for first, *_ in alike.values()]
    kept = thin(*curves)
    paths = [np.column_stack([x, curve])[kept] for curve in curves]
    tints, width = ([color], 1.3) if len(paths) == 1 else (shades(len(paths)), 0.5)
    drawn = LineCollection(paths, colors=tints, linewidths=width)
    ax.add_collection(drawn)
    ax.autoscale()
    lengths, counts = [len(path) for path in paths], [len(same) for same in alike.values()]
    xs, ys = np.concatenate(paths).T
    names = np.repeat([f"curve {same[0]}" for same in alike.values()], lengths)
    record(drawn, series=names, x=xs, y=ys, count=np.repeat(counts, lengths))

    if len(paths) == len(columns):
        remark = f"{len(columns)} distinct curves" if len(columns) > 1 else "1 curve"
    elif len(paths) == 1:
        remark = f"all {len(columns)} curves " + ("coincide" if ys.any() else "stay at 0")
    else:
        remark = f"{len(paths)} distinct of {len(columns)}; up to {max(counts)} coincide"
    ax.margins(y=0.22)  # Room for the note.
    note(ax, remark)


def ridge(
    ax: Axes,
    counts: xr.DataArray,
    low: ArrayLike,
    high: ArrayLike,
    *,
    color: str | None = None,
    rows: int = 16,
) -> None:
    """Draws (step, bin) histograms, from `low` to `high`, with the first at the back."""
    low, high = _finite(low), _finite(high)
    usable = np.flatnonzero(~np.isnan(low + high + _finite(counts).sum(1)))
    if not len(usable):
        return note(ax, "no finite values")
    picked = usable[np.unique(np.linspace(0, len(usable) - 1, rows).round().astype(int))]
    steps = counts["step"].to_numpy()[picked]
    rise = 2.5 * (np.ptp(steps) / (len(steps) - 1) if len(steps) > 1 else 1)
    hairline = (high[picked].max() - low[picked].min()) / 200
    for i, step, shade in zip(picked, steps, shades(len(steps)), strict=True):
        heights = counts.to_numpy()[i].astype(float)
        edges = np.linspace(low[i], high[i], len(heights) + 1)
        centres = (edges[1:] + edges[:-1]) / 2
        outline = step - rise * np.pad(heights / max(heights.max(), 1), 1)
        look: dict[str, Any] = {"facecolor": color or shade, "edgecolor": "white", "linewidth": 0.5}
        if high[i] - low[i] <= hairline:  # A spike has no area to fill.
            look |= {"edgecolor": color or shade, "linewidth": 1.2}
        (drawn,) = ax.fill(np.r_[low[i], centres, high[i]], outline, alpha=0.9, **look)
        record(drawn, series=f"step {step}", x=centres, y=step, value=heights, value_label="count")
    ax.set_ylim(steps[-1] + 0.1 * rise, steps[0] - 1.1 * rise)
    ax.set_yticks(np.unique(steps[np.linspace(0, len(steps) - 1, 4).round().astype(int)]))
    ax.grid(False)


def heat_map(
    ax: Axes,
    table: pd.DataFrame,
    *,
    label: str,
    fmt: str = "{:.3g}",
    missing: str = NOT_CONVERGED,
    **scale: Any,
) -> None:
    """Draws a table as coloured cells. NaN reads `missing`, and `scale` goes to `pcolormesh`."""
    values = _finite(table)
    mesh = ax.pcolormesh(values, edgecolors="white", linewidth=1, **scale)
    ax.set_facecolor("#eeeeee")
    brightness = mesh.to_rgba(values) @ (0.3, 0.6, 0.1, 0)
    for (row, column), value in np.ndenumerate(values):
        absent = np.isnan(value)
        words = textwrap.fill(missing, 9) if absent else fmt.format(value)
        dark = not absent and brightness[row, column] < 0.5
        look = {"color": "white" if dark else "black", "size": 7.5 if absent else 9}
        ax.text(column + 0.5, row + 0.5, words, look, ha="center", va="center", in_layout=False)
    rows, columns = [text(name) for name in table.index], [text(name) for name in table.columns]
    slanted = len(columns) * max(map(inches, columns)) > ax.figure.bbox.width / ax.figure.dpi - 2.3
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if slanted else {}
    ax.set_xticks(np.arange(len(columns)) + 0.5, columns, **slant)
    ax.set_yticks(np.arange(len(rows)) + 0.5, rows)
    ax.set_ylim(len(rows), 0)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    ax.figure.colorbar(mesh, ax=ax, label=label).outline.set_visible(False)
    x, y = np.tile(columns, len(rows)), np.repeat(rows, len(columns))
    record(mesh, series=label, x=x, y=y, value=values.ravel(), value_label=label)


def guide(ax: Axes, y: float, label: str | None = None) -> None:
    """Draws a dashed level to compare with, such as the loss of guessing."""
    ax.axhline(y, color="#666666", linestyle=(0, (4, 3)), linewidth=0.8, label=label, zorder=1.9)


def over_layers(values: xr.DataArray) -> xr.DataArray:
    """Numbers the layers from 1 at the input, to serve as an axis."""
    return values.assign_coords(layer=np.arange(1, values.sizes["layer"] + 1))


def _finite(values: ArrayLike) -> np.ndarray:
    floats = np.asarray(values, float)
    return np.where(np.isfinite(floats), floats, np.nan)
