"""Convolution of feature maps laid out as (height, width, batch, channel).

In this layout, the fast forms that `research.cpu` has for it need no transposes.
"""

import jax.numpy as jnp
from jax import Array, lax

from research.cpu import accelerate


def plain_convolution(x: Array, kernel: Array) -> Array:
    """A 3x3 convolution with stride 1 and SAME padding; `kernel` is (3, 3, in, out)."""
    axes = ("HWNC", "HWIO", "HWNC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes)


def convolve(x: Array, kernel: Array) -> Array:
    """The same convolution, in a form that is fast on CPU wherever it is called."""
    dtype = jnp.result_type(x, kernel)
    return accelerate(plain_convolution)(x.astype(dtype), kernel.astype(dtype))
