"""Gradient drift: how much the earlier layers' update changes a layer's gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Scalar

from research.probes.common import Loss, bind, distance, map_alike, norm, probe, slow_in_loops
from research.probes.layers import Groups, Layers, layer_groups, stated_groups

# Unrolled, XLA shares the forward passes and drops the unread weight gradients, but the program
# grows with the square of the depth.
MOST_LAYERS_UNROLLED = 20


class Drift(NamedTuple):
    l2: Float[Array, " layer"]
    cosine: Float[Array, " layer"]


def gradient_drift(
    loss: Loss,
    params: PyTree,
    new_params: PyTree,
    layers: Layers | None = None,
    *,
    batch: Any = None,
) -> Drift:
    """Internal covariate shift, as Santurkar et al. (2018) define it in Definition 2.1.

    G is layer i's gradient at `params`. G' is its gradient once the layers before it, and only
    those, have moved to `new_params`. The result holds ||G - G'|| and cos(G, G') for each layer.
    The cosine is NaN where either gradient is zero.

    `loss` must be deterministic: give it the step's own batch and noise key. `layers` lists paths
    into `params` from the input on; by default it is `research.layer_names(loss, params)`.
    Parameters in no listed layer stay as they are.

    >>> params = {"a": jnp.array(2.0), "b": jnp.array(3.0)}
    >>> new_params = {"a": jnp.array(1.5), "b": jnp.array(0.0)}
    >>> gradient_drift(lambda p: p["a"] * p["b"], params, new_params).l2.tolist()
    [0.0, 0.5]
    """
    groups = stated_groups(params, layers)
    return _drift(loss, params, batch, new_params=new_params, groups=groups)


@probe("groups")
def _drift(
    loss: Loss,
    params: PyTree,
    batch: Any,
    new_params: PyTree,
    groups: Groups | None,
) -> Drift:
    objective = bind(loss, batch)
    layers = list(groups or layer_groups(objective, params).values())
    old, structure = jax.tree.flatten(params)
    new = structure.flatten_up_to(new_params)
    depth_of = {leaf: depth for depth, leaves in enumerate(layers) for leaf in leaves}

    @jax.jit  # Traced once, however often it is unrolled.
    def gradients(leaves: list[Array]) -> list[list[Array]]:
        found = jax.grad(lambda leaves: objective(structure.unflatten(leaves)))(leaves)
        return [[found[leaf] for leaf in layer] for layer in layers]

    def gradients_after(updated: int | Array) -> list[list[Array]]:
        """Every layer's gradient once the first `updated` layers have moved."""
        pick = (lambda moved, a, b: a if moved else b) if isinstance(updated, int) else jnp.where
        depths = (depth_of.get(leaf, len(layers)) for leaf in range(len(old)))
        return gradients(
            [pick(d < updated, a, b) for d, a, b in zip(depths, new, old, strict=True)]
        )

    if len(layers) <= MOST_LAYERS_UNROLLED or slow_in_loops(objective, params):
        before = gradients_after(0)
        after = [before[0], *(gradients_after(i)[i] for i in range(1, len(layers)))]
    else:

        def visit(i: Array, found: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            now = gradients_after(i)
            kept = [_choose(i == depth, now[depth], g) for depth, g in enumerate(found[1])]
            return _choose(i == 0, now, found[0]), kept

        blank = [[jnp.zeros_like(old[leaf]) for leaf in layer] for layer in layers]
        before, after = jax.lax.fori_loop(0, len(layers), visit, (blank, blank))

    pairs = list(zip(before, after, strict=True))
    return map_alike(lambda a, b: Drift(distance(a, b), _cosine(a, b)), pairs)


def _choose(condition: Array, a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def _cosine(a: list[Array], b: list[Array]) -> Scalar:
    """From the chord between the unit vectors, which is exactly 0 when they are equal."""
    length_a, length_b = norm(a), norm(b)
    chord = sum(jnp.square(x / length_a - y / length_b).sum() for x, y in zip(a, b, strict=True))
    return jnp.maximum(1 - chord / 2, -1)
