"""The step sweep: the loss and its gradient along the direction of descent."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree, Scalar

from research.cpu import value_and_grad
from research.objective import Inputs
from research.probes.common import Loss, Model, distance, norm, probe


class StepSweep(NamedTuple):
    """What a step of each size a along the gradient g finds."""

    loss: Float[Array, " size"]  # L(W - a g).
    gradient_change: Float[Array, " size"]  # ||grad L(W - a g) - g||.
    beta: Scalar  # The largest change per distance moved.
    gradient_norm: Scalar  # ||g||.


def step_sweep(
    loss: Loss, params: Model, step_sizes: ArrayLike | list[float], *, batch: Any = None
) -> StepSweep:
    """How far the gradient g at W can be trusted, after Santurkar et al. (2018), section 3.2.

    For each size a, the result holds L(W - a g) and the gradient change ||grad L(W - a g) - g||.
    Effective `beta` is the largest change per distance moved, change / (|a| ||g||). It is NaN
    where nothing moves, and infinite where a step overflows.

    >>> sweep = step_sweep(lambda w: 2 * w**2, jnp.array(1.0), [0.25, 0.5])
    >>> sweep.loss.tolist(), sweep.beta.item()
    ([0.0, 2.0], 4.0)
    """
    return _step_sweep(loss, params, batch, sizes=jnp.atleast_1d(jnp.asarray(step_sizes, float)))


@probe()
def _step_sweep(loss: Loss, params: PyTree, batch: Inputs, sizes: Array) -> StepSweep:
    def visit(gradient: PyTree, size: Array) -> tuple[PyTree, tuple[Scalar, Scalar]]:
        moved = jax.tree.map(lambda w, g: w - size.astype(g.dtype) * g, params, gradient)
        value, there = value_and_grad(loss)(moved, batch)
        kept = jax.tree.map(lambda new, g: jnp.where(size == 0, new, g), there, gradient)
        return kept, (value, distance(there, gradient))

    # A first step of size 0 finds g, so that the net is compiled only once.
    zeros = jax.tree.map(jnp.zeros_like, params)
    gradient, found = jax.lax.scan(visit, zeros, jnp.append(0, sizes))
    losses, changes = (values[1:] for values in found)
    length = norm(gradient)
    # A NaN from a step that overflowed must not hide behind the sizes that did not.
    ratios = jnp.where(jnp.isnan(changes), jnp.inf, changes / length / jnp.abs(sizes))
    beta = ratios.max(where=sizes != 0, initial=0)
    return StepSweep(losses, changes, jnp.where((length > 0) & sizes.any(), beta, jnp.nan), length)
