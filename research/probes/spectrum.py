"""The Hessian's whole spectrum, estimated from random vectors: its trace and its density."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from research.errors import InputError
from research.objective import pure
from research.probes.chunks import fori_loop, map_rows
from research.probes.common import Loss, Model, full_precision, norm
from research.probes.lanczos import Product, Vector, random_signs, unit
from research.probes.sharpness import flatten, hessian_product


class Trace(NamedTuple):
    value: Scalar
    standard_error: Scalar


class SpectralDensity(NamedTuple):
    """A curve to draw, and the weighted points that it smooths. Each sums to 1."""

    eigenvalue: Float[Array, " point"]
    density: Float[Array, " point"]
    nodes: Float[Array, "sample step"]
    weights: Float[Array, "sample step"]


def hessian_trace(
    loss: Loss,
    params: Model,
    key: PRNGKeyArray,
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    samples: int = 100,
) -> Trace:
    """The sum of the Hessian's eigenvalues, by Hutchinson's estimator.

        trace H = E[z . H z],  where each entry of z is 1 or -1 at random

    >>> bowl = lambda w: w[0] ** 2 + 2 * w[1] ** 2
    >>> float(hessian_trace(bowl, jnp.ones(2), jax.random.key(0)).value)
    6.0
    """
    if samples < 2:
        raise InputError(f"A standard error needs at least 2 samples, not {samples}.")
    objective = pure(loss, params, batch)
    with full_precision():
        multiply, like = hessian_product(objective, chunk_size), flatten(objective.params)

        def estimate(key: PRNGKeyArray) -> Scalar:
            signs = random_signs(key, like)
            return signs @ multiply(signs)

        estimates = map_rows(estimate, jax.random.split(key, samples))
    return _mean_with_error(estimates)


@jax.jit
def _mean_with_error(estimates: Array) -> Trace:
    mean, count = estimates.mean(), len(estimates)
    return Trace(mean, norm(estimates - mean) / (count * (count - 1)) ** 0.5)


def spectral_density(
    loss: Loss,
    params: Model,
    key: PRNGKeyArray,
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    samples: int = 8,
    steps: int = 64,
    width: float = 0.01,
    points: int = 1024,
) -> SpectralDensity:
    """How the Hessian's n eigenvalues are distributed, by stochastic Lanczos quadrature.

        density(t) = 1/n sum over i of Normal(t; eigenvalue_i, width x the spectrum's range)

    Each sample takes `steps` products. See Ghorbani et al., "An Investigation into Neural Net
    Optimization via Hessian Eigenvalue Density", 2019.

    >>> bowl = lambda w: w[0] ** 2 + 2 * w[1] ** 2
    >>> spectrum = spectral_density(bowl, jnp.ones(2), jax.random.key(0), steps=2)
    >>> round(float(spectrum.weights[spectrum.nodes > 3].sum()), 3)
    0.5
    """
    if min(samples, steps, points) < 1 or width <= 0:
        raise InputError("samples, steps, points and width must all be positive.")
    objective = pure(loss, params, batch)
    with full_precision():
        multiply, like = hessian_product(objective, chunk_size), flatten(objective.params)
        nodes, weights = map_rows(
            lambda key: _quadrature(multiply, unit(random_signs(key, like)), steps),
            jax.random.split(key, samples),
        )
    # A narrower bump would fall between the points, and its eigenvalue would not show.
    return _smooth(nodes, weights / samples, max(width, 1 / points), points)


@functools.partial(jax.jit, static_argnames="points")
def _smooth(nodes: Array, weights: Array, width: float, points: int) -> SpectralDensity:
    low = nodes.min(where=weights > 0, initial=jnp.inf)
    high = nodes.max(where=weights > 0, initial=-jnp.inf)
    # A spectrum of one value has no range, but still needs a bump that can be drawn.
    extent = jnp.maximum(high - low, 0.01 * jnp.abs(high))
    deviation = width * jnp.where(extent > 0, extent, 1)
    grid = jnp.linspace(low - 5 * deviation, high + 5 * deviation, points)
    bumps = jax.scipy.stats.norm.pdf((grid[:, None, None] - nodes) / deviation) / deviation
    return SpectralDensity(grid, (bumps * weights[None]).sum(axis=(1, 2)), nodes, weights)


class _Recurrence(NamedTuple):
    """Lanczos with two vectors. They lose orthogonality, which quadrature does not need."""

    previous: Vector
    current: Vector
    diagonal: Float[Array, " step"]
    off_diagonal: Float[Array, " step"]


def _quadrature(multiply: Product, start: Vector, steps: int) -> tuple[Array, Array]:
    """Nodes and weights that match the first 2 x `steps` moments, start . H^k start."""
    zeros = jnp.zeros(min(steps, len(start)), start.dtype)
    *_, diagonal, off_diagonal = fori_loop(
        len(zeros),
        lambda step, state: _advance(step, state, multiply(state.current)),
        _Recurrence(jnp.zeros_like(start), start, zeros, zeros),
    )
    return _nodes_and_weights(diagonal, off_diagonal)


@jax.jit
def _nodes_and_weights(diagonal: Array, off_diagonal: Array) -> tuple[Array, Array]:
    below = jnp.diag(off_diagonal[:-1], -1)
    nodes, vectors = jnp.linalg.eigh(jnp.diag(diagonal) + below + below.T)
    return nodes, jnp.square(vectors[0])


@jax.jit
def _advance(step: int, state: _Recurrence, product: Vector) -> _Recurrence:
    previous, current, diagonal, off_diagonal = state
    rest = product - off_diagonal[step - 1] * previous
    overlap = current @ rest
    rest -= overlap * current
    # After a breakdown the vectors are zero, and add only nodes of weight zero.
    rest = jnp.where(norm(rest) > 10 * jnp.finfo(rest.dtype).eps * norm(product), rest, 0)
    return _Recurrence(
        current, unit(rest), diagonal.at[step].set(overlap), off_diagonal.at[step].set(norm(rest))
    )
