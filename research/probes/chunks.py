"""Loops over chunks and iterations, for probes that call a loss many times.

Called eagerly, each loop runs in Python around compiled pieces, which lets a large batch stay on
the host. Under `jax.jit` the same calls become `lax` loops.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

from research.errors import InputError
from research.objective import Inputs, pure
from research.probes.common import Loss, Model

State = TypeVar("State")


class Chunks:
    """A loss that is a mean over examples, and a batch that it takes `size` examples at a time.

    Arrays are cut along their first axis. Scalars, such as a key, and the model's own state go
    whole to every chunk. The attributes `loss`, `params` and `batch` are as `pure` gives them.
    """

    def __init__(self, loss: Loss, model: Model, batch: Any, size: int | None) -> None:
        self.count = 1 if size is None else _count_examples(batch)
        self.size = self.count if size is None else min(size, self.count)
        if self.size < 1:
            raise InputError(f"chunk_size must be at least 1, not {size}.")
        self.is_whole = self.size == self.count
        self.loss, self.params, self.batch = pure(loss, model, batch)
        # A traced loss fits one shape, and the last chunk may be shorter than the others.
        sizes = set() if self.is_whole else {self.size, self.count % self.size} - {0}
        self._traced = {size: pure(loss, model, _rows(batch, 0, size)) for size in sizes}

    def mean(self, function: Callable[..., Array], *args: Any) -> Array:
        """`function(loss, batch, *args)`, for a function that is linear in the loss."""
        if self.is_whole:
            return function(self.loss, self.batch, *args)

        def share(start: Any, size: int) -> Array:
            loss, _, batch = self._traced[size]
            chunk = batch._replace(examples=_rows(self.batch.examples, start, size))
            return function(loss, chunk, *args) * (size / self.count)

        # The odd-sized chunk starts the sum, which leaves one shape for the loop.
        full, size = (self.count - 1) // self.size, self.size
        last = share(full * size, self.count - full * size)
        return fori_loop(full, lambda i, total: total + share(i * size, size), last)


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


def _rows(batch: Any, start: Any, size: int) -> Any:
    def cut(x: Any) -> Any:
        if is_traced(start):
            return lax.dynamic_slice_in_dim(x, start, size)
        return x[start : start + size]

    return jax.tree.map(lambda leaf: cut(leaf) if np.ndim(leaf) else leaf, batch)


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
