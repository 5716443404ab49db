"""The step sweep: the loss and its gradient along the direction of descent."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree, Scalar

from research.probes.common import Loss, bind, distance, map_points, norm, probe


class StepSweep(NamedTuple):
    loss: Float[Array, " size"]
    gradient_change: Float[Array, " size"]
    beta: Scalar
    gradient_norm: Scalar


def step_sweep(
    loss: Loss, params: PyTree, step_sizes: ArrayLike | list[float], *, batch: Any = None
) -> StepSweep:
    """How far the gradient g at W can be trusted, after Santurkar et al. (2018), section 3.2.

    For each size a, the result holds L(W - a g) and the gradient change ||grad L(W - a g) - g||.
    Effective `beta` is the largest change per distance moved, change / (|a| ||g||). It is NaN
    where g is zero, and infinite where a step overflows.

    >>> sweep = step_sweep(lambda w: 2 * w**2, jnp.array(1.0), [0.25, 0.5])
    >>> sweep.loss.tolist(), sweep.beta.item()
    ([0.0, 2.0], 4.0)
    """
    return _step_sweep(loss, params, batch, sizes=jnp.atleast_1d(jnp.asarray(step_sizes, float)))


@probe()
def _step_sweep(loss: Loss, params: PyTree, batch: Any, sizes: Array) -> StepSweep:
    loss_and_gradient = jax.jit(jax.value_and_grad(bind(loss, batch)))
    _, gradient = loss_and_gradient(params)

    def at(size: Array) -> tuple[Scalar, Scalar]:
        moved = jax.tree.map(lambda w, g: (w - size * g).astype(w.dtype), params, gradient)
        value, there = loss_and_gradient(moved)
        return value, distance(there, gradient)

    losses, changes = map_points(at, sizes)
    length = norm(gradient)
    # A NaN from a step that overflowed must not hide behind the sizes that did not.
    ratios = jnp.where(jnp.isnan(changes), jnp.inf, changes / length / jnp.abs(sizes))
    beta = ratios.max(where=sizes != 0, initial=0)
    return StepSweep(losses, changes, jnp.where(length > 0, beta, jnp.nan), length)
