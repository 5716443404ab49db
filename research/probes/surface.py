"""The loss on lines and planes through parameter space.

After Li et al., "Visualizing the Loss Landscape of Neural Nets", 2018.
"""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Scalar

from research.cpu import accelerate, is_active
from research.cpu.linear_head import split_linear_head
from research.errors import InputError
from research.objective import Inputs, parameters_of_other, plain_keys, take_apart
from research.probes.chunks import Chunks
from research.probes.common import Loss, Model, norm, widen
from research.probes.vectors import placed_like, random_like


class Line(NamedTuple):
    """Ready for `plot(line.x, line.loss)`."""

    loss: Float[Array, " x"]  # NaN where it was not finite.
    x: Float[Array, " x"]  # How far each point lies along the first direction.
    masked: Int[Array, ""]  # How many points that is.


class Surface(NamedTuple):
    """Ready for `contour(surface.x, surface.y, surface.loss)`."""

    loss: Float[Array, "y x"]  # NaN where it was not finite.
    x: Float[Array, " x"]  # How far each point lies along the first direction.
    y: Float[Array, " y"]  # The same along the second.
    masked: Int[Array, ""]  # How many cells that is.


@jax.jit
def filter_normalized_direction(params: PyTree, key: PRNGKeyArray) -> PyTree:
    """A Gaussian direction d, rescaled so that |d[..., j]| = |kernel[..., j]| for each filter j.

    Biases and norm parameters get direction 0.
    """

    def rescale(noise: Array, kernel: Array, has_filters: bool) -> Array:
        if not has_filters:
            return placed_like(kernel, 0)
        filter_norms = jax.vmap(norm, in_axes=-1)
        scales = (filter_norms(kernel) / filter_norms(noise)).astype(noise.dtype)
        return noise * jnp.expand_dims(scales, range(kernel.ndim - 1))

    leaves, structure = jax.tree.flatten(params)
    noise = random_like(jax.random.normal, key, leaves)
    return jax.tree.unflatten(structure, map(rescale, noise, leaves, _are_kernels(params)))


def _are_kernels(params: PyTree) -> list[bool]:
    """For each leaf. Attention's biases have two axes, as have those of a scan over layers."""
    return [
        jnp.ndim(leaf) >= 2 and plain_keys(keys)[-1:] not in (("bias",), ("scale",))
        for keys, leaf in jax.tree.leaves_with_path(params)
    ]


def loss_surface(
    loss: Loss,
    params: Model,
    key: PRNGKeyArray,
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    points: int = 51,
    span: float = 1.0,
) -> Surface:
    """The loss on a plane of two filter-normalized directions, for x and y in [-span, span].

        surface(x, y) = loss(params + x d1 + y d2)

    >>> surface = loss_surface(lambda w: (w**2).sum(), jnp.ones((3, 2)), jax.random.key(0))
    >>> float(surface.loss[25, 25])
    6.0
    """
    chunks, axis = Chunks(loss, params, batch, chunk_size), span * symmetric_axis(points)
    return surface_along(chunks, _directions(chunks.params, key), axis, axis)


def loss_line(
    loss: Loss,
    params: Model,
    key: PRNGKeyArray,
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    points: int = 51,
    span: float = 1.0,
) -> Line:
    """`loss(params + x d1)`: the line y = 0 of `loss_surface` with the same key."""
    chunks = Chunks(loss, params, batch, chunk_size)
    direction, _ = _directions(chunks.params, key)
    x = span * symmetric_axis(points)
    losses = _masked_losses(chunks, [direction], x[:, None], {})
    return Line(losses, x, jnp.isnan(losses).sum())


def interpolate_loss(
    loss: Loss,
    params: Model,
    other: Model,
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    points: int = 51,
    margin: float = 0.0,
) -> Line:
    """`loss((1 - x) params + x other)`, for x from -margin to 1 + margin.

    Running statistics move with the parameters from x = 0 to x = 1, so the loss at each end is that
    model's own. They stay fixed beyond the ends, where a variance could turn negative.

    >>> interpolate_loss(jnp.square, jnp.array(0.0), jnp.array(2.0), points=3).loss.tolist()
    [0.0, 1.0, 4.0]
    """
    chunks = Chunks(loss, params, batch, chunk_size)
    x = 0.5 + (0.5 + margin) * symmetric_axis(points)
    direction = jax.tree.map(jnp.subtract, parameters_of_other(params, other), chunks.params)
    ours, theirs = chunks.batch.state, take_apart(other).state
    paths = [p for p in ours if p in theirs and jnp.issubdtype(ours[p].dtype, jnp.floating)]
    changes = {path: widen(theirs[path]) - widen(ours[path]) for path in paths}
    losses = _masked_losses(chunks, [direction], x[:, None], changes)
    return Line(losses, x, jnp.isnan(losses).sum())


def _directions(params: PyTree, key: PRNGKeyArray) -> list[PyTree]:
    if not any(_are_kernels(params)):
        warnings.warn(
            "The loss is the same at every point, since only kernels of two or more axes are "
            "moved, and the model has none. Hold a vector w as w[:, None] to move it.",
            stacklevel=3,
        )
    return [filter_normalized_direction(params, key) for key in jax.random.split(key)]


def symmetric_axis(points: int) -> Array:
    """From -1 to 1, with the middle of an odd count at exactly 0."""
    if points < 2:
        raise InputError(f"points must be at least 2, not {points}.")
    return jnp.asarray(np.arange(1 - points, points, 2) / (points - 1))


def surface_along(chunks: Chunks, directions: list[PyTree], x: Array, y: Array) -> Surface:
    """The loss at params + x directions[0] + y directions[1], for every x and y."""
    grid = jnp.stack(jnp.meshgrid(x, y), axis=-1).reshape(-1, 2)
    losses = _masked_losses(chunks, directions, grid, {})
    return Surface(losses.reshape(len(y), len(x)), x, y, jnp.isnan(losses).sum())


def _masked_losses(chunks: Chunks, directions: list[PyTree], points: Array, changes: Any) -> Array:
    losses = chunks.mean(_losses, [chunks.params, *directions], points, changes)
    return jnp.where(jnp.isfinite(losses), losses, jnp.nan)


@functools.partial(jax.jit, static_argnums=0)
def _losses(loss: Loss, batch: Inputs, moving: list[PyTree], points: Array, changes: Any) -> Array:
    """The loss at each point. `moving` holds the parameters, followed by the directions.

    The model's state takes on `changes` as the first coordinate goes from 0 to 1.
    """

    @accelerate
    def function(params: PyTree, share: Scalar) -> Scalar:
        moved = {path: batch.state[path] + share.astype(x.dtype) * x for path, x in changes.items()}
        return loss(params, batch._replace(state=batch.state | moved))

    if is_active("linear_head"):
        head, function = split_linear_head(function, moving[0], points[0, 0])
        moving = [head(*jax.tree.leaves(tree)) for tree in moving]

    def at(point: Array) -> Scalar:
        def move(centre: Array, *slopes: Array) -> Array:
            return sum(map(jnp.multiply, point.astype(centre.dtype), slopes), centre)

        return function(jax.tree.map(move, *moving), jnp.clip(point[0], 0, 1))

    return widen(jax.lax.map(at, points))
