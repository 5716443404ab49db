"""Lays a program out to be fast on CPU even if its net has few units."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jaxtyping import Array, PyTree

from research.objective import Inputs
from research.probes.common import Loss, bind_fast
from research.tracing.graph import evaluate
from research.tracing.paths import ELEMENTWISE

# A sharding names the axes, so it cannot be applied to the transpose.
_ANY_LAYOUT = ELEMENTWISE - {"sharding_constraint"}


def traced_gradient(loss: Loss, params: PyTree, batch: Inputs) -> ClosedJaxpr:
    """The program from the parameters' leaves to the loss, followed by the gradient's leaves."""
    return jax.make_jaxpr(examples_last(jax.value_and_grad(bind_fast(loss, batch))))(params)


def examples_last(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, with the activations of a net with few units held transposed.

    XLA's CPU code is vectorized along the last axis, which so few units cannot fill. The result
    must not be differentiated, since it has lost its custom derivatives.
    """
    if jax.default_backend() != "cpu":
        return function

    def rewritten(*arguments: PyTree) -> PyTree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        made = [variable for equation in traced.eqns for variable in equation.outvars]
        leaves = jax.tree.leaves(arguments)
        if 2 * _entries(filter(_is_narrow, made)) > _entries(made):
            results = _run_transposed(traced, leaves)
        else:
            results = jaxpr_as_fun(traced)(*leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _entries(variables: Iterable[Any]) -> int:
    return sum(math.prod(getattr(variable.aval, "shape", ())) for variable in variables)


def _is_narrow(variable: Any) -> bool:
    shape: Sequence[int] = getattr(variable.aval, "shape", ())
    return len(shape) == 2 and 1 < shape[1] < 32 and shape[0] >= 64


def _run_transposed(traced: ClosedJaxpr, arguments: Sequence[Array]) -> list[Array]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        results = _apply_transposed(equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply_transposed(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Array]:
    """Transposes narrow inputs, and the result back. XLA cancels the pairs between equations."""
    primitive, options = equation.primitive, equation.params
    if any(map(_is_narrow, [*equation.invars, *equation.outvars])):
        if primitive.name in ("jit", "custom_jvp_call"):
            return _run_transposed(options.get("jaxpr") or options["call_jaxpr"], inputs)
        if primitive.name in _ANY_LAYOUT:
            return [primitive.bind(*map(jnp.transpose, inputs), **options).T]
        if primitive.name in ("reduce_sum", "reduce_max") and _is_narrow(equation.invars[0]):
            axes = tuple(sorted(1 - axis for axis in options["axes"]))
            return [primitive.bind(jnp.transpose(inputs[0]), **{**options, "axes": axes}).T]
        if primitive.name == "dot_general" and _is_matrix_product(equation, inputs):
            sides = zip(equation.invars, inputs, options["dimension_numbers"][0], strict=True)
            (x, i), (y, j) = ((a.T, 1 - k) if _is_narrow(v) else (a, k) for v, a, (k,) in sides)
            swapped = ((j,), (i,)), ((), ())
            return [primitive.bind(y, x, **{**options, "dimension_numbers": swapped}).T]
    return evaluate(equation, *inputs)


def _is_matrix_product(equation: JaxprEqn, inputs: Sequence[Array]) -> bool:
    (summed, _), (stacked, _) = equation.params["dimension_numbers"]
    is_plain = not stacked and equation.params["out_sharding"] is None
    return len(summed) == 1 and is_plain and all(x.ndim == 2 for x in inputs)
