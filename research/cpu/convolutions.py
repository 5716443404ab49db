"""Swaps the convolutions and poolings in any traced function for forms that stay fast on CPU."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from research.cpu.convolution_algorithms import (
    FEW_CHANNELS,
    MOST_COPIES,
    SAME_3X3,
    SMALL_MAP,
    Side,
    Sides,
    canonical,
    depthwise,
    long_rows,
    patches,
    suits_winograd,
    winograd,
)
from research.cpu.pooling import max_pool

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_SLICES = 64  # Each is compiled on its own.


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
        leaves, structure = jax.tree.flatten((function, args, kwargs), is_leaf=_is_stateful)
        stateful = {i: leaf for i, leaf in enumerate(leaves) if _is_stateful(leaf)}
        graph, state = nnx.split(stateful)

        def call() -> tuple[Any, Any]:
            # NNX lets a trace write only to the objects that were made in it.
            copies = nnx.merge(graph, state, copy=True)
            filled = [copies.get(i, leaf) for i, leaf in enumerate(leaves)]
            inner, args, kwargs = jax.tree.unflatten(structure, filled)
            return inner(*args, **kwargs), _changes(state, nnx.state(copies))

        result, changes = _evaluate_rewritten(call)
        nnx.update(stateful, changes)
        return result

    return cast(Function, rewritten)


def _is_stateful(node: Any) -> bool:
    return isinstance(node, nnx.Module | nnx.Rngs)


def _changes(before: Any, after: Any) -> Any:
    def identities(variable: Any) -> list[int]:
        return [id(leaf) for leaf in jax.tree.leaves(variable)]

    old = {path: identities(variable) for path, variable in nnx.to_flat_state(before)}
    new = nnx.to_flat_state(after)
    return nnx.from_flat_state([(path, v) for path, v in new if identities(v) != old.get(path)])


def _evaluate_rewritten(call: Callable[[], Any]) -> Any:
    traced, shapes = jax.make_jaxpr(call, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_rewrite(traced))())


# JAX finds a jitted function's program by its jaxpr's identity, so each has one rewritten form.
_REWRITTEN: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _rewrite(value: Any) -> Any:
    """A jaxpr, or any parameter of an equation. It is the same object if nothing convolves."""
    if type(value) is tuple:
        parts = tuple(map(_rewrite, value))
        return value if _identical(parts, value) else parts
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if value not in _REWRITTEN:
            _REWRITTEN[value] = _rewritten_or_none(value)
        return _REWRITTEN[value] or value
    return value


def _rewritten_or_none(jaxpr: Any) -> Any:
    if not isinstance(jaxpr, Jaxpr):
        inner = _rewrite(jaxpr.jaxpr)
        return None if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    equations = [_rewrite_equation(equation) for equation in jaxpr.eqns]
    return None if _identical(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)


def _identical(these: Any, those: Any) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))


def _rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is lax.conv_general_dilated_p:
        types: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        if not all(a.size and jnp.issubdtype(a.dtype, jnp.floating) for a in types):
            return equation
        convolve = functools.partial(_convolve, options=equation.params, dtype=types[-1].dtype)
        return _as_equation(convolve, equation)
    if equation.primitive is lax.reduce_window_max_p and (axes := _halved_axes(equation)):
        result: Any = equation.outvars[0].aval
        return _as_equation(functools.partial(_pool, axes=axes, shape=result.shape), equation)
    if "mesh" in equation.params:  # The types under `shard_map` mean nothing outside it.
        return equation
    params = {name: _rewrite(value) for name, value in equation.params.items()}
    if _identical(params.values(), equation.params.values()):
        return equation
    if equation.primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        return _as_equation(_with_rewritten_rule(equation), equation)
    return equation.replace(params=params)


def _as_equation(function: Callable[..., Any], old: JaxprEqn) -> JaxprEqn:
    """One equation that calls `function` in place of `old`."""
    types: list[Any] = [variable.aval for variable in old.invars]
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in types]
    (new,) = jax.make_jaxpr(jax.jit(function))(*shapes).eqns
    return new.replace(invars=old.invars, outvars=old.outvars)


def _with_rewritten_rule(equation: JaxprEqn) -> Callable[..., Any]:
    """A custom derivative is traced only on demand, so it must be rewritten then."""
    body = equation.params["call_jaxpr"]
    inputs, outputs = body.jaxpr.invars, equation.outvars
    alone = body.jaxpr.replace(eqns=[equation.replace(invars=inputs)], outvars=outputs)
    original = jaxpr_as_fun(ClosedJaxpr(alone, body.consts))

    def primal(*args: Array) -> Any:
        return _evaluate_rewritten(lambda: jaxpr_as_fun(body)(*args))

    if equation.primitive is primitives.custom_jvp_call_p:
        forward = jax.custom_jvp(primal)
        forward.defjvp(lambda x, dx: _evaluate_rewritten(lambda: jax.jvp(original, x, dx)))
        return forward
    backward = jax.custom_vjp(primal)
    backward.defvjp(
        lambda *args: _evaluate_rewritten(lambda: jax.vjp(original, *args)),
        lambda pullback, cotangents: _evaluate_rewritten(lambda: pullback(cotangents)),
    )
    return backward


def _halved_axes(pooling: JaxprEqn) -> list[int] | None:
    """The two axes of a 2 x 2 pooling with stride 2, whose own gradient XLA takes slowly."""
    options = pooling.params
    window, result = options["window_dimensions"], cast(Any, pooling.outvars[0].aval)
    is_plain = (
        sorted(window) == [1, 1, 2, 2]
        and tuple(options["window_strides"]) == tuple(window)
        and {*options["base_dilation"], *options["window_dilation"]} == {1}
        and all(a == 0 <= b < n for (a, b), n in zip(options["padding"], window, strict=True))
        and result.size
        and jnp.issubdtype(result.dtype, jnp.floating)
    )
    return [axis for axis, size in enumerate(window) if size == 2] if is_plain else None


def _pool(x: Array, axes: list[int], shape: tuple[int, ...]) -> Array:
    rows, columns = (2 * shape[axis] for axis in axes)
    return jnp.moveaxis(max_pool(jnp.moveaxis(x, axes, (0, 1))[:rows, :columns]), (0, 1), axes)


def _convolve(x: Array, kernel: Array, options: Mapping[str, Any], dtype: Any) -> Array:
    """`lax.conv_general_dilated`, in at least float32: Winograd's transforms need the digits."""
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    by_axis = zip(*(options[name] for name in names), strict=True)
    sides = tuple(Side(stride, *padding, *dilations) for stride, padding, *dilations in by_axis)
    feature_groups, batch_groups = options["feature_group_count"], options["batch_group_count"]
    x_axes, kernel_axes, result_axes = options["dimension_numbers"]
    (examples, channels, *positions), (outputs, inputs, *taps) = x_axes, kernel_axes
    wide = jnp.result_type(x, dtype, jnp.float32)
    x = x.transpose(examples, *positions, channels).astype(wide)
    kernel = kernel.transpose(*taps, inputs, outputs).astype(wide)
    groups, dense = feature_groups * batch_groups, functools.partial(_dense, sides=sides)
    if groups == 1:
        y = dense(x, kernel)
    elif feature_groups == x.shape[-1] > 1 and math.prod(kernel.shape[:-2]) <= MOST_SLICES:
        y = depthwise(x, kernel, sides)
    else:
        x = _by_group(x, 0 if batch_groups > 1 else x.ndim - 1, groups)
        y = jax.vmap(dense, out_axes=-2)(x, _by_group(kernel, kernel.ndim - 1, groups))
        y = y.reshape(*y.shape[:-2], -1)
    return jnp.moveaxis(y, -1, 1).transpose(np.argsort(result_axes)).astype(dtype)


def _by_group(x: Array, axis: int, groups: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]), axis, 0)


def _dense(x: Array, kernel: Array, sides: Sides) -> Array:
    """Takes whichever way measured fastest at such a shape, forward and backward together."""
    positions, taps = x.shape[1:-1], kernel.shape[:-2]
    if sides == SAME_3X3 and taps == (3, 3) and suits_winograd(positions, *kernel.shape[-2:]):
        return jnp.moveaxis(winograd(jnp.moveaxis(x, 0, 2), kernel), 2, 0)
    results = jax.eval_shape(functools.partial(canonical, sides=sides), x, kernel).shape[1:-1]
    window = math.prod(taps)
    # XLA has no fast kernel for a map, or for its gradient, that is smaller than the window.
    small = min(map(math.prod, (positions, results))) <= max(SMALL_MAP, window)
    # A window as large as a map comes from a kernel's gradient, which XLA does well.
    cheap_to_copy = window <= MOST_SLICES and (small or window == 1)
    if cheap_to_copy or (x.shape[-1] < FEW_CHANNELS and sum(taps) <= MOST_SLICES):
        return patches(x, kernel, sides)
    is_gapless = len(sides) == 2 and sides[1].stride == sides[1].input_dilation == 1
    if is_gapless and max(taps) <= MOST_COPIES:
        return jnp.moveaxis(long_rows(jnp.moveaxis(x, 0, 2), kernel, sides), 2, 0)
    return canonical(x, kernel, sides)
