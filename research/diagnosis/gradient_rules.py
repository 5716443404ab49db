"""Faults of the gradient's way back: it vanishes, explodes, or never arrives.

The rules compare layers with each other, so that the scale of the loss does not matter.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from research.diagnosis.finding import Finding, finding, listing
from research.diagnosis.passes import Leaves, Pass
from research.diagnosis.readings import Reading, dot, norm, without_gradient

VANISHED = 1e-3
FLAT_LOSS = 1e-6
EXPLODED = 1e3
HUGE_OUTPUT = 50
FITTED = 1e-6  # A loss this near 0 has no need of a gradient.


def vanishing_gradient(
    readings: Sequence[Reading], done: Pass, stuck: Collection[str]
) -> Finding | None:
    """`stuck` are the layers with dead or saturated units."""
    last = [reading for reading in readings if reading.role.last]
    if not last or not (top := max(last, key=_pull)).arriving:
        return None
    loss = abs(float(done.captured.loss))
    if loss > FITTED and _pull(top) < FLAT_LOSS * min(loss, 1):
        return finding(
            "vanishing_gradient",
            [top.layer],
            f"The loss is {loss:.3g}, yet the gradient at this last layer's output has norm "
            f"{top.arriving:.2g}.",
            "Look between it and the loss for a saturated sigmoid or softmax, or a tiny factor. "
            "Give the loss logits rather than probabilities.",
        )
    # A small last layer holds back every other alike, and grows within a few steps.
    floor = VANISHED * _pull(top) * min(_gain(top, done.leaves), 1)
    pulls = [_pull(reading, len(top.output)) for reading in readings]
    fed = {reading.role.weights for i, reading in enumerate(readings) if pulls[i] >= floor}
    # A faint branch of a residual net does no harm while the layers before it are fed.
    faint = [
        reading
        for reading in readings
        if not any(r.role.weights in fed for r in [reading, *_upstream(reading, readings)])
    ]
    measurable = [reading for reading in faint if reading.arriving and not reading.role.last]
    if not measurable:
        return None
    # Before those, a gradient of exactly 0 has underflowed.
    starved = [*_upstream(measurable[0], readings), *measurable]
    first = starved[0]
    size = f"has norm {first.arriving:.2g}" if first.arriving else "underflows to 0"
    remedy = (
        "Use ReLU or tanh rather than sigmoid, with He's or Glorot's initializer, or add norms or "
        "skip connections."
    )
    if blocking := [reading.layer for reading in starved if reading.layer in stuck]:
        remedy = f"It has to pass the stuck units of {listing(blocking)}, so free those first."
    return finding(
        "vanishing_gradient",
        (reading.layer for reading in starved),
        f"The gradient at its output {size}, against {top.arriving:.2g} at {top.layer}.",
        remedy,
    )


def _pull(reading: Reading, fewest_rows: int = 1) -> float:
    """The arriving gradient, corrected for what shrinks it harmlessly.

    An average shares it out among places, and a norm divides it by the outputs' deviation.
    `fewest_rows` keeps a decoder's first layers from being blamed for having few places.
    """
    rows = max(len(reading.output), fewest_rows)
    return reading.arriving * math.sqrt(rows) * max(reading.std, 1)


def _gain(reading: Reading, leaves: Leaves) -> float:
    kernels = [leaves[leaf] for leaf in reading.role.weights.leaves]
    return norm([max(kernels, key=np.size)]) / math.sqrt(reading.units)


def _upstream(reading: Reading, readings: Sequence[Reading]) -> list[Reading]:
    return [readings[i] for i in sorted(reading.role.upstream)]


def exploding_gradient(readings: Sequence[Reading], loss: float) -> Finding | None:
    last = [reading for reading in readings if reading.role.last and reading.arriving]
    if not last:
        return None
    top = max(last, key=lambda reading: reading.arriving)

    def growth(reading: Reading) -> float:
        # A norm enlarges the gradient of small outputs, harmlessly.
        return reading.arriving * min(math.hypot(reading.mean, reading.std), 1) / top.arriving

    remedy = (
        "If training led to this, lower the learning rate. Otherwise start with smaller weights, "
        "as He's initializer gives, or add norms."
    )
    steep = [reading for reading in readings if growth(reading) > EXPLODED]
    if steep:
        worst = max(steep, key=growth)
        return finding(
            "exploding_gradient",
            (reading.layer for reading in [_source(readings, top) or steep[0], *steep]),
            f"The gradient's norm grows from {top.arriving:.2g} at the output of {top.layer} to "
            f"{worst.arriving:.2g} at that of {worst.layer}.{_scales(readings, top)}",
            f"{remedy} In a very deep net, add skip connections.",
        )
    # This is how fast the loss would fall if the outputs shrank: about 0 once they fit the data.
    excess = dot(top.gradient, top.output)
    if top.std > HUGE_OUTPUT and excess > abs(loss) / 2 > FITTED:
        return finding(
            "exploding_gradient",
            [(_source(readings, top) or readings[0]).layer],
            f"The outputs are so large that their size alone makes the loss {loss:.3g}, and "
            f"inflates every gradient.{_scales(readings, top)}",
            f"Standardize the inputs. {remedy}",
        )
    return None


def _source(readings: Sequence[Reading], top: Reading) -> Reading | None:
    """The one layer, if any, in which most of the outputs' growth takes place."""
    before = 1.0
    for reading in readings:
        if top.std > HUGE_OUTPUT and reading.std > before * top.std**0.75:
            return reading
        before = max(before, reading.std)
    return None


def _scales(readings: Sequence[Reading], top: Reading) -> str:
    first = readings[0]
    start = "" if first is top else f"{first.std:.2g} at {first.layer} and "
    return f" The outputs' deviation is {start}{top.std:.2g} at {top.layer}."


def no_gradient(
    readings: Sequence[Reading], done: Pass, explained: Collection[str]
) -> Finding | None:
    """`explained` are layers whose own findings account for the gradients around them."""
    anatomy, stuck = done.anatomy, without_gradient(done)
    if abs(float(done.captured.loss)) <= FITTED and not any(r.arriving for r in readings):
        return None
    causes = {i for i, reading in enumerate(readings) if reading.layer in explained}
    before = set().union(causes, *(readings[i].role.upstream for i in causes))
    for i, reading in enumerate(readings):
        if i in before or (causes & reading.role.upstream and not reading.output.any()):
            stuck -= reading.role.weights.leaves
    layers = {name: stuck.intersection(leaves) for name, leaves in anatomy.layers.items()}
    layers = {name: leaves for name, leaves in layers.items() if leaves}
    if not layers:
        return None
    leaves = next(iter(layers.values()))
    own = [reading for reading in readings if reading.role.weights.leaves & leaves]
    if anatomy.used and not leaves & anatomy.used:
        cause = "They never meet the data on the way to the loss."
        remedy = "Call the layer and use its result, or remove it."
    elif any(reading.arriving for reading in own):
        cause = "A gradient does reach the layer's output."
        remedy = "Check whether its input is all 0, or its weights pass through stop_gradient."
    else:
        cut_off = [r.layer for r in readings if r.layer in layers and not r.arriving]
        cause = f"None arrives at the output of {cut_off[-1]}." if cut_off else ""
        remedy = (
            "Look just after that output for stop_gradient, rounding, argmax, a saturated softmax "
            "or all-zero weights."
        )
    paths = listing(anatomy.paths[leaf] for leaf in sorted(leaves))
    return finding(
        "no_gradient",
        layers,
        f"The data's gradient is exactly 0 for {paths}. {cause}".rstrip(),
        remedy,
    )
