"""Normalizations. Units are on the last axis, and examples on the one before it.

A new norm is one function, from values and axes to their centre and spread, and a line in `NORMS`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

EPSILON = 1e-5

Axes = tuple[int, ...]
Moments = tuple[Array, Array]


class Norm(NamedTuple):
    """How a layer normalizes its output.

    Attributes:
        moments: The centre and spread over the given axes, which are kept. None for no norm.
        per_example: Whether each example has its own moments, rather than each unit.
        noisy: Whether the layer then calls `noise.add_noise`.
    """

    moments: Callable[[Array, Axes], Moments] | None
    per_example: bool = False
    noisy: bool = False


def standard_moments(y: Array, axes: Axes) -> Moments:
    """The mean and standard deviation."""
    centre = y.mean(axes, keepdims=True)
    # Centring first keeps the variance accurate far from 0. Centring on a constant saves the
    # backward pass a reduction; the last term is 0, and keeps second derivatives exact.
    fixed = lax.stop_gradient(centre)
    variance = jnp.square(y - fixed).mean(axes, keepdims=True) - jnp.square(centre - fixed)
    return centre, _root(variance)


def l1_moments(y: Array, axes: Axes) -> Moments:
    """The mean, and the mean of |y| before centring."""
    return y.mean(axes, keepdims=True), _root(jnp.abs(y).mean(axes, keepdims=True) ** 2)


def l2_moments(y: Array, axes: Axes) -> Moments:
    """The mean, and the root mean square before centring."""
    return y.mean(axes, keepdims=True), _root(jnp.square(y).mean(axes, keepdims=True))


def linf_moments(y: Array, axes: Axes) -> Moments:
    """The mean, and the largest |y| before centring."""
    return y.mean(axes, keepdims=True), _root(jnp.abs(y).max(axes, keepdims=True) ** 2)


def _root(squared_spread: Array) -> Array:
    """Gives every spread the same floor, so that a constant unit has finite gradients."""
    return jnp.sqrt(squared_spread + EPSILON)


NORMS = {
    "none": Norm(None),
    "batch": Norm(standard_moments),
    "noisy_batch": Norm(standard_moments, noisy=True),
    "noise": Norm(None, noisy=True),
    "l1": Norm(l1_moments),
    "l2": Norm(l2_moments),
    "linf": Norm(linf_moments),
    "layer": Norm(standard_moments, per_example=True),
}


def normalize(
    norm: Norm, y: Array, scale: Array, offset: Array, running: Moments | None = None
) -> tuple[Array, Moments]:
    """Computes scale (y - centre) / spread + offset.

    Args:
        norm: A norm that has moments.
        y: Dense values (example, unit), or maps (height, width, example, unit).
        scale: One factor per unit.
        offset: One shift per unit.
        running: Per-unit moments to use in place of the batch's. A per-example norm ignores them.

    Returns:
        The output, and the centre and spread that were used, as vectors.
    """
    if norm.moments is None:
        raise ValueError("This norm has no moments to normalize by.")
    if running is None or norm.per_example:
        kept = y.ndim - (2 if norm.per_example else 1)
        centre, spread = norm.moments(y, tuple(axis for axis in range(y.ndim) if axis != kept))
    else:
        centre, spread = running
    return (y - centre) * (scale / spread) + offset, (centre.ravel(), spread.ravel())
