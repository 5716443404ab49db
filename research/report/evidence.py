"""From a statistic in each seed, and a threshold, to a verdict.

A check estimates the statistic's median over seeds, with a 95% interval. It holds when the whole
interval is on the wanted side of the threshold, and fails when the whole interval is on the other.

The interval is that of the sign test, from `scipy.stats.quantile_test`. Its ends are two of the
seeds' own values, so it assumes nothing about their distribution, and an infinite value from a run
that diverged does no harm. In return it needs six seeds. Only `exactly` and `fact` decide on fewer.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from research.errors import MissingRuns
from research.store.runs import Runs, one_arm

Verdict = Literal["holds", "fails", "inconclusive"]
CONFIDENCE = 0.95
MIN_SEEDS = 6  # Five seeds all fall on one side of their median 6% of the time.
MAX_SUGGESTED_SEEDS = 256


class Estimate(NamedTuple):
    """A number that sums up the seeds, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


Estimator = Callable[[np.ndarray], Estimate]


class Check(NamedTuple):
    """One statistic, set against its threshold."""

    name: str  # What was measured.
    values: tuple[float, ...]  # One for each seed. They may be infinite or NaN.
    estimate: float  # By default their median. For an exact check, the one that is furthest off.
    interval: tuple[float, float] | None  # None if the check is exact, or has too few seeds.
    wanted: str  # The condition in words, such as "at most 0.9".
    thresholds: tuple[float, ...]  # The one or two numbers in that condition.
    accepted: tuple[float, float]  # The lowest and the highest value that meet it.
    verdict: Verdict
    exact: bool  # Whether the condition must be met in every seed.
    passing: int | None  # How many seeds meet it; None if it is not about single seeds.
    seeds_needed: int | None  # If inconclusive: how many seeds like these would decide it, if any.

    @property
    def detail(self) -> str:
        """The estimate, its interval and the number of seeds, in one line."""
        seeds, undefined = len(self.values), int(np.isnan(self.values).sum())
        if undefined == seeds:
            return f"{self.name}: undefined (NaN) in every seed."
        found = number(self.estimate)
        if self.interval:
            found += f" (95% interval {' to '.join(map(number, self.interval))})"
        if self.passing is None:
            found += f" over {seeds} seeds; must be {self.wanted}"
        elif seeds == 1:
            found += f" in one seed; must be {self.wanted}"
        else:
            found += f"; {self.passing} of {seeds} seeds are {self.wanted}"
        return f"{self.name}: {found}{f'; undefined (NaN) in {undefined}' if undefined else ''}."


class Evidence(NamedTuple):
    """A verdict, and the measurements that led to it."""

    verdict: Verdict  # "holds", "fails" or "inconclusive".
    details: tuple[str, ...]  # What was measured, one line for each check.
    seeds: int | None = None  # The fewest behind any check; None if none is taken over seeds.
    checks: tuple[Check, ...] = ()  # The numbers in those lines.
    reason: str = ""  # If inconclusive: why, and whether more seeds would help.
    seeds_needed: int | None = None  # If more seeds would help: about how many in all.


def per_seed(statistic: Callable[..., Any], *arms: Runs) -> np.ndarray:
    """`statistic(run of the first arm, run of the second, ...)` for each seed that all have."""
    by_seed = [{run.config.seed: run for run in one_arm(arm)} for arm in arms]
    shared = [seed for seed in by_seed[0] if all(seed in runs for runs in by_seed)]
    if not shared:
        raise MissingRuns("The arms to compare have no seed in common.")
    with np.errstate(all="ignore"):
        return np.array([statistic(*(runs[seed] for runs in by_seed)) for seed in shared], float)


def quantile_interval(values: np.ndarray, share: float) -> tuple[float, float]:
    """The 95% interval of a quantile. An end that these seeds cannot bound is infinite.

    A NaN might have been anything, so it counts as -inf for the low end and inf for the high one.
    """
    low, high = _ranks(len(values), share)

    def ranked(rank: float, unknown: float) -> float:
        ordered = np.sort(np.where(np.isnan(values), unknown, values))
        return unknown if math.isnan(rank) else float(ordered[int(rank)])

    return ranked(low, -math.inf), ranked(high, math.inf)


@functools.cache
def _ranks(seeds: int, share: float) -> tuple[float, float]:
    """Which of the sorted values are the interval's ends; NaN if there are too few for one."""
    from scipy.stats import quantile_test  # It is slow to import, and many launches judge nothing.

    return quantile_test(np.arange(seeds), p=share).confidence_interval(CONFIDENCE)


def median(values: np.ndarray) -> Estimate:
    """The estimator that checks use by default."""
    defined = values[~np.isnan(values)]
    with np.errstate(invalid="ignore"):
        middle = float(np.median(defined)) if len(defined) else math.nan
    return Estimate(middle, *quantile_interval(values, 0.5))


def above(
    name: str, values: ArrayLike, threshold: float, estimator: Estimator = median
) -> Evidence:
    """Checks that the median of `values`, one for each seed, is above `threshold`."""
    target = _Target("above {}", (threshold,), math.nextafter(threshold, math.inf), math.inf)
    return _by_interval(name, values, target, estimator)


def below(
    name: str, values: ArrayLike, threshold: float, estimator: Estimator = median
) -> Evidence:
    """Checks that the median of `values`, one for each seed, is below `threshold`."""
    target = _Target("below {}", (threshold,), -math.inf, math.nextafter(threshold, -math.inf))
    return _by_interval(name, values, target, estimator)


def at_least(
    name: str, values: ArrayLike, threshold: float, estimator: Estimator = median
) -> Evidence:
    """Checks that the median of `values`, one for each seed, is `threshold` or more."""
    target = _Target("at least {}", (threshold,), threshold, math.inf)
    return _by_interval(name, values, target, estimator)


def at_most(
    name: str, values: ArrayLike, threshold: float, estimator: Estimator = median
) -> Evidence:
    """Checks that the median of `values`, one for each seed, is `threshold` or less."""
    target = _Target("at most {}", (threshold,), -math.inf, threshold)
    return _by_interval(name, values, target, estimator)


def between(
    name: str, values: ArrayLike, low: float, high: float, estimator: Estimator = median
) -> Evidence:
    """Checks that the median of `values`, one for each seed, is from `low` to `high`."""
    return _by_interval(name, values, _Target("from {} to {}", (low, high), low, high), estimator)


def exactly(name: str, values: ArrayLike, expected: float, *, within: float = 0) -> Evidence:
    """For a symmetry or an identity, which chance has no part in. One seed decides it.

    It holds if every seed gives `expected`, and fails if any seed does not. `within` leaves room
    for rounding.
    """
    every = _one_a_seed(name, values)
    defined = every[~np.isnan(every)].tolist()
    passing = sum(expected - within <= x <= expected + within for x in defined)
    verdict: Verdict = "holds" if 0 < passing == len(every) else "inconclusive"
    if passing < len(defined):
        verdict = "fails"
    wanted = f"within {number(within)} of" if within else "exactly"
    check = Check(
        name,
        tuple(every.tolist()),
        estimate=max(defined, key=lambda x: abs(x - expected), default=math.nan),
        interval=None,
        wanted=f"{wanted} {number(expected)}",
        thresholds=(expected - within, expected + within) if within else (expected,),
        accepted=(expected - within, expected + within),
        verdict=verdict,
        exact=True,
        passing=passing,
        seeds_needed=None,
    )
    return _evidence(check)


def fact(true: bool, detail: str) -> Evidence:
    """A check that is not taken seed by seed. Use it only where chance has no part."""
    return Evidence("holds" if true else "fails", (detail,))


def inconclusive(reason: str) -> Evidence:
    """Gives no verdict, and says why."""
    return Evidence("inconclusive", (reason,), reason=reason)


def all_of(*checks: Evidence) -> Evidence:
    """Fails if any check fails, and holds only if all hold."""
    return _combine(checks, ("fails", "inconclusive", "holds"))


def any_of(*checks: Evidence) -> Evidence:
    """Holds if any check holds, and fails only if all fail."""
    return _combine(checks, ("holds", "inconclusive", "fails"))


def number(x: float) -> str:
    """Writes `x` to four significant digits, with no exponent for everyday sizes."""
    return f"{x:,.0f}" if 1e3 <= abs(x) < 1e6 else f"{x:.4g}"


class _Target(NamedTuple):
    """The values from `low` to `high`, both included, meet the condition."""

    words: str
    thresholds: tuple[float, ...]
    low: float
    high: float

    def verdict(self, found: Estimate) -> Verdict:
        if self.low <= found.low and found.high <= self.high:
            return "holds"
        return "fails" if found.high < self.low or found.low > self.high else "inconclusive"


def _by_interval(name: str, values: ArrayLike, target: _Target, estimator: Estimator) -> Evidence:
    every = _one_a_seed(name, values)
    if not len(every):
        return inconclusive(f"{name}: there is no seed.")
    found, enough = estimator(every), len(every) >= MIN_SEEDS
    verdict = target.verdict(found) if enough else "inconclusive"
    passing = int(((target.low <= every) & (every <= target.high)).sum())
    check = Check(
        name,
        tuple(every.tolist()),
        estimate=found.value,
        interval=(found.low, found.high) if enough else None,
        wanted=target.words.format(*map(number, target.thresholds)),
        thresholds=target.thresholds,
        accepted=(target.low, target.high),
        verdict=verdict,
        exact=False,
        passing=passing if estimator is median else None,
        seeds_needed=_seeds_needed(every, target, estimator) if verdict == "inconclusive" else None,
    )
    return _evidence(check)


def _seeds_needed(values: np.ndarray, target: _Target, estimator: Estimator) -> int | None:
    """Doubles the seeds, as if the new ones repeated these, until the interval decides."""
    if np.isnan(values).all():
        return None
    too_few = len(values) < MIN_SEEDS
    seeds = MIN_SEEDS if too_few else 2 * len(values)
    while seeds <= max(MAX_SUGGESTED_SEEDS, 2 * len(values)):
        if target.verdict(estimator(np.resize(values, seeds))) != "inconclusive":
            return seeds
        seeds *= 2
    return MIN_SEEDS if too_few else None  # A few seeds that split evenly show nothing yet.


def _one_a_seed(name: str, values: ArrayLike) -> np.ndarray:
    every = np.atleast_1d(np.asarray(values, float))
    if every.ndim > 1:
        raise ValueError(f"{name}: expected one number a seed, but got shape {every.shape}.")
    return every


def _evidence(check: Check) -> Evidence:
    reason = _reason(check) if check.verdict == "inconclusive" else ""
    seeds = len(check.values)
    return Evidence(check.verdict, (check.detail,), seeds, (check,), reason, check.seeds_needed)


def _reason(check: Check) -> str:
    seeds, undefined = len(check.values), int(np.isnan(check.values).sum())
    if check.seeds_needed:
        cause = "The 95% interval reaches across the threshold."
        if not check.interval:
            cause = f"An interval needs {MIN_SEEDS} seeds, and this has {seeds}."
        return f"{cause} More seeds would help: try --seeds={check.seeds_needed}."
    cause = "The seeds lie about evenly on both sides of the threshold"
    if undefined:
        cause = f"The statistic is undefined in {undefined} of {seeds} seeds"
    return f"{cause}, so more seeds are unlikely to help."


def _combine(parts: tuple[Evidence, ...], precedence: tuple[Verdict, ...]) -> Evidence:
    if not parts:
        return inconclusive("There was nothing to check.")
    verdict = min((part.verdict for part in parts), key=precedence.index)
    # Of the parts that gave the verdict, the hardest one that more seeds would decide speaks.
    speaker = max((p for p in parts if p.verdict == verdict), key=lambda p: p.seeds_needed or 0)
    return speaker._replace(
        details=tuple(detail for part in parts for detail in part.details),
        seeds=min((part.seeds for part in parts if part.seeds), default=None),
        checks=tuple(check for part in parts for check in part.checks),
    )
