"""Loops over chunks, points and iterations, for probes that call a loss many times.

Called eagerly, each loop runs in Python around compiled pieces, which lets a large batch stay on
the host. Under `jax.jit` the same calls become `lax` loops.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from research.errors import InputError
from research.objective import Inputs

State = TypeVar("State")


def mean_over_chunks(
    function: Callable[[Inputs], Array], batch: Inputs, chunk_size: int | None
) -> Array:
    """`function(batch)`, for a function that is a mean over examples, a chunk at a time.

    Arrays are cut along their first axis. Scalars, such as a key, and the model's own state go
    whole to every chunk.
    """
    if chunk_size is None:
        return function(batch)
    if chunk_size < 1:
        raise InputError(f"chunk_size must be at least 1, not {chunk_size}.")
    count = _count_examples(batch.examples)
    if chunk_size >= count:
        return function(batch)

    def share(start: Any, size: int) -> Array:
        chunk = jax.tree.map(lambda leaf: _rows(leaf, start, size), batch.examples)
        return function(batch._replace(examples=chunk)) * (size / count)

    # The odd-sized chunk starts the sum, which leaves one shape for the loop.
    whole = (count - 1) // chunk_size
    last = share(whole * chunk_size, count - whole * chunk_size)
    return fori_loop(whole, lambda i, total: total + share(i * chunk_size, chunk_size), last)


def _count_examples(batch: Any) -> int:
    counts = {len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)}
    if len(counts) != 1:
        raise InputError(
            "chunk_size needs a batch= whose arrays all have one row per example. "
            f"Found first axes of length {sorted(counts)}. "
            "Close over any other array, and make keys with jax.random.key."
        )
    return counts.pop()


def _rows(leaf: Any, start: Any, size: int) -> Any:
    if not np.ndim(leaf):
        return leaf
    if is_traced(start):
        return jax.lax.dynamic_slice_in_dim(leaf, start, size)
    return leaf[start : start + size]


def fori_loop(count: int, body: Callable[[Any, State], State], state: State) -> State:
    if _under_jit():
        return jax.lax.fori_loop(0, count, body, state)
    for i in range(count):
        state = jax.block_until_ready(body(i, state))  # Queued steps would each hold memory.
    return state


def while_loop(
    unfinished: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    while not is_traced(again := unfinished(state)):
        if not again:
            return state
        state = body(state)
    return jax.lax.while_loop(unfinished, body, state)


def map_rows(function: Callable[[Array], PyTree], rows: Array) -> PyTree:
    if _under_jit():
        return jax.lax.map(function, rows)
    results = [jax.block_until_ready(function(row)) for row in rows]
    return jax.tree.map(lambda *values: stack_many(values), *results)


def stack_many(values: Sequence[Array]) -> Array:
    """`jnp.stack`, without compiling a program that has thousands of inputs."""
    return jnp.stack(values) if is_traced(values[0]) else jnp.asarray(np.stack(values))


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _under_jit() -> bool:
    return is_traced(jax.lax.iota(jnp.int32, 1))
