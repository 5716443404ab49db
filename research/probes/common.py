"""What every probe shares: its calling convention, and norms that neither under- nor overflow."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, PyTree, Scalar

SMALL_LEAF = 2**14  # Copying such leaves together is cheaper than compiling a sum for each.

Loss = Callable[..., Scalar]
"""`loss(params)`, or `loss(params, batch)` when the probe is given `batch=`."""


def bind(loss: Loss, batch: Any) -> Callable[[PyTree], Scalar]:
    """`loss` as a function of the parameters alone."""
    return loss if batch is None else lambda params: loss(params, batch)


def full_precision() -> AbstractContextManager[Any]:
    """Full float32 products, unless the caller states otherwise: TF32 swamps small differences."""
    stated = jax.config.values["jax_default_matmul_precision"]
    return jax.default_matmul_precision(stated or "highest")


def probe(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates `f(loss, params, batch, ...)`: full float32 products, and one compilation.

    With a batch, the program is kept for as long as the same `loss` function is passed. With
    none, `loss` must be closing over its data, which may have changed since the last call, so it
    is traced afresh.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        kept = jax.jit(function, static_argnums=0, static_argnames=static)

        @functools.wraps(function)
        def call(loss: Loss, params: PyTree, batch: Any, **options: Any) -> Any:
            with full_precision():
                if batch is not None:
                    return kept(loss, params, batch, **options)
                fresh = jax.jit(functools.partial(function, loss), static_argnames=static)
                return fresh(params, None, **options)

        return call

    return decorate


def norm(tree: PyTree) -> Scalar:
    """The Euclidean norm of all leaves, rescaled first so that squares stay in range."""
    every = jax.tree.leaves(tree)
    leaves = [leaf for leaf in every if jnp.size(leaf) > SMALL_LEAF]
    if small := [jnp.ravel(leaf) for leaf in every if jnp.size(leaf) <= SMALL_LEAF]:
        leaves.append(jnp.concatenate(small))
    largest = jnp.stack([jnp.abs(leaf).max(initial=0) for leaf in leaves]).max()
    unit = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    return unit * jnp.sqrt(sum(jnp.square(leaf / unit).sum() for leaf in leaves))


def distance(a: PyTree, b: PyTree) -> Scalar:
    return norm(jax.tree.map(jnp.subtract, a, b))


def slow_in_loops(function: Callable[..., Any], *args: Any) -> bool:
    """Whether `function` holds a native convolution on CPU, which XLA's loops slow 50-fold."""

    def convolves(jaxpr: Jaxpr) -> bool:
        return any(
            equation.primitive is jax.lax.conv_general_dilated_p
            or any(map(convolves, jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )

    return jax.default_backend() == "cpu" and convolves(jax.make_jaxpr(function)(*args).jaxpr)


def map_points(function: Callable[[Array], PyTree], points: Array) -> PyTree:
    """`function` at each of a few points, one after another, so that memory is that of one."""
    if slow_in_loops(function, points[0]):
        return stack(map(function, points))
    return jax.lax.map(function, points)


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
