"""Why BatchNorm helps, in a deep linear network. Figure numbers are those of arXiv 1805.11604v3."""

import pandas as pd
from matplotlib.figure import Figure
from research.analysis.batchnorm import claims, draw, figures, measures, tables
from research.analysis.batchnorm.arms import LP, PAIR, at_low_rate, layers_like, present
from research.analysis.batchnorm.claims import judged_beside
from research.analysis.batchnorm.tables import Reference

from research.report import Fair, Headline, Run, Runs, Study, page

study = Study(
    title="BatchNorm in a deep linear network",
    question="With no non-linearity and no batch noise, does BatchNorm steady each layer's "
    "gradient, or smooth the landscape?",
    axes=("model.norm", "optimizer.learning_rate"),
    source=claims.PAPER,
    notes="Two choices are inferred from the paper's plotted losses: the squared error is summed "
    "over samples and outputs, and the target matrix is U(0, 1), where its text says Gaussian. "
    "Lines are medians over seeds, in a band over the seeds.",
    headlines=(
        claims.FASTER_HEADLINE,
        Headline(
            "drift_raised",
            holds="it can make the layers' gradients less steady",
            fails="it does not make the layers' gradients less steady",
        ),
        Headline(
            "smoother_at_low_rate",
            holds="it smooths the loss even at a low rate",
            fails="at a low rate it does not smooth the loss",
            numbers="its effective β is {estimate} times the plain net's",
            check=-1,
        ),
    ),
    trust={
        "quick": "The net, the data and the rates are the paper's, for a fifth of its steps. That "
        "shows how training begins, and not where it settles.",
        **dict.fromkeys(
            ("small", "paper"),
            "This is the paper's experiment, with two choices that are inferred from its plots.",
        ),
    },
    terms=claims.TERMS,
    links=claims.LINKS,
)

PAPER_DEPTH = 25
SAME_NET = Fair("quick", "The net is the paper's, and most of its loss is gone by this time.")
WHOLE_RUN = Fair(
    "small", "The plain net's curvature can fall a hundredfold later in the paper's 10,000 steps."
)


@study.figure("Training and gradient drift (figure 3b)", caption=figures.DRIFT_CAPTION)
def drift(runs: Runs) -> Figure:
    """Draws the layers that the paper does: 9 and 17."""
    return figures.drift(runs, layers_like(runs, (9, 17), of=PAPER_DEPTH))


judged_beside(
    study, drift, claims.trains_faster, claims.drift_not_reduced, claims.drift_raised, fair=SAME_NET
)


@study.figure("Activation distributions (figure 9)")
def distributions(runs: Runs) -> Figure:
    """One unit's histogram over the batch, from the start of training (back) to its end (front),
    in the first seed. The paper shows one net; here both are."""
    arms, layers = present(runs, PAIR), layers_like(runs, (1, 11, 24), of=PAPER_DEPTH)
    figure = page(1.8 * len(arms))
    grid = figure.subplots(len(arms), len(layers), squeeze=False)
    draw.ridges(grid, arms, layers, layers_across=True)
    return figure


judged_beside(study, distributions, claims.moves_as_much, fair=SAME_NET)


@study.figure("Movement by depth")
def movement(runs: Runs) -> Figure:
    """How far a unit's distribution moves: √(Δmean² + Δstd²), averaged over units and probes."""
    return figures.movement_by_depth(runs, PAIR)


judged_beside(study, movement, claims.deeper_moves_more, fair=SAME_NET)


landscape = study.figure("The landscape along the gradient (figure 10)")(figures.landscape)
judged_beside(study, landscape, claims.narrows_loss_range, claims.lowers_beta, fair=WHOLE_RUN)


@study.figure(
    "Gradient change against step size (figure 11b)", caption=figures.PREDICTIVENESS_CAPTION
)
def predictiveness(runs: Runs) -> Figure:
    """Uses logarithmic axes, since the step sizes span three orders of magnitude."""
    return figures.predictiveness(runs, log=True)


judged_beside(study, predictiveness, claims.gradients_more_predictive, fair=WHOLE_RUN)


@study.figure("The landscape at the lower rate")
def landscape_low_rate(runs: Runs) -> Figure:
    """The measures of figure 10 at the lower rate, for which the paper shows only drift."""
    return figures.landscape(at_low_rate(runs))


judged_beside(study, landscape_low_rate, claims.smoother_at_low_rate, fair=SAME_NET)


edge_of_stability = study.figure("Effective β against 2 / rate")(figures.edge_of_stability)
judged_beside(
    study, edge_of_stability, claims.beta_at_edge, claims.beta_at_edge_at_low_rate, fair=WHOLE_RUN
)


study.figure("Training with other norms (figure 5b)")(figures.lp_training)


@study.figure("The landscape with other norms (figure 13)")
def lp_landscape(runs: Runs) -> Figure:
    """Training, and the measures of figure 10, for every norm. Ranges are outlined."""
    return figures.lp_landscape(runs)


judged_beside(study, lp_landscape, *map(claims.same_benefits, LP), fair=WHOLE_RUN)


@study.figure("Theorem 4.1 in the trained net")
def theorem(runs: Runs) -> Figure:
    """For the gradients d at BatchNorm's input and g at its output, the theorem predicts ‖d‖² =
    (scale / std)² (‖g‖² - ⟨1, g⟩² / m - ⟨g, ŷ⟩² / m). A dot is one unit at one probe. The net
    runs in float32 with an epsilon of 1e-5, which the theorem leaves out."""
    return figures.identity(runs)


judged_beside(study, theorem, claims.gradient_identity, fair=claims.IDENTITY)


@study.table("Our values beside the paper's")
def reference(runs: Runs) -> pd.DataFrame:
    """The paper's values are read from its plots, of 10,000 steps. Ours are medians over seeds,
    with their range. The cosine covers the whole run, while the claims use only the first half.
    Settled β is the median over the second half of training."""

    def cosine(run: Run) -> float:
        (layer,) = layers_like(runs, (17,), of=PAPER_DEPTH)
        return measures.quantile(run.series("drift/cosine").sel(layer=layer), 0.5)

    losses = {"none": "1,700", "batch": "480", "l1": "100", "l2": "480", "linf": "1,000"}
    settled, largest = measures.settled(measures.beta), measures.largest(measures.beta)
    rows = [
        *(Reference("final loss", lambda r: r.final_loss, n, 1e-6, v) for n, v in losses.items()),
        Reference("median cosine, layer 17", cosine, "none", 1e-7, "1"),
        Reference("median cosine, layer 17", cosine, "batch", 1e-7, "negative, then erratic"),
        *(Reference("settled β", settled, norm, 1e-6, "2e6") for norm in PAIR),
        Reference("largest β", largest, "none", 1e-6, "spikes"),
        Reference("largest β", largest, "batch", 1e-6, "no such spikes"),
        *(Reference("settled β", settled, norm, 1e-7, "not shown") for norm in PAIR),
    ]
    return tables.beside_paper(runs, rows)


study.table("Smoothness of every net")(tables.smoothness)
