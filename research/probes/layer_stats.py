"""Statistics of each layer's weights, gradient and update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from research.objective import parameters_of_other
from research.probes.common import Loss, Model, distance, map_alike, norm, probe, widen
from research.probes.units import count_distinct_units
from research.tracing.capture import capture_groups
from research.tracing.layers import Layers, named_groups
from research.tracing.meshes import on_any_mesh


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
      The statistics. A layer that is called several times, as in a scan over layers, has its last
      call's units, and the fewest distinct ones of any call as wide. If no output was found for a
      layer, its units are taken to lie along the last axis of its largest parameter.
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
    for name, calls in captured.by_layer().items():
        old, new, gradient = ([tree[i] for i in captured.layout.layers[name]] for tree in trees)
        last = calls[-1].output if calls else max(old, key=lambda leaf: (leaf.size, leaf.ndim))
        alike = {c.role.weights: c.kernel for c in calls if c.output.shape[1] == last.shape[1]}
        kernels = [kernel for kernel in alike.values() if kernel is not None]
        if not calls and last.ndim > 1:
            kernels = [last]
        layers.append((old, new, gradient, kernels, jnp.array(last.shape[-1] if last.ndim else 1)))
    return on_any_mesh(functools.partial(map_alike, _of_layer), layers)


def _of_layer(
    old: PyTree, new: PyTree, gradient: PyTree, kernels: list[Array], units: Array
) -> LayerStats:
    matrices = [[widen(kernel.reshape(-1, kernel.shape[-1]))] for kernel in kernels]
    distinct = map_alike(count_distinct_units, matrices).min() if kernels else units
    return LayerStats(norm(gradient), norm(old), distance(new, old), distinct, units)
