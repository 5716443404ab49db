"""An integer hash that XLA vectorizes."""

import numpy as np
from jax import Array


def mix(x: Array) -> Array:
    """MurmurHash3's finalizer: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
