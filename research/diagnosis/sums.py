"""Turns the arrays of a diagnosis into numbers, wherever they lie.

An array on one device is read with NumPy, which compiles nothing. One that is spread over several
stays there, and only the resulting numbers are fetched. Every process gets the same ones.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from research.probes.common import widen
from research.tracing.meshes import on_any_mesh


def is_spread(x: Any) -> bool:
    """Whether an array lies on more than one device."""
    return isinstance(x, jax.Array) and len(x.sharding.device_set) > 1


def readable(x: Any) -> Any:
    """The array in NumPy, unless it is spread over several devices."""
    return x if is_spread(x) else np.asarray(x)


def reduced(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, for a function that takes NumPy or JAX arrays and gives scalars."""
    if any(map(is_spread, arrays)):
        return jax.device_get(_on_devices(function, *arrays))
    return function(*arrays)


def dot(a: Any, b: Any) -> float:
    """The inner product. It stays in range even for entries of 1e-25."""
    if is_spread(a) or is_spread(b):
        return math.prod(map(float, reduced(_factors_of_dot, a, b)))
    return float(np.einsum("i,i", np.ravel(a), np.ravel(b), dtype=np.float64, casting="unsafe"))


def norm(arrays: Iterable[Any]) -> float:
    """The Euclidean norm of all the arrays together."""
    return math.sqrt(sum(dot(array, array) for array in arrays))


def mean_and_std(x: Any) -> tuple[float, float]:
    """The mean and the standard deviation of all entries."""
    if is_spread(x):
        unit, mean, std = map(float, reduced(_scaled_moments, x))
        return unit * mean, unit * std
    mean = float(x.mean(dtype=np.float64))
    return mean, float(np.sqrt(np.maximum(dot(x, x) / x.size - mean * mean, 0)))


def is_nonzero(x: Any) -> bool:
    """Whether any entry differs from 0."""
    return bool(reduced(_any, x))


def count_non_finite(x: Any) -> int:
    """How many entries are NaN or infinite."""
    return int(reduced(_count_non_finite, readable(x)))


@jax.jit(static_argnums=0)
def _on_devices(function: Callable[..., Any], *arrays: Any) -> Any:
    return on_any_mesh(function, *widen(arrays))


def _any(x: Any) -> Any:
    return x.any()


def _count_non_finite(x: Any) -> Any:
    return (~x.__array_namespace__().isfinite(x)).sum()


def _unit(x: jax.Array) -> jax.Array:
    """What to divide by, so that squares stay in range on a device that has no float64."""
    largest = jnp.abs(x).max(initial=0)
    return jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)


def _factors_of_dot(a: jax.Array, b: jax.Array) -> tuple[jax.Array, ...]:
    return _unit(a), _unit(b), ((a / _unit(a)) * (b / _unit(b))).sum()


def _scaled_moments(x: jax.Array) -> tuple[jax.Array, ...]:
    return _unit(x), (x / _unit(x)).mean(), (x / _unit(x)).std()
