"""Compiles an arm's traced programs into loops over steps, for several seeds at once.

These jitted functions take the programs as arguments, so arms that compute alike share them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from research.data.batches import Split
from research.tracing.program import Program
from research.training.step import Settings, State

BLOCK = 500  # The most steps in one call.
# XLA's own loops beat its kernel library threefold on the seeds of a tiny net.
_TINY_ON_CPU = {"xla_cpu_experimental_ynn_fusion_type": ""}


class Options(NamedTuple):
    """How to compile. None of it changes what is computed."""

    mesh: Mesh | None  # The devices that share each batch.
    tiny_on_cpu: bool  # A step's time goes on calling kernels.
    same_batch: bool  # Every step has the same batch, so it is made only once.
    kept_states: int = 0  # If not 0, `advance` takes at most so many steps, and gives each state.


class Feed(NamedTuple):
    """What one seed needs to take the steps of a block."""

    settings: Settings
    rows: Array | None  # (step in the block, example), with one step more; None is all examples.


def _for_each_seed(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Compiles `function(options, own, *shared)`, where `own` and the result have a seed axis."""

    @functools.wraps(function)
    def vectorized(options: Options, own: PyTree, *shared: Any) -> PyTree:
        def one(own: PyTree) -> PyTree:
            return function(options, own, *shared)

        if len(jax.tree.leaves(own)[0]) > 1:
            result = jax.vmap(one)(own)
        else:  # Batched matrix products are slower, even in a batch of one.
            alone = one(jax.tree.map(lambda x: x[0], own))
            result = jax.tree.map(lambda x: jnp.asarray(x)[None], alone)
        return _sharded(result, options.mesh, by_example=False)

    usual = jax.jit(vectorized, static_argnums=0)
    tiny = jax.jit(vectorized, static_argnums=0, compiler_options=_TINY_ON_CPU)
    return lambda options, *rest: (tiny if options.tiny_on_cpu else usual)(options, *rest)


@_for_each_seed
def advance(
    options: Options,
    own: tuple[State, Feed],
    update: Program,
    batch: Program,
    train: Split,
    start: Array,
    stop: Array,
) -> tuple[State, dict[str, Array], State | None]:
    """Takes steps `start` to `stop`, within one block. Its logs begin at `start`."""
    state, feed = own
    batch_at = batch_source(options, feed, batch, train, start)

    def take(number: Array, carry: PyTree) -> PyTree:
        before, *logs = carry
        after, metrics = update(feed.settings, before, number, batch_at(number))
        entries = [metrics, before if options.kept_states else None]
        return after, *jax.tree.map(lambda log, x: log.at[number - start].set(x), logs, entries)

    def blank(rows: int, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), tree) if rows else None

    logs = blank(BLOCK, update.shapes[1]), blank(options.kept_states, state)
    return jax.lax.fori_loop(start, stop, take, (state, *logs))


@_for_each_seed
def measure(
    options: Options,
    own: tuple[State, Feed, PyTree],
    probe: Program,
    batch: Program,
    train: Split,
    number: Array,
) -> dict[str, PyTree]:
    """Takes a probe at step `number`, which need not be the same in each call."""
    state, feed, memory = own
    batch_at = batch_source(options, feed, batch, train, number)
    return probe(feed.settings, state, number, [batch_at(number), batch_at(number + 1)], memory)


@_for_each_seed
def evaluate(_: Options, state: State, program: Program, test: Split) -> dict[str, Array]:
    """Takes the metrics on the test split."""
    return program(state, test)


def batch_source(
    options: Options, feed: Feed, batch: Program, train: Split, start: Any
) -> Callable[[Any], PyTree]:
    """The batch of each step in the block that holds `start`."""

    def batch_at(number: Any) -> PyTree:
        rows = None if feed.rows is None else feed.rows[number - start + start % BLOCK]
        return _sharded(batch(train, rows, feed.settings.seed, number), options.mesh, True)

    if not options.same_batch:
        return batch_at
    whole = batch_at(start)
    return lambda number: whole


def _sharded(tree: PyTree, mesh: Mesh | None, by_example: bool) -> PyTree:
    """Split over the mesh along each array's first axis, or else copied to all its devices."""

    if mesh is None:
        return tree

    def place(x: Array) -> Array:
        axes = PartitionSpec(mesh.axis_names) if by_example and x.ndim else PartitionSpec()
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, axes))

    return jax.tree.map(place, tree)
