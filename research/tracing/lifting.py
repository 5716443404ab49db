"""Lifts 16-bit arithmetic to float32.

A probe measures small differences, such as that between two nearby gradients. With the three
digits of bfloat16, those would be nothing but rounding.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jaxtyping import PyTree

from research.tracing.graph import Graph, Node, nodes_within
from research.tracing.rewriting import CAN_ENTER, Function, cast, enter, replace_nodes

# These depend on an array's very bits, or hand it to code that is not traced.
_NEED_OWN_TYPE = {"bitcast_convert_type", "nextafter", "pure_callback", "io_callback", "ffi_call"}


def lift_graph(graph: Graph) -> Graph:
    """The same function, in float32 wherever it was in 16 bits. It takes inputs of either type."""
    return replace_nodes(graph, _in_float32)


def lift_arrays(tree: PyTree) -> PyTree:
    """The tree, with its 16-bit arrays in float32."""

    def lift(x: Any) -> Any:
        is_short = _is_short(getattr(x, "dtype", None)) and hasattr(x, "astype")
        return x.astype(jnp.float32) if is_short else x

    return jax.tree.map(lift, tree)


def _is_short(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in (jnp.bfloat16, jnp.float16)


def _lifted(dtype: Any) -> Any:
    return np.dtype(np.float32) if _is_short(dtype) else dtype


def _may_be_short(node: Node) -> bool:
    if any(_is_short(value.dtype) for value in (*node.inputs, *node.outputs)):
        return True
    # A backward rule cannot be seen yet, and a product's algorithm may round what it is given.
    has_algorithm = isinstance(node.params.get("precision"), jax.lax.DotAlgorithmPreset)
    return node.name == "custom_vjp_call" or has_algorithm


def _in_float32(node: Node) -> Function | None:
    if not any(_may_be_short(inner) for inner, _ in nodes_within([node])):
        return None
    old_types = [value.dtype for value in node.inputs]
    holds_jaxprs = any(True for _ in jaxprs_in_params(node.params))
    if node.name in CAN_ENTER:
        apply = enter(node, _in_float32, _lifted)
    elif node.name in _NEED_OWN_TYPE or holds_jaxprs:
        return lambda *inputs: lift_arrays(node.apply(*cast(inputs, old_types)))
    else:
        options = {name: _lifted(x) for name, x in node.params.items() if _is_short(x)}
        if "precision" in node.params:
            options["precision"] = (jax.lax.Precision.HIGHEST,) * 2
        apply = functools.partial(node.apply, **options)
    return lambda *inputs: apply(*cast(inputs, map(_lifted, old_types)))
