"""Everything that the seeds of one arm compute, as traced programs.

Each probe is a program of its own that only reads the state. The program that trains is
therefore the same whichever probes are on, and so is every bit that it computes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from research import cpu
from research.config import RunConfig
from research.data.batches import Split
from research.errors import lookup
from research.measurements import PROBES
from research.optimizers import make_optimizer
from research.tracing.program import Program, trace
from research.training.step import Settings, State, train_step, view_step
from research.training.task import ANY_SEED, Task

EVALUATION_BATCH = 250  # For a loss that is known to treat each example alone.


class Programs:
    """Each program is traced when it is first needed.

    Attributes:
      config: The arm's config, with seed 0.
      task: What it trains.
      state: The shapes of its state.
      axes: The names of the axes of each traced probe's results.
    """

    def __init__(self, config: RunConfig, task: Task) -> None:
        self.config, self.task = config, task
        self.optimizer = make_optimizer(config.optimizer, 0.0, task.kernels)
        params, statistics = task.shapes
        self.state = State(params, statistics, jax.eval_shape(self.optimizer.init, params))
        self._step = Settings(ANY_SEED, np.zeros(())), self.state, 0
        self._probes: dict[str, Program] = {}
        self.axes: dict[str, dict[str, tuple[str, ...] | None]] = {}

    @functools.cached_property
    def update(self) -> Program:
        """`update(settings, state, step, batch)` gives the next state, and the step's metrics."""
        step = functools.partial(train_step, self.config, self.task)
        return self._trace(step, *self._step, self.task.example)

    @functools.cached_property
    def evaluate(self) -> Program | None:
        """`evaluate(state, test split)` gives the metrics. None if there is no test split."""
        test = self.task.source.test
        return test and self._trace(self._evaluate, self.state, test)

    def probe(self, name: str) -> Program:
        """`probe(settings, state, step, this batch and the next, memory)` gives a dict."""
        probe = lookup("probe", name, PROBES)

        def measure(
            settings: Settings, state: State, number: Array, batches: Any, memory: Any
        ) -> Any:
            step = view_step(self.config, self.task, settings, state, number, batches)
            found, self.axes[name] = probe.take(dataclasses.replace(step, memory=memory))
            return found

        if name not in self._probes:
            memory = self.state.params if probe.remembers else None
            self._probes[name] = self._trace(measure, *self._step, [self.task.example] * 2, memory)
        return self._probes[name]

    def _trace(self, function: Callable[..., PyTree], *arguments: PyTree) -> Program:
        with jax.default_matmul_precision(self.config.train.precision):
            return trace(function, *arguments, derivatives=False)

    def _evaluate(self, state: State, test: Split) -> dict[str, Array]:
        """The mean over chunks, weighted by their sizes. A summed loss is summed over them."""
        task = self.task

        def score(rows: Array) -> dict[str, Array]:
            batch, key = task.source.batch(test, rows), jax.random.key(0)
            loss, (metrics, *_) = task.loss(*state[:2], batch, key, training=False)
            shares = jax.tree.map(lambda x: x * len(rows) / test.size, {"loss": loss, **metrics})
            return shares | ({"loss": loss} if task.criterion.summed else {})

        size = min(test.size, EVALUATION_BATCH if task.criterion.by_example else task.batch_size)
        whole, rest = np.split(np.arange(test.size), [test.size - test.size % size])
        scores = [
            jax.lax.map(cpu.accelerate(score), x.reshape(-1, min(size, len(x))))
            for x in (whole, rest)
            if len(x)
        ]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts).sum(), *scores)
