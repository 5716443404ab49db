"""Each layer's output and the gradient that arrives there, from nothing but a loss.

This is the one way in which the probes and `diagnose` look inside a model.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from research.cpu import accelerate
from research.errors import InputError
from research.objective import Inputs
from research.probes.common import Loss, Model, bind, probe, widen
from research.tracing.graph import Node, Value, graph_of, run
from research.tracing.layers import Layers, NamedGroups, layer_groups, named_groups
from research.tracing.meshes import mesh_of
from research.tracing.sites import Layout, Role, Site, find_sites


class LayerCall(NamedTuple):
    """The arrays of one call of a layer, in at least float32.

    Each is a matrix with one column for each unit. Except in `kernel`, there is one row for each
    example and position.

    Attributes:
        role: Which layer this is, and where it stands in the net.
        kernel: Each unit's incoming weights. It is None for a layer that only scales or shifts.
        output: What the layer computes, after its own bias and norm.
        preactivation: The non-linearity's input, which comes after any noise or residual sum. If
            the layer feeds none, it is the output with any noise that is added to it.
        activated: The non-linearity's output, or None if the layer feeds none.
        slope: The non-linearity's derivative, or None likewise.
        gradient: The gradient of the loss with respect to `output`, if it was asked for.
    """

    role: Role
    kernel: Any
    output: Any
    preactivation: Any
    activated: Any = None
    slope: Any = None
    gradient: Any = None


class Capture(NamedTuple):
    """What one pass through a loss shows.

    Attributes:
        loss: The value of the loss.
        gradients: The gradient of each leaf of the parameters, if it was asked for.
        calls: Every call of a layer whose output was found, in the order of the calls.
        layout: Which leaves form each layer, and how they meet the data.
    """

    loss: Any
    gradients: Any
    calls: list[LayerCall]
    layout: Layout

    def by_layer(self) -> dict[str, list[LayerCall]]:
        """Each layer's calls. There are none if no output was found for it."""
        found: dict[str, list[LayerCall]] = {name: [] for name in self.layout.layers}
        for call in self.calls:
            found[call.role.layer].append(call)
        return found


def capture(
    loss: Loss,
    params: Model,
    layers: Layers | None = None,
    *,
    batch: Any = None,
    backward: bool = True,
) -> Capture:
    """Runs the loss once, and keeps what each layer computed.

    >>> loss = lambda w, x: (jax.nn.relu(x @ w["first"]) @ w["second"]).sum()
    >>> params = {"first": jnp.array([[1.0, -1.0]]), "second": jnp.ones((2, 1))}
    >>> first, second = capture(loss, params, batch=jnp.array([[3.0]])).calls
    >>> first.output.tolist(), first.gradient.tolist()
    ([[3.0, -3.0]], [[1.0, 0.0]])

    Args:
      loss: `loss(params)`, or `loss(params, batch)` if a batch is given.
      params: Any model.
      layers: Which parameters form each layer. By default, those that share a parent do.
      batch: Any pytree.
      backward: Whether to compute the gradients too.
    """
    return capture_groups(
        loss, params, batch, groups=named_groups(params, layers), backward=backward
    )


@probe("groups", "backward")
def capture_groups(
    loss: Loss, params: PyTree, batch: Inputs, groups: NamedGroups | None, backward: bool = True
) -> Capture:
    """`capture`, with static layers. Every caller with an equal loss shares its trace."""
    objective = bind(loss, batch)
    graph = graph_of(objective, params)
    if not graph.result.learned:
        raise InputError(
            "The loss does not depend on the model that it is given. In loss_fn(model, batch), "
            "call that argument, not a model from outside."
        )
    layers = dict(groups or layer_groups(objective, params))
    sites, layout = find_sites(graph, layers, batch.examples)
    outputs = list(dict.fromkeys(site.output.value for site in sites))  # Two may share one.

    @accelerate
    def forward(leaves: list[Array], nudges: list[Array]) -> tuple[Scalar, list[LayerCall]]:
        given = dict(zip(graph.parameters, leaves, strict=True))
        added = dict(zip(outputs, nudges, strict=False))
        values = run([_nudged(node, added) for node in graph.nodes], given)
        return values[graph.result], [_call(site, values) for site in sites]

    if not backward:
        value, calls = forward(jax.tree.leaves(params), [])
        return Capture(value, None, calls, layout)
    # The gradient at an output is that of a zero which is added to it.
    zeros = list(map(_zeros, outputs))
    both_passes = jax.value_and_grad(forward, (0, 1), has_aux=True)
    (value, calls), (gradients, arriving) = both_passes(jax.tree.leaves(params), zeros)
    at = dict(zip(outputs, arriving, strict=True))
    for i, site in enumerate(sites):
        calls[i] = calls[i]._replace(gradient=_by_unit(at[site.output.value], site.output.axes))
    return Capture(value, gradients, calls, layout)


def _zeros(value: Value) -> Array:
    with mesh_of(value.sharding):
        return jnp.zeros(value.shape, value.dtype, out_sharding=_split(value.sharding))


def _nudged(node: Node, nudges: Mapping[Value, Array]) -> Node:
    """The node, with a nudge added to its output if there is one for it."""
    if not node.outputs or (output := node.outputs[0]) not in nudges:
        return node

    def apply(*inputs: Array) -> list[Array]:
        with mesh_of(output.sharding):
            return [node.apply(*inputs)[0] + nudges[output]]

    return node._replace(apply=apply)


def _call(site: Site, values: Mapping[Value, Array]) -> LayerCall:
    read = (site.kernel, site.output, site.preactivation)
    call = LayerCall(site.role, *(at and _by_unit(values[at.value], at.axes) for at in read))
    if not site.activation:
        return call
    (start, axes), end = site.preactivation, site.activation[-1].outputs[0]
    # It is elementwise, so pulling back ones gives the slope, even through a `custom_vjp`.
    with mesh_of(start.sharding):
        activated, pull_back = jax.vjp(
            lambda x: run(site.activation, {**values, start: x})[end],
            jax.lax.stop_gradient(values[start]),
        )
    with mesh_of(end.sharding):
        (slope,) = pull_back(jnp.ones_like(activated))
    return call._replace(activated=_by_unit(activated, axes), slope=_by_unit(slope, axes))


def _by_unit(x: Array, axes: Sequence[int]) -> Array:
    """The array as a matrix whose columns run over these axes."""
    groups = [axis for axis in range(x.ndim) if axis not in axes], axes
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    with mesh_of(sharding := jax.typeof(x).sharding):
        moved = jax.lax.stop_gradient(x).transpose(*groups[0], *axes)
        return widen(jax.lax.reshape(moved, shape, out_sharding=_split(sharding, groups)))


def _split(sharding: Any, groups: Sequence[Sequence[int]] | None = None) -> Any:
    """What `out_sharding=` needs, once each group of axes is merged. None off an explicit mesh."""
    if not (sharding and sharding.mesh.explicit_axes):
        return None
    if groups is None:
        return sharding
    merged = [tuple(jax.tree.leaves([sharding.spec[axis] for axis in axes])) for axes in groups]
    return sharding.update(spec=jax.P(*merged))
