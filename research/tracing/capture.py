"""Each layer's output and the gradient that arrives there, from nothing but a loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from research.cpu.passes import fast_convolutions
from research.probes.common import Loss, Model, bind, map_alike, probe
from research.probes.layer_stats import HISTOGRAM_BINS, ActivationStats, activation_stats
from research.tracing.graph import Graph, Value, graph_of, run
from research.tracing.layers import Groups, Layers, layer_groups, stated_groups
from research.tracing.paths import Activation, Units
from research.tracing.sites import Layout, find_sites


class Signals(NamedTuple):
    """The arrays at one site, in the layout that the model gives them."""

    output: Any
    gradient: Any  # Of the loss with respect to `output`.
    activated: Any  # The non-linearity's output and slope, or None where there is none.
    slope: Any


class Captured(NamedTuple):
    loss: Any
    gradients: list[Any]  # Of each leaf.
    signals: list[Signals]  # Of each site.


def by_unit(x: Any, axes: Sequence[int]) -> Any:
    """A JAX or NumPy array as (example and place, unit)."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return x.transpose(*others, *axes).reshape(-1, math.prod(x.shape[axis] for axis in axes))


def capture(graph: Graph, layout: Layout, params: PyTree) -> Captured:
    """One forward and one backward pass."""
    outputs = list(dict.fromkeys(site.output.value for site in layout.sites))  # Two may share one.
    wanted = _wanted(layout)

    def nudged(leaves: list[Array], nudges: list[Array]) -> tuple[Scalar, Any]:
        given = dict(zip(graph.parameters, leaves, strict=True))
        values = run(graph.nodes, given, dict(zip(outputs, nudges, strict=True)))
        # Only arrays can leave a transformation, so the values go in the order of `wanted`.
        return values[graph.result], [values[value] for value in wanted]

    both_passes = jax.value_and_grad(_fast(nudged, graph), (0, 1), has_aux=True)
    zeros = [jnp.zeros(value.shape, value.dtype) for value in outputs]
    (loss, found), (gradients, arriving) = both_passes(jax.tree.leaves(params), zeros)
    values = dict(zip(wanted, found, strict=True))
    gradient_at = dict(zip(outputs, arriving, strict=True))
    signals = [
        Signals(values[output.value], gradient_at[output.value], *_response(activation, values))
        for output, activation in ((site.output, site.activation) for site in layout.sites)
    ]
    return Captured(loss, gradients, signals)


def _fast(function: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """The rewrite traces once more, which only a convolution, or what may hold one, repays."""
    names = {node.name for node in graph.nodes}
    may_convolve = names & {"conv_general_dilated", "scan", "cond", "custom_vjp_call"}
    return fast_convolutions(function) if may_convolve else function


def _wanted(layout: Layout) -> list[Value]:
    """The outputs, and all that the non-linearities read."""
    wanted = [site.output.value for site in layout.sites]
    for nodes in (site.activation.nodes for site in layout.sites if site.activation):
        inside = {value for node in nodes for value in node.outputs}
        read = (value for node in nodes for value in node.inputs)
        wanted += [value for value in read if value not in inside and value.constant is None]
    return list(dict.fromkeys(wanted))


def _response(activation: Activation | None, values: Mapping[Value, Any]) -> tuple[Any, Any]:
    if activation is None:
        return None, None
    start, end = activation.input.value, activation.nodes[-1].outputs[0]
    # It is elementwise, so pulling back ones gives the slope, even through a `custom_vjp`.
    result, pull_back = jax.vjp(
        lambda x: run(activation.nodes, {**values, start: x})[end], values[start]
    )
    return result, pull_back(jnp.ones_like(result))[0]


def layer_activations(
    loss: Loss, params: Model, layers: Layers | None = None, *, batch: Any = None
) -> ActivationStats:
    """`activation_stats` of each layer of any model, with a first axis over the layers.

    They describe the non-linearity's input, or the layer's output if it feeds none. A layer that
    is called several times is described by its last call. One with no output has NaN, and an
    empty histogram.

    >>> loss = lambda w, x: (jax.nn.relu(x @ w["first"]) @ w["second"]).sum()
    >>> params = {"first": jnp.array([[1.0, -1.0]]), "second": jnp.ones((2, 1))}
    >>> layer_activations(loss, params, batch=jnp.ones((3, 1))).dead.tolist()
    [0.5, nan]
    """
    return _layer_activations(loss, params, batch, groups=stated_groups(params, layers))


@probe("groups")
def _layer_activations(
    loss: Loss, params: PyTree, batch: Any, groups: Groups | None
) -> ActivationStats:
    objective = bind(loss, batch)
    layers = {str(i): g for i, g in enumerate(groups or layer_groups(objective, params).values())}
    graph = graph_of(objective, params)
    layout = find_sites(graph, layers)
    wanted = _wanted(layout)

    def forward(leaves: list[Array]) -> list[Array]:
        values = run(graph.nodes, dict(zip(graph.parameters, leaves, strict=True)))
        return [values[value] for value in wanted]

    values = dict(zip(wanted, _fast(forward, graph)(jax.tree.leaves(params)), strict=True))
    last = {site.role.layer: site for site in layout.sites}

    def arrays(name: str) -> list[Array]:
        if name not in last:
            return []
        activation = last[name].activation
        units: Units = activation.input if activation else last[name].output
        found = values[units.value], *_response(activation, values)
        wide = jnp.promote_types(units.value.dtype, jnp.float32)
        return [by_unit(x, units.axes).astype(wide) for x in found if x is not None]

    return map_alike(_stats, [arrays(name) or [jnp.zeros(0)] for name in layers])


def _stats(x: Array, activated: Array | None = None, slope: Array | None = None) -> ActivationStats:
    if not x.size:
        none = jnp.full((), jnp.nan)
        return ActivationStats(none, none, none, none, jnp.zeros(HISTOGRAM_BINS, int), none, none)
    if activated is None or slope is None:
        none = jnp.full((), jnp.nan)  # With no non-linearity, 0 would dilute a mean over layers.
        return activation_stats(x, lambda x: x)._replace(dead=none, saturated=none)
    return activation_stats(x, lambda x: activated + slope * (x - jax.lax.stop_gradient(x)))
