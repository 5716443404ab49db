"""Faults of a layer's units: copies of each other, dead, or saturated."""

import math
from collections.abc import Sequence

import numpy as np

from research.diagnosis.finding import Finding, finding
from research.diagnosis.passes import Leaves
from research.diagnosis.readings import Reading, count_distinct, varies
from research.probes.layer_stats import FLAT_SLOPE

DISTINCT_SHARE = 0.5
DEAD_SHARE = 0.6
FEWEST_ROWS = 16  # On fewer inputs, a healthy unit is often off on all.
CHANCE = 1e-3
SATURATED_SHARE = 0.6


def symmetric_units(
    readings: Sequence[Reading], awake: Sequence[Reading], leaves: Leaves
) -> Finding | None:
    """`awake` are the same readings after zero weights have taken a step."""
    found = [
        (now, count_distinct(later.gradient))
        for now, later in zip(readings, awake, strict=True)
        if now.role.mixes and not now.role.last and _few(now.distinct, now)
    ]
    found = [(now, pulls) for now, pulls in found if _are_copies(now, pulls, leaves)]
    if not found:
        return None
    first, pulls = found[0]
    outlook = (
        "They get the same gradients too, so training cannot tell them apart."
        if _few(pulls, first)
        else "Their gradients differ, so they can part, but they start as a narrower layer."
    )
    kinds = "one output" if first.distinct == 1 else f"{first.distinct} distinct outputs"
    return finding(
        "symmetric_units",
        (reading.layer for reading, _ in found),
        f"Its {first.units} units are copies, with only {kinds} among them. {outlook}",
        "Draw the weights at random, as He's or Glorot's initializer does.",
    )


def _few(distinct: int, reading: Reading) -> bool:
    return distinct <= DISTINCT_SHARE * reading.units


def _are_copies(reading: Reading, distinct_gradients: int, leaves: Leaves) -> bool:
    if varies(reading.output):
        return True
    # Equal constant outputs also come from an input of 0, so the weights must decide.
    own = (leaves[leaf] for leaf in reading.role.weights.leaves)
    kernel = max(own, key=lambda leaf: (leaf.size, leaf.ndim))
    if kernel.any():
        return kernel.ndim > 1 and bool(np.all(kernel == kernel[..., :1]))
    return _few(distinct_gradients, reading)  # Zeros at the end of a branch part at once.


def dead_units(readings: Sequence[Reading]) -> Finding | None:
    # A layer whose input is 0 is off as well, through no fault of its own.
    dead = [reading for reading in readings if _is_dead(reading) and reading.output.any()]
    dead = [reading for reading in dead if _in_every_call(reading, dead, readings)]
    if not dead:
        return None
    first = dead[0]
    blocked = " No gradient passes through it." if first.dead == 1 else ""
    return finding(
        "dead_units",
        (reading.layer for reading in dead),
        f"{first.dead:.0%} of its {first.units} units are off on every example. Its output has "
        f"mean {first.mean:.3g} and deviation {first.std:.3g}.{blocked}",
        "Start biases at 0 and centre the inputs. If training killed the units, lower the "
        "learning rate or use a leaky ReLU.",
    )


def _is_dead(reading: Reading) -> bool:
    if not reading.dead >= DEAD_SHARE:
        return False
    if reading.dead == 1:
        return True
    # Deep in a healthy net the examples look alike, and as many units are always on as always off.
    off, on = (round(share * reading.units) for share in (reading.dead, reading.always_on))
    chance = sum(math.comb(off + on, k) for k in range(on + 1)) / 2 ** (off + on)
    return len(reading.output) >= FEWEST_ROWS and chance < CHANCE


def saturated_units(readings: Sequence[Reading]) -> Finding | None:
    flat = [reading for reading in readings if reading.saturated >= SATURATED_SHARE]
    flat = [reading for reading in flat if _in_every_call(reading, flat, readings)]
    if not flat:
        return None
    first = flat[0]
    return finding(
        "saturated_units",
        (reading.layer for reading in flat),
        f"The non-linearity's slope is under {FLAT_SLOPE} at {first.saturated:.0%} of its outputs, "
        f"which have mean {first.mean:.3g} and deviation {first.std:.3g}.",
        "Standardize the inputs, start with smaller weights and biases, or add a norm before the "
        "non-linearity.",
    )


def _in_every_call(one: Reading, faulty: Sequence[Reading], every: Sequence[Reading]) -> bool:
    """Shared weights still learn if any one of their calls is healthy."""

    def calls(readings: Sequence[Reading]) -> int:
        return sum(reading.role.weights == one.role.weights for reading in readings)

    return calls(faulty) == calls(every)
