"""Shares between the points of a loss surface the work that is linear in the parameters."""

from typing import Any

import jax
from jaxtyping import PyTree

from research.tracing.graph import CALLS, Graph, from_jaxpr, prune, sum_length
from research.tracing.rewriting import Function

LONG_SUM = 32  # A shorter product costs less than adding up its three shared results.


def split_linear_head(loss: Function, params: PyTree, other: Any) -> tuple[Graph, Function]:
    """A linear `head` and a `tail`, with loss(p, other) = tail(head(*leaves of p), other).

    The head takes over the products of fixed data with a kernel, which are most of an MLP's work.
    """
    graph = from_jaxpr(jax.make_jaxpr(loss)(params, other), CALLS)
    *leaves, second = graph.parameters
    linear, head, rest = list(leaves), [], []
    for node in graph.nodes:
        varying = [value for value in node.inputs if value.learned]
        is_long = node.name == "dot_general" and sum_length(node) >= LONG_SUM
        is_worthwhile = is_long or node.name in ("reshape", "transpose")
        if is_worthwhile and len(varying) == 1 and varying[0] in linear:
            head.append(node)
            linear += node.outputs
        else:
            rest.append(node)
            if not varying:
                head.append(node)
    tail = Graph([*linear, second], rest, graph.results)
    return Graph(leaves, prune(head, linear), linear), lambda values, other: tail(*values, other)[0]
