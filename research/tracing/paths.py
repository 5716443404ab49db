"""Follows a value from where a parameter entered, through linear steps, to its non-linearity."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from research.tracing.graph import CALLS, Graph, Node, Value, nodes_within

SUMS = frozenset({"add", "add_any", "sub"})
COPIES = frozenset({"convert_element_type", "copy", "copy_p", "name", "neg", "sharding_constraint"})
RESHAPES = frozenset({"reshape", "broadcast_in_dim", "squeeze"})
MOVES = frozenset({"pad", "reduce_window_max", "reduce_window_sum", "reshard", "scatter", "slice"})
SLOPELESS = frozenset(
    {"and", "ceil", "eq", "floor", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or"}
    | {"round", "sign", "stop_gradient"}
)
ELEMENTWISE = frozenset(
    {"abs", "asinh", "atan", "clamp", "cos", "div", "erf", "erfc", "exp", "exp2", "expm1"}
    | {"integer_pow", "log", "log1p", "logistic", "max", "min", "mul", "pow", "rsqrt", "select_n"}
    | {"sin", "sqrt", "square", "tanh", *SUMS, *COPIES, *SLOPELESS}
)
_WRAPPERS = CALLS | {"custom_jvp_call", "custom_vjp_call"}


class Units(NamedTuple):
    """A value, and the axes that tell its units apart. The others run over examples and places."""

    value: Value
    axes: tuple[int, ...]


class Paths:
    """Which nodes make and read each value of a graph.

    `contacts` are the indices of the nodes where parameters meet the data. A path ends there.
    """

    def __init__(self, graph: Graph, contacts: Collection[int]) -> None:
        self.nodes, self.contacts = graph.nodes, contacts
        self.makers = {value: node for node in graph.nodes for value in node.outputs}
        self.readers: Mapping[Value, list[int]] = defaultdict(list)
        for index, node in enumerate(graph.nodes):
            for value in node.inputs:
                self.readers[value].append(index)

    def only_reader(self, value: Value) -> Node | None:
        """The one node that reads `value`, unless there are several or it is a contact."""
        readers = self.readers[value]
        alone = len(readers) == 1 and readers[0] not in self.contacts
        return self.nodes[readers[0]] if alone else None

    def follow(self, output: Units) -> tuple[Units, list[Node]]:
        """The input and the operations of the non-linearity that a layer's output feeds.

        If it feeds none, they are the output with any noise that is added to it, and no operations.
        """
        noisy = at = output
        while (node := self.only_reader(at.value)) and _passes_on(node, at.value):
            at = Units(node.outputs[0], _axes_after(node, *at))
            if node.name in SUMS and _is_alone(node) and at.axes:
                noisy = at
        nodes = self._non_linearity(at.value)
        if not nodes or not at.value.shape:
            return noisy, []
        return Units(at.value, at.axes or (len(at.value.shape) - 1,)), nodes

    def _non_linearity(self, start: Value) -> list[Node]:
        """The longest elementwise function of `start` alone that all of its uses go through."""
        unread, queue = Counter({start: len(self.readers[start])}), sorted({*self.readers[start]})
        nodes: list[Node] = []
        length, bent, sloped = 0, False, {start}
        while queue:
            node = self.nodes[heapq.heappop(queue)]
            inside = [value for value in node.inputs if value in unread]
            foreign = any(value.learned and value not in unread for value in node.inputs)
            if foreign or not _is_elementwise(node) or node.outputs[0].shape != start.shape:
                break
            (result,) = node.outputs
            nodes.append(node)
            bent |= not _is_linear(node, inside)
            unread.subtract(inside)
            if node.name not in SLOPELESS and sloped.intersection(inside):
                sloped.add(result)
            if bent and unread.total() == 0 and result in sloped:
                length, bent = len(nodes), False
            unread[result] = len(self.readers[result])
            for index in set(self.readers[result]).difference(queue):
                heapq.heappush(queue, index)
        return nodes[:length]


def _is_elementwise(node: Node) -> bool:
    inside = (n for n, _ in nodes_within([node]) if any(value.shape for value in n.inputs))
    return len(node.outputs) == 1 and all(n.name in ELEMENTWISE | _WRAPPERS for n in inside)


def _is_linear(node: Node, varying: Collection[Value]) -> bool:
    if node.name == "mul":
        return len(varying) == 1
    if node.name == "div":
        return node.inputs[1] not in varying
    if node.name == "select_n":
        return node.inputs[0] not in varying
    return node.name in SUMS or node.name in COPIES


def _is_alone(node: Node) -> bool:
    """Whether only one of the node's inputs depends on the parameters."""
    return sum(value.learned for value in node.inputs) == 1


def _passes_on(node: Node, value: Value) -> bool:
    """Whether this is a change of layout, a pool, a fixed product, noise or a residual sum."""
    if node.name in ("mul", "div", "dot_general"):
        return _is_alone(node) and (node.name != "div" or node.inputs[0] is value)
    return node.name in (*RESHAPES, *MOVES, "transpose") or _is_linear(node, [value])


def _axes_after(node: Node, before: Value, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Where the unit axes of `before` are in the node's output. There are none if they are lost."""
    shape, sizes = node.outputs[0].shape, tuple(before.shape[axis] for axis in axes)
    if node.name == "transpose":
        return tuple(node.params["permutation"].index(axis) for axis in axes)
    if node.name == "broadcast_in_dim":
        return tuple(node.params["broadcast_dimensions"][axis] for axis in axes)
    if node.name in (*RESHAPES, "dot_general") and shape != before.shape:
        first = len(shape) - len(sizes)
        return tuple(range(first, len(shape))) if shape[first:] == sizes else ()
    return axes if tuple(shape[axis] for axis in axes) == sizes else ()
