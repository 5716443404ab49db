"""Replaces some of a function's operations, also inside calls, loops and custom derivatives."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.tree_util import Partial

from research.tracing.graph import CALLS, Graph, Node, body_of, from_jaxpr, nodes_within

Function = Callable[..., Any]

Rule = Callable[[Node], Callable[..., Sequence[Any]] | None]
"""Gives a function to run in place of `node.apply`, or None to leave the node as it is."""

CAN_ENTER = frozenset(
    {*CALLS, "scan", "while", "cond", "shard_map", "custom_jvp_call", "custom_vjp_call"}
    | {"scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
    | {"reduce", "reduce_window", "select_and_scatter", "custom_linear_solve"}
)
"""The primitives whose jaxprs can be replaced."""


def rewrite(function: Function, rule: Rule, when: Callable[[Graph], bool] = bool) -> Function:
    """`function`, with the nodes that `rule` names replaced, if `when` holds of its graph.

    It is traced at each call, and must return a pytree of arrays. It can still be differentiated.
    """

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        graph = from_jaxpr(traced)
        results = replace_nodes(graph, rule)() if when(graph) else graph()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def replace_nodes(graph: Graph, rule: Rule) -> Graph:
    """The graph, with the nodes that `rule` names replaced at any depth."""

    def within(node: Node) -> Function:
        holds_one = node.name in CAN_ENTER and any(rule(n) for n, _ in nodes_within([node]))
        return enter(node, rule) if holds_one else node.apply

    nodes = [node._replace(apply=rule(node) or within(node)) for node in graph.nodes]
    return graph._replace(nodes=nodes)


def _same(dtype: Any) -> Any:
    return dtype


def enter(node: Node, rule: Rule, retype: Callable[[Any], Any] = _same) -> Function:
    """`node.apply`, with the rule applied to whatever the node runs.

    If the rule changes the types of values, `retype` gives the new type for each old one.
    """
    options = node.params
    if node.name in ("custom_jvp_call", "custom_vjp_call"):
        return _with_own_derivative(node, rule, retype)
    if node.name == "shard_map":
        body = functools.partial(_run_replaced, body_of(node), rule, retype)
        names = "mesh", "in_specs", "out_specs", "check_vma"
        # Versions of JAX give this option different names.
        axes = options.get("newly_manual_axes") or options["manual_axes"]
        return jax.shard_map(body, axis_names=axes, **{name: options[name] for name in names})

    def retrace(option: Any) -> Any:
        if not isinstance(option, Jaxpr | ClosedJaxpr):
            return option
        types = [variable.aval for variable in getattr(option, "jaxpr", option).invars]
        types = [a.update(dtype=retype(a.dtype)) if hasattr(a, "dtype") else a for a in types]
        traced = _run_replaced.trace(option, rule, retype, *types).jaxpr
        return traced if isinstance(option, ClosedJaxpr) else traced.jaxpr

    return lambda *inputs: node.apply(*inputs, **jax.tree.map(retrace, options))


def cast(arrays: Iterable[Any], dtypes: Iterable[Any]) -> list[Any]:
    """Each array in its type. One that has that type already is not touched."""
    pairs = zip(arrays, dtypes, strict=True)
    return [x if new is None or new == _dtype(x) else jnp.asarray(x, new) for x, new in pairs]


def _dtype(x: Any) -> Any:
    return getattr(jax.typeof(x), "dtype", None)


# JAX keeps this trace, so a jitted function inside is rewritten and compiled only once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_replaced(program: Any, rule: Rule, retype: Any, *inputs: Any) -> tuple[Any, ...]:
    graph = replace_nodes(from_jaxpr(program), rule)
    return tuple(cast(graph(*inputs), [retype(value.dtype) for value in graph.results]))


def _with_own_derivative(node: Node, rule: Rule, retype: Any) -> Function:
    """A custom derivative is traced only on demand, so it must be rewritten then."""
    primal = functools.partial(_run_replaced, body_of(node), rule, retype)
    fixed = node.params["num_consts"]  # What the function closed over has no derivative.

    # A derivative is traced at the old types. A rule that changes them removes these casts too.
    def original(*inputs: Any) -> tuple[Any, ...]:
        inputs = (*jax.lax.stop_gradient(inputs[:fixed]), *inputs[fixed:])
        outputs = node.apply(*cast(inputs, [value.dtype for value in node.inputs]))
        return tuple(cast(outputs, [retype(value.dtype) for value in node.outputs]))

    def forward(*inputs: Any) -> tuple[Any, Partial]:
        outputs, pull_back = jax.vjp(original, *inputs)
        saved, structure = jax.tree.flatten(pull_back)
        dtypes = [_dtype(x) for x in saved]

        def backward(saved: list[Any], cotangents: Any) -> Any:
            return jax.tree.unflatten(structure, cast(saved, dtypes))(cotangents)

        return outputs, Partial(backward, saved)

    if node.name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(primal)
        with_jvp.defjvp(rewrite(functools.partial(jax.jvp, original), rule))
        return with_jvp
    with_vjp = jax.custom_vjp(primal)
    with_vjp.defvjp(rewrite(forward, rule), rewrite(lambda back, g: back(g), rule))
    return with_vjp
