"""The analysis that any runs get: arms side by side, in everything that they stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from research.report.fitting import inches, wrap
from research.report.grouping import arms, final_values, scalars, summary_table, with_outcome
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
MAX_PANELS, MAX_ROWS, MAX_NAMES = 12, 64, 15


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
    for prefix, group in views(_runs(shown)).items():
        for lot in _lots(group, MAX_PANELS):
            yield _figure(prefix or "series", TITLES.get(prefix, prefix), draw, shown, lot)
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
        _panel(figure, ax, shown, view)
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


def _panel(figure: Figure, ax: Axes, shown: Arms, view: View) -> None:
    having = _those(shown, view.applies_to)
    dots = {} if view.axis == "step" else {"marker": "."}  # They show a value between two gaps.
    bands(ax, having, view, colour=colours(shown), linewidth=0.9, **dots)
    ax.set(xlabel=AXIS_LABELS.get(view.axis, view.axis), ylabel=view.quantity)
    if view.axis == "layer":
        for curve in ax.lines:
            if arm := having.get(series_name(curve)):
                record(curve, name=arm[0].layers)
        layers, *others = {tuple(run.layers) for run in _runs(having)}
        if not others:
            places = range(1, len(layers) + 1, -(-len(layers) // MAX_NAMES))
            names = [wrap(f"{place}  {layers[place - 1]}", 1.6) for place in places]
            ax.set_xticks(places, names, rotation=90)
            figure.set_figheight(figure.get_figheight() + max(map(inches, names)))
    low, high = ax.dataLim.intervaly
    if 0 < 30 * low < high and not view.series.endswith("accuracy"):
        log_scale(ax)
    if view.axis == "size":
        ax.set_xscale("log")
    if kinds := _left_out(_runs(having), view):
        ax.margins(y=0.2)  # Room for the note.
        note(ax, f"{' and '.join(kinds)} values are left out")


def _left_out(runs: Runs, view: View) -> list[str]:
    """Such as the cosine of a gradient that is exactly 0, or a trial step that overflowed."""
    sound = [run.series(view.series).values for run in runs if run.status != "diverged"]
    # Units are padded with NaN.
    tests = (
        {"infinite": np.isinf} if "unit" in view.axes else {"NaN": np.isnan, "infinite": np.isinf}
    )
    return [kind for kind, test in tests.items() if any(test(values).any() for values in sound)]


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
