"""Per-element noise: that of noisy BatchNorm, and dropout."""

import jax
import jax.numpy as jnp
from jax import Array


def add_noise(a: Array, key: Array | None) -> Array:
    """Returns s a + m, or its expectation when `key` is None."""
    if key is None:
        return 1.125 * a
    keys = jax.random.split(key, 4)
    mu = jax.random.uniform(keys[0], a.shape[-1:], a.dtype, -0.5, 0.5)
    sigma = jax.random.uniform(keys[1], a.shape[-1:], a.dtype, 1, 1.25)
    m = mu + jax.random.uniform(keys[2], a.shape, a.dtype, -0.1, 0.1)
    return (sigma + 0.1 * jax.random.normal(keys[3], a.shape, a.dtype)) * a + m


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    """Zeroes each element with probability `rate`; the identity when `key` is None."""
    if key is None or rate == 0:
        return x
    return jnp.where(jax.random.uniform(key, x.shape) < rate, 0, x / (1 - rate))
