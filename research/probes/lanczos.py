"""The extreme eigenvalues of a symmetric matrix that is known only by its products.

This is band Lanczos with thick restarts. Starting from k vectors finds an eigenvalue that is
repeated k times, as those of a net with identical units are. Restarting bounds the memory.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Scalar

from research.probes.chunks import while_loop
from research.probes.common import norm

Vector = Float[Array, " n"]
Product = Callable[[Vector], Vector]


class Eigenpairs(NamedTuple):
    """The largest eigenvalues in falling order, then the lowest if it was asked for."""

    values: Float[Array, " wanted"]
    vectors: Float[Array, "wanted n"]  # Each has length 1.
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

    basis: Float[Array, "rows n"]
    projection: Float[Array, "rows rows"]  # V H V^T, in the first `size` columns.
    size: Int[Array, ""]
    iterations: Int[Array, ""]
    key: PRNGKeyArray


def extreme_eigenpairs(
    multiply: Product, start: Vector, key: Array, plan: Search, tolerance: float, budget: int
) -> Eigenpairs:
    """Multiplies until |H v - value v| <= tolerance |value| for every wanted pair.

    It takes at most `budget` products. An all-zero `start` is replaced by a random one.
    """
    krylov = while_loop(
        lambda krylov: _unfinished(plan, krylov, tolerance, budget),
        lambda krylov: _extend(plan, krylov, multiply(krylov.basis[krylov.size])),
        _begin(plan, start, key),
    )
    pairs = _assess(plan, krylov, tolerance)
    return pairs._replace(vectors=pairs.vectors @ krylov.basis)


@jax.jit
def unit(vector: Vector) -> Vector:
    """`vector` at length 1, or all zeros if it has no direction."""
    length = norm(vector)
    return jnp.where((length > 0) & jnp.isfinite(length), vector / length, 0)


@functools.partial(jax.jit, static_argnums=0)
def _begin(plan: Search, start: Vector, key: PRNGKeyArray) -> _Krylov:
    rows, zero = plan.capacity(len(start)) + plan.top_k, jnp.zeros((), int)
    keys = jax.random.split(key, 1 + plan.top_k)

    def add_row(row: Array, basis: Array) -> Array:
        guess = jnp.where(row == 0, start, 0)
        return basis.at[row].set(_orthonormalize(guess, basis, row, keys[row])[0])

    basis = jax.lax.fori_loop(0, plan.top_k, add_row, jnp.zeros((rows, len(start)), start.dtype))
    return _Krylov(basis, jnp.zeros((rows, rows), start.dtype), zero, zero, keys[-1])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _extend(plan: Search, krylov: _Krylov, product: Vector) -> _Krylov:
    basis, projection, size, iterations, key = krylov
    key, draw = jax.random.split(key)
    row = size + plan.top_k
    vector, column = _orthonormalize(product, basis, row, draw)
    krylov = _Krylov(
        basis.at[row].set(vector), projection.at[:, size].set(column), size + 1, iterations + 1, key
    )
    if (capacity := plan.capacity(len(vector))) == len(vector):
        return krylov
    # This runs at most once. Unlike `lax.cond`, it does not copy the basis when it has no work.
    return jax.lax.while_loop(
        lambda krylov: krylov.size == capacity, functools.partial(_restart, plan), krylov
    )


def _orthonormalize(
    vector: Vector, basis: Array, count: Array, key: PRNGKeyArray
) -> tuple[Vector, Array]:
    """A new row for `basis[:count]`, and the coordinates of `vector` once that is appended."""

    def subtract(row: Array, carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        rest, coordinates = carry
        overlap = basis[row] @ rest
        return rest - overlap * basis[row], coordinates.at[row].add(overlap)

    def remainder(vector: Vector) -> tuple[Vector, Array]:
        # A second pass removes the first one's rounding. If that was most of it, nothing is left.
        none = jnp.zeros(len(basis), basis.dtype)
        once, coordinates = jax.lax.fori_loop(0, count, subtract, (vector, none))
        twice, coordinates = jax.lax.fori_loop(0, count, subtract, (once, coordinates))
        length = norm(twice)
        new = (length > norm(once) / 2) & (count < len(vector))
        coordinates = coordinates.at[count].set(jnp.where(new, length, 0))
        return jnp.where(new, twice / length, 0), coordinates

    row, coordinates = remainder(vector)
    # At a breakdown the rows span an invariant subspace, and the search goes on outside it.
    row = jax.lax.cond(
        coordinates[count] > 0,
        lambda: row,
        lambda: remainder(jax.random.normal(key, vector.shape, vector.dtype))[0],
    )
    return row, coordinates


def _ritz_pairs(krylov: _Krylov, top: int, bottom: int) -> tuple[Array, Array]:
    """The best estimates at both ends of the spectrum: values, and rows of basis coordinates."""
    rows = len(krylov.projection)
    used = jnp.arange(rows) < krylov.size
    scale = jnp.maximum(norm(krylov.projection), jnp.finfo(krylov.projection.dtype).tiny)
    # Unused rows get the eigenvalue -2, which sorts them below all the others.
    padding = -2 * jnp.eye(rows, dtype=scale.dtype)
    matrix = jnp.where(used[:, None] & used, krylov.projection / scale, padding)
    values, vectors = jnp.linalg.eigh(matrix)
    chosen = jnp.concatenate([rows - 1 - jnp.arange(top), rows - krylov.size + jnp.arange(bottom)])
    return scale * values[chosen], vectors.T[chosen]


def _restart(plan: Search, krylov: _Krylov) -> _Krylov:
    """Shrinks a full basis to its best estimates and the rows that are waiting."""
    top, bottom = 4 + 2 * plan.top_k, 2 + 4 * plan.lowest
    _, best = _ritz_pairs(krylov, top, bottom)
    waiting = jnp.eye(len(krylov.basis), dtype=best.dtype)[-plan.top_k :]
    keep = jnp.concatenate([best, waiting])
    projection = keep @ krylov.projection @ best.T
    return krylov._replace(
        basis=krylov.basis.at[: len(keep)].set(keep @ krylov.basis),
        projection=jnp.zeros_like(krylov.projection).at[: len(keep), : len(best)].set(projection),
        size=jnp.full_like(krylov.size, len(best)),
    )


@functools.partial(jax.jit, static_argnums=0)
def _assess(plan: Search, krylov: _Krylov, tolerance: float) -> Eigenpairs:
    """The wanted pairs so far, with their vectors in the basis's coordinates."""
    values, vectors = _ritz_pairs(krylov, plan.top_k, int(plan.lowest))
    waiting = jnp.arange(len(krylov.projection)) >= krylov.size
    residuals = jax.vmap(norm)(jnp.where(waiting, vectors @ krylov.projection.T, 0))
    rounding = 4 * jnp.finfo(values.dtype).eps * norm(krylov.projection)
    small = residuals <= jnp.maximum(tolerance * jnp.abs(values), rounding)
    # If nearly all eigenvalues are equal, any random vector looks converged at first.
    explored = krylov.iterations >= min(krylov.basis.shape[1], 3 * plan.top_k)
    return Eigenpairs(values, vectors, residuals, small.all() & explored, krylov.iterations)


@functools.partial(jax.jit, static_argnums=0)
def _unfinished(plan: Search, krylov: _Krylov, tolerance: float, budget: int) -> Scalar:
    can_go_on = (krylov.iterations < budget) & jnp.isfinite(krylov.projection).all()
    return (krylov.size < plan.top_k) | (can_go_on & ~_assess(plan, krylov, tolerance).converged)
