"""Faults of a layer's units: copies of each other, dead, or saturated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from research.diagnosis.finding import Finding, finding
from research.diagnosis.snapshot import CallStats, Snapshot
from research.diagnosis.sums import is_nonzero, reduced
from research.probes.units import FLAT_SLOPE

DISTINCT_SHARE = 0.5  # A layer is symmetric if at most this share of its units are distinct.
ROUNDING = 1e-5  # Copies of a unit compute the same values to within this relative error.
DEAD_SHARE = 0.6
MIN_ROWS = 16  # On fewer inputs, a healthy unit is often off on all.
SIGNIFICANCE = 1e-3  # Of the sign test that compares dead units with those that are always on.
SATURATED_SHARE = 0.6


def symmetric_units(first: Snapshot, awake: Snapshot) -> Finding | None:
    """Finds hidden layers whose units are mostly copies of each other.

    `awake` is the same net after its all-zero weights have taken a step.
    """
    found = [
        (call, later)
        for call, later in zip(first.calls, awake.calls, strict=True)
        if not call.role.last and call.distinct <= DISTINCT_SHARE * call.units
        # Equal weights may still have different biases, or different inputs in a grouped layer.
        if reduced(_mostly_agree, call.output)
        # Zeros at the end of a residual branch get different gradients, and part at once.
        if is_nonzero(call.kernel) or reduced(_mostly_agree, later.gradient)
    ]
    if not found:
        return None
    call, later = found[0]
    outlook = (
        "They get the same gradients too, so training cannot tell them apart."
        if reduced(_mostly_agree, later.gradient)
        else "Their gradients differ, so they can part, but they start as a narrower layer."
    )
    kinds = "one set" if call.distinct == 1 else f"{call.distinct} distinct sets"
    return finding(
        "symmetric_units",
        (call.layer for call, _ in found),
        f"Its {call.units} units are copies, with only {kinds} of weights among them. {outlook}",
        "Draw the weights at random, as He's or Glorot's initializer does.",
    )


def _mostly_agree(columns: Any) -> bool:
    """Whether most columns equal another one up to rounding, judged by a random sum of each."""
    mixer = np.random.default_rng(0).standard_normal(len(columns), np.float32)
    xp = columns.__array_namespace__()
    sums = xp.sort(mixer @ columns)
    return 1 + (xp.diff(sums) > ROUNDING * abs(sums).max()).sum() <= DISTINCT_SHARE * len(sums)


def dead_units(calls: Sequence[CallStats]) -> Finding | None:
    """Finds layers in which most units are off on every example."""
    if not (dead := _in_every_call(_is_dead, calls)):
        return None
    first = dead[0]
    blocked = " No gradient passes through it." if first.dead == 1 else ""
    return finding(
        "dead_units",
        (call.layer for call in dead),
        f"{first.dead:.0%} of its {first.units} units are off on every example. Its output has "
        f"mean {first.mean:.3g} and deviation {first.std:.3g}.{blocked}",
        "Start biases at 0 and centre the inputs. If training killed the units, lower the "
        "learning rate or use a leaky ReLU.",
    )


def _is_dead(call: CallStats) -> bool:
    # A layer whose input is 0 is off as well, through no fault of its own.
    if not (call.dead >= DEAD_SHARE and is_nonzero(call.output)):
        return False
    # Deep in a healthy net the examples look alike, and as many units are always on as always off.
    off, on = (round(share * call.units) for share in (call.dead, call.always_on))
    chance = sum(math.comb(off + on, k) for k in range(on + 1)) / 2 ** (off + on)
    return call.dead == 1 or (len(call.output) >= MIN_ROWS and chance < SIGNIFICANCE)


def saturated_units(calls: Sequence[CallStats]) -> Finding | None:
    """Finds layers whose non-linearity is flat at most of their outputs."""
    if not (flat := _in_every_call(lambda call: call.saturated >= SATURATED_SHARE, calls)):
        return None
    first = flat[0]
    return finding(
        "saturated_units",
        (call.layer for call in flat),
        f"The non-linearity's slope is under {FLAT_SLOPE} at {first.saturated:.0%} of its outputs, "
        f"which have mean {first.mean:.3g} and deviation {first.std:.3g}.",
        "Standardize the inputs, start with smaller weights and biases, or add a norm before the "
        "non-linearity.",
    )


def _in_every_call(
    is_faulty: Callable[[CallStats], bool], calls: Sequence[CallStats]
) -> list[CallStats]:
    """The faulty calls. Shared weights still learn if any one of their calls is healthy."""
    healthy = {call.role.weights for call in calls if not is_faulty(call)}
    return [call for call in calls if call.role.weights not in healthy]
