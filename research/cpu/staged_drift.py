"""The passes of a deep net's gradient drift, as a few loops that share their early layers."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from research.tracing.graph import Graph, from_jaxpr, prune, run
from research.tracing.rewriting import Function

# With one pass written out for each layer, the program grows with the square of the depth.
MAX_LAYERS_UNROLLED = 20
# A deeper net is cut at these shares of its depth, with a loop over each stage's layers. Early
# layers have the longest passes, so their stages are short.
STAGE_ENDS = (0.2, 0.42, 0.68, 1)
MAX_LAYERS_STAGED = 40  # Beyond this, one loop: it runs 1.6 times as long, and compiles in half.

Leaves = list[Array]
Groups = Sequence[Sequence[int]]  # For each layer, the indices of its leaves.


def in_stages(gradient: Function, old: Leaves, new: Leaves, layers: Groups) -> Leaves:
    """Each leaf's gradient, once the layers before its own have moved from `old` to `new`."""
    graph = from_jaxpr(jax.make_jaxpr(gradient)(old), {"jit"})
    shares = STAGE_ENDS if len(layers) <= MAX_LAYERS_STAGED else (1,)
    moved, after = list(old), gradient(old)
    for first, end in itertools.pairwise([1, *(round(share * len(layers)) for share in shares)]):
        for leaf in itertools.chain(*layers[:first]):
            moved[leaf] = new[leaf]
        for leaf, found in _stage(graph, moved, new, layers[first:end]).items():
            after[leaf] = found
    return after


def _stage(graph: Graph, old: Leaves, new: Leaves, layers: Groups) -> dict[int, Array]:
    depth = {leaf: i for i, layer in enumerate(layers) for leaf in layer}
    moving = {leaf: graph.parameters[leaf] for layer in layers[:-1] for leaf in layer}
    results = {leaf: graph.results[leaf] for leaf in depth}
    # What depends on no moving leaf is computed once, since XLA would leave it in the loop.
    varying, fixed, rest = set(moving.values()), [], []
    for node in prune(graph.nodes, results.values()):
        if node.has_effect or varying.intersection(node.inputs):
            rest.append(node)
            varying.update(node.outputs)
        else:
            fixed.append(node)
    known = run(fixed, dict(zip(graph.parameters, old, strict=True)))

    # Each layer has a flag of its own. Compared with a counter, each would be a kernel to compile.
    def visit(_: Array, carry: tuple[Leaves, dict[int, Array]]) -> tuple[Leaves, dict[int, Array]]:
        moved, found = carry
        given = {v: jnp.where(moved[depth[i]], new[i], old[i]) for i, v in moving.items()}
        values = run(rest, known | given)
        now = {i: values.get(result, result.constant) for i, result in results.items()}
        found = {i: jnp.where(moved[depth[i]], found[i], now[i]) for i in depth}
        return [jnp.array(True), *moved[:-1]], found

    start = [jnp.array(False)] * len(layers), {i: jnp.zeros_like(old[i]) for i in depth}
    return jax.lax.fori_loop(0, len(layers), visit, start)[1]
