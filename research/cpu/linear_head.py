"""Shares between the points of a loss surface the work that is linear in the parameters."""

import jax
from jaxtyping import PyTree

from research.tracing.graph import CALLS, Graph, from_jaxpr, prune, sum_length
from research.tracing.rewriting import Function

LONG_SUM = 32  # A shorter product costs less than adding up its three shared results.


def split_linear_head(loss: Function, params: PyTree) -> tuple[Graph, Function]:
    """`head` and `tail` with loss(p) = tail(head(*leaves of p)), where `head` is linear.

    The head takes over the products of fixed data with a kernel, which are most of an MLP's work.
    """
    graph = from_jaxpr(jax.make_jaxpr(loss)(params), CALLS)
    linear, head, rest = list(graph.parameters), [], []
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
    tail = Graph(linear, rest, graph.results)
    return Graph(graph.parameters, prune(head, linear), linear), lambda values: tail(*values)[0]
