"""Replaces some of a function's operations, also inside calls, loops and custom derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from research.tracing.graph import CALLS, Graph, Node, body_of, from_jaxpr, nodes_within

Function = Callable[..., Any]

Rule = Callable[[Node], Callable[..., Sequence[Any]] | None]
"""Gives a function to run in place of `node.apply`, or None to leave the node as it is."""

_CONTROL_FLOW = CALLS | {"scan", "while", "cond"}


def rewrite(function: Function, rule: Rule, when: Callable[[Graph], bool] = bool) -> Function:
    """`function`, with the nodes that `rule` names replaced, if `when` holds of its graph.

    It is traced at each call, and must return a pytree of arrays. It can still be differentiated.
    """

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        graph = from_jaxpr(traced)
        results = _replace(graph, rule)() if when(graph) else graph()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _replace(graph: Graph, rule: Rule) -> Graph:
    nodes = [node._replace(apply=rule(node) or _enter(node, rule)) for node in graph.nodes]
    return graph._replace(nodes=nodes)


def _enter(node: Node, rule: Rule) -> Function:
    """`node.apply`, with the rule applied to whatever the node runs."""
    if not any(rule(inner) for inner, _ in nodes_within([node])):
        return node.apply
    if node.name in ("custom_jvp_call", "custom_vjp_call"):
        return _with_own_derivative(node, rule)
    if node.name in _CONTROL_FLOW:
        params = jax.tree.map(functools.partial(_retrace, rule), node.params)
        return functools.partial(node.apply, **params)
    return node.apply


def _retrace(rule: Rule, option: Any) -> Any:
    if not isinstance(option, Jaxpr | ClosedJaxpr):
        return option
    types = [variable.aval for variable in getattr(option, "jaxpr", option).invars]
    traced = _run_replaced.trace(option, rule, *types).jaxpr
    return traced if isinstance(option, ClosedJaxpr) else traced.jaxpr


# JAX keeps this trace, so a jitted function inside is rewritten and compiled only once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_replaced(program: Any, rule: Rule, *inputs: Any) -> list[Any]:
    return _replace(from_jaxpr(program), rule)(*inputs)


def _with_own_derivative(node: Node, rule: Rule) -> Function:
    """A custom derivative is traced only on demand, so it must be rewritten then."""
    primal = functools.partial(_run_replaced, body_of(node), rule)
    if node.name == "custom_jvp_call":
        forward = jax.custom_jvp(primal)
        forward.defjvp(rewrite(functools.partial(jax.jvp, node.apply), rule))
        return forward
    backward = jax.custom_vjp(primal)
    backward.defvjp(
        rewrite(functools.partial(jax.vjp, node.apply), rule),
        rewrite(lambda pull_back, cotangents: pull_back(cotangents), rule),
    )
    return backward
