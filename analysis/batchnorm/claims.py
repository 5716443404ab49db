"""The claims of the BatchNorm studies. Each function's docstring is its statement."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from research.errors import MissingRuns
from research.report.evidence import (
    Evidence,
    all_of,
    any_of,
    at_least,
    at_most,
    below,
    between,
    exactly,
    inconclusive,
    per_seed,
)
from research.report.grouping import with_outcome
from research.report.study import Analysis, Fair, Headline, Study
from research.store.runs import CHANCE_MARGIN, Runs

from . import measures
from .arms import (
    NAMES,
    PAIR,
    arm,
    at_low_rate,
    main_rate,
    rates,
    rates_from_main,
)
from .measures import (
    CLEAR_GAIN,
    FAR_MORE,
    IDENTITY_ERROR,
    NEAR_WORST,
    SIMILAR,
    SIMILAR_ACCURACY,
    SIMILAR_COSINE,
    Statistic,
)

PAPER = "Santurkar et al. (2018)"
OBJECTION = "Cohen et al. (2021)"
GUESSING = 1 - CHANCE_MARGIN  # As a share of the loss of guessing.
FASTER = f"the geometric mean of the training loss is at most {CLEAR_GAIN} of the plain net's"
SMOOTHER = f"its {NEAR_WORST:.0%} quantile over probes is at most {CLEAR_GAIN} of the plain net's"
SMOOTHNESS = {
    "loss range": measures.loss_range,
    "gradient change": measures.gradient_change,
    "effective β": measures.beta,
}
IDENTITY = Fair("quick", "It is an identity, which is true of any BatchNorm layer.")
FASTER_HEADLINE = Headline(
    "trains_faster",
    holds="BatchNorm trains faster",
    fails="BatchNorm does not train clearly faster",
    numbers="its mean loss is {estimate} times the plain net's",
)
TERMS = {
    "BatchNorm": "A layer that rescales each unit to mean 0 and variance 1 over the batch.",
    "plain net": "The same net with no norm.",
    "gradient drift": "How much a layer's gradient changes when the layers before it take their "
    "step. The paper calls it internal covariate shift.",
    "movement": "How far the mean and the spread of a unit's values shift during training.",
    "loss range": "The highest loss less the lowest, over several step sizes along the gradient.",
    "effective β": "The gradient's largest change per distance moved along it. Lower is smoother.",
}
LINKS = {
    PAPER: "https://arxiv.org/abs/1805.11604v3",
    OBJECTION: "https://arxiv.org/abs/2103.00065",
    "Ioffe and Szegedy (2015)": "https://arxiv.org/abs/1502.03167",
}

Compared = tuple[str, np.ndarray]  # What was measured, and its value in each seed.


class SharedClaim(NamedTuple):
    """A claim that either study can add, with the arguments of `Study.claim`."""

    judge: Analysis[Evidence]
    threshold: str
    source: str


def claim(threshold: str, source: str) -> Callable[[Analysis[Evidence]], SharedClaim]:
    """Like `Study.claim`, but leaves it to `judged_beside` to add the claim to a study."""
    return lambda judge: SharedClaim(judge, threshold, source)


def judged_beside(
    study: Study, figure: Analysis[Figure], *claims: SharedClaim, fair: Fair, note: str = ""
) -> None:
    """Adds the claims to the study, beside one of its figures."""
    for judge, threshold, source in claims:
        study.claim(threshold=threshold, source=source, figure=figure, fair=fair, note=note)(judge)


def _unless_diverged(statistic: Statistic) -> Statistic:
    """Probes of a run that blew up cover only its start, so they compare with nothing."""
    return lambda run: np.nan if run.status == "diverged" else statistic(run)


def _name(seeds: Runs) -> str:
    return with_outcome(NAMES[seeds[0].config.model.norm], seeds)


def _alone(runs: Runs, norm: str, what: str, statistic: Statistic) -> Compared:
    seeds = arm(runs, norm)
    return f"{what}, {_name(seeds)} at rate {main_rate(runs):g}", per_seed(statistic, seeds)


def _ratio(runs: Runs, norm: str, what: str, statistic: Statistic) -> Compared:
    ours, plain = arm(runs, norm), arm(runs, "none")
    values = per_seed(lambda a, b: np.divide(statistic(a), statistic(b)), ours, plain)
    return f"{what}, {_name(ours)} / {_name(plain)} at rate {main_rate(runs):g}", values


def _gap(runs: Runs, norms: tuple[str, str], what: str, statistic: Statistic) -> Compared:
    first, second = (arm(runs, norm) for norm in norms)
    values = per_seed(lambda a, b: statistic(a) - statistic(b), first, second)
    return f"{what}, {_name(first)} minus {_name(second)} at rate {main_rate(runs):g}", values


def _faster(runs: Runs, norm: str) -> Evidence:
    return at_most(*_ratio(runs, norm, "mean loss", measures.mean_loss), CLEAR_GAIN)


def _smoother(runs: Runs, norm: str, what: str) -> Evidence:
    statistic = _unless_diverged(measures.near_worst(SMOOTHNESS[what]))
    return at_most(*_ratio(runs, norm, what, statistic), CLEAR_GAIN)


def _against_guessing(runs: Runs, norm: str) -> Compared:
    what = "final loss / loss of guessing"
    return _alone(runs, norm, what, lambda run: run.final_loss / run.data.chance_loss)


def _cosine_lost(runs: Runs) -> Compared:
    sound = [run for norm in PAIR for run in arm(runs, norm) if run.status != "diverged"]
    undefined = sum(int(measures.drift(run, "cosine").isnull().sum()) for run in sound)
    remark = f" (without {undefined} that are NaN, as a gradient is zero)" if undefined else ""
    return _gap(runs, PAIR, f"median cosine{remark}", _unless_diverged(measures.drift_cosine))


@claim(FASTER, f"{PAPER}, figures 1 and 3")
def trains_faster(runs: Runs) -> Evidence:
    """BatchNorm trains faster."""
    return _faster(runs, "batch")


@claim("at the highest rate, BatchNorm converges and the plain net does not", f"{PAPER}, figure 1")
def survives_high_rate(runs: Runs) -> Evidence:
    """BatchNorm survives a rate at which the plain net fails."""
    highest = runs.where(learning_rate=rates(runs)[0])
    plain_fails = at_least(*_against_guessing(highest, "none"), GUESSING)
    if plain_fails.verdict == "fails" and main_rate(highest) == main_rate(runs):
        raise MissingRuns(f"The plain net learns at {main_rate(runs):g}; no higher rate was run.")
    return all_of(plain_fails, below(*_against_guessing(highest, "batch"), GUESSING))


@claim(
    f"movement since step 0 is within a factor of {SIMILAR:g} of the plain net's",
    f"{PAPER}, figure 1c",
)
def moves_as_much(runs: Runs) -> Evidence:
    """Activation distributions move about as much with BatchNorm as without."""
    movement = _unless_diverged(measures.total_movement)
    return between(*_ratio(runs, "batch", "movement", movement), 1 / SIMILAR, SIMILAR)


@claim(f"movement in one step is at least {FAR_MORE:g} times the plain net's", f"{PAPER}, figure 8")
def noise_moves_more(runs: Runs) -> Evidence:
    """Noisy BatchNorm moves activation distributions far more."""
    movement = _unless_diverged(measures.step_movement)
    return at_least(*_ratio(runs, "noisy_batch", "movement in one step", movement), FAR_MORE)


@claim(FASTER, f"{PAPER}, figure 2")
def noisy_trains_faster(runs: Runs) -> Evidence:
    """Noisy BatchNorm still trains faster than the plain net."""
    return _faster(runs, "noisy_batch")


@claim("the plain net converges, and with the noise it does not", f"{PAPER}, section 2.1")
def noise_stops_plain(runs: Runs) -> Evidence:
    """The same noise stops the plain net from training."""
    learns = below(*_against_guessing(runs, "none"), GUESSING)
    stops = at_least(*_against_guessing(runs, "noise"), GUESSING)
    if learns.verdict == "fails":
        return inconclusive(f"The plain net must learn without noise, but: {learns.details[0]}")
    return all_of(learns, stops)


@claim(
    f"final test accuracy is at most {SIMILAR_ACCURACY:g} points below BatchNorm's",
    f"{PAPER}, section 2.1, which leaves test time open",
)
def noisy_tests_as_well(runs: Runs) -> Evidence:
    """Evaluated with the noise's expectation, noisy BatchNorm tests about as well as BatchNorm."""
    accuracy = _unless_diverged(measures.final_test_accuracy)
    lost = _gap(runs, ("batch", "noisy_batch"), "test accuracy in points", accuracy)
    return at_most(*lost, SIMILAR_ACCURACY)


@claim(
    f"over layers and the first half of training, the median cosine is at most {SIMILAR_COSINE} "
    f"above the plain net's, and the median L2 difference at least 1/{SIMILAR:g} of it",
    f"{PAPER}, figure 3",
)
def drift_not_reduced(runs: Runs) -> Evidence:
    """BatchNorm does not reduce gradient drift."""
    difference = _ratio(runs, "batch", "median L2 difference", _unless_diverged(measures.drift_l2))
    return all_of(
        at_least(*_cosine_lost(runs), -SIMILAR_COSINE), at_least(*difference, 1 / SIMILAR)
    )


@claim(
    f"at the main rate or a lower one, the median cosine is at least {SIMILAR_COSINE} below the "
    "plain net's",
    f"{PAPER}, figure 3",
)
def drift_raised(runs: Runs) -> Evidence:
    """BatchNorm can raise gradient drift."""
    each_rate = (runs.where(learning_rate=rate) for rate in rates_from_main(runs))
    return any_of(*(at_least(*_cosine_lost(group), SIMILAR_COSINE) for group in each_rate))


@claim(SMOOTHER, f"{PAPER}, figures 4a and 10a")
def narrows_loss_range(runs: Runs) -> Evidence:
    """BatchNorm narrows the range of the loss along the gradient."""
    return _smoother(runs, "batch", "loss range")


@claim(f"for the largest gradient change, {SMOOTHER}", f"{PAPER}, figures 4b and 10b")
def gradients_more_predictive(runs: Runs) -> Evidence:
    """BatchNorm makes gradients more predictive."""
    return _smoother(runs, "batch", "gradient change")


@claim(SMOOTHER, f"{PAPER}, figures 4c and 10c")
def lowers_beta(runs: Runs) -> Evidence:
    """BatchNorm lowers effective β."""
    return _smoother(runs, "batch", "effective β")


@claim(f"for each of the three measures, {SMOOTHER}", f"{PAPER}, section 3.1, at a rate not shown")
def smoother_at_low_rate(runs: Runs) -> Evidence:
    """BatchNorm smooths the landscape at the lower rate too."""
    return all_of(*(_smoother(at_low_rate(runs), "batch", what) for what in SMOOTHNESS))


def same_benefits(norm: str) -> SharedClaim:
    """The claim that an Lp norm helps as BatchNorm does."""

    def judge(runs: Runs) -> Evidence:
        return all_of(_faster(runs, norm), *(_smoother(runs, norm, what) for what in SMOOTHNESS))

    judge.__name__ = f"{norm}_same_benefits"
    judge.__doc__ = f"The {NAMES[norm]} also trains faster and smooths the landscape."
    threshold = f"{FASTER}; for each of the three measures, {SMOOTHER}"
    return SharedClaim(judge, threshold, f"{PAPER}, figures 5, 12 and 13")


@claim(
    f"the two sides differ by at most {IDENTITY_ERROR:.0%} in 99% of units and probes",
    f"{PAPER}, Theorem 4.1, with m for its misprinted √m",
)
def gradient_identity(runs: Runs) -> Evidence:
    """Theorem 4.1 gives the gradient's norm at the input of a real BatchNorm layer."""
    error = _unless_diverged(measures.worst_identity_error)
    gaps = _alone(runs, "batch", "99% quantile of the gap", error)
    return exactly(*gaps, 0, within=IDENTITY_ERROR)


AT_EDGE = f"its median over the second half of training is within a factor of {SIMILAR:g}"


@claim(AT_EDGE, OBJECTION)
def beta_at_edge(runs: Runs) -> Evidence:
    """For sizes up to the step really taken, β sits near 2 / rate with or without BatchNorm."""
    share = _unless_diverged(measures.share_of_edge)
    shares = (_alone(runs, norm, "β / (2 / rate)", share) for norm in PAIR)
    return all_of(*(between(*found, 1 / SIMILAR, SIMILAR) for found in shares))


@claim(AT_EDGE, OBJECTION)
def beta_at_edge_at_low_rate(runs: Runs) -> Evidence:
    """At the lower rate too, β within the step sits near 2 / rate with or without BatchNorm."""
    return beta_at_edge.judge(at_low_rate(runs))


@claim(
    f"with and without BatchNorm, the first third of the hidden layers moves at most {CLEAR_GAIN} "
    "as far since step 0 as the last third",
    f"Ioffe and Szegedy (2015); {PAPER}, figure 9",
)
def deeper_moves_more(runs: Runs) -> Evidence:
    """Activation distributions move more in deeper layers."""
    share = _unless_diverged(measures.shallow_over_deep)
    shares = (_alone(runs, norm, "shallow / deep movement", share) for norm in PAIR)
    return all_of(*(at_most(*found, CLEAR_GAIN) for found in shares))
