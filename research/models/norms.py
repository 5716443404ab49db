"""Normalizations. Units are on the last axis, and examples on the one before it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from research.models.noise import add_noise, dropout

__all__ = ["EPSILON", "NORMS", "Norm", "add_noise", "dropout", "normalize"]

EPSILON = 1e-5

Axes = tuple[int, ...]
Moments = tuple[Array, Array]


class Norm(NamedTuple):
    """How a layer normalizes its output."""

    moments: Callable[[Array, Axes], Moments] | None
    per_example: bool = False
    noisy: bool = False


def standard_moments(y: Array, axes: Axes) -> Moments:
    centre = y.mean(axes, keepdims=True)
    return centre, jnp.sqrt(jnp.square(y - centre).mean(axes, keepdims=True) + EPSILON)


def l1_moments(y: Array, axes: Axes) -> Moments:
    return y.mean(axes, keepdims=True), jnp.abs(y).mean(axes, keepdims=True) + EPSILON


def l2_moments(y: Array, axes: Axes) -> Moments:
    return y.mean(axes, keepdims=True), jnp.sqrt(jnp.square(y).mean(axes, keepdims=True) + EPSILON)


def linf_moments(y: Array, axes: Axes) -> Moments:
    return y.mean(axes, keepdims=True), jnp.abs(y).max(axes, keepdims=True) + EPSILON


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
    """Returns the normalized `y`, and the centre and spread that were used."""
    if norm.moments is None:
        raise ValueError("This norm has no moments to normalize by.")
    kept = y.ndim - (2 if norm.per_example else 1)
    if running is None or norm.per_example:
        centre, spread = norm.moments(y, tuple(a for a in range(y.ndim) if a != kept))
    else:
        centre, spread = running
    return (y - centre) * (scale / spread) + offset, (centre.ravel(), spread.ravel())
