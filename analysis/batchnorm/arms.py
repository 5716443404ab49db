"""Finds the BatchNorm studies' arms and layers, at any rate and depth."""

import math
from collections.abc import Iterable

from research.errors import MissingRuns
from research.store.runs import Run, Runs

NAMES = {
    "none": "plain",
    "batch": "BatchNorm",
    "noisy_batch": "noisy BatchNorm",
    "noise": "plain with noise",
    "l1": "L1 norm",
    "l2": "L2 norm",
    "linf": "L∞ norm",
}
PAIR = ("none", "batch")
NOISY = (*PAIR, "noisy_batch")
LP = ("l1", "l2", "linf")


def rates(runs: Runs) -> list[float]:
    """From the highest to the lowest."""
    return sorted(runs.by("learning_rate"), reverse=True)


def main_rate(runs: Runs) -> float:
    """The rate with the most runs; among equals, the middle one."""
    counts = {rate: len(group) for rate, group in runs.by("learning_rate").items()}
    tied = sorted(rate for rate in counts if counts[rate] == max(counts.values()))
    return tied[len(tied) // 2]


def rates_from_main(runs: Runs) -> list[float]:
    """The main rate and those below it. Above it, the plain net is expected to fail."""
    return [rate for rate in rates(runs) if rate <= main_rate(runs)]


def at_low_rate(runs: Runs) -> Runs:
    """The runs at the lowest rate, which must be below the main one."""
    *higher, lowest = rates_from_main(runs)
    if not higher:
        raise MissingRuns(f"There is no run at a rate below {lowest:g}.")
    return runs.where(learning_rate=lowest)


def arm(runs: Runs, norm: str) -> Runs:
    """One norm's seeds at the main rate."""
    return runs.where(norm=norm, learning_rate=main_rate(runs))


def present(runs: Runs, norms: Iterable[str]) -> dict[str, Runs]:
    """Those of the norms that were run at the main rate, since a figure can show the rest."""
    rate, wanted = main_rate(runs), list(norms)
    found = runs.where(learning_rate=rate).by("norm")
    if not found.keys() & wanted:
        raise MissingRuns(f"There is no run at rate {rate:g} with norm {' or '.join(wanted)}.")
    return {norm: found[norm] for norm in wanted if norm in found}


def beside_lp(runs: Runs) -> dict[str, Runs]:
    """The plain net and BatchNorm, beside at least one of the Lp norms."""
    return present(runs, PAIR) | present(runs, LP)


def pairs_at(runs: Runs, wanted: Iterable[float]) -> dict[float, dict[str, Runs]]:
    """The plain and BatchNorm arms at each of these rates."""
    return {rate: present(runs.where(learning_rate=rate), PAIR) for rate in wanted}


def first_seed(seeds: Runs) -> Run:
    """The run with the lowest seed."""
    return min(seeds, key=lambda run: run.config.seed)


def layers_like(runs: Runs, numbers: Iterable[int], *, of: int) -> list[str]:
    """The hidden layers at the same relative depth as `numbers` in a net `of` so many layers."""
    hidden = runs[0].layers[:-1]
    if not hidden:
        raise MissingRuns("The net has no hidden layer.")
    # Rounding up keeps a shallow net from showing layer 1, whose input never changes.
    places = {math.ceil((number - 1) * (len(hidden) - 1) / (of - 2)) for number in numbers}
    return [hidden[place] for place in sorted(places)]
