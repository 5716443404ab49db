"""The probes of a recorded loop: when each is due, and the `Step` that it is shown."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from research.config import RunConfig
from research.errors import NoUpdate
from research.measurements import PROBES
from research.objective import pure
from research.tracing.lifting import lift_arrays
from research.tracing.program import full_precision
from research.training.live_loss import Moment
from research.training.step import Step


class LoopProbes:
    """Takes the probes that a config names.

    Not every step of a loop changes the weights: it may accumulate gradients, skip a bad batch, or
    be frozen for a while. A probe that looks at the update waits for a step that has one.
    """

    def __init__(
        self, config: RunConfig, layers: Mapping[str, Sequence[str]], loss_fn: Callable[..., Any]
    ) -> None:
        self._config, self._layers, self._loss_fn = config, layers, loss_fn
        self._memory: dict[str, PyTree] = {}
        self._waiting: set[str] = set()
        # What a probe asks of its step is learned when it is traced.
        self._reads_update: set[str] = set()
        self._needs_update: set[str] = set()
        self._reads_other_batches: set[str] = set()
        self.axes: dict[str, dict[str, tuple[str, ...] | None]] = {}  # Of each probe's results.
        self._compiled = jax.jit(self._measure, static_argnums=(0, 1))

    def due(self, number: int, is_last: bool) -> list[str]:
        """The probes to try at this step."""
        cadences = self._config.probes.items()
        return [n for n, every in cadences if is_last or n in self._waiting or number % every == 0]

    def take(
        self, name: str, number: int, now: Moment, following: Moment | None, version: int
    ) -> dict[str, Array]:
        """One probe's results, or none if it must wait. `version` counts changes of the loss."""
        is_overdue = name in self._waiting and number % self._config.probes[name] == 0
        self._waiting.discard(name)
        if PROBES[name].remembers and name not in self._memory:
            self._memory[name] = jax.tree.map(jnp.zeros_like, lift_arrays(now.params))

        def measure(following: Moment | None) -> dict[str, Array]:
            # The loss of another batch is traced in the probe, with its constants compiled in.
            key = version if name in self._reads_other_batches else 0
            return self._compiled(name, key, number, now, following, self._memory.get(name))

        found = None if name in self._reads_update or not following else measure(following)
        if name in self._reads_update or not following:
            if following and has_moved(now.params, following.params):
                found = found or measure(following)
            else:
                self._waiting.add(name)
                # After a whole period with no update, it measures what it can without one.
                if (following and not is_overdue) or name in self._needs_update:
                    return {}
                try:
                    found = measure(None)
                except NoUpdate:
                    self._needs_update.add(name)
                    return {}
        assert found is not None
        self._memory[name] = found.pop("memory", None)
        return found

    def _measure(
        self, name: str, key: int, number: Any, now: Moment, following: Any, memory: PyTree
    ) -> dict[str, Array]:
        def view(moment: Moment, number: Any, after: Moment | None) -> Step:
            def loss(params: PyTree, batch: Any = None) -> Scalar:
                if batch is None:
                    return moment.loss(params)
                self._reads_other_batches.add(name)
                other, _, inputs = pure(self._loss_fn, moment.model, batch)
                return other(params, inputs)

            def next_step() -> Step:
                self._reads_update.add(name)
                if after is None:
                    raise NoUpdate("The loop made no update here, or has not yet made it.")
                return view(after, number + 1, None)

            rate = self._config.optimizer.learning_rate
            stated_rate = jnp.asarray(rate) if rate else None
            given = lift_arrays(moment.params), moment.batch, self._layers, loss, next_step
            return Step(self._config, number, *given, stated_rate, memory=memory)

        with full_precision():
            found, axes = PROBES[name].take(view(now, number, following))
        self.axes.setdefault(name, {}).update(axes)
        return found


@jax.jit
def has_moved(before: PyTree, after: PyTree) -> Array:
    """Whether any parameter differs between two steps."""
    same = jax.tree.map(lambda a, b: jnp.array_equal(a, b, equal_nan=True), before, after)
    return ~jnp.stack(jax.tree.leaves(same)).all()
