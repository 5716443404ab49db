"""Convolution and pooling of feature maps laid out as (height, width, batch, channel)."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def convolve(x: Array, kernel: Array) -> Array:
    """A 3x3 convolution with stride 1 and SAME padding; `kernel` is (3, 3, in, out)."""
    if jax.default_backend() != "cpu":
        return native(x, kernel)
    return im2col(x, kernel)


def native(x: Array, kernel: Array) -> Array:
    """XLA's own convolution."""
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("HWNC", "HWIO", "HWNC")
    )


def im2col(x: Array, kernel: Array) -> Array:
    """One matrix product over each position's nine neighbours."""
    height, width = x.shape[:2]
    padded = jnp.pad(x, ((1, 1), (1, 1), (0, 0), (0, 0)))
    shifts = [padded[i : i + height, j : j + width] for i in range(3) for j in range(3)]
    return jnp.concatenate(shifts, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])


def max_pool(x: Array) -> Array:
    """The maximum of each 2x2 window, with stride 2. Odd sizes are rounded up."""
    height, width, *rest = x.shape
    x = jnp.pad(x, ((0, height % 2), (0, width % 2), (0, 0), (0, 0)), constant_values=-jnp.inf)
    return x.reshape(-1, 2, x.shape[1] // 2, 2, *rest).max((1, 3))
