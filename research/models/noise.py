"""Per-element noise: that of noisy BatchNorm, and dropout.

On CPU, `jax.random` takes longer to fill a feature map than the convolution that made it. So the
key only seeds a hash of each element's index, which XLA vectorizes and fuses into its consumer.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from research.cpu.hashing import mix

Shape = tuple[int, ...]

UNIT_SHIFT = (-0.5, 0.5)
UNIT_SCALE = (1.0, 1.25)
JITTER = 0.1


def add_noise(a: Array, key: Array | None) -> Array:
    """Returns s a + m, the noise of Santurkar et al. (2018), or its expectation given no key.

    Each unit (the last axis) draws mu from U(-0.5, 0.5) and sigma from U(1, 1.25). Each element
    then draws m from U(mu - 0.1, mu + 0.1), and s from a normal of mean sigma and deviation 0.1.
    """
    if key is None:
        return a * (sum(UNIT_SCALE) / 2)
    seeds = jax.random.bits(key, (5, 2), jnp.uint32)
    mu = _uniform(seeds[0], a.shape[-1:], a.dtype, *UNIT_SHIFT)
    sigma = _uniform(seeds[1], a.shape[-1:], a.dtype, *UNIT_SCALE)
    shift = mu + _uniform(seeds[2], a.shape, a.dtype, -JITTER, JITTER)
    return (sigma + JITTER * _normal(seeds[3:], a.shape, a.dtype)) * a + shift


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    """Zeroes each element with probability `rate`, keeping the mean. The identity given no key."""
    if key is None or rate == 0:
        return x
    draws = _uniform(jax.random.bits(key, (2,), jnp.uint32), x.shape, jnp.float32, 0, 1)
    return jnp.where(draws < rate, 0, x / (1 - rate))


def _normal(seeds: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Standard normal draws, to within 0.003 in the distribution function.

    They are the sum of 32 coin flips and a uniform. The exact `erf_inv`, once XLA has fused it
    into the backward pass, is not vectorized, and makes a step several times slower.
    """
    heads = lax.population_count(_bits(seeds[0], shape)).astype(jnp.int32).astype(dtype)
    return (heads - 16 + _uniform(seeds[1], shape, dtype, -0.5, 0.5)) / math.sqrt(32 / 4 + 1 / 12)


def _uniform(seed: Array, shape: Shape, dtype: DTypeLike, low: float, high: float) -> Array:
    fraction = (_bits(seed, shape) >> 8).astype(jnp.int32).astype(jnp.float32) / 2**24
    return (low + (high - low) * fraction).astype(dtype)


def _bits(seed: Array, shape: Shape) -> Array:
    """32 random bits an element, from a seed of two 32-bit words."""
    index = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    # With one round, two seeds would give shifted copies of one sequence.
    return mix(mix(index + seed[0]) ^ seed[1])
