"""What probes share: a calling convention, fast gradients, and norms that stay in range."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array, PyTree, Scalar

from research.convolutions import fast_convolutions
from research.objective import Inputs, PureLoss, pure

SMALL_LEAF = 2**14  # Copying such leaves together is cheaper than compiling a sum for each.

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "convert_element_type", "stop_gradient", "square"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "sqrt", "rsqrt", "integer_pow"),
}

Loss = Callable[..., Any]
"""`loss(model)`, or `loss(model, batch)` when the probe is given `batch=`."""

Model = Any
"""An NNX module, a bound Linen module, Linen's variables, or any pytree of arrays."""


def bind(loss: Loss, batch: Inputs) -> Callable[[PyTree], Scalar]:
    """A pure loss as a function of the parameters alone."""
    return lambda params: loss(params, batch)


def bind_fast(loss: Loss, batch: Inputs) -> Callable[[PyTree], Scalar]:
    """The same, with convolutions that are fit to run in a loop."""
    return fast_convolutions(bind(loss, batch))


def full_precision() -> AbstractContextManager[Any]:
    """Full float32 products, unless the caller states otherwise: TF32 swamps small differences."""
    stated = jax.config.values["jax_default_matmul_precision"]
    return jax.default_matmul_precision(stated or "highest")


def compiled(piece: Callable[..., Any], loss: PureLoss, *static: str) -> Callable[..., Any]:
    """`piece(loss, ...)`, jitted over its other arguments.

    The program is kept for as long as an equal loss is passed, unless that closes over its data,
    which may have changed since the last call.
    """
    return (_compile if loss.closes_over_data else _compile_once)(piece, loss, static)


def _compile(piece: Callable[..., Any], loss: PureLoss, static: tuple[str, ...]) -> Any:
    return jax.jit(functools.partial(piece, loss), static_argnames=static)


_compile_once = functools.lru_cache(maxsize=64)(_compile)


def probe(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `f(pure loss, params, batch, ...)` one full-precision program that takes any model."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(loss: Loss, model: Model, batch: Any, **options: Any) -> Any:
            loss, params, batch = pure(loss, model, batch)
            with full_precision():
                return compiled(function, loss, *static)(params, batch, **options)

        return call

    return decorate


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
        if primitive.name in _ELEMENTWISE:
            return [primitive.bind(*map(jnp.transpose, inputs), **options).T]
        if primitive.name in ("reduce_sum", "reduce_max"):
            axes = tuple(sorted(1 - axis for axis in options["axes"]))
            return [primitive.bind(jnp.transpose(inputs[0]), **{**options, "axes": axes}).T]
        if primitive.name == "dot_general" and _is_matrix_product(equation, inputs):
            sides = zip(equation.invars, inputs, options["dimension_numbers"][0], strict=True)
            (x, i), (y, j) = ((a.T, 1 - k) if _is_narrow(v) else (a, k) for v, a, (k,) in sides)
            swapped = ((j,), (i,)), ((), ())
            return [primitive.bind(y, x, **{**options, "dimension_numbers": swapped}).T]
    results = primitive.bind(*inputs, **primitive.get_bind_params(options))
    return results if primitive.multiple_results else [results]


def _is_matrix_product(equation: JaxprEqn, inputs: Sequence[Array]) -> bool:
    (summed, _), (stacked, _) = equation.params["dimension_numbers"]
    return len(summed) == 1 and not stacked and all(x.ndim == 2 for x in inputs)


def widen(tree: PyTree) -> PyTree:
    """In at least float32, since sums in a shorter type lose all their digits."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), tree)


def norm(tree: PyTree) -> Scalar:
    """The Euclidean norm of all leaves, rescaled first so that squares stay in range."""
    every = jax.tree.leaves(widen(tree))
    leaves = [leaf for leaf in every if jnp.size(leaf) > SMALL_LEAF]
    if small := [jnp.ravel(leaf) for leaf in every if jnp.size(leaf) <= SMALL_LEAF]:
        leaves.append(jnp.concatenate(small))
    largest = jnp.stack([jnp.abs(leaf).max(initial=0) for leaf in leaves]).max()
    unit = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    return unit * jnp.sqrt(sum(jnp.square(leaf / unit).sum() for leaf in leaves))


def distance(a: PyTree, b: PyTree) -> Scalar:
    return norm(jax.tree.map(jnp.subtract, widen(a), widen(b)))


def map_alike(function: Callable[..., PyTree], calls: Sequence[Sequence[PyTree]]) -> PyTree:
    """`function(*arguments)` for each of `calls`, stacked.

    Calls with equal shapes are vectorized, so a deep net's many like layers compile once.
    """
    alike: dict[Any, list[int]] = {}
    for i, arguments in enumerate(calls):
        leaves, structure = jax.tree.flatten(arguments)
        alike.setdefault((structure, *((x.shape, x.dtype) for x in leaves)), []).append(i)
    results = [jax.vmap(function)(*stack([calls[i] for i in group])) for group in alike.values()]
    order = np.argsort([i for group in alike.values() for i in group])
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[order], *results)


def stack(trees: Iterable[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
