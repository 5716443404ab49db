"""Where in a loss each layer's output is, found from where its parameters meet the data."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from research.tracing.graph import Graph, Node, Value
from research.tracing.paths import COPIES, RESHAPES, SUMS, Paths, Units

SCALINGS = frozenset({"mul", "div"})


class Weights(NamedTuple):
    """The origin of a value that is made of parameters and no data.

    Attributes:
        leaves: The indices of those parameters among the model's leaves.
        part: Which slice of them it is, as in a scan over stacked layers.
    """

    leaves: frozenset[int]
    part: tuple[Any, ...] = ()


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Role:
    """Where one call of a layer stands in the net.

    Attributes:
        layer: The layer's name.
        weights: The parameters of this call. Calls that share their weights have equal ones.
        upstream: The indices of the calls that feed it, however indirectly.
        last: Whether no kernel comes between it and the loss.
    """

    layer: str
    weights: Weights
    upstream: frozenset[int] = frozenset()
    last: bool = False


class Site(NamedTuple):
    """The values in the graph that belong to one call of a layer. `LayerCall` explains them."""

    role: Role
    kernel: Units | None
    output: Units
    preactivation: Units
    activation: list[Node]  # The non-linearity's operations. It is empty if there is none.


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Layout:
    """What the graph shows about the leaves of the parameters, each given by its index.

    Attributes:
        layers: Each layer's leaves, from the input to the output.
        used: The leaves that meet the data.
        offsets: Those of them that are only ever added to it.
    """

    layers: Mapping[str, Sequence[int]]
    used: frozenset[int]
    offsets: frozenset[int]


def find_sites(
    graph: Graph, layers: Mapping[str, Sequence[int]], examples: Sequence[Any]
) -> tuple[list[Site], Layout]:
    """One site for each use of each kernel, in call order. A layer's later bias or norm moves it.

    Args:
      graph: The loss.
      layers: Each layer's leaves.
      examples: The arrays of the batch, as the graph holds them among its constants.
    """
    contacts = _contacts(graph, _data(graph, examples))
    paths = Paths(graph, contacts)
    layer_of = {leaf: name for name, leaves in layers.items() for leaf in leaves}
    sites: dict[int, Site] = {}
    latest: dict[Value, int] = {}  # The last contact on the way to each value.
    for index, node in enumerate(graph.nodes):
        before = max((latest.get(value, -1) for value in node.inputs), default=-1)
        latest.update(dict.fromkeys(node.outputs, index if index in contacts else before))
        if len(contacts.get(index, ())) != 1:
            continue
        ((operand, weights),) = contacts[index].items()
        listed, start = sorted(weights.leaves & layer_of.keys()), _start(node, operand, paths)
        if not listed or start is None:
            continue
        layer = layer_of[max(listed, key=lambda leaf: math.prod(graph.parameters[leaf].shape))]
        kernel, output = start
        if not kernel and (feeding := [i for i in sites if i <= before]):
            output = _without_places(output, sites[feeding[-1]].output)
        if not kernel and before in sites and _continues(sites[before], layer, weights):
            earlier, kernel, *_ = sites.pop(before)
            weights = earlier.weights._replace(leaves=earlier.weights.leaves | weights.leaves)
        sites[index] = Site(Role(layer, weights), kernel, output, *paths.follow(output))

    def leaves_at(indices: Any) -> frozenset[int]:
        return frozenset().union(*(w.leaves for i in indices for w in contacts[i].values()))

    used = leaves_at(contacts)
    multiplied = leaves_at(i for i in contacts if graph.nodes[i].name not in SUMS)
    return _connected(graph, sites, contacts), Layout(layers, used, used - multiplied)


def elementwise_leaves(graph: Graph, examples: Sequence[Any]) -> set[int]:
    """The parameters that are tables to look up in, or meet the data only as offsets or scales."""
    tables, offsets, kernels = set[int](), set[int](), set[int]()
    for index, operands in _contacts(graph, _data(graph, examples)).items():
        node = graph.nodes[index]
        found = offsets if node.name in {"concatenate", *SUMS, *SCALINGS} else kernels
        if node.name == "gather" and len(node.inputs[0].shape) <= 2:  # Else it picks an expert.
            found = tables
        found.update(*(weights.leaves for weights in operands.values()))
    return tables | (offsets - kernels)


def _continues(site: Site, layer: str, weights: Weights) -> bool:
    """Whether these weights are a further bias or scale of the layer at `site`."""
    is_own = site.role.layer == layer and not site.role.weights.leaves & weights.leaves
    return is_own and not site.activation


def _without_places(units: Units, source: Units) -> Units:
    """An offset that also varies by place, as a position embedding does, has its input's units."""
    shape, sizes = units.value.shape, [source.value.shape[axis] for axis in source.axes]
    choices = itertools.combinations(units.axes, len(sizes))
    alike = [axes for axes in choices if [shape[axis] for axis in axes] == sizes]
    if not sizes or not alike:
        return units
    unmoved = len(source.value.shape) == len(shape) and source.axes in alike
    return units._replace(axes=source.axes if unmoved else alike[-1])


def _data(graph: Graph, examples: Sequence[Any]) -> set[Value]:
    """The constants that are data, as against fixed tables that only transform a kernel.

    A batch may hold only a key or some indices, and then any array may be the data.
    """
    held = {v for node in graph.nodes for v in node.inputs if v.constant is not None and v.shape}
    given = {value for value in held if any(value.constant is x for x in examples)}
    return given if any(len(v.shape) > 1 and v.dtype != jnp.uint32 for v in given) else held


def _contacts(graph: Graph, signals: set[Value]) -> dict[int, dict[Value, Weights]]:
    """The nodes at which weights meet data, by index, with those weights.

    `signals` starts as the data, and gains every value that is computed from it. A cast, a mask,
    a weight norm or a penalty only makes other weights, and is no contact.
    """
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


def _start(node: Node, operand: Value, paths: Paths) -> tuple[Units | None, Units] | None:
    """The kernel of a contact, if any, and its result. None for one that is not understood."""
    result = node.outputs[0]
    if not result.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    if node.name in ("dot_general", "conv_general_dilated", "gather"):
        of_kernel, of_result = _product_axes(node, operand)
        return Units(operand, tuple(of_kernel)), Units(result, tuple(of_result))
    if node.name not in SUMS | SCALINGS:
        return None
    axes = tuple(axis for axis, size in enumerate(operand.shape) if size > 1)
    if (maker := paths.makers.get(operand)) and maker.name == "broadcast_in_dim":
        sizes = zip(maker.params["broadcast_dimensions"], maker.inputs[0].shape, strict=True)
        axes = tuple(axis for axis, size in sizes if size > 1)
    reader = None if node.name in SUMS else paths.only_reader(result)
    if reader and reader.name == "reduce_sum":  # A product, written as a broadcast and a sum.
        summed, (total,) = reader.params["axes"], reader.outputs
        if total.shape and all(axis in axes or result.shape[axis] == 1 for axis in summed):
            kept = [axis for axis in range(len(result.shape)) if axis not in summed]
            units = tuple(axis for axis in axes if axis in kept)
            return Units(operand, units), Units(total, tuple(map(kept.index, units)))
    # A norm has yet to multiply the values by its scale over the spread, and a PReLU to choose.
    while reader and reader.name in RESHAPES | COPIES and reader.outputs[0].shape == result.shape:
        reader = paths.only_reader(reader.outputs[0])
    if reader and reader.name in ("mul", "select_n"):
        result = reader.outputs[0]
    return None, Units(result, axes)


def _product_axes(node: Node, kernel: Value) -> tuple[Sequence[int], Sequence[int]]:
    """The axes that run over the units, in the kernel and in the product."""
    numbers, every = node.params["dimension_numbers"], range(len(kernel.shape))
    if node.name == "conv_general_dilated":
        return numbers.rhs_spec[:1], numbers.out_spec[1:2]
    if node.name == "gather":
        return [axis for axis in every if axis not in numbers.start_index_map], numbers.offset_dims
    side = node.inputs.index(kernel)
    contracted, batched = (pair[side] for pair in numbers)
    free = [axis for axis in every if axis not in (*contracted, *batched)]
    first = len(node.outputs[0].shape) - len(free) if side else len(batched)
    return free, range(first, first + len(free))


def _connected(graph: Graph, sites: Mapping[int, Site], contacts: Mapping[int, Any]) -> list[Site]:
    """The sites, with what feeds each of them and which of them are last filled in."""
    number = {index: i for i, index in enumerate(sites)}
    feeding: dict[Value, frozenset[int]] = {}
    hidden: set[int] = set()
    for index, node in enumerate(graph.nodes):
        found = frozenset[int]().union(*(feeding.get(value, ()) for value in node.inputs))
        site = sites.get(index)
        if (index in contacts and node.name not in SUMS | SCALINGS) or (site and site.kernel):
            hidden.update(found)
        if site:
            site.role.upstream, found = found, found | {number[index]}
        feeding.update(dict.fromkeys(node.outputs, found))
    for i, site in enumerate(sites.values()):
        site.role.last = i not in hidden
    # What follows a last layer is the loss, whose flat parts are its goal.
    return [
        site._replace(preactivation=site.output, activation=[]) if site.role.last else site
        for site in sites.values()
    ]
