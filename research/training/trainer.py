"""Trains the seeds of one arm in chunks of steps, and measures between chunks. No files here."""

import collections
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from research.config import RunConfig
from research.data.batches import Split, batch_indices
from research.measurements import PROBES
from research.store.records import OPTIMIZER, WEIGHTS, Records
from research.tracing.layers import leaf_paths
from research.training.programs import BLOCK, TRACED_STEPS, Feed, Programs
from research.training.step import Member, State

CHUNK_SECONDS = 4.0  # Long enough to hide the cost of a call, short enough to answer Ctrl-C.
MOST_TRACED_BYTES = 2**22
INIT_EXAMPLES = 256  # For initializers that are fitted to data.


class Trainer:
    """`configs` differ only in their seed. Iterate over `chunks()` to train."""

    def __init__(
        self, configs: Sequence[RunConfig], programs: Programs, train: Split, test: Split | None
    ) -> None:
        self.config, self.programs = configs[0], programs
        self.train, self.test = train, test
        self.step = 0  # Everything before it is trained and measured.
        self.done = False
        self.diverged_at: list[int | None] = [None] * len(configs)
        self._records = Records()
        self._unread: collections.deque[tuple[int, int, PyTree, State | None]] = collections.deque()
        self._feed: tuple[int, Feed] | None = None
        self._seeds = [config.seed for config in configs]
        rates = [config.optimizer.learning_rate for config in configs]
        self._members = Member(*self._put((np.array(self._seeds, np.uint32), np.array(rates))))
        self.state = self._initial_state()
        self._names = _state_names(self.state)
        # A small state is kept inside the loop, where a call a step would cost more than the step.
        is_small = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state)) <= MOST_TRACED_BYTES
        self._traces = is_small and self.config.train.weights_every == 1
        self.memory = {name: self._blank() for name in self.config.probes if PROBES[name].remembers}

    def chunks(self) -> Iterator[None]:
        """Yields after each chunk, when `collect` and `checkpoint` describe the same step."""
        steps, length = self.config.train.steps, 1
        advance = self.programs.advance_traced if self._traces else self.programs.advance
        while not self.done:
            began, start = time.perf_counter(), self.step
            self._measure()
            stop = min(start + length, self._next_stop())
            # The last step's metrics are wanted, and its update is not.
            state, metrics, states = advance(self.state, self.feed(), self.train, start, stop)
            self._unread.append((start, stop, metrics, states))
            if start < steps:
                self.state, self.step = state, stop
            # One chunk stays in flight, so that the device never waits for Python.
            self._read_metrics(leave=1)
            self.done = start == steps or None not in self.diverged_at
            if stop - start == length and time.perf_counter() - began < CHUNK_SECONDS / 2:
                length *= 2
            yield

    @property
    def collected_bytes(self) -> int:
        return self._records.nbytes

    def collect(self) -> Records:
        """Everything measured since the last call."""
        self._read_metrics(leave=0)
        records, self._records = self._records, Records()
        return records

    def checkpoint(self) -> dict[str, Any]:
        names = self._names + [f"memory/{path}" for path in leaf_paths(self.memory)]
        return dict(zip(names, jax.tree.leaves((self.state, self.memory)), strict=True))

    def restore(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Goes to `step`, with these arrays in place of those of the same name."""
        leaves = self._put([arrays.get(name, now) for name, now in self.checkpoint().items()])
        structure = jax.tree.structure((self.state, self.memory))
        self.state, self.memory = jax.tree.unflatten(structure, leaves)
        self.step = step

    def probe(self, name: str) -> None:
        """Records one probe at the current step."""
        if PROBES[name].remembers and name not in self.memory:
            self.memory[name] = self._blank()
        arguments = self.state, self.feed(), self.memory.get(name), self.train, self.step
        found = self.programs.probes[name](*arguments)
        if PROBES[name].remembers:
            self.memory[name] = found.pop("memory")
        for key, value in found.items():
            dims = PROBES[name].axes(key, value.ndim - 1)
            self._records.add(f"{name}/{key}", self.step, value, dims)

    def feed(self) -> Feed:
        block = self.step // BLOCK
        if self._feed is None or self._feed[0] != block:
            examples, size = len(self.train.x), self.config.train.batch_size
            rows: Any = None
            if size is not None and size < examples:
                steps = range(block * BLOCK, (block + 1) * BLOCK + 1)
                rows = np.stack(
                    [batch_indices(seed, steps, examples, size) for seed in self._seeds]
                )
            self._feed = block, self._put(Feed(self._members, rows))
        return self._feed[1]

    def _put(self, arrays: PyTree) -> PyTree:
        return jax.device_put(arrays, self.programs.placement)

    def _blank(self) -> PyTree:
        return self._put(jax.tree.map(jnp.zeros_like, self.state.params))

    def _initial_state(self) -> State:
        own = dataclasses.replace(self.programs.task, config=self.config, mesh=None)

        def of_seed(seed: int) -> State:
            def inputs() -> jax.Array:
                examples = len(self.train.x)
                rows = batch_indices(seed, range(1), examples, min(examples, INIT_EXAMPLES))[0]
                return own.batch(self.train, jnp.asarray(rows))[0]

            return own.initial_state(Member(jnp.uint32(seed), jnp.zeros(())), inputs)

        with jax.default_matmul_precision("highest"):
            states = [of_seed(seed) for seed in self._seeds]
        return self._put(jax.tree.map(lambda *leaves: np.stack(leaves), *states))

    def _measure(self) -> None:
        train = self.config.train
        for name, every in self.config.probes.items():
            if self._due(every):
                self.probe(name)
        found: dict[str, Any] = {}
        if self.test is not None and self._due(train.cadence(train.eval_every)):
            found |= self.programs.evaluate(self.state, self.test)
        if self._due(train.cadence(train.weights_every)) and not self._traces:
            found |= zip(self._names, jax.tree.leaves(self.state), strict=True)
        for name, value in found.items():
            self._records.add(name, self.step, value)

    def _due(self, every: int) -> bool:
        return self.step in (0, self.config.train.steps) or (every > 0 and self.step % every == 0)

    def _next_stop(self) -> int:
        train = self.config.train
        weights_every = TRACED_STEPS if self._traces else train.weights_every
        own = map(train.cadence, (train.eval_every, weights_every, train.checkpoint_every))
        cadences = (BLOCK, *own, *self.config.probes.values())
        stops = [self.step + every - self.step % every for every in cadences if every]
        return min(*stops, max(train.steps, self.step + 1))

    def _read_metrics(self, leave: int) -> None:
        train = self.config.train
        while len(self._unread) > leave:
            start, stop, metrics, states = self._unread.popleft()
            steps = np.arange(start, stop)
            values = {name: np.asarray(block)[:, : len(steps)].T for name, block in metrics.items()}
            logged = (steps % train.log_every == 0) | (steps == train.steps)
            for name, block in values.items():
                self._records.add(name, steps[logged], block[logged])
            for name, block in zip(self._names, jax.tree.leaves(states), strict=False):
                self._records.add(name, steps, np.asarray(block)[:, : len(steps)].swapaxes(0, 1))
            broken = ~np.isfinite(values["train/loss"])
            for member in np.flatnonzero(broken.any(0)):
                if self.diverged_at[member] is None:
                    self.diverged_at[member] = start + int(broken[:, member].argmax())


def _state_names(state: State) -> list[str]:
    """A name for each leaf, in the order of `jax.tree.leaves`."""
    prefixes = State(WEIGHTS, WEIGHTS, OPTIMIZER)
    return [
        prefix + path
        for prefix, tree in zip(prefixes, state, strict=True)
        for path in leaf_paths(tree)
    ]
