"""The analysis that any runs get: arms side by side, in everything that they stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from research.report.fitting import inches, wrap
from research.report.grouping import (
    arms,
    final_values,
    scalars,
    summary_table,
    with_outcome,
)
from research.report.parts import bands, ridge
from research.report.points import record, series_name
from research.report.study import Exhibit, Study
from research.report.style import PAGE_WIDTH, PALETTE, colours, legend, log_scale, note, panels
from research.report.views import HISTOGRAM, View, curve_name, views
from research.store.runs import Run, Runs

T = TypeVar("T")
Arms = Mapping[str, Runs]
TITLES = {
    "curves": "Learning curves",
    "drift": "Gradient drift",
    "step_sweep": "Steps along the gradient",
    "layer_stats": "Gradients, weights and updates",
    "activations": "Outputs of the layers",
    "norm_gradient": "Gradient at the norm's input",
    "sharpness": "Sharpness",
    "": "Other series",
}
AXIS_LABELS = {"layer": "layer, from the input", "size": "step size / learning rate"}
HELD_OUT = ("val/", "valid/", "validation/", "eval/", "test/")
MAX_PANELS, MAX_ROWS, MAX_NAMES = 12, 64, 60


def comparison(runs: Runs) -> Study:
    """Returns the study of runs that have none of their own."""
    every = arms(runs)
    question = "How do the arms differ?" if len(every) > 1 else "How did training go?"
    study = Study("Comparison", question)
    study.table(
        "Arms",
        name="arms",
        caption="Final values, as mean ± standard deviation over the seeds that finished. With "
        "minibatches, training values are means over the last 5% of steps.",
    )(summary_table)
    for lot in _lots(list(every.items()), MAX_ROWS) if len(every) > 1 else ():
        study.figures.append(_figure("final", "Final values", final_dots, dict(lot)))
    for lot in _lots(list(every.items()), len(PALETTE)):  # No more arms than there are colours.
        study.figures += _figures(dict(lot))
    return study


def _figure(name: str, title: str, draw: Callable[..., Figure], *args: Any) -> Exhibit[Figure]:
    return Exhibit(name, title, draw.__doc__ or "", lambda runs: draw(*args))


def _figures(shown: Arms) -> Iterator[Exhibit[Figure]]:
    runs = _runs(shown)
    same_layers = all(run.layers == runs[0].layers for run in runs)
    for prefix, group in views(runs).items():
        name, title = prefix or "series", TITLES.get(prefix, prefix)
        by_name = [view for view in group if same_layers and view.axis == "layer"]
        for lot in _lots([view for view in group if view not in by_name], MAX_PANELS):
            yield _figure(name, title, draw, shown, lot)
        for lot in _lots(by_name, MAX_PANELS // 2):
            yield _figure(f"{name}_by_layer", f"{title}, by layer", draw_by_layer, shown, lot)
    if histograms := _those(shown, lambda run: HISTOGRAM in run.series_names):
        yield _figure("histograms", "Activation histograms", ridges, histograms)


def final_dots(every: Arms) -> Figure:
    """One dot for each seed that finished."""
    names = _results(_runs(every))
    labels = [wrap(with_outcome(label, arm), 3) for label, arm in every.items()]
    height = 0.6 + len(every) * (0.08 + 0.12 * max(label.count("\n") + 1 for label in labels))
    figure, axes = panels(len(names), height=height, sharey=True)
    figure.set_figwidth(PAGE_WIDTH)
    for ax, name in zip(axes, names, strict=True):
        for row, (label, arm) in enumerate(every.items()):
            values = final_values(arm, name)
            ax.plot(values, [row] * len(values), "o", color=PALETTE[0], alpha=0.6, label=label)
        ax.set_xlabel(f"final {curve_name(name)}")
        if not name.endswith("accuracy") and 0 < 30 * ax.dataLim.x0 < ax.dataLim.x1:
            ax.set_xscale("log")
        ax.margins(x=0.08)
    axes[0].set_yticks(range(len(every)), labels)
    axes[0].set_ylim(len(every) - 0.5, -0.5)
    return figure


def draw(shown: Arms, group: list[View]) -> Figure:
    """Each line is an arm's median over seeds, in a band that shows their spread."""
    columns = 3 if len(group) % 2 else 2
    figure, axes = panels([view.title for view in group], columns=columns, height=1.8)
    for ax, view in zip(axes, group, strict=True):
        _panel(ax, shown, view)
    legend(figure)
    return figure


def draw_by_layer(shown: Arms, group: list[View]) -> Figure:
    """Means over steps, with the layers in call order. The CSV names those that the axis skips."""
    layers = enumerate(_runs(shown)[0].layers, 1)
    names = [wrap(f"{number}  {layer}", 2.2, 8) for number, layer in layers]
    longest = inches("\n".join(names), 8)
    upright = len(names) * (longest + 0.1) > PAGE_WIDTH - 2
    figure, axes = panels(len(group), columns=1, sharex=True)
    figure.set_size_inches(PAGE_WIDTH, 1.3 * len(group) + 0.4 + (longest if upright else 0))
    for ax, view in zip(axes, group, strict=True):
        _panel(ax, shown, view)
        ax.set_xlabel("")
    places = range(1, len(names) + 1)
    stride = -(-len(names) // MAX_NAMES)  # More never fit, and each tick takes time.
    axes[-1].set_xticks(places[::stride], names[::stride])
    axes[-1].set_xlim(0.5, len(names) + 0.5)
    axes[-1].tick_params("x", labelrotation=90 if upright else 0, labelsize=8)
    legend(figure)
    return figure


def ridges(shown: Arms) -> Figure:
    """The last hidden layer's output, before any non-linearity, in each arm's first seed."""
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


def _panel(ax: Axes, shown: Arms, view: View) -> None:
    having = _those(shown, view.applies_to)
    dots = {} if view.axis == "step" else {"marker": "."}  # They show a value between two gaps.
    bands(ax, having, view, colour=colours(shown), linewidth=0.9, **dots)
    if view.axis == "layer":
        for curve in ax.lines:
            if arm := having.get(series_name(curve)):
                record(curve, name=arm[0].layers)
    ax.set(xlabel=AXIS_LABELS.get(view.axis, view.axis), ylabel=view.quantity)
    low, high = ax.dataLim.intervaly
    if 0 < 30 * low < high and not view.series.endswith("accuracy"):
        log_scale(ax)
    if view.axis == "size":
        ax.set_xscale("log")
    if kinds := sorted({kind for run in _runs(having) for kind in _left_out(run, view)}):
        ax.margins(y=0.2)  # Room for the note.
        note(ax, f"{' and '.join(kinds)} values are left out")


def _left_out(run: Run, view: View) -> Iterator[str]:
    """Such as the cosine of a gradient that is exactly 0, or a trial step that overflowed."""
    if run.status != "diverged":
        values = run.series(view.series).values
        if "unit" not in view.axes and np.isnan(values).any():  # Units are padded with NaN.
            yield "NaN"
        if np.isinf(values).any():
            yield "infinite"


def _results(runs: Runs) -> list[str]:
    """The series that best say how the runs ended: the loss, and one on held-out data."""
    names = scalars(runs)
    held_out = [name for name in names if name.startswith(HELD_OUT)]
    best = sorted(held_out, key=lambda name: name.endswith("/loss"))[:1]
    return ["train/loss", *best] if "train/loss" in names else best or names[:1]


def _runs(every: Arms) -> Runs:
    return Runs(run for arm in every.values() for run in arm)


def _those(every: Arms, wanted: Callable[[Run], bool]) -> Arms:
    return {label: kept for label, arm in every.items() if (kept := Runs(filter(wanted, arm)))}


def _lots(items: Sequence[T], most: int) -> list[list[T]]:
    return [list(items[start : start + most]) for start in range(0, len(items), most)]
