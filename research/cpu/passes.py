"""Applies the speed rewrites to any function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from research.cpu.convolutions import fast_convolution
from research.cpu.narrow import examples_last, tiny_product
from research.cpu.pooling import fast_pooling
from research.cpu.switches import is_active
from research.tracing.graph import Node
from research.tracing.rewriting import Function, rewrite

_RULES = {"convolutions": fast_convolution, "pooling": fast_pooling, "tiny_products": tiny_product}


def accelerate(function: Function) -> Function:
    """`function`, with convolutions, poolings and tiny products in forms that are fast on CPU.

    The result can be transformed in any way. On other devices it is `function` itself.
    """
    return rewrite(function, _fast_form) if jax.default_backend() == "cpu" else function


def value_and_grad(function: Function, has_aux: bool = False) -> Function:
    """`jax.value_and_grad` of the accelerated function, laid out to suit a net with few units."""
    return examples_last(jax.value_and_grad(accelerate(function), has_aux=has_aux))


def _fast_form(node: Node) -> Function | None:
    for name, rule in _RULES.items():
        if (form := rule(node)) and is_active(name):
            values = *node.inputs, *node.outputs
            if all(all(v.shape) and jnp.issubdtype(v.dtype, jnp.floating) for v in values):
                return _on_mesh(form, node.outputs[0].sharding)
    return None


def _on_mesh(form: Function, sharding: Any) -> Function:
    """On an explicit mesh, the compiler is left to choose the shardings inside a fast form."""
    if not sharding:
        return form
    if sharding.mesh.explicit_axes:
        form = jax.sharding.auto_axes(form, out_sharding=[sharding])

    def call(*inputs: Any) -> Any:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return form(*inputs)

    return call


def fast_convolutions(function: Function) -> Function:
    """`function`, with convolutions that are fast on CPU even in loops and on small maps.

    XLA's own are up to a hundred times slower there. The results agree to rounding, under any
    transformation. On other devices this returns `function` itself.

    `function` is traced as under `jax.jit`, and must return arrays. It may be an NNX module or
    take some as arguments, and their state is updated as usual.
    """
    if jax.default_backend() != "cpu":
        return function

    @functools.wraps(function, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        graph, variables, *others = nnx.split((function, args, kwargs), nnx.Variable, ...)

        def call() -> tuple[Any, Any]:
            # NNX lets a trace write only to the objects that were made in it.
            copies: Any = nnx.merge(graph, variables, *others, copy=True)
            inner, args, kwargs = copies
            return inner(*args, **kwargs), _changes(variables, nnx.state(copies, nnx.Variable))

        result, changes = accelerate(call)()
        nnx.update((function, args, kwargs), changes)
        return result

    return rewritten


def _changes(before: Any, after: Any) -> Any:
    def identities(variable: Any) -> list[int]:
        return [id(leaf) for leaf in jax.tree.leaves(variable)]

    old = {path: identities(variable) for path, variable in nnx.to_flat_state(before)}
    new = nnx.to_flat_state(after)
    return nnx.from_flat_state([(path, v) for path, v in new if identities(v) != old.get(path)])
