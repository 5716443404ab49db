"""Statistics of each layer's weights, gradient and update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from research.objective import parameters_of_other
from research.probes.common import Loss, Model, distance, map_alike, norm, probe, widen
from research.probes.units import count_distinct_units
from research.tracing.capture import capture_groups
from research.tracing.layers import Layers, named_groups


class LayerStats(NamedTuple):
    """One number for each layer, from the input to the output.

    Attributes:
        gradient_norm: The Euclidean norm of the gradient, over all of the layer's parameters.
        weight_norm: The norm of those parameters.
        update_norm: The norm of their change.
        distinct_units: How many units differ in their incoming weights, by even one bit. A norm
            has no such weights, and its units all count as distinct.
        units: How many units there are.
    """

    gradient_norm: Float[Array, " layer"]
    weight_norm: Float[Array, " layer"]
    update_norm: Float[Array, " layer"]
    distinct_units: Int[Array, " layer"]
    units: Int[Array, " layer"]


def layer_stats(
    loss: Loss,
    params: Model,
    new_params: Model,
    layers: Layers | None = None,
    *,
    batch: Any = None,
) -> LayerStats:
    """Norms over each layer's parameters, and how many of its units differ from each other.

    >>> loss = lambda w, x: (x @ w["dense"]).sum()
    >>> old, new = ({"dense": jnp.full((1, 4), value)} for value in (1.0, 0.5))
    >>> [float(x[0]) for x in layer_stats(loss, old, new, batch=jnp.ones((3, 1)))]
    [6.0, 2.0, 1.0, 1.0, 4.0]

    Args:
      loss: `loss(params)`, or `loss(params, batch)` if a batch is given.
      params: Any model, before an update.
      new_params: A separate copy of it, after the update.
      layers: Which parameters form each layer. By default, those that share a parent do.
      batch: Any pytree.

    Returns:
      The statistics. The units are those of the layer's last call. If its output was not found,
      they are taken to lie along the last axis of its largest parameter.
    """
    groups, new_params = named_groups(params, layers), parameters_of_other(params, new_params)
    return _layer_stats(loss, params, batch, new_params=new_params, groups=groups)


@probe("groups")
def _layer_stats(
    loss: Loss, params: PyTree, batch: Any, new_params: PyTree, groups: Any
) -> LayerStats:
    captured = capture_groups(loss, params, batch, groups=groups)
    trees = jax.tree.leaves(params), jax.tree.leaves(new_params), captured.gradients
    layers = []
    for name, call in captured.last_calls().items():
        old, new, gradient = ([tree[i] for i in captured.layout.layers[name]] for tree in trees)
        kernel = jnp.atleast_1d(max(old, key=lambda leaf: (leaf.size, leaf.ndim)))
        if call:
            kernel = call.output[0] if call.kernel is None else call.kernel
        layers.append((old, new, gradient, widen(kernel)))
    return map_alike(_of_layer, layers)


def _of_layer(old: PyTree, new: PyTree, gradient: PyTree, kernel: Array) -> LayerStats:
    """A `kernel` with one axis stands for units that have no incoming weights."""
    units: Any = kernel.shape[-1]
    distinct = count_distinct_units(kernel.reshape(-1, units)) if kernel.ndim > 1 else units
    return LayerStats(norm(gradient), norm(old), distance(new, old), distinct, units)
