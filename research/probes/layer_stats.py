"""Statistics of each layer's weights, gradient and update, and of its activations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, Scalar

from research.cpu.hashing import mix
from research.objective import parameters_of_other
from research.probes.common import Loss, Model, bind_fast, distance, map_alike, norm, probe
from research.tracing.layers import Groups, Layers, layer_groups, stated_groups

HISTOGRAM_BINS = 32
# A unit is saturated when its slope is below this on nine inputs in ten.
FLAT_SLOPE = 0.01


class LayerStats(NamedTuple):
    gradient_norm: Float[Array, " layer"]
    weight_norm: Float[Array, " layer"]
    update_norm: Float[Array, " layer"]
    distinct_units: Int[Array, " layer"]
    units: Int[Array, " layer"]


class ActivationStats(NamedTuple):
    mean: Scalar
    std: Scalar
    dead: Scalar
    saturated: Scalar
    histogram: Int[Array, " bin"]
    low: Scalar
    high: Scalar


def layer_stats(
    loss: Loss,
    params: Model,
    new_params: Model,
    layers: Layers | None = None,
    *,
    batch: Any = None,
) -> LayerStats:
    """Norms over each layer's parameters, and how many of its units differ from each other.

    Units lie along the last axis of the layer's largest parameter. Two are the same when all
    their incoming weights are exactly equal. A norm has no such weights, and its units all differ.
    """
    groups, new_params = stated_groups(params, layers), parameters_of_other(params, new_params)
    return _layer_stats(loss, params, batch, new_params=new_params, groups=groups)


@probe("groups")
def _layer_stats(
    loss: Loss, params: PyTree, batch: Any, new_params: PyTree, groups: Groups | None
) -> LayerStats:
    objective = bind_fast(loss, batch)
    trees = [jax.tree.leaves(tree) for tree in (params, new_params, jax.grad(objective)(params))]

    def of_layer(old: list[Array], new: list[Array], gradient: list[Array]) -> LayerStats:
        kernel = jnp.atleast_1d(max(old, key=lambda leaf: (leaf.size, leaf.ndim)))
        norms = norm(gradient), norm(old), distance(new, old)
        units = jnp.array(kernel.shape[-1])
        return LayerStats(*norms, count_distinct_units(kernel) if kernel.ndim > 1 else units, units)

    layers = groups or layer_groups(objective, params).values()
    return map_alike(of_layer, [[[tree[i] for i in layer] for tree in trees] for layer in layers])


def count_distinct_units(kernel: Float[Array, "*input unit"]) -> Int[Array, ""]:
    """Compares a 64-bit hash of each unit's weights, since sorting whole columns is slow."""
    columns = jnp.where(kernel == 0, 0, kernel).reshape(-1, kernel.shape[-1]).T  # -0 is 0.
    wide = columns.astype(jnp.promote_types(columns.dtype, jnp.float32))
    words = jax.lax.bitcast_convert_type(wide, jnp.uint32).reshape(len(columns), -1)
    places = mix(jnp.arange(1, words.shape[1] + 1, dtype=jnp.uint32))
    hashes = [mix(words + salt).sum(1, dtype=jnp.uint32) for salt in (places, mix(places))]
    first, second = jax.lax.sort(hashes, num_keys=2)
    return 1 + ((first[1:] != first[:-1]) | (second[1:] != second[:-1])).sum()


def activation_stats(
    preactivation: Float[Array, "*example unit"], activation: Callable[[Array], Array]
) -> ActivationStats:
    """Moments and histogram of a non-linearity's input, and its shares of stuck units.

    A unit is dead when its output and its slope are both 0 on every example.
    """
    x = preactivation.reshape(-1, preactivation.shape[-1])
    output, slope = jax.jvp(activation, (x,), (jnp.ones_like(x),))
    dead = ((output == 0) & (slope == 0)).all(0)
    saturated = ((output != 0) & (jnp.abs(slope) < FLAT_SLOPE)).mean(0) >= 0.9
    return ActivationStats(x.mean(), x.std(), dead.mean(), saturated.mean(), *histogram(x))


def histogram(x: Array) -> tuple[Int[Array, " bin"], Scalar, Scalar]:
    """Counts in equal bins from the lowest value to the highest, and those two values."""
    low, high = x.min(), x.max()
    position = (x.ravel() - low) / jnp.where(high > low, high - low, 1)
    bins = jnp.clip((position * HISTOGRAM_BINS).astype(jnp.int32), 0, HISTOGRAM_BINS - 1)
    return jnp.bincount(bins, length=HISTOGRAM_BINS), low, high
