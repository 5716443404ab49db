"""What probes share: a calling convention, and norms that stay in range."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, Scalar

from research.cpu import accelerate
from research.objective import Inputs, pure
from research.tracing.program import full_precision

Loss = Callable[..., Any]
"""`loss(model)`, or `loss(model, batch)` when the probe is given `batch=`."""

Model = Any
"""An NNX module, a bound Linen module, Linen's variables, or any pytree of arrays."""


def bind(loss: Loss, batch: Inputs) -> Callable[[PyTree], Scalar]:
    """A pure loss as a function of the parameters alone."""
    return lambda params: loss(params, batch)


def bind_fast(loss: Loss, batch: Inputs) -> Callable[[PyTree], Scalar]:
    """The same, with convolutions that are fit to run in a loop."""
    return accelerate(bind(loss, batch))


def probe(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `f(pure loss, params, batch, ...)` one full-precision program that takes any model."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(function, static_argnums=0, static_argnames=static)

        @functools.wraps(function)
        def call(loss: Loss, model: Model, batch: Any, **options: Any) -> Any:
            with full_precision():
                return jitted(*pure(loss, model, batch), **options)

        return call

    return decorate


def widen(tree: PyTree) -> PyTree:
    """In at least float32, since sums in a shorter type lose all their digits."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), tree)


def norm(tree: PyTree) -> Scalar:
    """The Euclidean norm of all leaves, rescaled first so that squares stay in range."""
    leaves = jax.tree.leaves(widen(tree))
    largest = jnp.stack([jnp.abs(leaf).max(initial=0) for leaf in leaves]).max()
    unit = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    return unit * jnp.sqrt(sum(jnp.square(leaf / unit).sum() for leaf in leaves))


def distance(a: PyTree, b: PyTree) -> Scalar:
    """The norm of the difference."""
    return norm(jax.tree.map(jnp.subtract, widen(a), widen(b)))


def map_alike(function: Callable[..., PyTree], calls: Sequence[Sequence[PyTree]]) -> PyTree:
    """`function(*arguments)` for each of `calls`, stacked.

    Calls with equal shapes are vectorized, so a deep net's many like layers compile once.
    """
    alike: dict[Any, list[int]] = {}
    for i, arguments in enumerate(calls):
        leaves, structure = jax.tree.flatten(arguments)
        alike.setdefault((structure, *map(jax.typeof, leaves)), []).append(i)
    results = [
        jax.vmap(function)(*jax.tree.map(lambda *x: jnp.stack(x), *(calls[i] for i in group)))
        for group in alike.values()
    ]
    order = np.argsort([i for group in alike.values() for i in group])
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[order], *results)
