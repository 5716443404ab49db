"""One training step. The trainer takes it, and a probe looks at the very same one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax
from jaxtyping import PyTree, Scalar

from research import cpu
from research.config import RunConfig
from research.errors import NoUpdate
from research.objective import path_name
from research.optimizers import make_optimizer, rate_multiple
from research.probes.common import distance, norm
from research.tracing.program import Program
from research.training.task import NOISE, Task, stream


class State(NamedTuple):
    """Everything that training changes."""

    params: PyTree  # The trainable arrays, such as {"layer_1": {"kernel": ..., "bias": ...}}.
    statistics: PyTree  # The norms' running averages, and whatever else the model keeps.
    optimizer: optax.OptState


class Settings(NamedTuple):
    """The fields of a config that are arguments of its programs, so that runs can share those."""

    seed: Any
    learning_rate: Any  # Before the schedule.


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a run, before its update. A probe gets it in training, replay and a recorder.

    Attributes:
      config: The run's config.
      number: Which step this is, from 0.
      params: The trainable arrays.
      batch: The batch that this step trains on.
      layers: The paths of each layer's parameters, from the input to the output.
      loss: `loss(params)` is the loss on this step's batch, and `loss(params, batch)` that on any
        other. Both use this step's own noise and running statistics.
      following: `following()` is the next step, after the update. It may raise `NoUpdate`.
      stated_rate: This step's learning rate, or None if it is not known.
      optimizer_state: The optimizer's state, or None if it is not known.
      memory: What a probe that remembers returned as "memory" at its last call.
    """

    config: RunConfig
    number: Any
    params: PyTree
    batch: PyTree
    layers: Mapping[str, Sequence[str]]
    loss: Callable[..., Scalar]
    following: Callable[[], "Step"]
    stated_rate: Any = None
    optimizer_state: Any = None
    memory: PyTree = None

    def new_params(self) -> PyTree:
        """The parameters after this step's update."""
        return self.following().params

    @property
    def learning_rate(self) -> Scalar:
        """As stated, or else the rate at which plain descent would move as far as the update."""
        if self.stated_rate is not None:
            return self.stated_rate
        gradient = cpu.value_and_grad(self.loss)(self.params)[1]
        return distance(self.new_params(), self.params) / norm(gradient)


def train_step(
    config: RunConfig, task: Task, settings: Settings, state: State, number: Any, batch: PyTree
) -> tuple[State, dict[str, Scalar]]:
    """The state after one update, and the loss and its metrics before it."""
    key = stream(settings.seed, NOISE, number)
    (loss, more), gradient = _value_and_grad(task.forward, *state[:2], batch, key)
    metrics, statistics, written = more
    params = jax.tree.map_with_path(lambda keys, x: written.get(path_name(keys), x), state.params)
    optimizer = make_optimizer(config.optimizer, _rate(config, settings, number), task.kernels)
    updates, optimizer_state = optimizer.update(gradient, state.optimizer, params)
    params = optax.apply_updates(params, updates)
    return State(params, statistics, optimizer_state), {"loss": loss, **metrics}


def view_step(
    config: RunConfig,
    task: Task,
    settings: Settings,
    state: State,
    number: Any,
    batches: Sequence[PyTree],
) -> Step:
    """That step as a probe sees it. `batches` holds its own, and then those of later steps."""
    key = stream(settings.seed, NOISE, number)

    def loss(params: PyTree, batch: PyTree = None) -> Scalar:
        if batch is None:
            return task.forward(params, state.statistics, batches[0], key)[0]
        return task.loss(params, state.statistics, batch, key)[0]

    def following() -> Step:
        if len(batches) < 2:
            raise NoUpdate("A probe can look only one step ahead.")
        after, _ = train_step(config, task, settings, state, number, batches[0])
        return view_step(config, task, settings, after, number + 1, batches[1:])

    rate = _rate(config, settings, number)
    return Step(
        config,
        number,
        state.params,
        batches[0],
        task.layers,
        loss,
        following,
        rate,
        state.optimizer,
    )


@jax.jit  # Arms with the same loss then share the slow part of their trace.
def _value_and_grad(loss: Program, params: PyTree, *others: PyTree) -> Any:
    return cpu.value_and_grad(lambda params: loss(params, *others), has_aux=True)(params)


def _rate(config: RunConfig, settings: Settings, number: Any) -> Scalar:
    return settings.learning_rate * rate_multiple(config.optimizer, config.train.steps, number)
