"""Convolution of feature maps laid out as (height, width, batch, channel).

On CPU, XLA's convolution is slow on small maps, and its gradient is up to a hundred times slower
inside a loop. Matrix products have neither fault, and in this layout they need no transposes.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from research.convolution_algorithms import FEW_CHANNELS, SAME_3X3, canonical, patches, winograd

# Winograd's transforms grow with the side of the map, and beyond this cost more than they save.
LONGEST_WINOGRAD_SIDE = 48


def convolve(x: Array, kernel: Array) -> Array:
    """A 3x3 convolution with stride 1 and SAME padding; `kernel` is (3, 3, in, out)."""
    if jax.default_backend() != "cpu":
        axes = ("HWNC", "HWIO", "HWNC")
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes)
    if x.shape[-1] < FEW_CHANNELS:
        return patches(x, kernel, SAME_3X3, first_axis=0)
    if max(x.shape[:2]) <= max(LONGEST_WINOGRAD_SIDE, x.shape[-1]):
        return winograd(x, kernel)
    return jnp.moveaxis(canonical(jnp.moveaxis(x, 2, 0), kernel, SAME_3X3), 0, 2)
