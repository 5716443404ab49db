"""Keeps a net with few units fast on CPU."""

import math

import jax.numpy as jnp

from research.cpu.switches import is_active
from research.tracing.graph import Graph, Node, Value
from research.tracing.paths import ELEMENTWISE
from research.tracing.rewriting import Function, rewrite

# Up to this many multiplications, calling a matrix-product library costs more than the work.
TINY_PRODUCT = 1024


def tiny_product(node: Node) -> Function | None:
    """The rule that replaces a tiny `x @ kernel` by a broadcast and a sum."""
    if not _is_matrix_product(node) or node.params["dimension_numbers"][0] != ((1,), (0,)):
        return None
    (x, kernel), (y,) = node.inputs, node.outputs
    is_tiny = x.shape[0] * math.prod(kernel.shape) <= TINY_PRODUCT
    is_exact = x.dtype == kernel.dtype == y.dtype and y.dtype.itemsize >= 4
    return (lambda x, k: [(x[:, :, None] * k[None]).sum(1)]) if is_tiny and is_exact else None


def examples_last(function: Function) -> Function:
    """`function`, with the activations of a net with few units held transposed.

    XLA's CPU code is vectorized along the last axis, which so few units cannot fill.
    """
    if not is_active("examples_last"):
        return function
    return rewrite(function, _transposed, when=_is_mostly_narrow)


def _is_mostly_narrow(graph: Graph) -> bool:
    made = [value for node in graph.nodes for value in node.outputs]
    narrow = sum(math.prod(value.shape) for value in made if _is_narrow(value))
    return 2 * narrow > sum(math.prod(value.shape) for value in made)


def _is_narrow(value: Value) -> bool:
    return len(value.shape) == 2 and 1 < value.shape[1] < 32 and value.shape[0] >= 64


def _transposed(node: Node) -> Function | None:
    """Transposes narrow inputs, and the result back. XLA cancels the pairs between nodes."""
    # A sharding names the axes, so it cannot be applied to the transpose.
    names_axes = "sharding_" in node.name or node.params.get("out_sharding") is not None
    if names_axes or not any(map(_is_narrow, [*node.inputs, *node.outputs])):
        return None
    if node.name in ELEMENTWISE:
        return lambda *inputs: [node.apply(*map(jnp.transpose, inputs))[0].T]
    if node.name in ("reduce_sum", "reduce_max") and _is_narrow(node.inputs[0]):
        axes = tuple(sorted(1 - axis for axis in node.params["axes"]))
        return lambda x: [node.apply(x.T, axes=axes)[0].T]
    if not _is_matrix_product(node):
        return None

    def product(*inputs: jnp.ndarray) -> list[jnp.ndarray]:
        sides = zip(node.inputs, inputs, node.params["dimension_numbers"][0], strict=True)
        (x, i), (y, j) = ((a.T, 1 - k) if _is_narrow(v) else (a, k) for v, a, (k,) in sides)
        return [node.apply(y, x, dimension_numbers=(((j,), (i,)), ((), ())))[0].T]

    return product


def _is_matrix_product(node: Node) -> bool:
    if node.name != "dot_general" or node.params["out_sharding"] is not None:
        return False
    _, (stacked, _) = node.params["dimension_numbers"]
    return not stacked and all(len(value.shape) == 2 for value in (*node.inputs, *node.outputs))
