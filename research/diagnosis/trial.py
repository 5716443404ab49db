"""Steps on a copy of the parameters, which wake all-zero weights and try the optimizer."""

import math

import numpy as np

from research.diagnosis.finding import Finding, finding
from research.diagnosis.gradient_rules import FITTED
from research.diagnosis.snapshot import Leaves, Snapshot
from research.diagnosis.stepping import Update
from research.diagnosis.sums import dot, is_nonzero, is_spread, norm

SMOOTH_STEPS = 4  # A trial ends early once the loss has recovered, and falls for so many in a row.
STEPS, LATE_STEPS = 30, 5  # The trial's length, and how many steps its final loss is the mean of.
# As shares of the first loss: a peak this far above it, and the fall that must follow.
RECOVERIES = ((0.0, -0.05), (0.5, 0.2), (10.0, 0.5))
MAX_TENTHS = 8  # How often a step is cut to a tenth in search of one that lowers the loss.
WAKING_GAIN = 0.1  # The size of a woken kernel, relative to a usual initial one.
MAX_WAKINGS = 8
MAX_WAITS = 1024  # An optimizer that moves nothing in so many calls is taken to have stopped.


def wake(first: Snapshot) -> tuple[Snapshot, list[int]]:
    """The net after its all-zero weights have taken a small step, and the leaves that took one.

    A zero last layer or branch scale blocks the gradient for one step only, which is no fault.
    A step along the gradient lifts such a block, and keeps any symmetry.
    """
    snapshot = first
    woken: list[int] = []
    for _ in range(MAX_WAKINGS):
        leaves, gradients = list(snapshot.leaves), snapshot.gradients
        weights = (leaf for leaf in range(len(leaves)) if leaf not in first.layout.offsets)
        asleep = [
            leaf for leaf in weights if not is_nonzero(leaves[leaf]) and is_nonzero(gradients[leaf])
        ]
        if not asleep or not snapshot.without_gradient():
            break
        for leaf in asleep:
            wide = np.float32 if is_spread(gradients[leaf]) else np.float64
            direction = gradients[leaf].astype(wide) / norm([gradients[leaf]])
            length = WAKING_GAIN * math.sqrt(direction.shape[-1] if direction.ndim else 1)
            leaves[leaf] = (-length * direction).astype(leaves[leaf].dtype)
        if not (following := first.at(leaves)).is_finite():
            break
        snapshot, woken = following, woken + asleep
    return snapshot, woken


def step_too_large(first: Snapshot, update: Update, rate: float | None) -> Finding | None:
    """Takes a few steps on the one batch, and reports a loss that rises and does not recover.

    `rate` is that of plain gradient descent, or None if the updates are an optimizer's.
    """
    snapshot, losses = first, [first.loss]
    first_update: Leaves = []
    while len(losses) <= STEPS and math.isfinite(losses[-1]):
        falling = len(losses) > SMOOTH_STEPS and max(np.diff(losses)[-SMOOTH_STEPS:]) <= 0
        if falling and not _went_wrong(losses[0], max(losses), losses[-1], first, snapshot):
            return None
        if not (step := _real_update(update, snapshot)):
            losses += [snapshot.loss] * LATE_STEPS  # The loss stays there for good.
            break
        first_update = first_update or step
        snapshot = first.at(_moved(snapshot.leaves, step))
        losses.append(snapshot.loss)
    start, peak, late = losses[0], max(losses), float(np.mean(losses[-LATE_STEPS:]))
    if not math.isfinite(late):
        course = f"to {losses[-1]} at step {len(losses) - 1}"
    elif peak - start > FITTED and _went_wrong(start, peak, late, first, snapshot):
        course = f"up to {peak:.3g}, and leaves it near {late:.3g} after {STEPS} steps"
    else:
        return None

    def expected_fall(layer: str) -> float:
        return -sum(dot(first.gradients[i], first_update[i]) for i in layers[layer])

    layers = first.layout.layers
    method = f"plain gradient descent at rate {rate:g}" if rate else "a fresh optimizer"
    remedy = "Lower the learning rate, or warm it up."
    for share in (10.0**-power for power in range(1, MAX_TENTHS + 1)):
        if first.at(_moved(first.leaves, first_update, share)).loss < start:
            smaller = f"rate {share * rate:g}" if rate else f"{share:g} times the size"
            remedy = f"Lower the learning rate: one step at {smaller} lowers the loss."
            break
    return finding(
        "step_too_large",
        [max(layers, key=expected_fall)],
        f"On this batch, {method} takes the loss from {start:.3g} {course}. This layer's update "
        "has the largest effect on the loss.",
        remedy + " If you use another optimizer, pass it as optimizer=." * bool(rate),
    )


def _went_wrong(start: float, peak: float, late: float, first: Snapshot, last: Snapshot) -> bool:
    """Many healthy runs overshoot at first, so what counts is whether the loss recovers."""
    rise, fall = peak - start, start - late
    if any(rise > up * abs(start) and fall < down * abs(start) for up, down in RECOVERIES):
        return True
    # After a spike has killed a layer, the last bias alone still lowers the loss.
    killed = last.without_gradient() - first.without_gradient()
    return rise > abs(start) and late > FITTED and bool(killed)


def _real_update(update: Update, snapshot: Snapshot) -> Leaves:
    """The next update that moves anything, as under gradient accumulation. Empty if none does."""
    for _ in range(MAX_WAITS if any(map(is_nonzero, snapshot.gradients)) else 1):
        step = update(snapshot)
        if any(map(is_nonzero, step)):
            return step
    return []


def _moved(leaves: Leaves, step: Leaves, share: float = 1.0) -> Leaves:
    pairs = zip(leaves, step, strict=True)
    return [(leaf + share * change).astype(leaf.dtype) for leaf, change in pairs]
