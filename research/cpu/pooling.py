"""Max pooling of maps laid out as (height, width, batch, channel), with a cheap gradient."""

import jax
import jax.numpy as jnp
from jax import Array


def max_pool(x: Array) -> Array:
    """The maximum of each 2x2 window, with stride 2. Odd sizes are rounded up.

    As in PyTorch, a window's whole gradient goes to its first maximum.
    """
    height, width, *rest = x.shape
    x = jnp.pad(x, ((0, height % 2), (0, width % 2), (0, 0), (0, 0)), constant_values=-jnp.inf)
    return _window_max(x.reshape(len(x) // 2, 2, -1, 2, *rest))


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
