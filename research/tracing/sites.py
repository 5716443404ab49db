"""Where in a loss each layer's output is, found from where its parameters meet the data."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from research.probes.chunks import is_traced
from research.tracing.graph import Graph, Node, Value
from research.tracing.paths import COPIES, RESHAPES, SUMS, Activation, Paths, Units

PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "gather"})
SCALINGS = frozenset({"mul", "div"})


class Weights(NamedTuple):
    """What a value that is made of parameters, and no data, is made of."""

    leaves: frozenset[int]
    part: tuple[Any, ...] = ()  # Which slice, as of the stacked parameters of a scan over layers.


class Role(NamedTuple):
    """One call of a layer, without its arrays."""

    layer: str
    weights: Weights
    mixes: bool  # It has a kernel, rather than only a scale or an offset for each unit.
    upstream: frozenset[int] = frozenset()  # The sites that feed it, however indirectly.
    last: bool = False  # No kernel comes between it and the loss.


@dataclasses.dataclass(eq=False)
class Site:
    role: Role
    output: Units
    activation: Activation | None


class Layout(NamedTuple):
    sites: list[Site]  # In call order.
    used: frozenset[int]  # The leaves that meet the data.
    offsets: frozenset[int]  # Those of them that are only ever added to it.


def find_sites(graph: Graph, groups: Mapping[str, Sequence[int]]) -> Layout:
    """A layer has a site for each use of each kernel. A later bias or norm of its own moves it."""
    contacts = _contacts(graph)
    paths = Paths(graph, contacts)
    makers = {value: node for node in graph.nodes for value in node.outputs}
    layer_of = {leaf: name for name, leaves in groups.items() for leaf in leaves}
    sites: dict[int, Site] = {}
    latest: dict[Value, int] = {}  # The last contact on the way to each value.
    for index, node in enumerate(graph.nodes):
        before = max((latest.get(value, -1) for value in node.inputs), default=-1)
        latest.update(dict.fromkeys(node.outputs, index if index in contacts else before))
        if index not in contacts or len(contacts[index]) > 1:
            continue
        ((operand, weights),) = contacts[index].items()
        listed = sorted(weights.leaves & layer_of.keys())
        start = _start(node, operand, makers.get(operand), paths)
        if not listed or start is None:
            continue
        layer = layer_of[max(listed, key=lambda leaf: math.prod(graph.parameters[leaf].shape))]
        units, mixes = start
        role = Role(layer, weights, mixes)
        if not mixes and (feeding := [i for i in sites if i <= before]):
            units = _without_places(units, sites[feeding[-1]].output)
        if before in sites and _continues(sites[before], role):
            earlier = sites.pop(before).role
            leaves = earlier.weights.leaves | weights.leaves
            role = earlier._replace(weights=earlier.weights._replace(leaves=leaves))
        sites[index] = Site(role, *paths.follow(units))
    _connect(graph, sites, contacts)

    def leaves_at(indices: Any) -> frozenset[int]:
        return frozenset().union(*(w.leaves for i in indices for w in contacts[i].values()))

    multiplied = leaves_at(i for i in contacts if graph.nodes[i].name not in SUMS)
    return Layout(list(sites.values()), leaves_at(contacts), leaves_at(contacts) - multiplied)


def _continues(site: Site, role: Role) -> bool:
    own = site.role.layer == role.layer and not site.role.weights.leaves & role.weights.leaves
    return own and not role.mixes and site.activation is None


def _without_places(units: Units, source: Units) -> Units:
    """An offset that also varies by place, as a position embedding does, has its input's units."""
    shape, sizes = units.value.shape, [source.value.shape[axis] for axis in source.axes]
    choices = itertools.combinations(units.axes, len(sizes))
    alike = [axes for axes in choices if [shape[axis] for axis in axes] == sizes]
    if not sizes or not alike:
        return units
    unmoved = len(source.value.shape) == len(shape) and source.axes in alike
    return units._replace(axes=source.axes if unmoved else alike[-1])


def _data(graph: Graph) -> set[Value]:
    """The constants that are examples, as against tables that transform a kernel."""
    held = {v for node in graph.nodes for v in node.inputs if v.constant is not None and v.shape}
    passed = {value for value in held if is_traced(value.constant)}
    if any(len(value.shape) > 1 and value.dtype != jnp.uint32 for value in passed):
        return passed
    return passed | {value for value in held if value.outermost} or held


def _contacts(graph: Graph) -> dict[int, dict[Value, Weights]]:
    """The nodes at which weights meet data, by index, with those weights.

    A cast, a mask, a weight norm or a penalty makes other weights, and is no contact.
    """
    signals = _data(graph)
    made_of = {value: Weights(frozenset([leaf])) for leaf, value in enumerate(graph.parameters)}
    contacts = {}
    for index, node in enumerate(graph.nodes):
        weights = {value: made_of[value] for value in node.inputs if value in made_of}
        met = [value for value in node.inputs if value in signals]
        if met and not (weights and _is_mask(node, weights, met)):
            signals.update(node.outputs)
            # A scalar that is added to a scalar is a penalty.
            if weights and (node.name not in SUMS or node.outputs[0].shape):
                contacts[index] = weights
        elif weights:
            leaves = frozenset().union(*(each.leaves for each in weights.values()))
            part = next(iter(weights.values())).part
            if "start_indices" in node.params:
                part = (*part, node.params["start_indices"])
            made_of.update(dict.fromkeys(node.outputs, Weights(leaves, part)))
    return contacts


def _is_mask(node: Node, weights: Mapping[Value, Weights], met: Sequence[Value]) -> bool:
    if node.name not in (*SCALINGS, "select_n") or any(value.learned for value in met):
        return False
    return all(value.shape == node.outputs[0].shape for value in weights)


def _start(
    node: Node, operand: Value, maker: Node | None, paths: Paths
) -> tuple[Units, bool] | None:
    """The result of a contact, and whether it mixes units. None for one that is not understood."""
    result = node.outputs[0]
    if not result.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    if node.name in PRODUCTS:
        return Units(result, _product_axes(node, operand)), True
    if node.name not in SUMS | SCALINGS:
        return None
    axes = tuple(axis for axis, size in enumerate(operand.shape) if size > 1)
    if maker is not None and maker.name == "broadcast_in_dim":
        sizes = zip(maker.params["broadcast_dimensions"], maker.inputs[0].shape, strict=True)
        axes = tuple(axis for axis, size in sizes if size > 1)
    if node.name in SUMS:
        return Units(result, axes), False
    reader = paths.only_reader(result)
    if reader is not None and reader.name == "reduce_sum":  # A product, by broadcast and sum.
        summed, (total,) = reader.params["axes"], reader.outputs
        if total.shape and all(axis in axes or result.shape[axis] == 1 for axis in summed):
            kept = [axis for axis in range(len(result.shape)) if axis not in summed]
            return Units(total, tuple(kept.index(axis) for axis in axes if axis in kept)), True
    # A norm has yet to multiply the values by its scale over the spread, and a PReLU to choose.
    factor = result
    while reader is not None and reader.name in RESHAPES | COPIES:
        if reader.outputs[0].shape != factor.shape:
            break
        factor, reader = reader.outputs[0], paths.only_reader(reader.outputs[0])
    if reader is not None and reader.name in ("mul", "select_n"):
        return Units(reader.outputs[0], axes), False
    return Units(result, axes), False


def _product_axes(node: Node, kernel: Value) -> tuple[int, ...]:
    numbers = node.params["dimension_numbers"]
    if node.name == "gather":
        return tuple(numbers.offset_dims)
    if node.name == "conv_general_dilated":
        return (numbers.out_spec[1],)
    (contracted, _), (batched, _) = numbers
    free = len(kernel.shape) - len(contracted) - len(batched)
    first = len(batched) if node.inputs[0] is kernel else len(node.outputs[0].shape) - free
    return tuple(range(first, first + free))


def _connect(graph: Graph, sites: Mapping[int, Site], contacts: Mapping[int, Any]) -> None:
    """Fills in what feeds each site, and which sites are last."""
    number = {index: i for i, index in enumerate(sites)}
    feeding: dict[Value, frozenset[int]] = {}
    upstream: dict[int, frozenset[int]] = {}
    hidden: set[int] = set()
    for index, node in enumerate(graph.nodes):
        found = frozenset[int]().union(*(feeding.get(value, ()) for value in node.inputs))
        if index in contacts and (
            node.name not in SUMS | SCALINGS or (index in sites and sites[index].role.mixes)
        ):
            hidden.update(found)
        if index in sites:
            upstream[index], found = found, found | {number[index]}
        feeding.update(dict.fromkeys(node.outputs, found))
    for index, site in sites.items():
        site.role = site.role._replace(upstream=upstream[index], last=number[index] not in hidden)
        if site.role.last:  # What follows is the loss, whose flat parts are its goal.
            site.activation = None
