"""The figures of the generic comparison."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from research.report.fitting import inches, wrap
from research.report.grouping import final_values, with_outcome
from research.report.parts import band, bands, ridge, summarize
from research.report.points import record, series_name
from research.report.style import PAGE_WIDTH, PALETTE, colours, legend, log_scale, note, panels
from research.report.views import View, curve_name, headline_series
from research.store.runs import Run, Runs

Arms = Mapping[str, Runs]
AXIS_LABELS = {"layer": "layer, from the input", "size": "step size / learning rate"}
LOG_RATIO = 30  # Positive values that span more than this factor get a logarithmic scale.
MAX_NAMES, MAX_COLUMNS = 30, 100  # The layers that a map names, and the steps that it draws.


def every_run(shown: Arms) -> Runs:
    """Returns the runs of all these arms."""
    return Runs(run for arm in shown.values() for run in arm)


def those(shown: Arms, wanted: Callable[[Run], bool]) -> Arms:
    """Returns the wanted runs of each arm that has any."""
    return {label: kept for label, arm in shown.items() if (kept := Runs(filter(wanted, arm)))}


def dots(shown: Arms) -> Figure:
    """Draws each run's final values, in one row for each arm."""
    names = headline_series(every_run(shown))
    labels = [wrap(with_outcome(label, arm), 3) for label, arm in shown.items()]
    height = 0.6 + len(shown) * (0.06 + 0.15 * max(label.count("\n") + 1 for label in labels))
    figure, axes = panels(len(names), height=height, sharey=True)
    figure.set_figwidth(PAGE_WIDTH)
    for ax, name in zip(axes, names, strict=True):
        for row, (label, arm) in enumerate(shown.items()):
            values = final_values(arm, name)
            (drawn,) = ax.plot(values, [row] * len(values), "o", color=PALETTE[0], alpha=0.6)
            record(drawn, series=label, y_label="arm")
        ax.set_xlabel(f"final {curve_name(name)}")
        if _is_wide(name, *ax.dataLim.intervalx):
            ax.set_xscale("log")
        ax.margins(x=0.08)
    axes[0].set_yticks(range(len(shown)), labels)
    axes[0].set_ylim(len(shown) - 0.5, -0.5)
    return figure


def against(shown: Arms, path: str) -> Figure:
    """Draws the final values against the field at `path`, with one curve for each of `shown`."""
    names = headline_series(every_run(shown))
    figure, axes = panels(len(names), x=path.rpartition(".")[2], height=2.4)
    for ax, name in zip(axes, names, strict=True):
        for label, colour in colours(shown).items():
            finals = {
                x: pd.Series(final_values(runs, name) + _blown_up(runs, name), dtype=float)
                for x, runs in sorted(shown[label].by(path).items())
            }
            band(ax, list(finals), pd.DataFrame(finals), color=colour, label=label, marker="o")
        ax.set_ylabel(f"final {curve_name(name)}")
        if _is_wide(name, *ax.dataLim.intervaly):
            log_scale(ax)
        swept = sorted(every_run(shown).by(path))
        if 0 < 8 * swept[0] <= swept[-1]:
            ax.set_xscale("log")
        if len(swept) <= 6:
            ax.set_xticks(swept)
        ax.update_datalim([(x, 1) for x in swept], updatey=False)  # Even where all runs diverged.
        ax.margins(x=0.05)
    if len(shown) > 1:
        legend(figure)
    return figure


def _blown_up(runs: Runs, name: str) -> list[float]:
    """A run that diverged has an infinite loss, and no other final value."""
    return [math.inf for run in runs if run.status == "diverged" and name == "train/loss"]


def curves(shown: Arms, group: list[View]) -> Figure:
    """Draws one panel for each view, with one seed band for each arm."""
    columns = 3 if len(group) % 2 else 2
    figure, axes = panels([view.title for view in group], columns=columns, height=1.8)
    for ax, view in zip(axes, group, strict=True):
        _panel(ax, shown, view)
    legend(figure)
    return figure


def _panel(ax: Axes, shown: Arms, view: View) -> None:
    having = those(shown, view.applies_to)
    dots = {} if view.axis == "step" else {"marker": "."}  # They show a value between two gaps.
    bands(ax, having, view, colour=colours(shown), linewidth=0.9, **dots)
    ax.set(xlabel=AXIS_LABELS.get(view.axis, view.axis), ylabel=view.quantity)
    for curve in ax.lines if view.axis == "layer" else ():
        if len(np.asarray(curve.get_xdata())) and (arm := having.get(series_name(curve))):
            record(curve, name=arm[0].layers)
    if _is_wide(view.series, *ax.dataLim.intervaly):
        log_scale(ax)
    if view.axis == "size":
        ax.set_xscale("log")
    if kinds := _left_out(every_run(having), view):
        ax.margins(y=0.2)  # Room for the note.
        note(ax, f"{' and '.join(kinds)} values are left out")


def _left_out(runs: Runs, view: View) -> list[str]:
    """Such as the cosine of a gradient that is exactly 0, or a trial step that overflowed."""
    sound = [run.arrays(view.series)[1] for run in runs if run.status != "diverged"]
    tests = {"NaN": np.isnan, "infinite": np.isinf}
    if "unit" in view.axes:
        del tests["NaN"]  # Units are padded with it.
    return [kind for kind, test in tests.items() if any(test(values).any() for values in sound)]


def maps(shown: Arms, view: View) -> Figure:
    """Draws a per-layer series as one layer-by-step map for each arm, all on one colour scale."""
    tables = {label: _by_layer_and_step(arm, view) for label, arm in shown.items()}
    layers = [tuple(table.index) for table in tables.values()]
    same_layers = len(set(layers)) == 1
    figure, axes = panels(
        [with_outcome(label, arm) for label, arm in shown.items()],
        columns=(2 if len(shown) in (2, 4) else 3) if same_layers else 1,
        x="step",
        height=0.8 + 0.15 * np.clip(max(map(len, layers)), 5, MAX_NAMES),
        sharex=True,
        sharey=same_layers,
    )
    figure.set_figwidth(PAGE_WIDTH)
    # A run that blew up would leave all the others in one colour.
    sound = those(shown, lambda run: run.status != "diverged") or shown
    scale = _colour_scale(np.concatenate([tables[label].to_numpy().ravel() for label in sound]))
    for ax, (label, table) in zip(axes, tables.items(), strict=True):
        steps, rows = table.columns.to_numpy(), np.arange(1, len(table) + 1)
        edges = np.r_[steps[0] - 0.5, (steps[1:] + steps[:-1]) / 2, steps[-1] + 0.5]
        mesh = ax.pcolormesh(edges, np.r_[rows - 0.5, len(rows) + 0.5], table, norm=scale)
        mesh.set_rasterized(True)
        x, y = (grid.ravel() for grid in np.meshgrid(steps, rows))
        cells = {"name": table.index[y - 1], "value": table.to_numpy().ravel()}
        record(mesh, series=label, x=x, y=y, y_label="layer", value_label=view.quantity, **cells)
        named = rows[:: math.ceil(len(rows) / MAX_NAMES)]
        ax.set_yticks(named, [_shortened(table.index[row - 1]) for row in named])
        ax.set(ylim=(len(rows) + 0.5, 0.5), facecolor="#dddddd")
        ax.grid(False)
    figure.colorbar(
        mesh, ax=axes, label=wrap(view.quantity, 1.4), aspect=6 * figure.get_figheight()
    )
    return figure


def _by_layer_and_step(arm: Runs, view: View) -> pd.DataFrame:
    """Runs that diverged count only in an arm that has no other."""
    runs = [run for run in arm if run.status != "diverged"] or arm
    seeds = [view.mean(run, keep=("step", "layer")) for run in runs]
    steps = np.unique(np.concatenate([own for own, _ in seeds]))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, MAX_COLUMNS).round().astype(int))]
    stacked = [pd.DataFrame(values, own).reindex(steps).to_numpy() for own, values in seeds]
    _, median, _ = summarize(np.stack(stacked))
    return pd.DataFrame(median.T, arm[0].layers, steps)


def _colour_scale(values: np.ndarray) -> colors.Normalize:
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
    return (colors.LogNorm if _is_wide("", low, high) else colors.Normalize)(low, high)


def _shortened(layer: str, room: float = 2.2) -> str:
    """A row has one line, so a long name loses its middle."""
    if (width := inches(layer)) <= room:
        return layer
    half = int(len(layer) * room / width / 2) - 1
    return f"{layer[:half]}…{layer[-half:]}"


def ridges(shown: Arms) -> Figure:
    """Draws the last hidden layer's histograms through time, in each arm's first seed."""
    titles = [with_outcome(label, arm[:1]) for label, arm in shown.items()]
    figure, axes = panels(titles, columns=3, y="step")
    for ax, (run, *_) in zip(axes, shown.values(), strict=True):
        parts = ("histogram", "low", "high")
        counts, low, high = (run.series(f"activations/{part}") for part in parts)
        measured = np.flatnonzero(np.isfinite(low.values).any(0))
        layer = max(measured[measured < len(run.layers) - 1], default=len(run.layers) - 1)
        ridge(ax, counts[:, layer], low[:, layer], high[:, layer])
        ax.set_xlabel(f"pre-activation after {run.layers[layer]}")
    return figure


def _is_wide(series: str, low: float, high: float) -> bool:
    return 0 < low < high / LOG_RATIO and not series.endswith("accuracy")
