"""A run's compiled programs. Every array has a leading axis for the seeds that train together.

Each probe is a program of its own that only reads the state. The program that trains is
therefore the same whichever probes are on, and so is every bit that it computes.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from research.cpu.narrow import examples_last
from research.data.batches import Split
from research.measurements import PROBES
from research.training.step import AUGMENTATION, Batch, Member, Number, State, Step, Task

BLOCK = 500  # The most steps in one call.
TRACED_STEPS = 24  # The same, where the call keeps every state.
EVALUATION_BATCH = 250


class Feed(NamedTuple):
    """What one run needs to take the steps of a block."""

    member: Member
    rows: Array | None  # (step in the block, example), with one step more; None is all examples.


def batch_source(task: Task, feed: Feed, data: Split, start: Number) -> Callable[[Number], Batch]:
    """The batch of each step in the block that holds `start`."""
    if feed.rows is None and not task.config.data.augment:
        whole = task.batch(data, None)
        return lambda number: whole

    def batch_at(number: Number) -> Batch:
        rows = None if feed.rows is None else feed.rows[number - start + start % BLOCK]
        return task.batch(data, rows, feed.member.key(AUGMENTATION, number))

    return batch_at


class Programs:
    def __init__(self, task: Task) -> None:
        self.task = task
        # Only batches are sharded. None is the default device.
        self.placement = task.mesh and NamedSharding(task.mesh, PartitionSpec())
        self.advance = self._compile(functools.partial(self._advance, 0), own=2)
        self.advance_traced = self._compile(functools.partial(self._advance, TRACED_STEPS), own=2)
        self.evaluate = self._compile(self._evaluate, own=1)
        self.probes = {
            name: self._compile(functools.partial(self._probe, name), own=3) for name in PROBES
        }

    def _advance(
        self, traced: int, state: State, feed: Feed, data: Split, start: Array, stop: Array
    ) -> tuple[State, dict[str, Array], State | None]:
        """Takes steps `start` to `stop`, within one block, and gives metrics from `start` on.

        If `traced` is not 0, it takes at most so many, and also gives the state before each.
        """
        batch_at = batch_source(self.task, feed, data, start)

        def step(state: State, number: Array) -> tuple[State, dict[str, Array]]:
            return Step(self.task, feed.member, state, number, batch_at).take()

        def take(number: Array, carry: PyTree) -> PyTree:
            before, *logs = carry
            after, metrics = examples_last(step)(before, number)
            entries = [metrics, before if traced else None]
            return [
                after,
                *jax.tree.map(lambda log, x: log.at[number - start].set(x), logs, entries),
            ]

        names = ["train/loss"] + ["train/accuracy"] * (self.task.classes is not None)
        metrics = dict.fromkeys(names, jnp.zeros(BLOCK))
        states = jax.tree.map(lambda x: jnp.zeros((traced, *x.shape), x.dtype), state)
        return tuple(
            jax.lax.fori_loop(start, stop, take, [state, metrics, states if traced else None])
        )

    def _probe(
        self, name: str, state: State, feed: Feed, memory: PyTree, data: Split, number: Array
    ) -> dict[str, PyTree]:
        batch_at = batch_source(self.task, feed, data, number)
        step = Step(self.task, feed.member, state, number, batch_at, memory)
        return dict(PROBES[name].measure(step))

    def _evaluate(self, state: State, data: Split) -> dict[str, Array]:
        criterion, count = self.task.criterion, len(data.x)

        def score(rows: Array) -> tuple[Array, Array]:
            batch = self.task.batch(data, rows)
            losses, outputs, _ = self.task.forward(state.params, state.statistics, batch, None)
            return losses, criterion.correct(outputs, batch[1])

        size = min(count, EVALUATION_BATCH)
        rows = jnp.arange(count + -count % size).reshape(-1, size) % count
        by_row = jax.lax.map(self.task.fit_for_loops(score), rows)
        losses, correct = (scores.ravel()[:count] for scores in by_row)
        accuracy = {} if self.task.classes is None else {"test/accuracy": correct.mean()}
        return {"test/loss": criterion.total(losses), **accuracy}

    def _compile(self, function: Callable[..., PyTree], own: int) -> Callable[..., PyTree]:
        """`function` for all members at once. Each has its own first `own` arguments."""

        def for_members(*arguments: Any) -> PyTree:
            def one(separate: PyTree) -> PyTree:
                return function(*separate, *arguments[own:])

            with jax.default_matmul_precision(self.task.config.train.precision):
                if len(jax.tree.leaves(arguments[0])[0]) > 1:
                    return jax.vmap(one)(arguments[:own])
                # Batched matrix products are slower, even in a batch of one.
                alone = one(jax.tree.map(lambda x: x[0], arguments[:own]))
                return jax.tree.map(lambda x: jnp.asarray(x)[None], alone)

        # XLA's own loops beat its kernel library threefold on the seeds of a tiny net.
        own_loops = self.task.is_tiny and jax.default_backend() == "cpu"
        options = {"xla_cpu_experimental_ynn_fusion_type": ""} if own_loops else {}
        return _CompiledOnce(
            jax.jit(for_members, out_shardings=self.placement, compiler_options=options)
        )


class _CompiledOnce:
    """Makes other threads wait for the first call, where each would compile for itself."""

    def __init__(self, jitted: Callable[..., PyTree]) -> None:
        self.jitted = jitted
        self._lock = threading.Lock()
        self._compiled = False

    def __call__(self, *arguments: Any) -> PyTree:
        if not self._compiled:
            with self._lock:
                if not self._compiled:
                    result = self.jitted(*arguments)
                    self._compiled = True
                    return result
        return self.jitted(*arguments)
