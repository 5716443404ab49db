"""Gradient drift: how much the earlier layers' update changes a layer's gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Scalar

from research.cpu import is_active, value_and_grad
from research.cpu.staged_drift import MAX_LAYERS_UNROLLED, Groups, Leaves, in_stages
from research.objective import Inputs, parameters_of_other
from research.probes.common import Loss, Model, bind, distance, map_alike, norm, probe, widen
from research.tracing.layers import Layers, layer_groups, named_groups
from research.tracing.rewriting import Function


class Drift(NamedTuple):
    """How far each layer's gradient G' is from G, from the input to the output."""

    l2: Float[Array, " layer"]  # ||G - G'||.
    cosine: Float[Array, " layer"]  # The cosine of the angle between them.


def gradient_drift(
    loss: Loss,
    params: Model,
    new_params: Model,
    layers: Layers | None = None,
    *,
    batch: Any = None,
) -> Drift:
    """Internal covariate shift, as Santurkar et al. (2018) define it in Definition 2.1.

    G is layer i's gradient at `params`. G' is its gradient once the layers before it, and only
    those, have moved to `new_params`. The result holds ||G - G'|| and cos(G, G') for each layer.
    The cosine is NaN where either gradient is zero.

    Every pass uses the running statistics and random streams of `params`, so an NNX model's
    dropout is the same in each. Any other noise key belongs in the batch. `layers` lists paths
    into `params` from the input on; by default it is `research.layer_names(loss, params)`.
    Parameters in no listed layer stay as they are.

    >>> params = {"a": jnp.array(2.0), "b": jnp.array(3.0)}
    >>> new_params = {"a": jnp.array(1.5), "b": jnp.array(0.0)}
    >>> gradient_drift(lambda p: p["a"] * p["b"], params, new_params).l2.tolist()
    [0.0, 0.5]
    """
    groups, new_params = named_groups(params, layers), parameters_of_other(params, new_params)
    return _drift(loss, params, batch, new_params=new_params, groups=groups)


@probe("groups")
def _drift(loss: Loss, params: PyTree, batch: Inputs, new_params: PyTree, groups: Any) -> Drift:
    layers = list(dict(groups or layer_groups(bind(loss, batch), params)).values())
    (old, structure), new = jax.tree.flatten(params), jax.tree.leaves(new_params)

    @jax.jit
    def gradient(leaves: Leaves) -> Leaves:
        _, found = value_and_grad(loss)(jax.tree.unflatten(structure, leaves), batch)
        return jax.tree.leaves(found)

    use_stages = len(layers) > MAX_LAYERS_UNROLLED and is_active("staged_drift")
    before = gradient(old)
    after = (in_stages if use_stages else _after_earlier_layers)(gradient, old, new, layers)

    def compare(old: Leaves, new: Leaves, before: Leaves, after: Leaves) -> tuple[Array, ...]:
        moved = jnp.stack([jnp.any(a != b) for a, b in zip(old, new, strict=True)]).any()
        return moved, distance(before, after), _cosine(widen(before), widen(after))

    by_layer = [
        [[leaves[i] for i in layer] for leaves in (old, new, before, after)] for layer in layers
    ]
    moved, l2, cosine = map_alike(compare, by_layer)
    # Where no earlier layer has moved G' is G, although two passes may round it differently.
    same = (jnp.cumsum(moved) == moved) & ~jnp.isnan(l2)
    return Drift(jnp.where(same, 0, l2), jnp.where(same & ~jnp.isnan(cosine), 1, cosine))


def _after_earlier_layers(gradient: Function, old: Leaves, new: Leaves, layers: Groups) -> Leaves:
    """G' of every leaf. The compiler shares the passes' common work, and drops what is unread."""
    moved, after = list(old), gradient(old)
    for layer in layers:
        found = gradient(moved)
        for leaf in layer:
            after[leaf], moved[leaf] = found[leaf], new[leaf]
    return after


def _cosine(a: Leaves, b: Leaves) -> Scalar:
    """From the chord between the unit vectors, which is exactly 0 when they are equal."""
    length_a, length_b = norm(a), norm(b)
    chord = sum(jnp.square(x / length_a - y / length_b).sum() for x, y in zip(a, b, strict=True))
    return jnp.maximum(1 - chord / 2, -1)
