"""The figures that both BatchNorm studies draw, in the paper's layouts.

Where a study adds a function as it is, the docstring is the caption.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from research.report.grouping import with_outcome
from research.report.parts import guide, over_layers
from research.report.points import record
from research.report.style import legend, log_scale, note, page, panels
from research.store.runs import Runs

from . import draw, measures
from .arms import (
    NAMES,
    PAIR,
    arm,
    beside_lp,
    first_seed,
    pairs_at,
    present,
    rates_from_main,
)

MAX_DOTS = 1500
DRIFT_CAPTION = (
    "How a layer's gradient changes when only the layers before it take their update. With no "
    "drift, the L2 difference is 0 and the cosine 1. Where a gradient is exactly zero the cosine "
    "is NaN, and the panel counts those."
)
PREDICTIVENESS_CAPTION = (
    "How far the gradient changes along its own direction: one line a probe, in the first seed."
)


def drift(runs: Runs, layers: list[str]) -> Figure:
    """Figure 3: for each rate, training beside each layer's L2 difference over its cosine."""
    pairs = pairs_at(runs, rates_from_main(runs))
    figure = page(2.4 * len(pairs))
    grid = figure.add_gridspec(2 * len(pairs), 1 + len(layers))
    for top, (rate, arms) in zip(range(0, grid.nrows, 2), pairs.items(), strict=True):
        progress = figure.add_subplot(grid[top : top + 2, 0], title=f"rate {rate:g}")
        draw.training(progress, arms)
        for column, layer in enumerate(layers, 1):
            difference = figure.add_subplot(grid[top, column], title=draw.layer_title(layer))
            cosine = figure.add_subplot(grid[top + 1, column], sharex=difference, xlabel="step")
            draw.drift(difference, cosine, arms, layer)
            difference.tick_params(labelbottom=False)
            difference.set_ylabel("L2 difference")
            cosine.set_ylabel("cosine")
    legend(figure)
    return figure


def landscape(runs: Runs) -> Figure:
    """At each probe, steps of several sizes are tried along the gradient. Shaded: the range of (a)
    the loss and (b) the gradient's change, in the first seed. (c) The largest change per distance
    moved."""
    arms = present(runs, PAIR)
    titles = ["(a) loss landscape", "(b) gradient predictiveness", "(c) effective β"]
    figure, (loss, change, beta) = panels(titles, height=2.0)
    draw.sweep_range(loss, arms, "loss", "loss")
    draw.sweep_range(change, arms, "gradient_change", "gradient change")
    draw.beta(beta, arms)
    legend(figure)
    return figure


def lp_training(runs: Runs) -> Figure:
    """The Lp norms subtract the batch mean, and divide by a p-norm taken before centring."""
    figure, (ax,) = panels()
    draw.training(ax, beside_lp(runs))
    legend(figure)
    return figure


def lp_landscape(runs: Runs) -> Figure:
    """Figures 12 and 13."""
    arms = beside_lp(runs)
    titles = ["(a) training", "(c) gradient predictiveness", "(b) loss landscape"]
    figure, (progress, change, loss, beta) = panels([*titles, "(d) effective β"], columns=2)
    draw.training(progress, arms)
    draw.sweep_range(loss, arms, "loss", "loss")
    draw.sweep_range(change, arms, "gradient_change", "gradient change")
    draw.beta(beta, arms)
    legend(figure)
    return figure


def predictiveness(runs: Runs, *, log: bool) -> Figure:
    """Figure 11: a line for each probe, coloured by its step."""
    chosen = {norm: first_seed(seeds) for norm, seeds in present(runs, PAIR).items()}
    titles = [with_outcome(NAMES[norm], Runs([run])) for norm, run in chosen.items()]
    figure, axes = panels(titles, x="step size", y="gradient change", sharex=True, sharey=True)
    when = Normalize(0, runs[0].config.train.steps)
    for ax, run in zip(axes, chosen.values(), strict=True):
        change = run.series("step_sweep/gradient_change").sortby("size")
        x, y = run.series("step_sweep/step_size").sortby("size").values, change.values
        y = np.where(np.isfinite(y), y, np.nan)
        if overflows := int(np.isnan(y).any(1).sum()):
            note(ax, f"probes that overflow: {overflows}")
        steps = change["step"].values
        lines = LineCollection(list(np.stack([x, y], -1)), array=steps, norm=when, linewidths=0.7)
        ax.add_collection(lines)
        ax.autoscale()
        names = np.repeat([f"step {step}" for step in steps], x.shape[1])
        record(lines, series=names, x=x.ravel(), y=y.ravel())
        if log and ax.dataLim.y1 > 0:
            ax.set(xscale="log", yscale="log")
    figure.colorbar(lines, ax=axes, label="training step").outline.set_visible(False)
    return figure


def edge_of_stability(runs: Runs) -> Figure:
    """Gradient descent is stable only below a curvature of 2 / rate. If β sits there in both nets,
    the rate sets it, and not the norm. Left: all sizes. Right: those up to the step taken."""
    pairs = pairs_at(runs, rates_from_main(runs))
    spans = {"all sizes": measures.beta, "sizes up to the rate": measures.beta_within_step}
    shown = [(rate, span) for rate in pairs for span in spans]
    titles = [f"rate {rate:g}, {span}" for rate, span in shown]
    figure, axes = panels(titles, columns=2, height=1.7, sharex=True, sharey="row")
    for ax, (rate, span) in zip(axes, shown, strict=True):
        if rate:
            guide(ax, 2 / rate, "2 / rate")
        draw.beta(ax, pairs[rate], spans[span])
        ax.label_outer()
    legend(figure)
    return figure


def identity(runs: Runs) -> Figure:
    """The two sides of Theorem 4.1 against each other, and their gap by layer."""
    seeds = arm(runs, "batch")
    figure, (sides, gaps) = panels(["the two sides", "their relative gap"])
    run = first_seed(seeds)
    x, y = (run.series(f"norm_gradient/{side}").values for side in ("predicted", "measured"))
    shown = (x > 0) & (y > 0) & np.isfinite(x + y)
    if shown.any():
        every = -(-int(shown.sum()) // MAX_DOTS)
        x, y = x[shown][::every], y[shown][::every]
        sides.plot(x, y, ".", color=draw.COLOUR["batch"], markersize=3, label="_units")
        ends = [x.min(), x.max()]
        sides.plot(ends, ends, color="black", linewidth=0.6, label="equality")
        sides.set(xscale="log", yscale="log")
    else:
        note(sides, "no positive, finite values")
    sides.set(xlabel="predicted ‖d‖²", ylabel="measured ‖d‖²")
    draw.curves(
        gaps,
        {"batch": seeds},
        lambda run: over_layers(measures.identity_error(run).max(["step", "unit"]))[:-1],
        marker="o",
    )
    guide(gaps, measures.IDENTITY_ERROR, "threshold")
    gaps.set(xlabel="layer", ylabel="largest gap")
    gaps.locator_params(axis="x", integer=True)
    log_scale(gaps)
    legend(figure)
    return figure


def movement_by_depth(runs: Runs, norms: Sequence[str]) -> Figure:
    """How far each layer's units move, since step 0 and in one step."""
    arms = present(runs, norms)
    figure, (total, single) = panels(["since step 0", "in one step"], x="layer", y="movement")
    draw.curves(total, arms, lambda run: over_layers(measures.movement(run)), marker="o")
    draw.curves(
        single, arms, lambda run: over_layers(measures.movement(run, since_start=False)), marker="o"
    )
    for ax in (total, single):
        ax.locator_params(axis="x", integer=True)
    log_scale(total, single)
    legend(figure)
    return figure
