"""Convolution of feature maps laid out as (height, width, batch, channel).

On CPU, XLA's convolution is slow on small maps, and its gradient is up to a hundred times slower
inside a loop. The ways chosen here have neither fault, and in this layout need no transposes.
"""

import jax
from jax import Array, lax

from research.cpu.convolution_algorithms import (
    FEW_CHANNELS,
    SAME_3X3,
    long_rows,
    patches,
    suits_winograd,
    winograd,
)


def convolve(x: Array, kernel: Array) -> Array:
    """A 3x3 convolution with stride 1 and SAME padding; `kernel` is (3, 3, in, out)."""
    if jax.default_backend() != "cpu":
        axes = ("HWNC", "HWIO", "HWNC")
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes)
    if x.shape[-1] < FEW_CHANNELS:
        return patches(x, kernel, SAME_3X3, first_axis=0)
    if suits_winograd(x.shape[:2], *kernel.shape[2:]):
        return winograd(x, kernel)
    return long_rows(x, kernel, SAME_3X3)
