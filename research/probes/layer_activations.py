"""Statistics of the values that enter each layer's non-linearity."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, Scalar

from research.probes.common import Loss, Model, map_alike, probe, widen
from research.probes.units import dead_and_saturated
from research.tracing.capture import Capture, capture_groups
from research.tracing.layers import Layers, named_groups
from research.tracing.meshes import on_any_mesh

HISTOGRAM_BINS = 32


class ActivationStats(NamedTuple):
    """Statistics of a non-linearity's input, over all examples, positions and units.

    Attributes:
        mean: The mean of the input.
        std: Its standard deviation.
        dead: The share of units that are off on every example.
        saturated: The share of values at which the non-linearity is flat, apart from a
            rectifier's off side.
        histogram: Counts of the input in equal bins from `low` to `high`.
        low: The lowest input.
        high: The highest input.
    """

    mean: Scalar
    std: Scalar
    dead: Scalar
    saturated: Scalar
    histogram: Int[Array, " bin"]
    low: Scalar
    high: Scalar


def activation_stats(
    preactivation: Float[Array, "*example unit"], activation: Callable[[Array], Array]
) -> ActivationStats:
    """Describes the input of one non-linearity, for values that you already have.

    >>> float(activation_stats(jnp.array([[-9.0, 1.0], [-8.0, 2.0]]), jax.nn.gelu).dead)
    0.5

    Args:
      preactivation: The input, with the units on its last axis.
      activation: The non-linearity.
    """

    def stats(values: Array) -> ActivationStats:
        x = widen(values.reshape(-1, values.shape[-1]))
        return describe(x, [jax.jvp(activation, (x,), (jnp.ones_like(x),))])

    return on_any_mesh(stats, preactivation)


def layer_activations(
    loss: Loss, params: Model, layers: Layers | None = None, *, batch: Any = None
) -> ActivationStats:
    """`activation_stats` of each layer of any model, from one forward pass.

    >>> loss = lambda w, x: (jax.nn.relu(x @ w["first"]) @ w["second"]).sum()
    >>> params = {"first": jnp.array([[1.0, -1.0]]), "second": jnp.ones((2, 1))}
    >>> layer_activations(loss, params, batch=jnp.ones((3, 1))).dead.tolist()
    [0.5, nan]

    Args:
      loss: `loss(params)`, or `loss(params, batch)` if a batch is given.
      params: Any model.
      layers: Which parameters form each layer. By default, those that share a parent do.
      batch: Any pytree.

    Returns:
      Statistics with a first axis over the layers. A layer that is called several times, as in a
      scan over layers, has its last call's values and the worst shares of any call. One that feeds
      no elementwise non-linearity is described by its output, and has NaN for `dead` and
      `saturated`. One whose output was not found has NaN for everything, and an empty histogram.
    """
    return _layer_activations(loss, params, batch, groups=named_groups(params, layers))


@probe("groups")
def _layer_activations(loss: Loss, params: PyTree, batch: Any, groups: Any) -> ActivationStats:
    captured = capture_groups(loss, params, batch, groups=groups, backward=False)
    return on_any_mesh(functools.partial(map_alike, describe), non_linearities(captured))


def non_linearities(captured: Capture) -> list[tuple[Array, list[tuple[Array, Array]]]]:
    """The arguments of `describe` for each layer. One that was not found has a single NaN."""
    return [
        (
            calls[-1].preactivation if calls else jnp.full((1, 1), jnp.nan),
            [(call.activated, call.slope) for call in calls if call.slope is not None],
        )
        for calls in captured.by_layer().values()
    ]


def describe(x: Array, responses: list[tuple[Array, Array]]) -> ActivationStats:
    """The statistics of an input `x`, given the non-linearity's output and slope in each call."""
    # With no non-linearity, a share of 0 would dilute a mean over the layers.
    dead, saturated = map_alike(dead_and_saturated, responses) if responses else (jnp.nan,) * 2
    return ActivationStats(x.mean(), x.std(), jnp.max(dead), jnp.max(saturated), *histogram(x))


def histogram(x: Array) -> tuple[Int[Array, " bin"], Scalar, Scalar]:
    """Counts in equal bins from the lowest value to the highest, and those two values.

    If a value is NaN, there are no such bins, and all counts are 0.
    """
    low, high = x.min(), x.max()
    # A flat array is counted faster, but flattening a sharded one would move it between devices.
    x = x.ravel() if jax.typeof(x).sharding.mesh.empty else x
    position = (x - low) / jnp.where(high > low, high - low, 1)
    bins = jnp.clip((position * HISTOGRAM_BINS).astype(jnp.int32), 0, HISTOGRAM_BINS - 1)
    return jnp.zeros(HISTOGRAM_BINS, int).at[bins].add(1) * (low <= high), low, high
