"""A loss as one flat list of operations, which can be read and then run with values replaced."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import PyTree

CALLS = frozenset({"jit", "closed_call", "call", "remat2", "checkpoint"})
WRITES = frozenset({"swap", "addupdate"})  # To a mutable array, which a later step may read.
MOST_UNROLLED = 2000  # Operations from one scan. A longer one would take too long to compile.

Step = TypeVar("Step")


@dataclasses.dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    learned: bool = False  # Whether it depends on a parameter.
    constant: Any = None
    outermost: bool = False  # Of a constant: the loss itself holds it, not a function inside.


class Node(NamedTuple):
    name: str  # The primitive's.
    params: Mapping[str, Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    apply: Callable[..., Sequence[Any]]


class Graph(NamedTuple):
    parameters: list[Value]  # In the order of `jax.tree.leaves`.
    nodes: list[Node]  # Only those that the result depends on.
    result: Value


def trace(loss: Callable[[PyTree], Any], params: PyTree) -> Graph:
    """Opens calls and short scans. Other loops, branches and custom derivatives stay one node."""
    traced = jax.make_jaxpr(loss)(params)
    parameters = [_like(variable, learned=True) for variable in traced.jaxpr.invars]
    nodes: list[Node] = []
    (result,) = _inline(traced, parameters, nodes, outermost=True)
    kept, _ = prune(nodes, [result], lambda node: (node.inputs, node.outputs, node.name in WRITES))
    return Graph(parameters, kept, result)


def prune(
    steps: Sequence[Step],
    results: Iterable[Any],
    describe: Callable[[Step], tuple[Iterable[Any], Iterable[Any], bool]],
) -> tuple[list[Step], list[Any]]:
    """The steps that `results` depend on, in order, and the results with all that those read.

    `describe` gives a step's inputs, its outputs, and whether to keep it even if they are unread.
    """
    needed, kept = dict.fromkeys(results), []
    for step in reversed(steps):
        inputs, outputs, has_effect = describe(step)
        if has_effect or any(output in needed for output in outputs):
            needed.update(dict.fromkeys(inputs))
            kept.append(step)
    return kept[::-1], list(needed)


def run(
    nodes: Iterable[Node], given: Mapping[Value, Any], nudges: Mapping[Value, Any] | None = None
) -> dict[Value, Any]:
    """Every value, from those given. A nudge is added to its value before anything reads that."""
    values = dict(given)
    for node in nodes:
        results = node.apply(*(values.get(value, value.constant) for value in node.inputs))
        for value, result in zip(node.outputs, results, strict=True):
            values[value] = result + nudges[value] if nudges and value in nudges else result
    return values


def _like(variable: Any, **fields: Any) -> Value:
    aval = variable.aval
    return Value(getattr(aval, "shape", ()), getattr(aval, "dtype", None), **fields)


def _inline(
    program: Any, arguments: Sequence[Value], nodes: list[Node], outermost: bool = False
) -> list[Value]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = _like(variable, constant=constant, outermost=outermost)

    def read(atom: Any) -> Value:
        if isinstance(atom, Literal):
            return _like(atom, constant=atom.val, outermost=outermost)
        return values[atom]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(atom) for atom in equation.invars]
        learned = any(value.learned for value in inputs)
        if learned and name in CALLS:
            body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            outputs = _inline(body, inputs, nodes)
        elif learned and name == "scan" and 0 < _size(equation) <= MOST_UNROLLED:
            outputs = _unroll(equation, inputs, nodes)
        else:
            outputs = [_like(variable, learned=learned) for variable in equation.outvars]
            apply = functools.partial(evaluate, equation)
            nodes.append(Node(name, equation.params, inputs, outputs, apply))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def evaluate(equation: JaxprEqn, *inputs: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def _size(equation: JaxprEqn) -> int:
    inside = [_size(e) for jaxpr in jaxprs_in_params(equation.params) for e in jaxpr.eqns]
    return equation.params.get("length", 1) * max(sum(inside), 1)


def _unroll(scan: JaxprEqn, inputs: Sequence[Value], nodes: list[Node]) -> list[Value]:
    body, steps = scan.params["jaxpr"], range(scan.params["length"])

    def unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        # Versions of JAX state these counts in different ways, but agree on the shapes.
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outside, inside, strict=True))

    whole = unstacked(scan.invars, body.jaxpr.invars)
    carried = unstacked(scan.outvars, body.jaxpr.outvars)
    fixed, carry = inputs[: whole - carried], list(inputs[whole - carried : whole])

    def row(stack: Value, step: int) -> Value:
        value = Value(stack.shape[1:], stack.dtype, stack.learned)
        nodes.append(Node("row", {"start_indices": step}, [stack], [value], lambda x: [x[step]]))
        return value

    rows = {}
    for step in reversed(steps) if scan.params["reverse"] else steps:
        outputs = _inline(body, [*fixed, *carry, *(row(x, step) for x in inputs[whole:])], nodes)
        carry, rows[step] = outputs[:carried], outputs[carried:]
    stacks = [_like(variable, learned=True) for variable in scan.outvars[carried:]]
    for i, stack in enumerate(stacks):
        parts = [rows[step][i] for step in steps]
        nodes.append(Node("stack", {}, parts, [stack], lambda *parts: [jnp.stack(parts)]))
    return carry + stacks
