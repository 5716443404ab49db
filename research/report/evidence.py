"""From a statistic and a threshold to a verdict.

A check is made on each seed. It holds when the seeds agree that it does, and fails when they agree
that it does not. They agree when they are unanimous, or when their majority passes a two-sided sign
test at 5% (8 of 9, 13 of 16, 41 of 64). A seed whose statistic is NaN counts against both sides.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr

from research.errors import MissingRuns
from research.store.runs import Runs, one_arm

Verdict = Literal["holds", "fails", "inconclusive"]
SIGNIFICANCE = 0.05


class Evidence(NamedTuple):
    """A verdict, and the measurements that led to it."""

    verdict: Verdict  # "holds", "fails" or "inconclusive".
    details: tuple[str, ...]  # What was measured, one line for each check.
    seeds: int | None = None  # The fewest behind any check; None if none is taken over seeds.


def per_seed(statistic: Callable[..., Any], *arms: Runs) -> np.ndarray:
    """`statistic(run of the first arm, run of the second, ...)` for each seed that all have."""
    by_seed = [{run.config.seed: run for run in one_arm(arm)} for arm in arms]
    shared = [seed for seed in by_seed[0] if all(seed in runs for runs in by_seed)]
    if not shared:
        raise MissingRuns("The arms to compare have no seed in common.")
    with np.errstate(all="ignore"):
        return np.array([statistic(*(runs[seed] for runs in by_seed)) for seed in shared], float)


def above(name: str, values: ArrayLike, threshold: float) -> Evidence:
    """Checks that `values`, one for each seed, are above `threshold`."""
    return _vote(name, values, lambda x: x > threshold, f"above {number(threshold)}")


def below(name: str, values: ArrayLike, threshold: float) -> Evidence:
    """Checks that `values`, one for each seed, are below `threshold`."""
    return _vote(name, values, lambda x: x < threshold, f"below {number(threshold)}")


def at_least(name: str, values: ArrayLike, threshold: float) -> Evidence:
    """Checks that `values`, one for each seed, are `threshold` or more."""
    return _vote(name, values, lambda x: x >= threshold, f"at least {number(threshold)}")


def at_most(name: str, values: ArrayLike, threshold: float) -> Evidence:
    """Checks that `values`, one for each seed, are `threshold` or less."""
    return _vote(name, values, lambda x: x <= threshold, f"at most {number(threshold)}")


def between(name: str, values: ArrayLike, low: float, high: float) -> Evidence:
    """Checks that `values`, one for each seed, are from `low` to `high`."""
    wanted = f"from {number(low)} to {number(high)}"
    return _vote(name, values, lambda x: (low <= x) & (x <= high), wanted)


def exactly(name: str, values: ArrayLike, expected: float) -> Evidence:
    """For what should be true by construction: one seed that differs refutes it."""
    return _vote(name, values, lambda x: x == expected, f"exactly {number(expected)}", veto=True)


def fact(true: bool, detail: str) -> Evidence:
    """A check that is not taken seed by seed."""
    return Evidence("holds" if true else "fails", (detail,))


def inconclusive(reason: str) -> Evidence:
    """Gives no verdict, and says why."""
    return Evidence("inconclusive", (reason,))


def all_of(*checks: Evidence) -> Evidence:
    """Fails if any check fails, and holds only if all hold."""
    return _combine(checks, ("fails", "inconclusive", "holds"))


def any_of(*checks: Evidence) -> Evidence:
    """Holds if any check holds, and fails only if all fail."""
    return _combine(checks, ("holds", "inconclusive", "fails"))


def number(x: float) -> str:
    """Writes `x` to four significant digits, with no exponent for everyday sizes."""
    return f"{x:,.0f}" if 1e3 <= abs(x) < 1e6 else f"{x:.4g}"


def _combine(checks: tuple[Evidence, ...], precedence: tuple[Verdict, ...]) -> Evidence:
    if not checks:
        return inconclusive("There was nothing to check.")
    verdict = min((check.verdict for check in checks), key=precedence.index)
    details = tuple(detail for check in checks for detail in check.details)
    return Evidence(verdict, details, min((c.seeds for c in checks if c.seeds), default=None))


def _vote(
    name: str,
    values: ArrayLike,
    passes: Callable[[np.ndarray], np.ndarray],
    wanted: str,
    *,
    veto: bool = False,
) -> Evidence:
    every = np.atleast_1d(np.asarray(values, float))
    if every.ndim > 1:
        raise ValueError(f"{name}: expected one number a seed, but got shape {every.shape}.")
    seeds, defined = len(every), np.sort(every[~np.isnan(every)])
    if not len(defined):
        return inconclusive(f"{name}: undefined (NaN) in every seed.")
    yes = int(passes(defined).sum())
    no = len(defined) - yes

    def agree(votes: int) -> bool:
        return votes == seeds or 2 * bdtr(seeds - votes, seeds, 0.5) < SIGNIFICANCE

    holds, fails = (yes == seeds, no > 0) if veto else (agree(yes), agree(no))
    verdict: Verdict = "holds" if holds else "fails" if fails else "inconclusive"
    if seeds == 1:
        relation = "" if holds and veto else f", {'' if holds else 'not '}{wanted}"
        found = f"{number(defined[0])}{relation} (one seed only)"
    else:
        found = f"{_spread(defined)}; {yes} of {seeds} seeds are {wanted}"
    if len(defined) < seeds:
        found += f"; undefined (NaN) in {seeds - len(defined)}"
    elif verdict == "inconclusive":
        found += ", so the seeds disagree"
    return Evidence(verdict, (f"{name}: {found}.",), seeds)


def _spread(ordered: np.ndarray) -> str:
    low, high = number(ordered[0]), number(ordered[-1])
    with np.errstate(invalid="ignore"):
        return low if low == high else f"median {number(np.median(ordered))} ({low} to {high})"
