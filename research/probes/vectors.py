"""Vectors with one entry for each parameter, which stay split over devices as the weights are."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar

from research.probes.common import norm, widen
from research.tracing.graph import explicit_sharding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    """One vector, or a stack of them along a first axis. The operators act as on an array."""

    blocks: list[Array]  # Together they hold the entries.

    def map(self, function: Callable[..., Array], *others: "Vector") -> "Vector":
        """`function` of each block, and of the matching blocks of the others."""
        return jax.tree.map(function, self, *others)

    @property
    def dtype(self) -> Any:
        """The type of the entries."""
        return self.blocks[0].dtype

    @property
    def size(self) -> int:
        """How many entries there are in all."""
        return sum(block.size for block in self.blocks)

    def __add__(self, other: "Vector") -> "Vector":
        return self.map(jnp.add, other)

    def __sub__(self, other: "Vector") -> "Vector":
        return self.map(jnp.subtract, other)

    def __mul__(self, factor: Any) -> "Vector":
        return self.map(lambda x: x * factor)

    def __getitem__(self, rows: Any) -> "Vector":
        return self.map(lambda x: x[rows])

    def __matmul__(self, other: "Vector") -> Scalar:
        def dot(a: Array, b: Array) -> Scalar:
            sharding = explicit_sharding(a)
            everywhere = sharding and sharding.update(spec=jax.P())
            return jnp.tensordot(a, b, a.ndim, out_sharding=everywhere)

        return functools.reduce(jnp.add, map(dot, self.blocks, other.blocks))

    def __rmatmul__(self, weights: Array) -> "Vector":
        return self.map(lambda x: jnp.tensordot(weights, x, 1))

    def with_rows(self, start: Any, rows: "Vector") -> "Vector":
        """This stack, with a row or a stack of rows written over it from `start` on."""
        return self.map(lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, start, 0), rows)

    def only_if(self, condition: Any) -> "Vector":
        """This vector, or else zeros."""
        return self.map(lambda x: jnp.where(condition, x, 0))

    def zero_rows(self, count: int) -> "Vector":
        """A stack of so many zero vectors like this one."""
        return self.only_if(False).map(lambda x: jnp.broadcast_to(x, (count, *x.shape)))


@jax.jit
def flatten(tree: PyTree) -> Vector:
    """All leaves as one vector, in at least float32."""
    leaves = jax.tree.leaves(widen(tree))
    # One block compiles sooner, but joining leaves that are split over devices would gather them.
    if jax.device_count() == 1:
        return Vector([ravel_pytree(leaves)[0]])
    return Vector([leaf.astype(jnp.result_type(*leaves)) for leaf in leaves])


@jax.jit
def unflatten(vector: Vector, like: PyTree) -> PyTree:
    """The inverse of `flatten`."""
    if jax.device_count() == 1:
        flat, unravel = ravel_pytree(like)
        return unravel(vector.blocks[0].astype(flat.dtype))
    tree = jax.tree.unflatten(jax.tree.structure(like), vector.blocks)
    return jax.tree.map(lambda x, leaf: x.astype(leaf.dtype), tree, like)


@jax.jit
def unit(vector: Vector) -> Vector:
    """`vector` at length 1, or all zeros if it has no direction."""
    length = norm(vector)
    return vector.map(lambda x: x / length).only_if((length > 0) & jnp.isfinite(length))


def placed_like(x: Array, values: Any) -> Array:
    """`values` with the shape and type of `x`, and split over devices as it is, on any mesh."""
    return jnp.where(False, x, jnp.asarray(values, x.dtype))


@functools.partial(jax.jit, static_argnums=0)
def random_like(sample: Callable[..., Array], key: PRNGKeyArray, like: PyTree) -> PyTree:
    """Draws of `sample`, such as `jax.random.normal`, shaped and split over devices like `like`."""

    def draw(key: PRNGKeyArray, x: Array) -> Array:
        noise = sample(key, x.shape, x.dtype, out_sharding=explicit_sharding(x))
        return placed_like(x, noise)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, map(draw, jax.random.split(key, len(leaves)), leaves))


def orthonormalize(
    vector: Vector, basis: Vector, count: Array, key: PRNGKeyArray
) -> tuple[Vector, Array]:
    """A new row for `basis[:count]`, and the coordinates of `vector` once that is appended.

    If those rows already span `vector`, the new one is random. If they span everything, it is zero.
    """

    def subtract(row: Array, carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        rest, coordinates = carry
        overlap = basis[row] @ rest
        return rest - basis[row] * overlap, coordinates.at[row].add(overlap)

    def remainder(vector: Vector) -> tuple[Vector, Array]:
        # A second pass removes the first one's rounding. If that was most of it, nothing is left.
        none = jnp.zeros(len(basis.blocks[0]), basis.dtype)
        once, coordinates = jax.lax.fori_loop(0, count, subtract, (vector, none))
        twice, coordinates = jax.lax.fori_loop(0, count, subtract, (once, coordinates))
        length = norm(twice)
        new = (length > norm(once) / 2) & (count < float(vector.size))
        coordinates = coordinates.at[count].set(jnp.where(new, length, 0))
        return twice.map(lambda x: x / length).only_if(new), coordinates

    row, coordinates = remainder(vector)
    row = jax.lax.cond(
        coordinates[count] > 0,
        lambda: row,
        lambda: remainder(random_like(jax.random.normal, key, vector))[0],
    )
    return row, coordinates


@functools.partial(jax.jit, static_argnames="count")
def orthonormal_rows(stack: Vector, count: int, key: PRNGKeyArray) -> Vector:
    """The stack, with each of its first `count` rows made orthonormal to those before it."""

    def replace(row: Array, basis: Vector) -> Vector:
        new, _ = orthonormalize(basis[row], basis, row, jax.random.fold_in(key, row))
        return basis.with_rows(row, new)

    return jax.lax.fori_loop(0, count, replace, stack)
