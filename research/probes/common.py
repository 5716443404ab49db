"""What probes share: a calling convention, and norms that stay in range."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, Scalar

from research.cpu import accelerate
from research.objective import Inputs, PureLoss, pure

SMALL_LEAF = 2**14  # Copying such leaves together is cheaper than compiling a sum for each.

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


def full_precision() -> AbstractContextManager[Any]:
    """Full float32 products, unless the caller states otherwise: TF32 swamps small differences."""
    stated = jax.config.values["jax_default_matmul_precision"]
    return jax.default_matmul_precision(stated or "highest")


def compiled(piece: Callable[..., Any], loss: PureLoss, *static: str) -> Callable[..., Any]:
    """`piece(loss, ...)`, jitted over its other arguments.

    The program is kept for as long as an equal loss is passed, unless that closes over its data,
    which may have changed since the last call.
    """
    return _compile_once(piece, loss, static)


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
