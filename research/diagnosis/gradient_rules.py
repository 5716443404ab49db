"""Faults of the gradient's way back: it vanishes, explodes, or never arrives.

The rules compare layers with each other, so that the scale of the loss does not matter.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from research.diagnosis.finding import Finding, finding, listing
from research.diagnosis.snapshot import CallStats, Snapshot
from research.diagnosis.sums import dot, is_nonzero, norm

VANISHED = 1e-3  # A gradient below this share of the last layer's has vanished.
FLAT_LOSS = 1e-6  # The last layer's own gradient has vanished below this share of the loss.
EXPLODED = 1e3  # A gradient above this multiple of the last layer's has exploded.
HUGE_OUTPUT = 50  # The deviation above which the last layer's outputs may be too large.
FITTED = 1e-6  # A loss this near 0 has no need of a gradient.


def vanishing_gradient(snapshot: Snapshot, stuck: Collection[str]) -> Finding | None:
    """Finds layers that little gradient reaches. `stuck` are those with dead or saturated units."""
    calls, loss = snapshot.calls, abs(snapshot.loss)
    last = [call for call in calls if call.role.last]
    if not last or not (top := max(last, key=_strength)).arriving:
        return None
    if loss > FITTED and _strength(top) < FLAT_LOSS * min(loss, 1):
        return finding(
            "vanishing_gradient",
            [top.layer],
            f"The loss is {loss:.3g}, yet the gradient at this last layer's output has norm "
            f"{top.arriving:.2g}.",
            "Look between it and the loss for a saturated sigmoid or softmax, or a tiny factor. "
            "Give the loss logits rather than probabilities.",
        )
    # A small last layer holds back every other alike, and grows within a few steps.
    kernel = max((snapshot.leaves[leaf] for leaf in top.role.weights.leaves), key=np.size)
    floor = VANISHED * _strength(top) * min(norm([kernel]) / math.sqrt(top.units), 1)
    fed = {call.role.weights for call in calls if _strength(call, len(top.output)) >= floor}
    # A faint branch of a residual net does no harm while the layers before it are fed.
    alive = {i for i, call in enumerate(calls) if call.role.weights in fed}
    faint = [call for i, call in enumerate(calls) if alive.isdisjoint({i, *call.role.upstream})]
    measurable = [call for call in faint if call.arriving and not call.role.last]
    if not measurable:
        return None
    # Before those, a gradient of exactly 0 has underflowed.
    starved = [calls[i] for i in sorted(measurable[0].role.upstream)] + measurable
    first = starved[0]
    size = f"has norm {first.arriving:.2g}" if first.arriving else "underflows to 0"
    remedy = (
        "Use ReLU or tanh rather than sigmoid, with He's or Glorot's initializer, or add norms or "
        "skip connections."
    )
    if blocking := [call.layer for call in starved if call.layer in stuck]:
        remedy = f"It has to pass the stuck units of {listing(blocking)}, so free those first."
    return finding(
        "vanishing_gradient",
        (call.layer for call in starved),
        f"The gradient at its output {size}, against {top.arriving:.2g} at {top.layer}.",
        remedy,
    )


def _strength(call: CallStats, min_rows: int = 1) -> float:
    """The arriving gradient, corrected for what shrinks it harmlessly.

    An average shares it out among places, and a norm divides it by the outputs' deviation.
    `min_rows` keeps a decoder's first layers from being blamed for having few places.
    """
    rows = max(len(call.output), min_rows)
    return call.arriving * math.sqrt(rows) * max(call.std, 1)


def exploding_gradient(snapshot: Snapshot) -> Finding | None:
    """Finds a gradient that grows on its way back, or that huge outputs inflate."""
    calls, loss = snapshot.calls, snapshot.loss
    last = [call for call in calls if call.role.last and call.arriving]
    if not last:
        return None
    top = max(last, key=lambda call: call.arriving)

    def growth(call: CallStats) -> float:
        # A norm enlarges the gradient of small outputs, harmlessly.
        return call.arriving * min(math.hypot(call.mean, call.std), 1) / top.arriving

    remedy = (
        "If training led to this, lower the learning rate. Otherwise start with smaller weights, "
        "as He's initializer gives, or add norms."
    )
    source = _source(calls, top)
    start = "" if calls[0] is top else f"{calls[0].std:.2g} at {calls[0].layer} and "
    scales = f" The outputs' deviation is {start}{top.std:.2g} at {top.layer}."
    if steep := [call for call in calls if growth(call) > EXPLODED]:
        worst = max(steep, key=growth)
        return finding(
            "exploding_gradient",
            (call.layer for call in [source or steep[0], *steep]),
            f"The gradient's norm grows from {top.arriving:.2g} at the output of {top.layer} to "
            f"{worst.arriving:.2g} at that of {worst.layer}.{scales}",
            f"{remedy} In a very deep net, add skip connections.",
        )
    # This is how fast the loss would fall if the outputs shrank: about 0 once they fit the data.
    excess = dot(top.gradient, top.output)
    if top.std > HUGE_OUTPUT and excess > abs(loss) / 2 > FITTED:
        return finding(
            "exploding_gradient",
            [(source or calls[0]).layer],
            f"The outputs are so large that their size alone makes the loss {loss:.3g}, and "
            f"inflates every gradient.{scales}",
            f"Standardize the inputs. {remedy}",
        )
    return None


def _source(calls: Sequence[CallStats], top: CallStats) -> CallStats | None:
    """The one layer, if any, in which most of the outputs' growth takes place."""
    before = 1.0
    for call in calls:
        if top.std > HUGE_OUTPUT and call.std > before * top.std**0.75:
            return call
        before = max(before, call.std)
    return None


def no_gradient(snapshot: Snapshot, explained: Collection[str]) -> Finding | None:
    """Finds parameters that the data cannot move.

    `explained` are layers whose own findings account for the gradients around them.
    """
    calls, layout, stuck = snapshot.calls, snapshot.layout, snapshot.without_gradient()
    if abs(snapshot.loss) <= FITTED and not any(r.arriving for r in calls):
        return None
    causes = {i for i, call in enumerate(calls) if call.layer in explained}
    before = set().union(causes, *(calls[i].role.upstream for i in causes))
    for i, call in enumerate(calls):
        if i in before or (causes & call.role.upstream and not is_nonzero(call.output)):
            stuck -= call.role.weights.leaves
    layers = [name for name, leaves in layout.layers.items() if stuck.intersection(leaves)]
    if not layers:
        return None
    leaves = stuck.intersection(layout.layers[layers[0]])
    own = [call for call in calls if call.role.weights.leaves & leaves]
    if layout.used and not leaves & layout.used:
        cause = "They never meet the data on the way to the loss."
        remedy = "Call the layer and use its result, or remove it."
    elif any(call.arriving for call in own):
        cause = "A gradient does reach the layer's output."
        remedy = "Check whether its input is all 0, or its weights pass through stop_gradient."
    else:
        cut_off = [r.layer for r in calls if r.layer in layers and not r.arriving]
        cause = f"None arrives at the output of {cut_off[-1]}." if cut_off else ""
        remedy = (
            "Look just after that output for stop_gradient, rounding, argmax, a saturated softmax "
            "or all-zero weights."
        )
    paths = listing(snapshot.paths[leaf] for leaf in sorted(leaves))
    return finding(
        "no_gradient",
        layers,
        f"The data's gradient is exactly 0 for {paths}. {cause}".rstrip(),
        remedy,
    )
