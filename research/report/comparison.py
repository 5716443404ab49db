"""The analysis that any runs get: arms side by side, in everything that they stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from research.report.grouping import arms, differences, split, summary_table, with_outcome
from research.report.parts import bands, over_layers, ridge
from research.report.study import Study
from research.report.style import (
    PAGE_WIDTH,
    PALETTE,
    colours,
    legend,
    log_scale,
    note,
    panels,
    wrap,
)
from research.store.runs import Run, Runs

Arms = Mapping[str, Runs]
CURVES = {
    "train/loss": "training loss",
    "test/loss": "test loss",
    "train/accuracy": "training accuracy",
    "test/accuracy": "test accuracy",
}
TITLES = {
    "curves": "Loss and accuracy",
    "drift": "Gradient drift",
    "step_sweep": "Steps along the gradient",
    "layer_stats": "Gradients, weights and updates",
    "activations": "Inputs of the non-linearities",
    "norm_gradient": "Gradient at the norm's input",
    "sharpness": "Sharpness",
}
QUANTITIES = {
    "drift/l2": "l2 distance",
    "activations/dead": "share dead",
    "activations/saturated": "share saturated",
    "sharpness/value": "top eigenvalue",
}
HISTOGRAM = "activations/histogram"
# These place other series on their axes, or repeat them for single units.
SUPPORTING = (
    "layer_stats/units",
    "step_sweep/step_size",
    "sharpness/converged",
    "activations/low",
    "activations/high",
    "activations/unit_",
    "activations/next_unit_",
)
AXIS_LABELS = {"layer": "layer, from the input", "size": "step size / learning rate"}


@dataclass(frozen=True)
class View:
    """One panel: a series along one of its axes, averaged over the others."""

    series: str
    axis: str
    quantity: str
    averaged: str = ""

    def __call__(self, run: Run) -> xr.DataArray:
        values = run.series(self.series).astype(float)
        curve = values.where(np.isfinite(values)).mean(set(values.dims) - {self.axis})
        return over_layers(curve) if self.axis == "layer" else curve


def comparison(runs: Runs) -> Study:
    every = arms(runs)
    question = "How do the arms differ?" if len(every) > 1 else "How did training go?"
    study = Study("Comparison", question)
    study.table(
        "Arms",
        name="arms",
        caption="Final values, as mean ± standard deviation over the seeds that finished. With "
        "minibatches, training values are means over the last 5% of steps.",
    )(summary_table)
    if len(every) > 1:
        _add(study, "final", "Final values", partial(final_values, every))

    pages = _pages(runs)
    for number, page in enumerate(pages, 1):
        shown = {label: arm for label, arm in every.items() if arm[0] in page}
        drawings = [
            (name, TITLES.get(name, name), partial(draw, shown, views))
            for name, views in _views(page).items()
        ]
        if histograms := _having(shown, HISTOGRAM):
            drawings.append(("histograms", "Activation histograms", partial(ridges, histograms)))
        for name, title, drawing in drawings:
            if len(pages) > 1:
                name, title = f"{name}_{number}", f"{title} ({number} of {len(pages)})"
            _add(study, name, title, drawing)
    return study


def _add(study: Study, name: str, title: str, drawing: partial[Figure]) -> None:
    study.figure(title, name=name, caption=drawing.func.__doc__ or "")(lambda _: drawing())


def final_values(every: Arms) -> Figure:
    """One dot for each seed that finished."""
    names = [name for name in ("train/loss", "test/accuracy") if _having(every, name)]
    names = names or ["train/loss"]
    labels = [wrap(with_outcome(label, arm), 56) for label, arm in every.items()]
    height = 0.6 + len(every) * (0.08 + 0.12 * max(label.count("\n") + 1 for label in labels))
    figure, axes = panels(len(names), height=height, sharey=True)
    figure.set_figwidth(PAGE_WIDTH)
    for ax, name in zip(axes, names, strict=True):
        for row, (label, arm) in enumerate(every.items()):
            ended = [run for run in arm if run.status == "finished" and name in run.series_names]
            values = [run.final(name) for run in ended]
            ax.plot(values, [row] * len(values), "o", color=PALETTE[0], alpha=0.6, label=label)
        ax.set_xlabel(f"final {CURVES[name]}")
        if name == "train/loss" and 0 < 30 * ax.dataLim.x0 < ax.dataLim.x1:
            ax.set_xscale("log")
        ax.margins(x=0.08)
    axes[0].set_yticks(range(len(every)), labels)
    axes[0].set_ylim(len(every) - 0.5, -0.5)
    return figure


def draw(shown: Arms, views: list[View]) -> Figure:
    """Each line is an arm's median over seeds, in a band that shows their spread."""
    columns = 3 if len(views) % 2 else 2
    figure, axes = panels([view.averaged for view in views], columns=columns, height=1.8)
    for ax, view in zip(axes, views, strict=True):
        look = {"linewidth": 0.9} if view.axis == "step" else {"marker": "o", "markersize": 2.5}
        bands(ax, _having(shown, view.series), view, colour=colours(shown), **look)
        ax.set(xlabel=AXIS_LABELS.get(view.axis, view.axis), ylabel=view.quantity)
        _choose_scales(ax, view)
        if _has_gaps(shown, view.series):
            note(ax, "undefined (NaN) values are left out")
    legend(figure)
    return figure


def ridges(shown: Arms) -> Figure:
    """The input of the last hidden non-linearity through training, for each arm's first seed."""
    titles = [with_outcome(label, arm[:1]) for label, arm in shown.items()]
    figure, axes = panels(titles, columns=3, x="pre-activation", y="step")
    for ax, (run, *_) in zip(axes, shown.values(), strict=True):
        layer = run.layers[max(len(run.layers) - 2, 0)]
        parts = ("histogram", "low", "high")
        counts, low, high = (run.series(f"activations/{part}").sel(layer=layer) for part in parts)
        ridge(ax, counts, low, high)
    return figure


def _choose_scales(ax: Axes, view: View) -> None:
    low, high = ax.dataLim.intervaly
    if 0 < 30 * low < high and not view.series.endswith("accuracy"):
        log_scale(ax)
    if view.axis == "size":
        ax.set_xscale("log")


def _has_gaps(shown: Arms, name: str) -> bool:
    """Such as the cosine of a gradient that is exactly 0. Series by unit are padded with NaN."""
    sound = (
        run for arm in _having(shown, name).values() for run in arm if run.status != "diverged"
    )
    series = (run.series(name) for run in sound)
    return any("unit" not in values.dims and np.isnan(values.values).any() for values in series)


def _having(every: Arms, series: str) -> Arms:
    found = {k: Runs(run for run in arm if series in run.series_names) for k, arm in every.items()}
    return {label: arm for label, arm in found.items() if arm}


def _views(runs: Runs) -> dict[str, list[View]]:
    """The panels of each figure: one of the learning curves, and one for each probe."""
    stored = {name: run for run in runs for name in run.series_names}
    figures = {"curves": [View(name, "step", CURVES[name]) for name in CURVES if name in stored]}
    for name, run in sorted(stored.items(), key=lambda item: -item[1].series(item[0]).ndim):
        if name in CURVES or name.startswith(SUPPORTING):
            continue
        _, *others = map(str, run.series(name).dims)
        if len(others) > 1 and set(others) != {"layer", "unit"}:
            continue  # A histogram or a surface, which no curve can stand for.
        probe, _, key = name.partition("/")
        quantity = QUANTITIES.get(name, key.replace("_", " "))
        views = figures.setdefault(probe, [])
        views.append(View(name, "step", quantity, f"mean over {others[0]}s" if others else ""))
        views += [View(name, axis, quantity, "mean over steps") for axis in others[:1]]
    return {name: views for name, views in figures.items() if views}


def _pages(runs: Runs) -> list[Runs]:
    """No more arms in a figure than there are colours, with related arms kept together."""
    if len(arms(runs)) <= len(PALETTE):
        return [runs]
    pages: list[Runs] = []
    for _, group in split(runs, differences(runs)[:1]):
        for page in _pages(group):
            if pages and len(arms(joined := Runs([*pages[-1], *page]))) <= len(PALETTE):
                pages[-1] = joined
            else:
                pages.append(page)
    return pages
