"""Why BatchNorm helps, in a VGG. Figure numbers are those of arXiv 1805.11604v3."""

import itertools

import pandas as pd
from matplotlib.figure import Figure
from research.analysis.batchnorm import claims, draw, figures, measures, tables
from research.analysis.batchnorm.arms import (
    LP,
    NOISY,
    PAIR,
    beside_lp,
    first_seed,
    layers_like,
    main_rate,
    pairs_at,
    present,
    rates,
)
from research.analysis.batchnorm.claims import judged_beside
from research.analysis.batchnorm.tables import Reference

from research.report import Fair, Headline, Runs, Study, legend, page, panels

study = Study(
    title="BatchNorm in a VGG",
    question="Does BatchNorm help by steadying each layer's input, or by smoothing the landscape?",
    axes=("model.norm", "optimizer.learning_rate"),
    source=claims.PAPER,
    notes="Lines are medians over seeds, in a band over the seeds. Training accuracy is a moving "
    "average over batches. Layers are drawn at the same relative depth as the paper's. Activations "
    "are the non-linearity's input, after any norm and noise.",
    headlines=(
        claims.FASTER_HEADLINE,
        Headline(
            "noisy_trains_faster",
            holds="it is faster even with noise that shakes every layer's input",
            fails="it is not faster once noise shakes every layer's input",
            numbers="{estimate} times",
        ),
        Headline(
            "narrows_loss_range",
            holds="it makes the loss smoother along each step",
            fails="it does not make the loss smoother along each step",
            numbers="the loss's range is {estimate} times the plain net's",
        ),
    ),
    trust={
        "quick": "This is a very narrow VGG-11 on 5,000 digits. It shows which way the main "
        "effects go. They are larger than on CIFAR-10, since the plain net is slow to start.",
        "small": "This is a quarter-width VGG-11 on CIFAR-10 for a fifth of the paper's steps, so "
        "its accuracies are not the paper's.",
        "paper": "This is the paper's data and length. Its net is only said to be like a VGG.",
    },
    terms=claims.TERMS,
    links=claims.LINKS,
)

PAPER_DEPTH = 14
DEEP_ENOUGH = Fair("quick", "The net has eight convolutions, and time to learn without a norm.")
LONG_ENOUGH = Fair(
    "small", "At the quick scale, the plain net spends up to half of its run at guessing."
)


@study.figure("Training with and without BatchNorm (figure 1)")
def training(runs: Runs) -> Figure:
    """Accuracy at the main rate and above it. Right: one unit's histogram over the batch, from the
    start of training (back) to its end (front), in the first seed."""
    arms, layers = present(runs, PAIR), layers_like(runs, (3, 11), of=PAPER_DEPTH)
    figure, (train, test) = draw.beside_ridges(arms, layers, widths=[1.5, 1.5], height=2.6)
    pairs = pairs_at(runs, [rate for rate in rates(runs) if rate >= main_rate(runs)])
    for rate, dashes in zip(sorted(pairs), itertools.cycle(("-", "--", "-."))):
        draw.training(train, pairs[rate], rate=True, linestyle=dashes)
        draw.testing(test, pairs[rate], rate=True, linestyle=dashes)
    legend(figure)
    return figure


judged_beside(study, training, claims.trains_faster, claims.moves_as_much, fair=DEEP_ENOUGH)
judged_beside(study, training, claims.survives_high_rate, fair=LONG_ENOUGH)


@study.figure("Noise after BatchNorm (figure 2)")
def noise(runs: Runs) -> Figure:
    """The noise shifts and scales every unit anew at every step. Left: training. Right: one
    unit's histogram through training."""
    arms, layers = present(runs, NOISY), layers_like(runs, (2, 9, 13), of=PAPER_DEPTH)
    figure, (train,) = draw.beside_ridges(arms, layers, widths=[2.2], height=3.3)
    draw.training(train, present(runs, (*NOISY, "noise")))
    legend(figure)
    return figure


judged_beside(study, noise, claims.noisy_trains_faster, fair=DEEP_ENOUGH)
judged_beside(study, noise, claims.noise_stops_plain, fair=LONG_ENOUGH)


@study.figure("Test accuracy with noise")
def noise_test(runs: Runs) -> Figure:
    """The noise scales activations by 1.125 on average, so evaluation uses its expectation instead
    of switching it off. The paper does not say what it does."""
    figure, (ax,) = panels()
    draw.testing(ax, present(runs, (*NOISY, "noise")))
    legend(figure)
    return figure


judged_beside(study, noise_test, claims.noisy_tests_as_well, fair=DEEP_ENOUGH)


@study.figure("Movement of one unit's mean and variance (figure 8)")
def moments(runs: Runs) -> Figure:
    """Above: the size of the change from one step to the next. Below: the change since step 0.
    Each is for the layer's first unit, in the first seed."""
    arms = {norm: Runs([first_seed(seeds)]) for norm, seeds in present(runs, NOISY).items()}
    layers = layers_like(runs, (2, 9, 13), of=PAPER_DEPTH)
    shown = list(itertools.product((False, True), layers, ("mean", "variance")))
    figure, axes = panels(len(shown), columns=2, x="step", height=0.95, sharex=True)
    for ax, (since_start, layer, moment) in zip(axes, shown, strict=True):
        draw.moment(ax, arms, layer, moment, since_start=since_start)
        if layer == layers[0]:
            ax.set_title(f"Δ {moment} since step 0" if since_start else f"|Δ {moment}| in one step")
        if moment == "mean":
            ax.set_ylabel(draw.layer_title(layer))
    legend(figure)
    return figure


judged_beside(
    study,
    moments,
    claims.noise_moves_more,
    fair=DEEP_ENOUGH,
    note="At the small scale, three seeds gave a median ratio of 3.5, which passes. The noise has "
    "the same size at every scale, so the ratio is lower in a plain net that moves more by itself.",
)


@study.figure("Movement by depth")
def movement(runs: Runs) -> Figure:
    """How far a unit's distribution moves: √(Δmean² + Δstd²), averaged over probes and over the
    first 16 units. From one step to the next, the batch changes too."""
    return figures.movement_by_depth(runs, NOISY)


judged_beside(study, movement, claims.deeper_moves_more, fair=DEEP_ENOUGH)


@study.figure("Training and gradient drift (figure 3a)", caption=figures.DRIFT_CAPTION)
def drift(runs: Runs) -> Figure:
    """Draws the layers that the paper does: 5 and 10."""
    return figures.drift(runs, layers_like(runs, (5, 10), of=PAPER_DEPTH))


judged_beside(study, drift, claims.drift_not_reduced, claims.drift_raised, fair=LONG_ENOUGH)


landscape = study.figure("The landscape along the gradient (figure 4)")(figures.landscape)
judged_beside(study, landscape, claims.narrows_loss_range, claims.lowers_beta, fair=DEEP_ENOUGH)


@study.figure(
    "Gradient change against step size (figure 11a)", caption=figures.PREDICTIVENESS_CAPTION
)
def predictiveness(runs: Runs) -> Figure:
    """Uses linear axes, since the step sizes are close together."""
    return figures.predictiveness(runs, log=False)


judged_beside(study, predictiveness, claims.gradients_more_predictive, fair=DEEP_ENOUGH)


edge_of_stability = study.figure("Effective β against 2 / rate")(figures.edge_of_stability)
judged_beside(study, edge_of_stability, claims.beta_at_edge, fair=DEEP_ENOUGH)
judged_beside(study, edge_of_stability, claims.beta_at_edge_at_low_rate, fair=LONG_ENOUGH)


study.figure("Training with other norms (figure 5a)")(figures.lp_training)


@study.figure("Activation distributions with other norms (figure 6)")
def lp_distributions(runs: Runs) -> Figure:
    """One unit's histogram over the batch through training, in the first seed."""
    arms = beside_lp(runs)
    figure = page(1.9)
    grid = figure.subplots(1, len(arms), squeeze=False)
    draw.ridges(grid, arms, layers_like(runs, (11,), of=PAPER_DEPTH))
    return figure


@study.figure("The landscape with other norms (figure 12)")
def lp_landscape(runs: Runs) -> Figure:
    """Training, and the measures of figure 4, for every norm. Ranges are outlined."""
    return figures.lp_landscape(runs)


judged_beside(study, lp_landscape, *map(claims.same_benefits, LP), fair=LONG_ENOUGH)


@study.figure("Theorem 4.1 in the trained net")
def theorem(runs: Runs) -> Figure:
    """For the gradients d at BatchNorm's input and g at its output, the theorem predicts ‖d‖² =
    (scale / std)² (‖g‖² - ⟨1, g⟩² / m - ⟨g, ŷ⟩² / m), where m counts samples and positions. A dot
    is one unit at one probe. The net runs in float32 with an epsilon of 1e-5, which the theorem
    leaves out."""
    return figures.identity(runs)


judged_beside(study, theorem, claims.gradient_identity, fair=claims.IDENTITY)


@study.table("Our values beside the paper's")
def reference(runs: Runs) -> pd.DataFrame:
    """The paper trains a full-width VGG on CIFAR-10 for 15,000 steps, so only the paper scale
    should match it. Ours are medians over seeds, with their range."""
    paper = {
        ("none", 0.1): "80",
        ("batch", 0.1): "83",
        ("noisy_batch", 0.1): "not given",
        ("noise", 0.1): "does not train",
        ("none", 0.5): "does not train",
        ("batch", 0.5): "trains",
    }
    rows = [
        Reference("test accuracy (%)", measures.final_test_accuracy, norm, rate, value)
        for (norm, rate), value in paper.items()
    ]
    return tables.beside_paper(runs, rows)


study.table("Smoothness of every net")(tables.smoothness)
