"""Test accuracy of a thin, deep conv net, by initializer and activation."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from research.errors import MissingRuns
from research.report import (
    CHANCE_MARGIN,
    NOT_CONVERGED,
    Cell,
    Evidence,
    Fair,
    Headline,
    Run,
    Runs,
    Study,
    above,
    all_of,
    at_least,
    at_most,
    band,
    bands,
    colours,
    guide,
    heat_map,
    legend,
    log_scale,
    over_layers,
    panels,
    per_seed,
    spread,
)

study = Study(
    title="Initializers against activations",
    question="Which activation learns best in a thin, deep net, and from which start?",
    axes=("model.init", "model.activation"),
    source="Mishkin and Matas 2015",
    notes="The paper's Xavier row is fan_in_uniform.",
    headlines=(
        Headline(
            "initializer_matters",
            holds="the initial weights change how well a thin, deep net learns",
            fails="the initial weights make little difference",
            numbers="the best and the worst start are {estimate} points of accuracy apart",
        ),
        Headline(
            "sigmoid_never_converges",
            holds="with sigmoid units it stays at guessing from every start that was tried",
            fails="with sigmoid units it leaves guessing from some start",
        ),
    ),
    trust={
        "quick": "This is a dense net of 17 layers on 5,000 digits, in place of the paper's conv "
        "net. Runs this short rank the speed of learning, and not final accuracy.",
        "small": "This is the paper's net at half its width. Runs this short rank the speed of "
        "learning, and not final accuracy.",
        "paper": "This is the paper's net, data and schedule.",
    },
    terms={
        "initializer": "The rule by which the weights are drawn before training.",
        "LSUV": "An initializer that rescales each layer until its output has variance 1.",
        "maxout": "An activation that takes the largest of several affine functions.",
        "points": "Percentage points of test accuracy.",
    },
    links={"Mishkin and Matas 2015": "https://arxiv.org/abs/1511.06422"},
)

DEEP_ENOUGH = Fair("quick", "Depth decides it, and the net is about as deep as the paper's.")
FINAL_ACCURACY = Fair("paper", "It ranks final accuracy, and a shorter run ranks only speed.")


def points(run: Run) -> float:
    """Final test accuracy in percent. A run that diverged counts as guessing the largest class."""
    if run.status != "diverged":
        return 100 * run.final("test/accuracy")
    if run.data.class_frequencies is None:
        raise MissingRuns(f"{run.data.name} has no classes.")
    return 100 * max(run.data.class_frequencies)


def lead(ours: Sequence[Runs], others: Sequence[Runs]) -> np.ndarray:
    """In each seed, our best cell less the others' best. Where none converged, none is best."""

    def difference(*runs: Run) -> float:
        scores = [points(run) for run in runs]
        if not any(run.converged for run in runs):
            return np.nan
        return max(scores[: len(ours)]) - max(scores[len(ours) :])

    return per_seed(difference, *ours, *others)


def cells(runs: Runs, path: str) -> list[Runs]:
    """The arms along one row or column, of which a comparison needs two."""
    found = list(runs.by(path).values())
    if len(found) < 2:
        raise MissingRuns(f"This needs at least two values of {path}.")
    return found


def converged_points(runs: Runs) -> dict[str, dict[str, list[float]]]:
    """The test accuracy of each seed that converged, by activation and then by initializer."""
    return {
        activation: {
            init: [points(run) for run in cell if run.converged]
            for init, cell in column.by("init").items()
        }
        for activation, column in runs.by("activation").items()
    }


def smoothed_loss(run: Run) -> xr.DataArray:
    """The training loss, averaged over windows of a sixtieth of the run."""
    loss = run.series("train/loss")
    return loss.coarsen(step=max(1, len(loss) // 60), boundary="pad").mean()


@study.figure("Test accuracy by initializer and activation")
def accuracy(runs: Runs) -> Figure:
    """In percent: the mean over the seeds that converged."""
    table = pd.DataFrame(converged_points(runs)).map(lambda seeds: pd.Series(seeds).mean())
    figure, (ax,) = panels(x="activation", y="initializer", height=1.3 + 0.4 * len(table))
    figure.set_figwidth(7)
    heat_map(ax, table, label="test accuracy, %", fmt="{:.1f}")
    return figure


@study.table("Test accuracy, %")
def accuracy_table(runs: Runs) -> pd.DataFrame:
    """Mean ± standard deviation over the seeds that converged, with their number if not all did."""
    seeds = len(runs.by("seed"))

    def cell(values: list[float]) -> Cell:
        if not values:
            return Cell(NOT_CONVERGED, np.nan, {"seeds": 0})
        share = f" ({len(values)} of {seeds})" if len(values) < seeds else ""
        found = spread(values)
        return Cell(found.text + share, found.value, {**found.more, "seeds": len(values)})

    return pd.DataFrame(converged_points(runs)).map(cell).reset_index(names="initializer")


@study.figure("Training curves")
def learning(runs: Runs) -> Figure:
    """Training loss, averaged over windows of a sixtieth of the run."""
    columns = runs.by("activation")
    figure, axes = panels(list(columns), columns=4, x="step", y="loss", sharey=True, height=1.9)
    chance = runs[0].data.chance_loss
    for ax, column in zip(axes, columns.values(), strict=True):
        bands(ax, column.by("init"), smoothed_loss)
        guide(ax, chance, "guessing")
    axes[0].set_ylim(top=1.2 * chance)
    legend(figure)
    return figure


@study.figure("Gradient flow at the start")
def gradient_flow(runs: Runs) -> Figure:
    """Each layer's gradient norm before the first update, with layer 1 at the input."""
    columns = runs.by("activation")
    figure, axes = panels(list(columns), columns=4, x="layer", y="gradient norm", height=1.9)
    colour = colours(runs.by("init"))
    for ax, column in zip(axes, columns.values(), strict=True):
        for init, cell in column.by("init").items():
            norms = over_layers(cell.series("layer_stats/gradient_norm"))[:, 0]
            band(ax, norms.layer, norms.where(norms > 0), color=colour[init], label=init)
    log_scale(*axes)
    legend(figure)
    return figure


@study.claim(
    threshold="Every sigmoid run ends within 2% of the loss of guessing.",
    figure=learning,
    fair=DEEP_ENOUGH,
)
def sigmoid_never_converges(runs: Runs) -> Evidence:
    """The sigmoid net converges from no start."""

    def is_away(run: Run) -> bool:
        return not abs(run.final_loss / run.data.chance_loss - 1) <= CHANCE_MARGIN

    starts = runs.where(activation="sigmoid").by("init").values()
    away = per_seed(lambda *cells: sum(map(is_away, cells)), *starts)
    return at_most(f"Starts, of {len(starts)}, that end above or below guessing", away, 0)


@study.claim(
    threshold="Maxout's best cell beats every other activation's.",
    figure=accuracy,
    fair=FINAL_ACCURACY,
    note="In one seed at the small scale, maxout trailed ELU by 21 points. It diverged there "
    "from every start but LSUV.",
)
def maxout_is_best(runs: Runs) -> Evidence:
    """Maxout is the best activation."""
    maxout = list(runs.where(activation="maxout").by("init").values())
    others = [
        cell
        for column in cells(runs, "activation")
        if column[0].config.model.activation != "maxout"
        for cell in column.by("init").values()
    ]
    return above("Maxout's lead, in points", lead(maxout, others), 0)


@study.claim(
    threshold="For most activations other than the sigmoid, the best and the worst initializer are "
    "at least 2 points apart.",
    figure=accuracy,
    fair=DEEP_ENOUGH,
)
def initializer_matters(runs: Runs) -> Evidence:
    """The initializer changes the result."""
    gaps = [
        per_seed(lambda *runs: np.ptp([points(run) for run in runs]), *cells(column, "init"))
        for column in learners(runs).values()
    ]
    return at_least("Median gap over activations, in points", np.median(gaps, axis=0), 2)


@study.claim(
    threshold="For every activation other than the sigmoid, LSUV is within 1 point of the best "
    "initializer.",
    figure=accuracy,
    fair=FINAL_ACCURACY,
    note="In one seed at the small scale, LSUV was best or tied only with maxout and ELU.",
)
def lsuv_is_best_or_tied(runs: Runs) -> Evidence:
    """LSUV is the best start, or tied for it."""

    def margin(column: Runs) -> np.ndarray:
        others = [cell for cell in cells(column, "init") if cell[0].config.model.init != "lsuv"]
        return lead([column.where(init="lsuv")], others)

    return all_of(
        *(
            at_least(f"LSUV less the best other start, with {name}", margin(column), -1)
            for name, column in learners(runs).items()
        )
    )


def learners(runs: Runs) -> dict[str, Runs]:
    """The runs of each activation other than the sigmoid."""
    columns = {name: arm for name, arm in runs.by("activation").items() if name != "sigmoid"}
    if not columns:
        raise MissingRuns("This needs an activation other than the sigmoid.")
    return columns
