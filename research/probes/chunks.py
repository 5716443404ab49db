"""Loops over chunks and iterations, for probes that call a loss many times.

Called eagerly, each loop runs in Python around compiled pieces, which lets a large batch stay on
the host. Under `jax.jit` the same calls become `lax` loops.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from research.cpu import accelerate
from research.errors import InputError
from research.objective import Inputs, pure
from research.probes.common import Loss, Model, bind, norm
from research.probes.vectors import flatten, random_like, unflatten
from research.tracing.graph import explicit_sharding

State = TypeVar("State")

SAME_LOSS = 2e-5  # Two sums of the same terms differ by less than this share of their size.


class BatchSize(int):
    """A chunk size that defines the loss, as its mean over training batches of this size.

    Examples may then interact within a chunk, as they do in a training step.
    """


class Chunks:
    """A loss that is a mean over examples, and a batch that it takes `size` examples at a time.

    Arrays are cut along their first axis. Scalars, such as a key, and the model's own state go
    whole to every chunk. The attributes `loss`, `params` and `batch` are as `pure` gives them.
    """

    def __init__(self, loss: Loss, model: Model, batch: Any, size: int | None) -> None:
        if size is not None and size < 1:
            raise InputError(f"chunk_size must be at least 1, not {size}.")
        count = 1 if size is None else _count_examples(batch)
        self.loss, params, self.batch = pure(loss, model, batch)
        arrays = [x for x in self.batch.examples if isinstance(x, jax.Array) and x.ndim]
        self.params = _beside(params, arrays)
        # Each device gives its share of every chunk, so that no example has to move.
        devices = max([1, *(jax.typeof(x).sharding.mesh.size for x in arrays)])
        self._shards = math.gcd(count, devices)
        self._count = count // self._shards
        self._size = max((size or 1) // self._shards, 1)
        self.is_whole = self._size >= self._count
        # A traced loss fits only one shape.
        self._traced = functools.cache(
            lambda size: pure(loss, model, _rows(batch, 0, size, self._shards))
        )
        if not self.is_whole and not isinstance(size, BatchSize):
            self._check_that_it_is_a_mean()

    def mean(self, function: Callable[..., Any], *args: Any, size: int | None = None) -> Any:
        """`function(loss, batch, *args)`, for a function that is linear in the loss."""
        if self.is_whole:
            return function(self.loss, self.batch, *args)

        def share(start: Any, size: int) -> Any:
            loss, _, batch = self._traced(size)
            chunk = batch._replace(examples=_rows(self.batch.examples, start, size, self._shards))
            return function(loss, chunk, *args) * (size / self._count)

        # The odd-sized chunk starts the sum, which leaves one shape for the loop.
        step = size or self._size
        self._traced(step)  # What is traced inside a loop could not be kept beyond it.
        full = (self._count - 1) // step
        last = share(full * step, self._count - full * step)
        return fori_loop(full, lambda i, total: total + share(i * step, step), last)

    def _check_that_it_is_a_mean(self) -> None:
        """A mean over separate examples is the same however the batch is cut."""
        sizes = self._size, 2 * self._size // 3 or 2
        nearby = _nearby(lax.stop_gradient(self.params))
        (first, scale), (second, _) = (self.mean(_values, nearby, size=size) for size in sizes)
        differs = (jnp.abs(first - second) > SAME_LOSS * scale).any()
        if is_traced(differs):
            # The parameters then wait for the answer, so that the compiler keeps the question.
            passed = jax.pure_callback(_refuse, differs, differs, vmap_method="sequential")
            self.params = jax.tree.map(lambda x: jnp.where(passed, jnp.nan, x), self.params)
        else:
            _refuse(differs)


def _beside(params: PyTree, examples: list[Any]) -> PyTree:
    """Parameters that are on no mesh are copied to that of the examples, where results will be."""
    meshes = [x.sharding.mesh for x in examples if not is_traced(x) and explicit_sharding(x)]

    def place(x: Array) -> Array:
        is_loose = meshes and not is_traced(x) and not explicit_sharding(x)
        return jax.device_put(x, jax.NamedSharding(meshes[0], jax.P())) if is_loose else x

    return jax.tree.map(place, params)


@jax.jit
def _nearby(params: PyTree) -> list[PyTree]:
    """Two random points. At `params` itself, a layer of zeros could hide all that comes before."""

    def move(x: Array, noise: Array, sign: int) -> Array:
        return x + sign * noise * (0.1 * norm(x) / max(x.size, 1) ** 0.5 + 0.03)

    noise = flatten(params)
    noise = unflatten(random_like(jax.random.normal, jax.random.key(0), noise), params)
    return [jax.tree.map(functools.partial(move, sign=sign), params, noise) for sign in (1, -1)]


@functools.partial(jax.jit, static_argnums=0)
def _values(loss: Loss, batch: Inputs, points: list[PyTree]) -> Array:
    """The loss at each point, and its size."""
    values = jnp.stack([accelerate(bind(loss, batch))(params) for params in points])
    return jnp.stack([values, jnp.abs(values)])


def _refuse(differs: Any) -> Any:
    if differs:
        raise InputError(
            "chunk_size would change this loss, which is not a mean over separate examples. Either "
            "the examples interact, as through BatchNorm in training mode; or every chunk would "
            "get the same noise, as from dropout; or the loss is a sum, a masked mean or a "
            "function of a mean. Use evaluation mode and a plain mean, or leave chunk_size out."
        )
    return differs


def _count_examples(batch: Any) -> int:
    if isinstance(batch, Inputs):
        raise InputError("chunk_size needs the loss that you gave to pure, and not its result.")
    counts = {len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)}
    if len(counts) != 1:
        raise InputError(
            "chunk_size needs a batch= whose arrays all have one row per example. "
            f"Found first axes of length {sorted(counts)}. "
            "Close over any other array, and make keys with jax.random.key."
        )
    return counts.pop()


def _rows(batch: Any, start: Any, size: int, shards: int) -> Any:
    """These rows of each of the batch's equal parts."""

    def cut(x: Any) -> Any:
        if is_traced(start) or isinstance(x, jax.Array) or shards > 1:
            return _rows_on_device(x, start, size, shards)
        return x[start : start + size]

    return jax.tree.map(lambda leaf: cut(leaf) if np.ndim(leaf) else leaf, batch)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rows_on_device(x: Array, start: Any, size: int, shards: int) -> Array:
    parts = x.reshape(shards, len(x) // shards, *x.shape[1:])
    return lax.dynamic_slice_in_dim(parts, start, size, 1).reshape(shards * size, *x.shape[1:])


def fori_loop(count: int, body: Callable[[Any, State], State], state: State) -> State:
    """`lax.fori_loop` under `jax.jit`, and a Python loop outside it."""
    if is_traced(lax.iota(np.int32, 1)):
        return lax.fori_loop(0, count, body, state)
    for i in range(count):
        state = jax.block_until_ready(body(i, state))  # Queued steps would each hold memory.
    return state


def while_loop(unfinished: Callable[..., Array], body: Callable[..., State], state: State) -> State:
    """`lax.while_loop` under `jax.jit`, and a Python loop outside it."""
    while not is_traced(again := unfinished(state)):
        if not again:
            return state
        state = body(state)
    return lax.while_loop(unfinished, body, state)


def is_traced(value: Any) -> bool:
    """Whether this stands for an array under a transformation such as `jax.jit`."""
    return isinstance(value, jax.core.Tracer)
