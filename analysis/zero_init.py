"""What happens when every weight starts at zero?"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.special import rel_entr, softmax

from research.errors import MissingRuns
from research.report import (
    CHANCE_MARGIN,
    Evidence,
    Fair,
    Headline,
    Run,
    Runs,
    Study,
    all_of,
    bands,
    below,
    bundle,
    colours,
    exactly,
    guide,
    legend,
    line,
    note,
    panels,
    per_seed,
    shades,
)

study = Study(
    title="Zero initialization",
    question="What happens when every weight starts at zero?",
    axes=("tag", "model.activation"),
    source="The symmetry argument for random initialization",
    notes="Pixels are not centred, so a blank one is exactly 0. ReLU's slope at 0 is taken as 0. "
    "Units stay equal to the last bit only if the matrix product rounds all its columns alike, "
    "which depends on the machine and the batch size.",
    headlines=(
        Headline(
            "sigmoid_units_stay_identical",
            holds="from all-zero weights, the units of a sigmoid layer stay exact copies of each "
            "other",
            fails="from all-zero weights, the units of a sigmoid layer do not stay exact copies",
        ),
        Headline(
            "relu_and_tanh_weights_never_move",
            holds="with ReLU or tanh, no weight ever moves",
            fails="with ReLU or tanh, some weights move",
        ),
    ),
    trust={
        "quick": "The symmetry is exact and is checked at every step, so this short run on 5,000 "
        "digits shows it as well as a long one. Its losses and accuracies are not those of MNIST.",
        **dict.fromkeys(
            ("small", "paper"),
            "This is the full experiment. One seed settles the exact claims, and the others need "
            "six.",
        ),
    },
    terms={
        "Glorot weights": "Random initial weights, scaled by the layer's numbers of inputs and "
        "outputs.",
        "control": "The same net from a start that should learn, for comparison.",
        "guessing": "Answering with the class frequencies, whatever the input is.",
    },
)

STARTS = {"zeros": "all zero", "glorot": "Glorot", "last_zero": "last layer zero"}
VALUES_AT_ONCE = 2**23  # A whole trajectory can be 10 GB.


def from_zero(runs: Runs, **wanted: str) -> Runs:
    """The runs that start with every weight at zero."""
    return runs.where(tag="zeros", init="zeros", **wanted)


def examples(runs: Runs) -> dict[str, Run]:
    """The first zero-initialized run of each activation."""
    return {name: arm[0] for name, arm in from_zero(runs).by("activation").items()}


def blank_pixels(run: Run) -> list[int]:
    """The positions of the pixels that are 0 in every training image."""
    if not run.data.constant_inputs:
        raise MissingRuns(f"No pixel of {run.data.name} is always blank.")
    return run.data.constant_inputs


def centre_pixel(run: Run) -> int:
    """The position of the pixel in the middle of the image."""
    shape = run.data.input_shape
    return int(np.ravel_multi_index([size // 2 for size in shape], shape))


def weights_leaving(runs: Runs, layer: int, source: Callable[[Run], int]) -> Figure:
    """For each activation, the weights of a layer that leave one of its inputs."""
    shown = examples(runs)
    figure, axes = panels(list(shown), x="step", y="weight")
    for ax, (activation, run) in zip(axes, shown.items(), strict=True):
        kernel = run.weights(f"layer_{layer}/kernel")
        bundle(ax, kernel.steps, kernel[:, source(run), :], color=colours(shown)[activation])
    return figure


@study.figure("Weights leaving an always-blank pixel")
def blank_pixel(runs: Runs) -> Figure:
    """One curve for each first-layer unit. A weight's gradient is proportional to its input."""
    return weights_leaving(runs, 1, lambda run: blank_pixels(run)[0])


@study.figure("Weights leaving the centre pixel")
def centre(runs: Runs) -> Figure:
    """One curve for each first-layer unit. Equal curves are drawn once, and counted."""
    return weights_leaving(runs, 1, centre_pixel)


@study.figure("Weights leaving one first-layer unit")
def first_layer_unit(runs: Runs) -> Figure:
    """One curve for each second-layer unit."""
    return weights_leaving(runs, 2, lambda run: 0)


@study.figure("Weights leaving one second-layer unit")
def second_layer_unit(runs: Runs) -> Figure:
    """One curve for each class: only here does each unit get an error signal of its own."""
    return weights_leaving(runs, 3, lambda run: 0)


@study.figure("Biases")
def biases(runs: Runs) -> Figure:
    """Every bias of each layer, from the input (top) to the output (bottom)."""
    shown = examples(runs)
    cells = [(name, layer) for layer in from_zero(runs)[0].layers for name in shown]
    titles = [f"{name}, {layer}" for name, layer in cells]
    figure, axes = panels(titles, columns=len(shown), x="step", y="bias", height=1.6, sharex=True)
    for ax, (name, layer) in zip(axes, cells, strict=True):
        bias = shown[name].weights(f"{layer}/bias")
        bundle(ax, bias.steps, bias[:], color=colours(shown)[name])
    return figure


@study.figure("Distinct units")
def distinct_units(runs: Runs) -> Figure:
    """How many units of each layer differ in their incoming weights. Earlier layers are drawn
    thicker, so that equal counts stay visible."""
    shown = examples(runs)
    figure, axes = panels(list(shown), x="step", y="distinct units", sharey=True)
    for ax, run in zip(axes, shown.values(), strict=True):
        distinct, units = run.series("layer_stats/distinct_units"), run.series("layer_stats/units")
        widths = np.linspace(5, 1.2, len(run.layers))
        for i, shade in enumerate(shades(len(run.layers))):
            label = f"{run.layers[i]} ({int(units[0, i])} units)"
            line(ax, distinct.step, distinct[:, i], color=shade, linewidth=widths[i], label=label)
        note(ax, "at the end: " + ", ".join(f"{n:.0f}" for n in distinct[-1].values), y=0.6)
    legend(figure)
    return figure


@study.figure("Learning, beside the controls")
def learning(runs: Runs) -> Figure:
    """Training loss and test accuracy from all-zero weights, from Glorot weights, and from Glorot
    weights with only the last layer zero."""
    groups = {name: runs.where(activation=name) for name in examples(runs)}
    titles = [*groups, *[""] * len(groups)]
    figure, axes = panels(titles, columns=len(groups), x="step", sharex=True, sharey="row")
    colour = {STARTS[tag]: shade for tag, shade in colours(STARTS).items()}
    for top, bottom, group in zip(axes, axes[len(groups) :], groups.values(), strict=False):
        starts = {STARTS[tag]: arm for tag, arm in group.by("tag").items() if tag in STARTS}
        bands(top, starts, "train/loss", colour=colour, linewidth=0.7)
        bands(bottom, starts, "test/accuracy", colour=colour)
        guide(top, group[0].data.chance_loss, "guessing from the class frequencies")
    axes[0].set_ylabel("training loss")
    axes[len(groups)].set_ylabel("test accuracy")
    legend(figure)
    return figure


class History(NamedTuple):
    """What all the saved states of one parameter show."""

    moved: np.ndarray  # For each value of a parameter: was it ever anything but 0?
    asymmetric_states: int  # In how many saved states did two of its units differ?


@functools.lru_cache(maxsize=64)
def history(run: Run, name: str) -> History:
    """Reads every saved state of a parameter, since "never" cannot be checked on a sample."""
    states = run.weights(name)
    moved, asymmetric = np.zeros(states.shape[1:], bool), 0
    at_once = math.ceil(VALUES_AT_ONCE / moved.size)
    for start in range(0, len(states), at_once):
        block = states[start : start + at_once]
        moved |= (block != 0).any(0)
        asymmetric += int((block != block[..., :1]).reshape(len(block), -1).any(1).sum())
    return History(moved, asymmetric)


def parameters(run: Run, kind: str, layers: slice = slice(None)) -> list[History]:
    """The history of the "kernel" or the "bias" of each of these layers."""
    return [history(run, f"{layer}/{kind}") for layer in run.layers[layers]]


def moved(arm: Runs, kind: str, layers: slice = slice(None)) -> np.ndarray:
    """In each seed, how many values of these parameters ever left 0."""
    return per_seed(lambda run: sum(p.moved.sum() for p in parameters(run, kind, layers)), arm)


HIDDEN, OUTPUT = slice(None, -1), slice(-1, None)
SYMMETRY = Fair("quick", "It follows from a symmetry, which holds for any data and any length.")


@study.claim(
    threshold="Some weights of every hidden layer move, and in no saved state do two of its units "
    "differ by a single bit.",
    figure=centre,
    fair=SYMMETRY,
)
def sigmoid_units_stay_identical(runs: Runs) -> Evidence:
    """Sigmoid: hidden weights move, but all units of a hidden layer stay identical."""

    def frozen_layers(run: Run) -> int:
        return sum(not kernel.moved.any() for kernel in parameters(run, "kernel", HIDDEN))

    def asymmetric_states(run: Run) -> int:
        hidden = parameters(run, "kernel", HIDDEN) + parameters(run, "bias", HIDDEN)
        return max((parameter.asymmetric_states for parameter in hidden), default=0)

    arm = from_zero(runs, activation="sigmoid")
    states = len(arm[0].weights("layer_1/kernel"))
    return all_of(
        exactly("Hidden layers that never move", per_seed(frozen_layers, arm), 0),
        exactly(f"States, of {states:,}, with unequal units", per_seed(asymmetric_states, arm), 0),
    )


@study.claim(
    threshold="In every saved state the weights of each always-blank pixel are exactly 0, and "
    "those of each other pixel move at some time.",
    figure=blank_pixel,
    fair=SYMMETRY,
)
def sigmoid_blank_pixels_never_move(runs: Runs) -> Evidence:
    """Sigmoid: weights from an always-blank pixel never move, and the others do."""
    arm = from_zero(runs, activation="sigmoid")
    blank = blank_pixels(arm[0])
    moving = per_seed(lambda run: history(run, "layer_1/kernel").moved.any(-1), arm)
    others = np.delete(moving, blank, axis=1)
    return all_of(
        exactly(f"Blank pixels, of {len(blank)}, whose weights move", moving[:, blank].sum(1), 0),
        exactly(
            f"Other pixels, of {others.shape[1]}, whose weights do not", (1 - others).sum(1), 0
        ),
    )


@study.claim(
    threshold="The last output kernel has as many distinct columns as there are classes.",
    figure=second_layer_unit,
    fair=SYMMETRY,
)
def sigmoid_output_differs_by_class(runs: Runs) -> Evidence:
    """Sigmoid: the output layer's weights differ by class."""

    def columns(run: Run) -> int:
        return np.unique(run.weights(f"{run.layers[-1]}/kernel")[-1], axis=1).shape[1]

    arm = from_zero(runs, activation="sigmoid")
    classes = arm[0].weights(f"{arm[0].layers[-1]}/kernel").shape[-1]
    return exactly("Distinct columns", per_seed(columns, arm), classes)


@study.claim(
    threshold="Every weight is exactly 0 in every saved state.",
    figure=first_layer_unit,
    fair=SYMMETRY,
)
def relu_and_tanh_weights_never_move(runs: Runs) -> Evidence:
    """ReLU and tanh: no weight ever moves."""
    arms = {name: from_zero(runs, activation=name) for name in ("relu", "tanh")}
    return all_of(
        *(exactly(f"{name}, weights that move", moved(arms[name], "kernel"), 0) for name in arms)
    )


@study.claim(
    threshold="Every hidden bias is exactly 0 in every saved state, and the output bias is not.",
    figure=biases,
    fair=SYMMETRY,
)
def relu_and_tanh_only_output_bias_moves(runs: Runs) -> Evidence:
    """ReLU and tanh: only the output bias moves."""

    def check(name: str) -> Evidence:
        arm = from_zero(runs, activation=name)
        return all_of(
            exactly(f"{name}, hidden biases that move", moved(arm, "bias", HIDDEN), 0),
            exactly(f"{name}, output layers that never move", moved(arm, "bias", OUTPUT) == 0, 0),
        )

    return all_of(check("relu"), check("tanh"))


@study.claim(
    threshold="The softmax of the output bias ends within 0.0005 nats (KL divergence) of the class "
    "frequencies. On MNIST, equal odds are 0.0014 away.",
    figure=biases,
    fair=Fair("small", "The quick scale's classes are so even that a zero bias would pass."),
)
def relu_and_tanh_learn_class_frequencies(runs: Runs) -> Evidence:
    """ReLU and tanh: the net learns the class frequencies."""

    def divergence(run: Run) -> float:
        if run.data.class_frequencies is None:
            raise MissingRuns(f"{run.data.name} has no classes.")
        predicted = softmax(run.weights(f"{run.layers[-1]}/bias")[-1].astype(float))
        return rel_entr(run.data.class_frequencies, predicted).sum()

    def check(name: str) -> Evidence:
        nats = per_seed(divergence, from_zero(runs, activation=name))
        return below(f"{name}, nats from the class frequencies", nats, 0.0005)

    return all_of(check("relu"), check("tanh"))


@study.claim(
    threshold="Every control ends more than 2% below the loss of guessing.",
    figure=learning,
    fair=Fair("quick", "The net has its full size, and at the higher rate it has time to learn."),
)
def controls_learn(runs: Runs) -> Evidence:
    """The controls learn: Glorot weights, and Glorot weights with only the last layer zero."""
    return all_of(
        *(
            below(
                f"{activation}, {STARTS[tag]}, loss over that of guessing",
                per_seed(lambda run: run.final_loss / run.data.chance_loss, arm),
                1 - CHANCE_MARGIN,
            )
            for tag in ("glorot", "last_zero")
            for activation, arm in runs.where(tag=tag, init="glorot").by("activation").items()
        )
    )
