"""Gradient drift: how much the earlier layers' update changes a layer's gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree, Scalar

from research.objective import parameters_of_other
from research.probes.common import Loss, Model, bind_fast, distance, map_alike, norm, probe, widen
from research.probes.layers import Groups, Layers, layer_groups, stated_groups

# Unrolled, XLA shares the forward passes and drops the unread weight gradients, but the program
# grows with the square of the depth.
MOST_LAYERS_UNROLLED = 20

Leaves = list[Array]


class Drift(NamedTuple):
    l2: Float[Array, " layer"]
    cosine: Float[Array, " layer"]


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
    groups, new_params = stated_groups(params, layers), parameters_of_other(params, new_params)
    return _drift(loss, params, batch, new_params=new_params, groups=groups)


@probe("groups")
def _drift(
    loss: Loss,
    params: PyTree,
    batch: Any,
    new_params: PyTree,
    groups: Groups | None,
) -> Drift:
    objective = bind_fast(loss, batch)
    layers = groups or tuple(map(tuple, layer_groups(objective, params).values()))
    (old, structure), new = jax.tree.flatten(params), jax.tree.leaves(new_params)

    @jax.jit  # Traced once, however often it is unrolled.
    def gradient(leaves: Leaves) -> Leaves:
        return jax.grad(lambda leaves: objective(jax.tree.unflatten(structure, leaves)))(leaves)

    depth_of = {leaf: depth for depth, leaves in enumerate(layers) for leaf in leaves}
    depths = [depth_of.get(leaf, len(layers)) for leaf in range(len(old))]
    unroll = len(layers) <= MOST_LAYERS_UNROLLED
    both = (_unrolled if unroll else _looped)(gradient, old, new, depths, len(layers))

    def compare(old: Leaves, new: Leaves, before: Leaves, after: Leaves) -> tuple[Array, ...]:
        moved = jnp.stack([jnp.any(a != b) for a, b in zip(old, new, strict=True)]).any()
        return moved, distance(before, after), _cosine(widen(before), widen(after))

    by_layer = [[[leaves[i] for i in layer] for leaves in (old, new, *both)] for layer in layers]
    moved, l2, cosine = map_alike(compare, by_layer)
    # Where no earlier layer has moved G' is G, although two passes may round it differently.
    same = (jnp.cumsum(moved) == moved) & ~jnp.isnan(l2)
    return Drift(jnp.where(same, 0, l2), jnp.where(same & ~jnp.isnan(cosine), 1, cosine))


def _unrolled(
    gradient: Callable[[Leaves], Leaves], old: Leaves, new: Leaves, depths: list[int], layers: int
) -> tuple[Leaves, Leaves]:
    """Each leaf's gradient before and after the leaves of lesser depth have moved."""
    passes = [
        gradient([a if depth < i else b for depth, a, b in zip(depths, new, old, strict=True)])
        for i in range(layers)
    ]
    return passes[0], [passes[depth % layers][leaf] for leaf, depth in enumerate(depths)]


def _looped(
    gradient: Callable[[Leaves], Leaves], old: Leaves, new: Leaves, depths: list[int], layers: int
) -> tuple[Leaves, Leaves]:
    """The same in one loop, on flat vectors, since every leaf would be a kernel to compile."""
    (start, unravel), (end, _) = ravel_pytree(old), ravel_pytree(new)
    depth = jnp.concatenate([jnp.full(jnp.size(x), d) for x, d in zip(old, depths, strict=True)])

    def visit(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        now, _ = ravel_pytree(gradient(unravel(jnp.where(depth < i, end, start))))
        return jnp.where(i == 0, now, found[0]), jnp.where(depth == i, now, found[1])

    before, after = jax.lax.fori_loop(0, layers, visit, (start, start))
    return unravel(before), unravel(after)


def _cosine(a: Leaves, b: Leaves) -> Scalar:
    """From the chord between the unit vectors, which is exactly 0 when they are equal."""
    length_a, length_b = norm(a), norm(b)
    chord = sum(jnp.square(x / length_a - y / length_b).sum() for x, y in zip(a, b, strict=True))
    return jnp.maximum(1 - chord / 2, -1)
