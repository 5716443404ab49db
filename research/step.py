"""One training step. The trainer applies it, and probes look at the very same one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar

from research.config import RunConfig
from research.data.batches import Split, augment, scale_inputs
from research.losses import LOSSES, Criterion
from research.models.architecture import LayerSpec, layer_specs
from research.models.build import build_network
from research.models.network import Network, Tap, untapped
from research.optimizers import make_optimizer, rate_multiple

Batch = tuple[Array, Array]  # Scaled inputs, and (example, output) targets.
Number = int | Array  # Of a step.
INIT, NOISE, AUGMENTATION, DIRECTIONS = range(4)  # A seed's independent streams.


class State(NamedTuple):
    params: PyTree  # {"layer_1": {"kernel": ..., "bias": ...}, ...}
    statistics: PyTree  # The norms' running averages.
    optimizer: optax.OptState


class Member(NamedTuple):
    """What may differ between runs that share a compiled program."""

    seed: Array
    learning_rate: Array

    def key(self, stream: int, step: Number = 0) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), stream), step)


@dataclasses.dataclass(frozen=True)
class Task:
    """A model and a loss, for data of a given shape."""

    config: RunConfig
    input_shape: tuple[int, ...]
    outputs: int
    classes: int | None
    batch_size: int

    @functools.cached_property
    def parameters(self) -> int:
        return sum(spec.parameters for spec in self.specs.values())

    @functools.cached_property
    def multiplications(self) -> int:
        """In one forward pass over a batch."""
        return self.batch_size * sum(s.parameters * s.positions for s in self.specs.values())

    @property
    def is_tiny(self) -> bool:
        """Whether a step's time goes on calling kernels, rather than on arithmetic."""
        return self.multiplications <= 20_000

    @property
    def optimizer_slots(self) -> int:
        """How many copies of the parameters the optimizer keeps."""
        state = make_optimizer(self.config.optimizer, 0.0).init(np.zeros(1, np.float32))
        return sum(leaf.ndim for leaf in jax.tree.leaves(state))

    @property
    def criterion(self) -> Criterion:
        return LOSSES[self.config.train.loss]

    @functools.cached_property
    def specs(self) -> dict[str, LayerSpec]:
        return layer_specs(self.config.model, self.input_shape, self.outputs)

    @functools.cached_property
    def graph(self) -> nnx.GraphDef:
        kernels = {
            name: jax.ShapeDtypeStruct((*spec.kernel_shape[:-1], spec.width), np.float32)
            for name, spec in self.specs.items()
        }
        abstract = nnx.eval_shape(lambda kernels: Network(self.specs, kernels), kernels)
        return nnx.split(abstract, nnx.Param, nnx.BatchStat)[0]

    def initial_state(self, member: Member, inputs: Callable[[], Array]) -> State:
        network = build_network(self.config.model, self.specs, member.key(INIT), inputs)
        params = _variables(network, nnx.Param)
        optimizer = make_optimizer(self.config.optimizer, 0.0).init(params)
        return State(params, _variables(network, nnx.BatchStat), optimizer)

    def network(self, params: PyTree, statistics: PyTree) -> Network:
        # A copy, or a probe's pass would write the run's running statistics.
        return nnx.merge(self.graph, params, statistics, copy=True)

    def batch(self, split: Split, rows: Array | slice | None, key: Array | None = None) -> Batch:
        """These rows, or all; augmented if there is a key and the config asks for it."""
        x, y = (split.x, split.y) if rows is None else (split.x[rows], split.y[rows])
        x = scale_inputs(x, split, self.config.data.scaling)
        if self.config.data.augment and key is not None:
            x = augment(x, key)
        if self.classes is not None:
            y = jax.nn.one_hot(y, self.classes)[:, -self.outputs :]
        return x, y.astype(x.dtype)

    def evaluation_loss(self, statistics: PyTree) -> Callable[[PyTree, Batch], Scalar]:
        """The mean loss an example in evaluation mode, as a function for the probes."""

        def loss(params: PyTree, batch: Batch) -> Scalar:
            outputs = self.network(params, statistics)(batch[0])
            return self.criterion.per_example(outputs, batch[1]).mean()

        return loss


def _variables(network: Network, kind: type[nnx.Variable]) -> PyTree:
    return nnx.to_pure_dict(nnx.state(network, kind))


@dataclasses.dataclass
class Step:
    """Step `number` of a run, before its update. Every pass sees its batch and its noise."""

    task: Task
    member: Member
    state: State
    number: Number
    batch_at: Callable[[Number], Batch]
    memory: PyTree = None  # What a probe that remembers left at its last call.

    @property
    def params(self) -> PyTree:
        return self.state.params

    @property
    def layers(self) -> list[str]:
        return list(self.task.specs)

    @property
    def learning_rate(self) -> Scalar:
        config = self.task.config
        multiple = rate_multiple(config.optimizer, config.train.steps, self.number)
        return self.member.learning_rate * multiple

    def __post_init__(self) -> None:
        # Made here, outside any transformation that a probe applies to `loss`.
        self.batch = self.batch_at(self.number)
        self.noise_key = self.member.key(NOISE, self.number)

    def forward(self, params: PyTree, tap: Tap = untapped) -> tuple[Scalar, tuple[Array, PyTree]]:
        """The loss in training mode, with the outputs and the new running statistics."""
        network = self.task.network(params, self.state.statistics)
        outputs = network(self.batch[0], self.noise_key, tap)
        criterion = self.task.criterion
        loss = criterion.total(criterion.per_example(outputs, self.batch[1]))
        return loss, (outputs, _variables(network, nnx.BatchStat))

    def loss(self, params: PyTree) -> Scalar:
        return self.forward(params)[0]

    def take(self) -> tuple[State, dict[str, Scalar]]:
        """The state after the update, and the metrics before it."""
        gradient_of = jax.value_and_grad(self.forward, has_aux=True)
        (loss, (outputs, statistics)), gradient = gradient_of(self.params)
        optimizer = make_optimizer(self.task.config.optimizer, self.learning_rate)
        updates, optimizer_state = optimizer.update(gradient, self.state.optimizer, self.params)
        metrics = {"train/loss": loss}
        if self.task.classes is not None:
            metrics["train/accuracy"] = self.task.criterion.correct(outputs, self.batch[1]).mean()
        return State(
            optax.apply_updates(self.params, updates), statistics, optimizer_state
        ), metrics

    def new_params(self) -> PyTree:
        return self.take()[0].params

    def following(self) -> "Step":
        return dataclasses.replace(self, state=self.take()[0], number=self.number + 1)

    def values_at(self, point: str) -> dict[str, Array]:
        """What each layer computes at a point of `Tap`, with units on the last axis."""
        seen: dict[str, Any] = {}

        def keep(layer: str, where: str, value: Array) -> Array:
            return seen.setdefault(layer, value) if where == point else value

        self.forward(self.params, keep)
        return seen
