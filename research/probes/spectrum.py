"""The Hessian's whole spectrum, estimated from random vectors: its trace and its density."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from research.errors import InputError
from research.probes.chunks import Chunks, fori_loop
from research.probes.common import Loss, Model, norm
from research.probes.lanczos import Product
from research.probes.sharpness import hessian_product
from research.probes.vectors import Vector, flatten, random_like, unit
from research.tracing.program import full_precision


class Trace(NamedTuple):
    """An estimate of the sum of the Hessian's eigenvalues."""

    value: Scalar  # The mean over the samples.
    standard_error: Scalar  # Of that mean.


class SpectralDensity(NamedTuple):
    """A curve to draw, and the weighted points that it smooths. Each sums to 1."""

    eigenvalue: Float[Array, " point"]  # The curve's x axis.
    density: Float[Array, " point"]  # Its height there.
    nodes: Float[Array, "sample step"]  # Each sample's estimates of eigenvalues.
    weights: Float[Array, "sample step"]  # The share of the spectrum that each stands for.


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
    chunks = Chunks(loss, params, batch, chunk_size)
    estimates = _over_random_signs(chunks, key, samples, (), lambda multiply, z: z @ multiply(z))
    mean = estimates.mean()
    return Trace(mean, norm(estimates - mean) / (samples * (samples - 1)) ** 0.5)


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
    chunks = Chunks(loss, params, batch, chunk_size)
    steps = min(steps, flatten(chunks.params).size)
    quadrature = functools.partial(_quadrature, steps=steps)
    nodes, weights = _over_random_signs(chunks, key, samples, (2, steps), quadrature).swapaxes(0, 1)
    # A narrower bump would fall between the points, and its eigenvalue would not show.
    return _smooth(nodes, weights / samples, max(width, 1 / points), points)


def _over_random_signs(chunks: Chunks, key: Array, samples: int, shape: Any, measure: Any) -> Array:
    """`measure(v -> H v, z)`, which has this shape, for each of so many vectors z of 1 and -1."""
    like, keys = flatten(chunks.params), jax.random.split(key, samples)

    def sample(i: int, found: Array) -> Array:
        signs = random_like(jax.random.rademacher, keys[i], like)
        return found.at[i].set(measure(multiply, signs))

    with full_precision():
        multiply = hessian_product(chunks)
        return fori_loop(samples, sample, jnp.zeros((samples, *shape), like.dtype))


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


def _quadrature(multiply: Product, start: Vector, steps: int) -> Array:
    """Nodes and weights that match the first 2 x `steps` moments, start . H^k start.

    This is Lanczos with two vectors. They lose orthogonality, which quadrature does not need.
    """
    state = start.only_if(False), unit(start), jnp.zeros((steps + 1, steps), start.dtype)
    *_, matrix = fori_loop(steps, lambda i, state: _advance(i, *state, multiply(state[1])), state)
    nodes, vectors = jnp.linalg.eigh(matrix[:-1], UPLO="L", symmetrize_input=False)
    return jnp.stack([nodes, jnp.square(vectors[0])])


@jax.jit
def _advance(i: int, previous: Vector, current: Vector, matrix: Array, product: Vector) -> Any:
    """Adds column `i` to the lower half of the tridiagonal matrix."""
    rest = product - previous * matrix[i, i - 1]
    overlap = current @ rest
    rest -= current * overlap
    # After a breakdown the vectors are zero, and add only nodes of weight zero.
    rest = rest.only_if(norm(rest) > 10 * jnp.finfo(rest.dtype).eps * norm(product))
    return current, unit(rest), matrix.at[i, i].set(overlap).at[i + 1, i].set(norm(rest))
