"""Initial kernels by name. Biases always start at zero."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers


class Initializer(NamedTuple):
    """An entry of `INITIALIZERS`."""

    draw: Callable[[Array, tuple[int, ...]], Array]  # (key, shape) -> kernel
    # (kernel, the layer's output on a batch) -> a better kernel; applied from the input on.
    fit: Callable[[Array, Array], Array] | None = None


def unit_variance(kernel: Array, output: Array) -> Array:
    """LSUV (Mishkin and Matas, 2015). With zero biases, its first round is already exact."""
    spread = output.std()
    return kernel / jnp.where(spread > 0, spread, 1)


INITIALIZERS = {
    "zeros": Initializer(initializers.zeros),
    "constant": Initializer(initializers.ones),
    "uniform": Initializer(lambda key, shape: jax.random.uniform(key, shape, minval=-1)),
    "normal": Initializer(jax.random.normal),
    "glorot": Initializer(initializers.glorot_uniform()),
    # JAX's he_normal and lecun_normal are truncated, which the papers' are not.
    "he": Initializer(initializers.variance_scaling(2, "fan_in", "normal")),
    "lecun": Initializer(initializers.variance_scaling(1, "fan_in", "normal")),
    "fan_in_uniform": Initializer(initializers.lecun_uniform()),
    "orthogonal": Initializer(initializers.orthogonal()),
    "scaled_orthogonal": Initializer(initializers.orthogonal(math.sqrt(2))),
    "lsuv": Initializer(initializers.orthogonal(), fit=unit_variance),
}
