"""Gradient drift: how much the earlier layers' update changes a layer's gradient."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal
from jaxtyping import Array, Float, PyTree, Scalar

from research.cpu.narrow import traced_gradient
from research.objective import Inputs, parameters_of_other
from research.probes.common import (
    Loss,
    Model,
    bind,
    distance,
    map_alike,
    norm,
    probe,
    widen,
)
from research.tracing.graph import prune
from research.tracing.layers import Groups, Layers, layer_groups, stated_groups

# Unrolled, XLA shares the forward passes and drops the unread weight gradients, but the program
# grows with the square of the depth.
MOST_LAYERS_UNROLLED = 20
# A deeper net is cut at these shares of its depth, with a loop over each stage's layers. Early
# layers have the longest passes, so their stages are short.
STAGE_ENDS = (0.2, 0.42, 0.68, 1)
MOST_LAYERS_STAGED = 40  # Beyond this, one loop: it runs 1.6 times as long, and compiles in half.

Leaves = list[Array]
ByLeaf = dict[int, Array]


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
    batch: Inputs,
    new_params: PyTree,
    groups: Groups | None,
) -> Drift:
    layers = groups or tuple(map(tuple, layer_groups(bind(loss, batch), params).values()))
    old, new = jax.tree.leaves(params), jax.tree.leaves(new_params)
    traced = traced_gradient(loss, params, batch)
    before = _specialize(traced, dict(enumerate(old)), range(len(old)))({})
    after = dict(before)
    for first, end in itertools.pairwise(_stage_ends(len(layers))):
        after |= _stage(traced, old, new, layers[:first], layers[first:end])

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


def _stage_ends(layers: int) -> list[int]:
    """The first stage is always the first layer, whose G' is G."""
    if layers <= MOST_LAYERS_UNROLLED:
        return list(range(1, layers + 1))
    shares = STAGE_ENDS if layers <= MOST_LAYERS_STAGED else (1,)
    return [1, *(round(share * layers) for share in shares)]


def _stage(traced: ClosedJaxpr, old: Leaves, new: Leaves, earlier: Groups, stage: Groups) -> ByLeaf:
    """G' for the layers of one stage."""
    depth = {leaf: i for i, layer in enumerate(stage) for leaf in layer}
    known = dict(enumerate(old)) | {leaf: new[leaf] for layer in earlier for leaf in layer}
    varying = [leaf for layer in stage[:-1] for leaf in layer]
    gradient = _specialize(
        traced, {i: x for i, x in known.items() if i not in varying}, list(depth)
    )
    if not varying:
        return gradient({})

    # Each layer has a flag of its own. Compared with a counter, each would be a kernel to compile.
    def visit(_: Array, carry: tuple[Leaves, ByLeaf]) -> tuple[Leaves, ByLeaf]:
        moved, found = carry
        now = gradient({i: jnp.where(moved[depth[i]], new[i], old[i]) for i in varying})
        found = {i: jnp.where(moved[depth[i]], found[i], now[i]) for i in depth}
        return [jnp.array(True), *moved[:-1]], found

    start = [jnp.array(False)] * len(stage), {i: jnp.zeros_like(old[i]) for i in depth}
    return jax.lax.fori_loop(0, len(stage), visit, start)[1]


def _specialize(
    traced: ClosedJaxpr, known: Mapping[int, Array], wanted: Sequence[int]
) -> Callable[[ByLeaf], ByLeaf]:
    """The `wanted` leaves' gradients, as a function of the leaves that are not `known`.

    What depends on known leaves alone is computed at once, since XLA would leave it in the loop.
    """
    jaxpr = traced.jaxpr
    results = [jaxpr.outvars[1 + leaf] for leaf in wanted]
    live, needed = prune(
        jaxpr.eqns,
        _variables(results),
        lambda e: (_variables(e.invars), e.outvars, bool(e.effects)),
    )
    unknown = {i: v for i, v in enumerate(jaxpr.invars) if i not in known}
    varying, fixed, rest = set(unknown.values()), [], []
    for equation in live:
        if varying.isdisjoint(_variables(equation.invars)):
            fixed.append(equation)
        else:
            rest.append(equation)
            varying.update(equation.outvars)
    shared = [v for v in needed if v not in varying]
    head = jaxpr.replace(invars=[jaxpr.invars[i] for i in known], eqns=fixed, outvars=shared)
    values = jax.core.eval_jaxpr(head, traced.consts, *known.values())
    inputs = [*shared, *unknown.values()]
    tail = jaxpr.replace(constvars=[], invars=inputs, eqns=rest, outvars=results)

    def gradient(leaves: ByLeaf) -> ByLeaf:
        found = jax.core.eval_jaxpr(tail, [], *values, *(leaves[i] for i in unknown))
        return dict(zip(wanted, found, strict=True))

    return gradient


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _cosine(a: Leaves, b: Leaves) -> Scalar:
    """From the chord between the unit vectors, which is exactly 0 when they are equal."""
    length_a, length_b = norm(a), norm(b)
    chord = sum(jnp.square(x / length_a - y / length_b).sum() for x, y in zip(a, b, strict=True))
    return jnp.maximum(1 - chord / 2, -1)
