"""The extreme eigenvalues of a symmetric matrix that is known only by its products.

This is band Lanczos with thick restarts. Starting from k vectors finds an eigenvalue that is
repeated k times, as those of a net with identical units are. Restarting bounds the memory.

A small residual shows that an estimate is close to an eigenvalue, but not that it is close to the
largest. So the search also goes on until a larger one could hardly have stayed hidden.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Scalar

from research.probes.chunks import while_loop
from research.probes.common import norm
from research.probes.vectors import Vector, orthonormal_rows, orthonormalize, random_like, unit

Product = Callable[[Vector], Vector]

# The chance of missing an eigenvalue that lies just one tolerance beyond the estimate. It falls at
# least in proportion to the distance.
RISK = 1e-3
WARM_NOISE = 0.1  # The length of the random vector that is added to a unit guess.


class Eigenpairs(NamedTuple):
    """The largest eigenvalues in falling order, then the lowest if it was asked for."""

    values: Float[Array, " wanted"]
    vectors: Vector  # A stack of unit vectors.
    residuals: Float[Array, " wanted"]  # |H v - value v| for each pair.
    converged: Bool[Array, ""]  # Whether all of them met the tolerance.
    iterations: Int[Array, ""]  # How many products were taken.


class Search(NamedTuple):
    """Which eigenvalues are wanted."""

    top_k: int  # So many of the largest.
    lowest: bool  # Whether the lowest is wanted too.

    def capacity(self, n: int) -> int:
        """How many vectors of length `n` are multiplied before a restart."""
        usual = 14 + 6 * self.top_k + 6 * self.lowest
        return n if n <= usual + self.top_k else usual


class _Krylov(NamedTuple):
    """Orthonormal rows V, of which `size` have been multiplied and `top_k` more are waiting."""

    basis: Vector
    projection: Float[Array, "rows rows"]  # V H V^T, in the first `size` columns.
    size: Int[Array, ""]
    iterations: Int[Array, ""]
    key: PRNGKeyArray
    log_gain: Float[Array, "2"]  # At the top and the bottom of the spectrum. See `_is_extreme`.


def extreme_eigenpairs(
    multiply: Product, guess: Vector, key: Array, plan: Search, tolerance: float, budget: int
) -> Eigenpairs:
    """Multiplies until every wanted eigenvalue is known to within `tolerance` of its size.

    It takes at most `budget` products. A `guess` at the top eigenvector may be all zeros.
    """
    krylov = while_loop(
        lambda krylov: _unfinished(plan, krylov, tolerance, budget),
        lambda krylov: _extend(plan, krylov, multiply(_next_vector(krylov))),
        _begin(plan, guess, key),
    )
    return _finish(plan, krylov, tolerance)


@functools.partial(jax.jit, static_argnums=0)
def _begin(plan: Search, guess: Vector, key: PRNGKeyArray) -> _Krylov:
    rows, zero = plan.capacity(guess.size) + plan.top_k, jnp.zeros((), int)
    keys = jax.random.split(key, 3)
    # Several eigenvalues need as many random vectors, which leaves no place for a guess.
    guess = unit(guess).only_if(plan.top_k == 1)
    start = guess + unit(random_like(jax.random.normal, keys[0], guess)) * WARM_NOISE
    basis = orthonormal_rows(start.zero_rows(rows).with_rows(0, start), plan.top_k, keys[1])
    log_overlap = jnp.log(WARM_NOISE / norm(start) / math.sqrt(guess.size))
    projection = jnp.zeros((rows, rows), guess.dtype)
    return _Krylov(basis, projection, zero, zero, keys[2], jnp.stack([log_overlap] * 2))


@jax.jit
def _next_vector(krylov: _Krylov) -> Vector:
    return krylov.basis[krylov.size]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _extend(plan: Search, krylov: _Krylov, product: Vector) -> _Krylov:
    basis, projection, size, iterations, key, log_gain = krylov
    key, draw = jax.random.split(key)
    row = size + plan.top_k
    vector, column = orthonormalize(product, basis, row, draw)
    basis, projection = basis.with_rows(row, vector), projection.at[:, size].set(column)
    log_gain -= jnp.log(column[row])
    krylov = _Krylov(basis, projection, size + 1, iterations + 1, key, log_gain)
    if (capacity := plan.capacity(vector.size)) == vector.size:
        return krylov
    # This runs at most once. Unlike `lax.cond`, it does not copy the basis when it has no work.
    return jax.lax.while_loop(
        lambda krylov: krylov.size == capacity, functools.partial(_restart, plan), krylov
    )


def _ritz_pairs(krylov: _Krylov) -> tuple[Array, Array]:
    """The `size` estimates in falling order, then padding: values, and rows of coordinates."""
    rows = len(krylov.projection)
    used = jnp.arange(rows) < krylov.size
    scale = jnp.maximum(norm(krylov.projection), jnp.finfo(krylov.projection.dtype).tiny)
    # Unused rows get the eigenvalue -2, which sorts them below all the others.
    padding = -2 * jnp.eye(rows, dtype=scale.dtype)
    matrix = jnp.where(used[:, None] & used, krylov.projection / scale, padding)
    values, vectors = jnp.linalg.eigh(matrix)
    return scale * values[::-1], vectors.T[::-1]


def _restart(plan: Search, krylov: _Krylov) -> _Krylov:
    """Shrinks a full basis to its best estimates and the rows that are waiting."""
    values, vectors = (x[: -plan.top_k] for x in _ritz_pairs(krylov))
    top, bottom = 4 + 2 * plan.top_k, 2 + 4 * plan.lowest
    best = jnp.concatenate([vectors[:top], vectors[-bottom:]])
    waiting = jnp.eye(len(krylov.projection), dtype=best.dtype)[-plan.top_k :]
    keep = jnp.concatenate([best, waiting])
    projection = keep @ krylov.projection @ best.T
    ends, dropped = jnp.stack([values[0], values[-1]]), values[top:-bottom]
    return krylov._replace(
        basis=krylov.basis.with_rows(0, keep @ krylov.basis),
        projection=jnp.zeros_like(krylov.projection).at[: len(keep), : len(best)].set(projection),
        size=jnp.full_like(krylov.size, len(best)),
        log_gain=krylov.log_gain + jnp.log(jnp.abs(ends[:, None] - dropped[None])).sum(1),
    )


def _assess(plan: Search, krylov: _Krylov, tolerance: float) -> tuple[Array, ...]:
    """The wanted values, their coordinates and residuals, and whether the search may end."""
    estimates, vectors = _ritz_pairs(krylov)
    wanted = jnp.array([*range(plan.top_k), *[krylov.size - 1] * plan.lowest])
    values, vectors = estimates[wanted], vectors[wanted]
    waiting = jnp.arange(len(estimates)) >= krylov.size
    residuals = jax.vmap(norm)(jnp.where(waiting[None], vectors @ krylov.projection.T, 0))
    rounding = 4 * jnp.finfo(values.dtype).eps * norm(krylov.projection)
    margins = jnp.maximum(tolerance * jnp.abs(values), rounding)
    if plan.top_k == 1:
        beyond = values + margins * jnp.array([1, -1][: len(values)], values.dtype)
        sure = _is_extreme(krylov, estimates, beyond)
    else:
        # The bound is for one start vector. Here, a hidden eigenvalue would show in a residual.
        # If nearly all eigenvalues are equal, any random vector looks converged at first.
        explored = krylov.iterations >= min(krylov.basis[0].size, 3 * plan.top_k)
        sure = explored & (residuals <= jnp.maximum(10 * RISK * margins, rounding))
    return values, vectors, residuals, (sure & (residuals <= margins)).all()


def _is_extreme(krylov: _Krylov, estimates: Array, beyond: Array) -> Array:
    """Whether an eigenvalue at `beyond` or further out would have been found by now.

    The waiting row is p(H) start. The polynomial p has a root at each estimate, those dropped at
    restarts included, and is divided by the length of each step. That row has length 1, so the
    start's overlap with an eigenvector whose value is t is at most 1 / |p(t)|. A random start
    rarely overlaps so little. `log_gain` holds the logarithm of its usual overlap, times all the
    factors of p apart from those of the present estimates.
    """
    used = jnp.arange(len(estimates)) < krylov.size
    factors = jnp.log(jnp.abs(beyond[:, None] - estimates[None])).sum(1, where=used[None])
    # A step of length 0 has exhausted the start, and makes the gain infinite or NaN.
    return ~(krylov.log_gain[: len(beyond)] + factors < -math.log(RISK))


@functools.partial(jax.jit, static_argnums=0)
def _unfinished(plan: Search, krylov: _Krylov, tolerance: float, budget: int) -> Scalar:
    can_go_on = (krylov.iterations < budget) & jnp.isfinite(krylov.projection).all()
    return (krylov.size < plan.top_k) | (can_go_on & ~_assess(plan, krylov, tolerance)[-1])


@functools.partial(jax.jit, static_argnums=0)
def _finish(plan: Search, krylov: _Krylov, tolerance: float) -> Eigenpairs:
    values, coordinates, residuals, converged = _assess(plan, krylov, tolerance)
    return Eigenpairs(values, coordinates @ krylov.basis, residuals, converged, krylov.iterations)
