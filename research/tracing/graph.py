"""A traced function as one flat list of operations, which can be read, changed and run.

This is the only module that walks a jaxpr. Everything else reads a `Graph`, or makes a new one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import PyTree

CALLS = frozenset({"jit", "closed_call", "call", "remat2", "checkpoint"})
MAX_UNROLLED = 2000  # Operations from one scan. A longer one would take too long to compile.


@dataclasses.dataclass(eq=False)
class Value:
    """An array that a node reads or makes. Values are compared by identity."""

    shape: tuple[int, ...]
    dtype: Any
    learned: bool = False  # Whether it depends on a parameter.
    constant: Any = None  # The array itself, if the function closed over it.
    sharding: Any = None  # As its type states it. It is None unless devices share the array.


class Node(NamedTuple):
    """One operation."""

    name: str  # The name of its JAX primitive.
    params: Mapping[str, Any]  # The primitive's options, such as the axes of a sum.
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    apply: Callable[..., Sequence[Any]]  # From input arrays to outputs. Keywords replace `params`.
    has_effect: bool = False  # Whether it prints, or uses a mutable array.


class Graph(NamedTuple):
    """A function from the leaves of its arguments to the list of its result's leaves."""

    parameters: list[Value]  # In the order of `jax.tree.leaves`.
    nodes: list[Node]  # In the order in which they run.
    results: list[Value]

    @property
    def result(self) -> Value:
        """The first result, which is the only one that a loss has."""
        return self.results[0]

    def __call__(self, *leaves: Any) -> list[Any]:
        values = run(self.nodes, dict(zip(self.parameters, leaves, strict=True)))
        return [values.get(value, value.constant) for value in self.results]


def graph_of(loss: Callable[[PyTree], Any], params: PyTree) -> Graph:
    """The operations that `loss(params)` depends on.

    Calls and short scans are opened. Other loops, branches and custom derivatives stay one node.
    """
    graph = from_jaxpr(jax.make_jaxpr(loss)(params), CALLS, unroll=True)
    return graph._replace(nodes=prune(graph.nodes, graph.results))


def from_jaxpr(program: Any, opened: Collection[str] = (), unroll: bool = False) -> Graph:
    """The graph of a jaxpr, with or without constants.

    Args:
      program: The jaxpr.
      opened: Primitives to replace by the nodes of their bodies, where they read a parameter.
      unroll: Whether to write out each step of a short scan.
    """
    nodes: list[Node] = []

    def inline(body: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(body, "jaxpr", body)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip_longest(jaxpr.constvars, getattr(body, "consts", ())):
            values[variable] = _like(variable, constant=constant)

        def read(atom: Any) -> Value:
            return _like(atom, constant=atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            name, inputs = equation.primitive.name, [read(atom) for atom in equation.invars]
            learned = any(value.learned for value in inputs)
            outputs = [_like(variable, learned=learned) for variable in equation.outvars]
            apply = functools.partial(_evaluate, equation)
            node = Node(name, equation.params, inputs, outputs, apply, bool(equation.effects))
            if learned and name in opened:
                outputs = inline(body_of(node), inputs)
            elif learned and unroll and name == "scan" and 1 < _size(node) <= MAX_UNROLLED:
                outputs = _unroll(node, inline, nodes)
            else:
                nodes.append(node)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    parameters = [_like(v, learned=True) for v in getattr(program, "jaxpr", program).invars]
    return Graph(parameters, nodes, inline(program, parameters))


def run(nodes: Iterable[Node], given: Mapping[Value, Any]) -> dict[Value, Any]:
    """Every value, from those given."""
    values = dict(given)
    for node in nodes:
        results = node.apply(*(values.get(value, value.constant) for value in node.inputs))
        values.update(zip(node.outputs, results, strict=True))
    return values


def prune(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """The nodes that `results` depend on, and those that have effects, in order."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        if node.has_effect or needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def body_of(node: Node) -> Any:
    """The jaxpr that a call, a scan or a custom derivative runs."""
    return node.params.get("jaxpr") or node.params["call_jaxpr"]


def nodes_within(nodes: Iterable[Node], repeats: int = 1) -> Iterator[tuple[Node, int]]:
    """These nodes and all inside them, each with the number of times that scans repeat it."""
    for node in nodes:
        yield node, repeats
        for jaxpr in jaxprs_in_params(node.params):
            yield from nodes_within(from_jaxpr(jaxpr).nodes, repeats * node.params.get("length", 1))


def multiplications(function: Callable[..., Any], *args: Any) -> int:
    """How many multiplications the matrix products and convolutions of one call take.

    >>> multiplications(jnp.matmul, jnp.ones((2, 3)), jnp.ones((3, 5)))
    30
    """
    nodes = from_jaxpr(jax.make_jaxpr(function)(*args)).nodes
    return sum(
        repeats * sum_length(node) * math.prod(value.shape)
        for node, repeats in nodes_within(nodes)
        for value in node.outputs
    )


def sum_length(node: Node) -> int:
    """How many products each entry of a matrix product or convolution sums. Other nodes have 0."""
    axes: Any = node.params.get("dimension_numbers")
    if node.name == "dot_general":
        return math.prod(node.inputs[1].shape[axis] for axis in axes[0][1])
    if node.name == "conv_general_dilated":
        return math.prod(node.inputs[1].shape[axis] for axis in axes.rhs_spec[1:])
    return 0


def explicit_sharding(x: Any) -> Any:
    """What `out_sharding=` needs to split an array like `x`. It is None off an explicit mesh."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _size(node: Node) -> int:
    return sum(repeats for _, repeats in nodes_within([node]))


def _like(variable: Any, **fields: Any) -> Value:
    aval = variable.aval
    shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", None)
    return Value(shape, dtype, sharding=_sharding(aval), **fields)


def _sharding(aval: Any) -> Any:
    sharding = getattr(aval, "sharding", None)
    # Inside `shard_map`, an array is one device's own.
    is_shared = sharding and sharding.mesh.size > 1 and not sharding.mesh.are_all_axes_manual
    return sharding if is_shared else None


def _evaluate(equation: JaxprEqn, /, *inputs: Any, **changes: Any) -> Sequence[Any]:
    primitive, source = equation.primitive, equation.source_info
    scope = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scope), equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))
    return result if primitive.multiple_results else [result]


def _unroll(scan: Node, inline: Callable[..., list[Value]], nodes: list[Node]) -> list[Value]:
    body, steps = body_of(scan), range(scan.params["length"])

    def unstacked(outside: Sequence[Value], inside: Sequence[Any]) -> int:
        # Versions of JAX state these counts in different ways, but agree on the shapes.
        return sum(a.shape == b.aval.shape for a, b in zip(outside, inside, strict=True))

    def row(stack: Value, step: int) -> Value:
        value = Value(stack.shape[1:], stack.dtype, stack.learned)
        nodes.append(Node("row", {"start_indices": step}, [stack], [value], lambda x: [x[step]]))
        return value

    whole = unstacked(scan.inputs, body.jaxpr.invars)
    carried = unstacked(scan.outputs, body.jaxpr.outvars)
    fixed, carry, rows = scan.inputs[: whole - carried], scan.inputs[whole - carried : whole], {}
    for step in reversed(steps) if scan.params["reverse"] else steps:
        outputs = inline(body, [*fixed, *carry, *(row(x, step) for x in scan.inputs[whole:])])
        carry, rows[step] = outputs[:carried], outputs[carried:]
    for i, stack in enumerate(scan.outputs[carried:]):
        parts = [rows[step][i] for step in steps]
        nodes.append(Node("stack", {}, parts, [stack], lambda *parts: [jnp.stack(parts)]))
    return [*carry, *scan.outputs[carried:]]
