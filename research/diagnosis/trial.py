"""Whether the step is too large, found by taking steps on a copy of the parameters."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from research.diagnosis.finding import Finding, finding
from research.diagnosis.gradient_rules import FITTED
from research.diagnosis.passes import Leaves, Pass, quick_options
from research.diagnosis.readings import dot, without_gradient

Optimizer: TypeAlias = float | optax.GradientTransformation
"""A number is the rate of plain gradient descent."""

SMOOTH_STEPS = 4  # A trial ends early once the loss has recovered, and falls for so many in a row.
STEPS, LATE_STEPS = 30, 5
# As shares of the first loss: a peak this far above it, and the fall that must follow.
RECOVERIES = ((0.0, -0.05), (0.5, 0.2), (10.0, 0.5))
MOST_TENTHS = 8


def step_too_large(
    first: Pass, at: Callable[[Leaves], Pass], optimizer: Optimizer, structure: Any
) -> Finding | None:
    update = _updates(optimizer, first.leaves, structure)
    done, losses = first, [float(first.captured.loss)]
    first_update: Leaves = []
    while len(losses) <= STEPS and math.isfinite(losses[-1]):
        falling = len(losses) > SMOOTH_STEPS and max(np.diff(losses)[-SMOOTH_STEPS:]) <= 0
        if falling and not _went_wrong(losses[0], max(losses), losses[-1], first, done):
            return None
        step = update(done)
        first_update = first_update or step
        done = at(_moved(done.leaves, step))
        losses.append(float(done.captured.loss))
    start, peak, late = losses[0], max(losses), float(np.mean(losses[-LATE_STEPS:]))
    if not math.isfinite(late):
        course = f"to {losses[-1]} at step {len(losses) - 1}"
    elif peak - start > FITTED and _went_wrong(start, peak, late, first, done):
        course = f"up to {peak:.3g}, and leaves it near {late:.3g} after {STEPS} steps"
    else:
        return None

    def expected_fall(layer: str) -> float:
        return -sum(dot(first.captured.gradients[i], first_update[i]) for i in layers[layer])

    layers = first.anatomy.layers
    plain = isinstance(optimizer, float)
    method = f"plain gradient descent at rate {optimizer:g}" if plain else "a fresh optimizer"
    remedy = "Lower the learning rate, or warm it up."
    for share in (10.0**-power for power in range(1, MOST_TENTHS + 1)):
        if float(at(_moved(first.leaves, first_update, share)).captured.loss) < start:
            smaller = f"rate {share * optimizer:g}" if plain else f"{share:g} times the size"
            remedy = f"Lower the learning rate: one step at {smaller} lowers the loss."
            break
    return finding(
        "step_too_large",
        [max(layers, key=expected_fall)],
        f"On this batch, {method} takes the loss from {start:.3g} {course}. This layer's update "
        "has the largest effect on the loss.",
        remedy + " If you use another optimizer, pass it as optimizer=." * plain,
    )


def _went_wrong(start: float, peak: float, late: float, first: Pass, last: Pass) -> bool:
    """Many healthy runs overshoot at first, so what counts is whether the loss recovers."""
    rise, fall = peak - start, start - late
    if any(rise > up * abs(start) and fall < down * abs(start) for up, down in RECOVERIES):
        return True
    # After a spike has killed a layer, the last bias alone still lowers the loss.
    killed = without_gradient(last) - without_gradient(first)
    return rise > abs(start) and late > FITTED and bool(killed)


def _moved(leaves: Leaves, step: Leaves, share: float = 1.0) -> Leaves:
    pairs = zip(leaves, step, strict=True)
    return [np.asarray(leaf + share * change).astype(leaf.dtype) for leaf, change in pairs]


def _updates(optimizer: Optimizer, leaves: Leaves, structure: Any) -> Callable[[Pass], Leaves]:
    """The change of each leaf after a pass. It keeps the optimizer's state between calls."""
    if isinstance(optimizer, float):
        return lambda done: [-optimizer * gradient for gradient in done.captured.gradients]
    state = _jitted(optimizer.init)(structure.unflatten(leaves))

    def update(done: Pass) -> Leaves:
        nonlocal state
        gradients, params = map(structure.unflatten, (done.captured.gradients, done.leaves))
        step, state = _jitted(optimizer.update)(gradients, state, params)
        return [np.asarray(change) for change in jax.tree.leaves(step)]

    return update


@functools.lru_cache(maxsize=32)
def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=quick_options())
