"""A loss's gradient as a program, laid out to be fast on CPU even if the net has few units."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array, PyTree

from research.objective import Inputs
from research.probes.common import Loss, bind_fast
from research.probes.graph import evaluate
from research.probes.paths import ELEMENTWISE

# A sharding names the axes, so it cannot be applied to the transpose.
_ANY_LAYOUT = ELEMENTWISE - {"sharding_constraint"}


def traced_gradient(loss: Loss, params: PyTree, batch: Inputs) -> ClosedJaxpr:
    """The program from the parameters' leaves to the loss, followed by the gradient's leaves.

    XLA's CPU code is vectorized along the last axis, which a net with few units cannot fill. Such
    a net's activations are held transposed, with the examples last.
    """
    traced = jax.make_jaxpr(jax.value_and_grad(bind_fast(loss, batch)))(params)
    made = [variable for equation in traced.eqns for variable in equation.outvars]
    if jax.default_backend() != "cpu" or 2 * _entries(filter(_is_narrow, made)) <= _entries(made):
        return traced
    return jax.make_jaxpr(functools.partial(_run_transposed, traced))(jax.tree.leaves(params))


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
        if primitive.name in ("jit", "custom_jvp_call"):  # Nothing is differentiated after this.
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
    return len(summed) == 1 and not stacked and all(x.ndim == 2 for x in inputs)
