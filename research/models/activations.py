"""Non-linearities by name."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Activation(NamedTuple):
    """An entry of `ACTIVATIONS`."""

    function: Callable[[Array], Array]  # It acts on each value alone.
    in_pieces: bool = False  # It takes (..., piece, unit), from several affine maps a unit.

    def __call__(self, x: Array, pieces: int) -> Array:
        """Applies the function to a layer's output, which holds `pieces` values for each unit."""
        return self.function(x.reshape(*x.shape[:-1], pieces, -1) if self.in_pieces else x)


def maxout(pieces: Array) -> Array:
    """Each unit's largest piece (Goodfellow et al., 2013)."""
    # A chain of maxima fuses with its neighbours, and a reduction over so short an axis does not.
    first, *others = jnp.unstack(pieces, axis=-2)
    for piece in others:
        first = jnp.maximum(first, piece)
    return first


ACTIVATIONS = {
    "sigmoid": Activation(jax.nn.sigmoid),
    "tanh": Activation(jnp.tanh),
    "relu": Activation(jax.nn.relu),  # Its slope at 0 is 0.
    "leaky_relu": Activation(partial(jax.nn.leaky_relu, negative_slope=0.1)),
    "very_leaky_relu": Activation(partial(jax.nn.leaky_relu, negative_slope=1 / 3)),
    "elu": Activation(jax.nn.elu),
    "gelu": Activation(partial(jax.nn.gelu, approximate=False)),
    "maxout": Activation(maxout, in_pieces=True),
    "linear": Activation(lambda x: x),
}
