"""Max pooling over 2 x 2 windows with stride 2, whose gradient XLA takes slowly on CPU."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from research.tracing.graph import Node
from research.tracing.rewriting import Function


def fast_pooling(node: Node) -> Function | None:
    """The rule that replaces such a `lax.reduce_window`. Ties go to the first maximum, as there."""
    if node.name != "reduce_window_max":
        return None
    options, window = node.params, node.params["window_dimensions"]
    is_plain = (
        sorted(window) == [1, 1, 2, 2]
        and options["window_strides"] == window
        and {*options["base_dilation"], *options["window_dilation"]} == {1}
        and all(a == 0 <= b < n for (a, b), n in zip(options["padding"], window, strict=True))
    )
    axes = tuple(axis for axis, size in enumerate(window) if size == 2)
    return (lambda x: [_pool(x, axes, node.outputs[0].shape)]) if is_plain else None


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pool(x: Array, axes: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    rows, columns = (shape[axis] for axis in axes)
    x = jnp.moveaxis(x, axes, (0, 1))[: 2 * rows, : 2 * columns]
    height, width, *rest = x.shape
    x = jnp.pad(x, ((0, height % 2), (0, width % 2), (0, 0), (0, 0)), constant_values=-jnp.inf)
    return jnp.moveaxis(_window_max(x.reshape(rows, 2, columns, 2, *rest)), (0, 1), axes)


def _corners(windows: Array) -> list[Array]:
    return [windows[:, i, :, j] for i in range(2) for j in range(2)]


@jax.custom_jvp
def _window_max(windows: Array) -> Array:
    a, b, c, d = _corners(windows)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


@_window_max.defjvp
def _window_max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # This transposes to one broadcast and select; autodiff would pad and add four full maps.
    a, b, c, d = _corners(*primals)
    in_top_row = jnp.maximum(a, b) >= jnp.maximum(c, d)
    first = jnp.where(in_top_row, jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3))
    chosen = first[:, None, :, None] == jnp.arange(4).reshape(2, 1, 2, 1, 1)
    return _window_max(*primals), jnp.where(chosen, *tangents, 0).sum((1, 3))
