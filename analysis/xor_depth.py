"""Sigmoid against ReLU in a deep net, on the four points of XOR."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from research.errors import MissingRuns
from research.models.activations import ACTIVATIONS
from research.report import (
    CHANCE_MARGIN,
    Estimate,
    Evidence,
    Fair,
    Headline,
    Run,
    Runs,
    Study,
    all_of,
    arms,
    at_least,
    bands,
    below,
    between,
    colours,
    guide,
    heat_map,
    legend,
    line,
    log_scale,
    note,
    one_arm,
    over_layers,
    panels,
    per_seed,
    quantile_interval,
    shades,
    with_outcome,
)

study = Study(
    title="XOR and depth",
    question="Why does a deep sigmoid net fail on XOR, when the same net with ReLU does not?",
    axes=("tag", "model.activation", "model.hidden", "model.init"),
    source="Sung Kim's deep learning course, lecture 10-1",
    notes="A run solves XOR if it ends with all four points right and a loss more than 2% below "
    "ln 2. Training is full-batch, so a seed decides only the initial weights.",
    headlines=(
        Headline(
            "sigmoid_gradient_vanishes",
            holds="the deep sigmoid net's gradient fades on its way back to the input",
            fails="the deep sigmoid net's gradient does not fade steadily toward the input",
            numbers="a factor of {estimate} with each layer",
        ),
        Headline(
            "deep_sigmoid_stays_at_chance",
            holds="that net does no better than guessing",
            fails="that net does not stay at guessing",
            numbers="it stays there in {passing} of {seeds} seeds",
        ),
        Headline(
            "deep_relu_solves_xor",
            holds="the same net with ReLU usually solves XOR",
            fails="the same net with ReLU usually does not solve XOR",
            numbers="solved in {passing} of {seeds} seeds",
        ),
    ),
    trust={
        "quick": "The net, the rate and the seeds are those of the full experiment. Training is a "
        "twentieth as long, so a net that is only slow counts as not solving XOR.",
        **dict.fromkeys(("small", "paper"), "This is the full experiment."),
    },
    terms={
        "XOR": "The task of telling whether two input bits differ. No straight line solves it.",
        "gradient norm": "The length of the loss's gradient with respect to one layer's weights.",
        "full-batch": "Every step uses all the examples, so training has no randomness.",
    },
    links={"Sung Kim's deep learning course": "https://hunkim.github.io/ml/"},
)

DEEP = 10  # Hidden layers.
SAME_NET = Fair("quick", "The net is the lecture's, and most ReLU nets solve XOR in this time.")


def depth(run: Run) -> int:
    """The number of hidden layers."""
    return len(run.config.model.hidden)


def deep(runs: Runs, activation: str) -> Runs:
    """The seeds of the deep net with this activation."""
    arm = runs.where(tag="deep", activation=activation)
    if min(map(depth, arm)) < DEEP:
        raise MissingRuns(f"This needs nets of at least {DEEP} hidden layers.")
    return one_arm(arm)


def accuracy(run: Run) -> float:
    """At the end. A net that did not converge is right only by luck, and counts as guessing."""
    return run.final("train/accuracy") if run.converged else 0.5


def steps_to_solve(run: Run) -> float:
    """The first logged step from which all four points stay right."""
    if accuracy(run) < 1:
        return math.inf
    right = run.series("train/accuracy")
    wrong = np.flatnonzero(right.values < 1)
    return float(right.step.values[wrong[-1] + 1 if len(wrong) else 0])


def gradient_norms(run: Run) -> xr.DataArray:
    """Each layer's gradient norm, over (step, layer number)."""
    return over_layers(run.series("layer_stats/gradient_norm"))


def nonzero(norms: xr.DataArray) -> xr.DataArray:
    """A logarithmic axis has no place for 0."""
    return norms.where(norms > 0)


def log_steps(*axes: Axes) -> None:
    """Makes the step axis logarithmic after the first hundred steps."""
    for ax in axes:
        ax.set_xscale("symlog", linthresh=100, linscale=0.4)
        ax.set_xlim(left=0)


def share_solved(runs: Runs, path: str, name: Callable[[Any], Any], x: str) -> Figure:
    """A table of the share of seeds that solve XOR, by activation and by the field at `path`."""
    shares = {
        activation: {
            name(value): np.mean(per_seed(accuracy, arm) == 1)
            for value, arm in group.by(path).items()
        }
        for activation, group in runs.by("activation").items()
    }
    figure, (ax,) = panels(x=x, y="activation", height=1.2 + 0.3 * len(shares))
    label = f"share of {len(runs.by('seed'))} seeds"
    heat_map(ax, pd.DataFrame(shares).T, label=label, fmt="{:.0%}", missing="", vmin=0, vmax=1)
    return figure


@study.figure("Cost and accuracy of the deep net")
def learning(runs: Runs) -> Figure:
    """The same net with only the activation changed. Accuracy is the mean over seeds, since one
    net's moves in quarters."""
    nets = arms(runs.where(tag="deep"), named_by="activation")
    figure, (cost, right) = panels(2, x="step", y="cost", height=2.6)
    bands(cost, nets, "train/loss")
    for (name, arm), colour in zip(nets.items(), colours(nets).values(), strict=True):
        mean = arm.series("train/accuracy").mean("seed")
        line(right, mean.step, mean, color=colour, label=with_outcome(name, arm))
    guide(cost, math.log(2), "ln 2, the cost of guessing")
    cost.set_ylim(-0.02, 1)
    right.set_ylabel("accuracy")
    log_steps(cost, right)
    legend(figure)
    return figure


@study.figure("Gradient norm by layer, at the start")
def first_gradient(runs: Runs) -> Figure:
    """Before any update. On this scale a steady factor per layer is a straight line, and a gradient
    of exactly 0, as behind a layer of dead units, has no place."""
    figure, (ax,) = panels(x="layer, from the input", y="gradient norm")
    nets = arms(runs.where(tag="deep"), named_by="activation")
    bands(ax, nets, lambda run: nonzero(gradient_norms(run)[0]), marker="o")
    log_scale(ax)
    ax.set_xticks(range(1, len(runs.where(tag="deep")[0].layers) + 1))
    silent = {
        name: int(per_seed(lambda run: gradient_norms(run)[0, 0] == 0, arm).sum())
        for name, arm in nets.items()
    }
    if counts := [f"{name} {count}" for name, count in silent.items() if count]:
        ax.set_title(f"Seeds with no gradient at layer 1: {', '.join(counts)}", size=7.5)
    legend(figure)
    return figure


@study.figure("Gradient norm by layer, through training")
def later_gradients(runs: Runs) -> Figure:
    """The median over the seeds whose gradient is not exactly 0, at five steps. Solving XOR also
    shrinks the gradient, in all layers together. Norms near 10⁻⁸ are at the level of float32
    rounding."""
    nets = arms(runs.where(tag="deep"), named_by="activation")
    figure, axes = panels(list(nets), x="layer, from the input", y="gradient norm", sharey=True)
    for ax, arm in zip(axes, nets.values(), strict=True):
        norms = over_layers(arm.series("layer_stats/gradient_norm"))
        shown = np.unique(np.ceil(np.array([0, 0.02, 0.1, 0.3, 1]) * (len(norms.step) - 1)))
        norms = norms[:, shown.astype(int)]
        for median, shade in zip(nonzero(norms).median("seed"), shades(len(shown)), strict=True):
            line(ax, median.layer, median, color=shade, label=f"step {int(median.step):,}")
        if silent := int((norms == 0).sum("seed").max()):
            note(ax, f"no gradient in up to {silent} of {len(arm)} seeds", y=0.12)
    log_scale(*axes)
    legend(figure)
    return figure


@study.figure("Who solves XOR, by depth")
def by_depth(runs: Runs) -> Figure:
    """The share of seeds that solve XOR, at a rate at which a shallow net can learn. The rate and
    the length of training may differ from those of the deep net above."""
    return share_solved(runs.where(tag="depth"), "hidden", len, "hidden layers")


@study.figure("Who solves XOR, by initializer")
def by_initializer(runs: Runs) -> Figure:
    """The share of seeds with which the deep net solves XOR."""
    return share_solved(runs.where(tag="init"), "init", str, "initializer")


@study.figure("The same ReLU net from different initial weights")
def relu_starts(runs: Runs) -> Figure:
    """Left: the cost for each of the first 16 draws of the weights. Right: the share of all draws
    that have solved XOR by each step."""
    arm = deep(runs, "relu")
    figure, (cost, solved) = panels(2, x="step", y="cost", height=2.6, sharex=True)
    for run, shade in zip(arm, shades(min(len(arm), 16)), strict=False):
        loss = run.series("train/loss")
        line(cost, loss.step, loss, color=shade, linewidth=0.9, label=f"seed {run.config.seed}")
    times = per_seed(steps_to_solve, arm)
    steps = np.unique([0, *times[np.isfinite(times)], arm[0].config.train.steps])
    line(solved, steps, (times <= steps[:, None]).mean(1), drawstyle="steps-post")
    solved.set(ylabel=f"share of {len(arm)} seeds solved", ylim=(-0.03, 1.03))
    log_steps(cost)
    return figure


@study.figure("The activations and their derivatives")
def activations(runs: Runs) -> Figure:
    """The sigmoid's slope is at most 1/4, and each layer multiplies the gradient by it."""
    colour = colours(runs.by("activation"))
    figure, axes = panels(list(colour), x="input", y="output", height=1.6, sharex=True, sharey=True)
    x = np.linspace(-3, 3, 241)
    for ax, name in zip(axes, colour, strict=True):
        value, slope = value_and_slope(name, x)
        if ACTIVATIONS[name].in_pieces:
            note(ax, "with pieces x and -x/2")
        line(ax, x, value, color=colour[name], label="function")
        line(ax, x, slope, color="#333333", linestyle="--", linewidth=0.9, label="derivative")
    legend(figure)
    return figure


def value_and_slope(name: str, x: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """An activation and its derivative at `x`."""
    activation = ACTIVATIONS[name]

    def function(x: jax.Array) -> jax.Array:
        return activation.function(jnp.stack([x, -x / 2]) if activation.in_pieces else x)

    return jax.jit(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),)))(x)


@study.claim(
    threshold="The final loss is within 2% of ln 2, and a point is wrong.",
    figure=learning,
    fair=SAME_NET,
)
def deep_sigmoid_stays_at_chance(runs: Runs) -> Evidence:
    """The deep sigmoid net stays at chance, at loss ln 2."""
    arm = deep(runs, "sigmoid")
    loss = per_seed(lambda run: run.final_loss, arm)
    margin = CHANCE_MARGIN * math.log(2)
    return all_of(
        between("Final loss", loss, math.log(2) - margin, math.log(2) + margin),
        below("Final accuracy", per_seed(lambda run: run.final("train/accuracy"), arm), 1),
    )


@study.claim(
    threshold="At step 0, a straight line through log gradient norm against layer has a factor of "
    "at least 2 a layer, and explains at least 90% of the variance.",
    figure=first_gradient,
    fair=Fair("quick", "It is measured before training, in the same net at every scale."),
)
def sigmoid_gradient_vanishes(runs: Runs) -> Evidence:
    """The deep sigmoid net's gradient shrinks by a steady factor with each layer toward the
    input."""

    def fit(run: Run) -> tuple[float, float]:
        norms = gradient_norms(run)[0]
        (variance, covariance), (_, log_variance) = np.cov(norms.layer, np.log(norms))
        return np.exp(covariance / variance), covariance**2 / (variance * log_variance)

    factor, explained = per_seed(fit, deep(runs, "sigmoid")).T
    return all_of(at_least("Factor a layer", factor, 2), at_least("R²", explained, 0.9))


@study.claim(
    threshold="The deep ReLU net solves XOR in a clear majority of seeds.",
    figure=learning,
    fair=SAME_NET,
)
def deep_relu_solves_xor(runs: Runs) -> Evidence:
    """Changing only the activation to ReLU reaches 100%."""
    return at_least(
        "Final accuracy (0.5 if not converged)", per_seed(accuracy, deep(runs, "relu")), 1
    )


@study.claim(
    threshold="With one hidden layer, the sigmoid net solves XOR in a clear majority of seeds.",
    figure=by_depth,
    fair=Fair("quick", "These runs are the same at every scale."),
)
def shallow_sigmoid_learns(runs: Runs) -> Evidence:
    """Shallow sigmoid nets do learn."""
    shallow = Runs(run for run in runs.where(tag="depth", activation="sigmoid") if depth(run) == 1)
    if not shallow:
        raise MissingRuns("There is no sigmoid net with one hidden layer.")
    return at_least("Final accuracy (0.5 if not converged)", per_seed(accuracy, shallow), 1)


@study.claim(
    threshold="Over seeds, the upper quartile of the steps needed to solve XOR is at least twice "
    "the lower one.",
    figure=relu_starts,
    fair=SAME_NET,
)
def initial_weights_decide_speed(runs: Runs) -> Evidence:
    """The initial weights decide how soon ReLU gets there."""
    arm = deep(runs, "relu")
    steps = arm[0].config.train.steps

    def quartile_ratio(times: np.ndarray) -> Estimate:
        """Its interval is the widest that the two quartiles' own intervals allow."""
        fast, slow = np.quantile(times, [0.25, 0.75], method="inverted_cdf")
        fast_low, fast_high = quantile_interval(times, 0.25)
        slow_low, slow_high = quantile_interval(times, 0.75)
        # A net that has not solved XOR might have done so just after the end of the run.
        slows = np.array([slow, min(slow_low, steps), slow_high])
        fasts = np.array([fast, fast_high, min(fast_low, steps)])
        with np.errstate(invalid="ignore"):
            return Estimate(*(np.maximum(slows, 1) / np.maximum(fasts, 1)).tolist())

    times = per_seed(steps_to_solve, arm)
    return at_least("Upper over lower quartile of the steps needed", times, 2, quartile_ratio)
