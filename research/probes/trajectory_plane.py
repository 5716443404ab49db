"""The loss on the plane of a trajectory's principal components, after Li et al. (2018)."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree, Scalar

from research.errors import InputError
from research.objective import Inputs, parameters, parameters_of_other, take_apart
from research.probes.chunks import Chunks, is_traced
from research.probes.common import Loss, Model, bind_fast, widen
from research.probes.surface import Surface, surface_along, symmetric_axis
from research.probes.vectors import Vector, flatten, orthonormal_rows, unflatten
from research.tracing.program import full_precision

COMPONENTS = 12  # Following so many keeps the top two accurate.


class TrajectoryPlane(NamedTuple):
    """A loss surface, and the path that training took over it."""

    surface: Surface  # The last state is at (0, 0).
    explained: Float[Array, "2"]  # Each axis's share of the trajectory's variance.
    path: Float[Array, "state 2"]  # Every state, projected onto the plane.
    path_loss: Float[Array, " evaluated"]  # At the states themselves, which lie off the plane.
    path_index: Int[Array, " evaluated"]  # Which states those are.


def trajectory_plane(
    loss: Loss,
    states: Sequence[Model],
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    points: int = 25,
    margin: float = 0.2,
    loss_every: int = 1,
) -> TrajectoryPlane:
    """The loss on the plane through the last state along a trajectory's principal components.

    `states` needs only `len` and integer indexing. It is read twice in order, a few at a time.
    The grid reaches past the path by `margin` of its extent. The true loss is taken at every
    `loss_every`-th state, and at the last.

    >>> states = [jnp.array([0.5**step, 0.9**step, 1.0]) for step in range(20)]
    >>> round(float(trajectory_plane(jnp.sum, states).explained.sum()), 3)
    1.0
    """
    count, axis = len(states), symmetric_axis(points)
    if count < 2 or loss_every < 1:
        raise InputError(
            "A trajectory needs 2 or more states, and a positive loss_every. "
            f"Got {count} and {loss_every}."
        )
    last = states[count - 1]
    chunks = Chunks(loss, last, batch, chunk_size)
    index = [*range(0, count - 1, loss_every), count - 1]
    origin, evaluated, losses = flatten(chunks.params), set(index), []
    if origin.size < 2:
        raise InputError("A plane needs 2 or more parameters. For one, use interpolate_loss.")

    def skim(i: int) -> PyTree:
        return parameters(states[i]) if i else parameters_of_other(last, states[0])

    def read(i: int) -> PyTree:
        params, state, *_ = take_apart(states[i])
        if i in evaluated:
            losses.append(chunks.mean(_call, params, state))
        return params

    with full_precision():
        basis, variance = _principal_subspace(_offsets(skim, count, origin), origin)
        if not is_traced(variance) and not jnp.isfinite(variance):
            raise InputError("The trajectory overflows. Pass the states from before it diverged.")
        coordinates = jnp.concatenate([_overlaps(b, basis) for b in _offsets(read, count, origin)])
        path, explained, directions = _top_two(basis, coordinates, variance, chunks.params)
    x, y = _axes_around(path, axis * (1 + 2 * margin))
    # `jnp.stack` would compile a program that has thousands of inputs.
    path_loss = jnp.stack(losses) if is_traced(losses[0]) else jnp.asarray(np.stack(losses))
    surface = surface_along(chunks, directions, x, y)
    return TrajectoryPlane(surface, explained, path, path_loss, jnp.asarray(np.array(index)))


@functools.partial(jax.jit, static_argnums=0)
def _call(loss: Loss, batch: Inputs, params: PyTree, state: dict[str, Any]) -> Scalar:
    return widen(bind_fast(loss, batch._replace(state=state))(params))


def _offsets(read: Callable[[int], PyTree], count: int, origin: Vector) -> Iterator[Vector]:
    """The states less `origin`, as stacks that hold about 100 MB at most."""
    rows = int(np.clip(25_000_000 // origin.size, 2, 32))
    for first in range(0, count, rows):
        block = [flatten(read(i)) - origin for i in range(first, min(first + rows, count))]
        yield jax.block_until_ready(jax.tree.map(lambda *rows: jnp.stack(rows), *block))


@jax.jit
def _overlaps(these: Vector, those: Vector) -> Array:
    """The dot product of each row of one stack with each row of another."""
    return jax.vmap(lambda a: jax.vmap(lambda b: a @ b)(those))(these)


def _principal_subspace(blocks: Iterator[Vector], like: Vector) -> tuple[Vector, Scalar]:
    """Orthonormal rows near the top components, and the summed squares about the mean."""
    zero = jnp.zeros((), like.dtype)
    start = like.zero_rows(COMPONENTS), like.only_if(False), zero, zero
    sketch, _, variance, _ = functools.reduce(_absorb, blocks, start)
    return orthonormal_rows(sketch, COMPONENTS, jax.random.key(0)), variance


@jax.jit
def _absorb(state: tuple[Any, ...], block: Vector) -> tuple[Any, ...]:
    """One step of incremental PCA. The sketch's rows are components times singular values."""
    (sketch, mean, variance, seen), count = state, len(block.blocks[0])
    centre = jnp.full(count, 1 / count, block.dtype) @ block  # Faster than `mean` on CPU.
    share = count / (seen + count)
    # Scatter about the new mean is that about each part's own, plus one row for their distance.
    shift = (centre - mean) * jnp.sqrt(seen * share)
    rows = sketch.map(lambda *parts: jnp.concatenate(parts), block - centre[None], shift[None])
    gram = _overlaps(rows, rows)
    largest = jnp.linalg.eigh(gram)[1].T[::-1][:COMPONENTS]
    added = gram.diagonal()[COMPONENTS:].sum()
    return largest @ rows, mean + (centre - mean) * share, variance + added, seen + count


@jax.jit
def _top_two(basis: Vector, coordinates: Array, variance: Scalar, like: PyTree) -> tuple[Any, ...]:
    """The path, variance explained and directions of the best plane within `basis`."""
    centred = coordinates - coordinates.mean(axis=0, keepdims=True)
    variances, axes = (part[..., :-3:-1] for part in jnp.linalg.eigh(centred.T @ centred))
    axes *= jnp.where(coordinates[:1] @ axes > 0, -1, 1)  # The path starts at the lower left.
    explained = jnp.where(variance > 0, jnp.maximum(variances, 0) / variance, 0)
    return coordinates @ axes, explained, [unflatten(axis @ basis, like) for axis in axes.T]


@jax.jit
def _axes_around(path: Array, axis: Array) -> list[Array]:
    centres, reaches = (path.max(axis=0) + path.min(axis=0)) / 2, jnp.ptp(path, axis=0) / 2
    # A straight path has no width, and one that stands still has no length either.
    reaches = jnp.maximum(reaches, jnp.where(reaches[0] > 0, reaches[0] / 20, 1))
    return [centre + reach * axis for centre, reach in zip(centres, reaches, strict=True)]
