"""The loss on lines and planes through parameter space.

After Li et al., "Visualizing the Loss Landscape of Neural Nets", 2018.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Scalar

from research.errors import InputError
from research.probes.chunks import (
    compiled,
    full_precision,
    is_traced,
    map_rows,
    mean_over_chunks,
    stack_many,
)
from research.probes.common import Loss, map_points, norm, slow_in_loops
from research.probes.sharpness import flatten, unflatten


class Line(NamedTuple):
    loss: Float[Array, " x"]  # NaN where it was not finite.
    x: Float[Array, " x"]
    masked: Int[Array, ""]  # How many points that is.


class Surface(NamedTuple):
    """Ready for `contour(surface.x, surface.y, surface.loss)`."""

    loss: Float[Array, "y x"]  # NaN where it was not finite.
    x: Float[Array, " x"]
    y: Float[Array, " y"]
    masked: Int[Array, ""]  # How many cells that is.


class TrajectoryPlane(NamedTuple):
    surface: Surface  # The last state is at (0, 0).
    explained: Float[Array, "2"]  # Each axis's share of the trajectory's variance.
    path: Float[Array, "state 2"]  # Every state, projected onto the plane.
    path_loss: Float[Array, " evaluated"]  # At the states themselves, which lie off the plane.
    path_index: Int[Array, " evaluated"]  # Which states those are.


@jax.jit
def filter_normalized_direction(params: PyTree, key: PRNGKeyArray) -> PyTree:
    """A Gaussian direction d, rescaled so that |d[..., j]| = |kernel[..., j]| for each filter j.

    Leaves with fewer than two axes, which are biases and norm parameters, get direction 0.
    """

    def draw(key: PRNGKeyArray, kernel: Array) -> Array:
        if jnp.ndim(kernel) < 2:
            return jnp.zeros_like(kernel)
        filter_norms = jax.vmap(norm, in_axes=-1)
        noise = jax.random.normal(key, kernel.shape, jnp.result_type(kernel))
        return noise * jnp.expand_dims(
            filter_norms(kernel) / filter_norms(noise), range(kernel.ndim - 1)
        )

    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(draw, jax.random.split(key, len(leaves)), leaves))


def loss_surface(
    loss: Loss,
    params: PyTree,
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
    axis = span * _symmetric_axis(points)
    return _surface(loss, params, _directions(params, key), axis, axis, batch, chunk_size)


def loss_line(
    loss: Loss,
    params: PyTree,
    key: PRNGKeyArray,
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    points: int = 51,
    span: float = 1.0,
) -> Line:
    """`loss(params + x d1)`: the line y = 0 of `loss_surface` with the same key."""
    direction, _ = _directions(params, key)
    return _line(loss, params, direction, span * _symmetric_axis(points), batch, chunk_size)


def interpolate_loss(
    loss: Loss,
    params: PyTree,
    other: PyTree,
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    points: int = 51,
    margin: float = 0.0,
) -> Line:
    """`loss((1 - x) params + x other)`, for x from -margin to 1 + margin.

    >>> interpolate_loss(jnp.square, jnp.array(0.0), jnp.array(2.0), points=3).loss.tolist()
    [0.0, 1.0, 4.0]
    """
    x = 0.5 + (0.5 + margin) * _symmetric_axis(points)
    return _line(loss, params, jax.tree.map(jnp.subtract, other, params), x, batch, chunk_size)


def trajectory_plane(
    loss: Loss,
    states: Sequence[PyTree],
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
    count, axis = len(states), _symmetric_axis(points)
    if count < 2 or loss_every < 1:
        raise InputError(
            "A trajectory needs 2 or more states, and a positive loss_every. "
            f"Got {count} and {loss_every}."
        )
    last = states[count - 1]
    origin, index = flatten(last), [*range(0, count - 1, loss_every), count - 1]
    evaluate, evaluated, losses = compiled(_call, loss, batch), set(index), []

    def read(i: int) -> PyTree:
        state = states[i]
        if i in evaluated:
            losses.append(mean_over_chunks(functools.partial(evaluate, state), batch, chunk_size))
        return state

    with full_precision():
        basis, variance = _principal_subspace(_offsets(states.__getitem__, count, origin), origin)
        if not is_traced(variance) and not jnp.isfinite(variance):
            raise InputError("The trajectory overflows. Pass the states from before it diverged.")
        coordinates = jnp.concatenate([block @ basis for block in _offsets(read, count, origin)])
        path, explained, directions = _top_two(basis, coordinates, variance, last)
    x, y = _axes_around(path, axis * (1 + 2 * margin))
    return TrajectoryPlane(
        surface=_surface(loss, last, directions, x, y, batch, chunk_size),
        explained=explained,
        path=path,
        path_loss=stack_many(losses),
        path_index=jnp.asarray(np.array(index)),
    )


def _call(loss: Loss, params: PyTree, batch: Any) -> Scalar:
    return loss(params, batch)


def _offsets(read: Callable[[int], PyTree], count: int, origin: Array) -> Iterator[Array]:
    """The states less `origin`, as rows of blocks that hold about 100 MB at most."""
    rows = int(np.clip(25_000_000 // len(origin), 2, 32))
    for first in range(0, count, rows):
        block = [flatten(read(i)) - origin for i in range(first, min(first + rows, count))]
        yield jax.block_until_ready(jnp.stack(block))


def _principal_subspace(blocks: Iterator[Array], like: Array) -> tuple[Array, Scalar]:
    """Orthonormal columns near the top 12 components, and the summed squares about the mean."""
    sketch, seen = jnp.zeros((12, len(like)), like.dtype), 0
    mean, variance = jnp.zeros_like(like), jnp.zeros((), like.dtype)
    for block in blocks:
        sketch, mean, variance = _absorb(sketch, mean, variance, float(seen), block)
        seen += len(block)
    return jnp.linalg.qr(sketch.T)[0], variance


@jax.jit
def _absorb(
    sketch: Array, mean: Array, variance: Scalar, seen: float, block: Array
) -> tuple[Array, Array, Scalar]:
    """One step of incremental PCA. The sketch's rows are components times singular values."""
    centre = jnp.full_like(block[:, 0], 1 / len(block)) @ block  # Faster than `mean` on CPU.
    share = len(block) / (seen + len(block))
    # Scatter about the new mean is that about each part's own, plus one row for their distance.
    shift = jnp.sqrt(seen * share) * (centre - mean)
    rows = jnp.concatenate([sketch, block - centre[None], shift[None]])
    gram = rows @ rows.T
    largest = jnp.linalg.eigh(gram)[1].T[::-1][: len(sketch)]
    added = gram.diagonal()[len(sketch) :].sum()
    return largest @ rows, mean + share * (centre - mean), variance + added


@jax.jit
def _top_two(
    basis: Array, coordinates: Array, variance: Scalar, like: PyTree
) -> tuple[Array, Array, list[PyTree]]:
    """The path, variance explained and directions of the best plane within `basis`."""
    centred = coordinates - coordinates.mean(axis=0, keepdims=True)
    variances, axes = (part[..., :-3:-1] for part in jnp.linalg.eigh(centred.T @ centred))
    axes *= jnp.where(coordinates[:1] @ axes > 0, -1, 1)  # The path starts at the lower left.
    explained = jnp.where(variance > 0, jnp.maximum(variances, 0) / variance, 0)
    return coordinates @ axes, explained, [unflatten(row, like) for row in (basis @ axes).T]


@jax.jit
def _axes_around(path: Array, axis: Array) -> list[Array]:
    centres, reaches = (path.max(axis=0) + path.min(axis=0)) / 2, jnp.ptp(path, axis=0) / 2
    # A straight path has no width, and one that stands still has no length either.
    reaches = jnp.maximum(reaches, jnp.where(reaches[0] > 0, reaches[0] / 20, 1))
    return [centre + reach * axis for centre, reach in zip(centres, reaches, strict=True)]


def _directions(params: PyTree, key: PRNGKeyArray) -> list[PyTree]:
    return [filter_normalized_direction(params, key) for key in jax.random.split(key)]


def _symmetric_axis(points: int) -> Array:
    """From -1 to 1, with the middle of an odd count at exactly 0."""
    if points < 2:
        raise InputError(f"points must be at least 2, not {points}.")
    return jnp.asarray(np.arange(1 - points, points, 2) / (points - 1))


def _line(
    loss: Loss, params: PyTree, direction: PyTree, x: Array, batch: Any, chunk_size: int | None
) -> Line:
    losses = _masked_losses(loss, params, [direction], x[:, None], batch, chunk_size)
    return Line(losses, x, jnp.isnan(losses).sum())


def _surface(
    loss: Loss,
    params: PyTree,
    directions: list[PyTree],
    x: Array,
    y: Array,
    batch: Any,
    chunk_size: int | None,
) -> Surface:
    grid = jnp.stack(jnp.meshgrid(x, y), axis=-1).reshape(-1, 2)
    losses = _masked_losses(loss, params, directions, grid, batch, chunk_size)
    return Surface(losses.reshape(len(y), len(x)), x, y, jnp.isnan(losses).sum())


def _masked_losses(
    loss: Loss,
    params: PyTree,
    directions: list[PyTree],
    points: Float[Array, "point direction"],
    batch: Any,
    chunk_size: int | None,
) -> Float[Array, " point"]:
    piece = compiled(_losses, loss, batch)

    def on_chunk(chunk: Any) -> Array:
        at = functools.partial(piece, params, directions, chunk)
        if slow_in_loops(at, points[:1]):
            return map_rows(at, points[:, None])[:, 0]
        return at(points)

    with full_precision():
        losses = mean_over_chunks(on_chunk, batch, chunk_size)
    return jnp.where(jnp.isfinite(losses), losses, jnp.nan)


def _losses(
    loss: Loss, params: PyTree, directions: list[PyTree], batch: Any, points: Array
) -> Array:
    """The loss at each point. Whatever is linear in the parameters is linear in the point too."""
    head, tail = _split_linear_head(lambda params: loss(params, batch), params)
    centre, *slopes = map(head, [params, *directions])

    def at(point: Array) -> Scalar:
        def move(value: Array, *slopes: Array) -> Array:
            steps = zip(point.astype(value.dtype), slopes, strict=True)
            return sum((distance * slope for distance, slope in steps), value)

        return tail(jax.tree.map(move, centre, *slopes))

    return map_points(at, points)


def _split_linear_head(
    function: Callable[[PyTree], Scalar], params: PyTree
) -> tuple[Callable[[PyTree], list[Array]], Callable[[list[Array]], Scalar]]:
    """`head` and `tail` with function(p) = tail(head(p)), where `head` is linear.

    The head takes over products of fixed data with a kernel: most of the work of an MLP.
    """
    traced = jax.make_jaxpr(function)(params)
    jaxpr = traced.jaxpr
    linear, varying = dict.fromkeys(jaxpr.invars), set(jaxpr.invars)
    fixed, first, rest = [], [], []
    for equation in jaxpr.eqns:
        inputs = [v for v in equation.invars if not isinstance(v, Literal) and v in varying]
        if not inputs and not equation.effects:
            fixed.append(equation)
            continue
        varying.update(equation.outvars)
        if len(inputs) == 1 and inputs[0] in linear and _worth_sharing(equation):
            first.append(equation)
            linear.update(dict.fromkeys(equation.outvars))
        else:
            rest.append(equation)
    # Both parts hold the fixed equations; XLA drops those that a part does not use.
    head = jaxpr.replace(eqns=fixed + first, outvars=list(linear), effects=frozenset())
    tail = jaxpr.replace(eqns=fixed + rest, invars=list(linear))
    return (
        lambda params: jax.core.eval_jaxpr(head, traced.consts, *jax.tree.leaves(params)),
        lambda values: jax.core.eval_jaxpr(tail, traced.consts, *values)[0],
    )


def _worth_sharing(equation: JaxprEqn) -> bool:
    """Whether this is a long product, or only rearranges a kernel on its way to one."""
    if equation.primitive is not jax.lax.dot_general_p:
        return equation.primitive in (jax.lax.reshape_p, jax.lax.transpose_p)
    (summed, _), _ = equation.params["dimension_numbers"]
    left: Any = equation.invars[0].aval
    return math.prod(left.shape[axis] for axis in summed) >= 32
