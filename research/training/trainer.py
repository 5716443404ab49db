"""Trains the seeds of one arm in chunks of steps, and measures between chunks. No files here."""

import collections
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from research.config import RunConfig
from research.measurements import PROBES
from research.store.records import OPTIMIZER, WEIGHTS, Records
from research.tracing.layers import leaf_paths
from research.training import loops
from research.training.loops import BLOCK, Feed
from research.training.programs import Programs
from research.training.step import Settings, State

CHUNK_SECONDS = 4.0  # Long enough to hide the cost of a call, short enough to answer Ctrl-C.
# Where every state is saved, a call keeps so many of them, if each is no larger than this.
KEPT_STATES, MAX_KEPT_BYTES = 24, 2**22


class Trainer:
    """Trains `configs`, which differ only in their seed. Iterate over `chunks()` to train.

    Attributes:
      state: That of every seed, stacked on a first axis.
      names: The name under which each leaf of the state is stored.
      step: Everything before this step is trained and measured.
      done: Whether the last step is measured, or every seed has diverged.
      diverged_at: For each seed, the first step whose loss was not finite.
    """

    def __init__(
        self, configs: Sequence[RunConfig], programs: Programs, where: Any, listener: Any = None
    ) -> None:
        """`where` is a device, or a mesh of devices that share each batch.

        `listener` is told of each record as it is taken.
        """
        self.config, self.programs, task = configs[0], programs, programs.task
        mesh = where if isinstance(where, Mesh) else None
        self._placement = NamedSharding(mesh, PartitionSpec()) if mesh else where
        self.train, self.test = task.source.on(self._placement)
        self.step, self.done = 0, False
        self.diverged_at: list[int | None] = [None] * len(configs)
        self._records, self._listener = Records(listener), listener
        self._unread: collections.deque[tuple[int, int, PyTree, State | None]] = collections.deque()
        self._feed: tuple[int, Feed] | None = None
        self._seeds = [config.seed for config in configs]
        rates = [config.optimizer.learning_rate for config in configs]
        self._settings = Settings(np.array(self._seeds, np.uint32), np.array(rates))
        self.state = self._initial_state()
        self.names = state_names(self.state)
        self.memory = {name: self._blank() for name in self.config.probes if PROBES[name].remembers}
        self.batch = self._put(task.sampler)
        self.options = loops.Options(
            mesh,
            tiny_on_cpu=task.is_tiny and jax.default_backend() == "cpu",
            same_batch=task.batch_size == self.train.size and not self.config.data.augment,
        )
        # A small state is kept inside the loop, where a call a step would cost more than the step.
        is_small = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state)) <= MAX_KEPT_BYTES
        self._kept = KEPT_STATES if is_small and self.config.train.weights_every == 1 else 0

    def chunks(self, until: float = math.inf) -> Iterator[None]:
        """Yields after each chunk, when `collect` and `checkpoint` describe the same step."""
        steps, length = self.config.train.steps, 1
        options = self.options._replace(kept_states=self._kept)
        programs = self._put(self.programs.update), self.batch, self.train
        while not self.done and self.step < until:
            began, start = time.perf_counter(), self.step
            self._measure()
            stop = int(min(start + length, self._next_stop(), until))
            # The last step's metrics are wanted, and its update is not.
            own = self.state, self.feed()
            state, metrics, states = loops.advance(options, own, *programs, start, stop)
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
        """The size of what `collect` would return."""
        return self._records.nbytes

    def collect(self) -> Records:
        """Everything measured since the last call."""
        self._read_metrics(leave=0)
        records, self._records = self._records, Records(self._listener)
        return records

    def checkpoint(self) -> dict[str, Any]:
        """Every array that training needs in order to go on, by name."""
        names = self.names + [f"memory/{path}" for path in leaf_paths(self.memory)]
        return dict(zip(names, jax.tree.leaves((self.state, self.memory)), strict=True))

    def restore(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Goes to `step`, with these arrays in place of those of the same name."""
        now = self.checkpoint().items()
        leaves = self._put([arrays[n].reshape(x.shape) if n in arrays else x for n, x in now])
        structure = jax.tree.structure((self.state, self.memory))
        self.state, self.memory = jax.tree.unflatten(structure, leaves)
        self.step, self.done = step, False

    def probe(self, name: str) -> None:
        """Records one probe at the current step."""
        if PROBES[name].remembers and name not in self.memory:
            self.memory[name] = self._blank()
        own = self.state, self.feed(), self.memory.get(name)
        programs = self._put(self.programs.probe(name)), self.batch, self.train
        found = loops.measure(self.options, own, *programs, self.step)
        if PROBES[name].remembers:
            self.memory[name] = found.pop("memory")
        for key, value in found.items():
            dims = self.programs.axes[name][key]
            self._records.add(f"{name}/{key}", self.step, value, dims)

    def feed(self) -> Feed:
        """Each seed's settings, and its examples for the block that holds the current step."""
        block = self.step // BLOCK
        if self._feed is None or self._feed[0] != block:
            steps = range(block * BLOCK, (block + 1) * BLOCK + 1)
            rows = _stack([self.programs.task.rows(seed, steps) for seed in self._seeds])
            self._feed = block, self._put(Feed(self._settings, rows))
        return self._feed[1]

    def _put(self, arrays: PyTree) -> PyTree:
        return jax.device_put(arrays, self._placement)

    def _blank(self) -> PyTree:
        return self._put(jax.tree.map(jnp.zeros_like, self.state.params))

    def _initial_state(self) -> State:
        starts = [self.programs.task.init(seed, self.train) for seed in self._seeds]
        states = [State(*start, self.programs.optimizer.init(start[0])) for start in starts]
        return self._put(_stack(states))

    def _measure(self) -> None:
        train = self.config.train
        for name, every in self.config.probes.items():
            if self._due(every):
                self.probe(name)
        found: dict[str, Any] = {}
        if self.test is not None and self._due(train.cadence(train.eval_every)):
            program = self._put(self.programs.evaluate)
            metrics = loops.evaluate(self.options, self.state, program, self.test)
            found |= {f"test/{name}": value for name, value in metrics.items()}
        if self._due(train.cadence(train.weights_every)) and not self._kept:
            found |= zip(self.names, jax.tree.leaves(self.state), strict=True)
        for name, value in found.items():
            self._records.add(name, self.step, value)

    def _due(self, every: int) -> bool:
        return self.step in (0, self.config.train.steps) or (every > 0 and self.step % every == 0)

    def _next_stop(self) -> int:
        train = self.config.train
        weights_every = self._kept or train.weights_every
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
                self._records.add(f"train/{name}", steps[logged], block[logged])
            for name, block in zip(self.names, jax.tree.leaves(states), strict=False):
                self._records.add(name, steps, np.asarray(block)[:, : len(steps)].swapaxes(0, 1))
            broken = ~np.isfinite(values["loss"])
            for member in np.flatnonzero(broken.any(0)):
                if self.diverged_at[member] is None:
                    self.diverged_at[member] = start + int(broken[:, member].argmax())


def _stack(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def state_names(state: State) -> list[str]:
    """A name for each leaf, in the order of `jax.tree.leaves`."""
    prefixes = State(WEIGHTS, WEIGHTS, OPTIMIZER)
    return [
        prefix + path
        for prefix, tree in zip(prefixes, state, strict=True)
        for path in leaf_paths(tree)
    ]
