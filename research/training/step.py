"""One training step. The trainer applies it, and probes look at the very same one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar

from research.config import RunConfig
from research.cpu.passes import fast_convolutions
from research.data.batches import Split, augment, scale_inputs
from research.losses import LOSSES, Criterion
from research.models.architecture import LayerSpec
from research.models.build import BuiltIn
from research.models.network import Tap, untapped
from research.models.own import OwnModel
from research.optimizers import make_optimizer, rate_multiple
from research.tracing.layers import Layers

Batch = tuple[Array, Array]  # Scaled inputs, and (example, output) targets.
Number = int | Array  # Of a step.
INIT, NOISE, AUGMENTATION, DIRECTIONS = range(4)  # A seed's independent streams.


class State(NamedTuple):
    params: PyTree  # {"layer_1": {"kernel": ..., "bias": ...}, ...}
    statistics: PyTree  # The norms' running averages, and whatever else a model keeps.
    optimizer: optax.OptState


class Member(NamedTuple):
    """What may differ between runs that share a compiled program."""

    seed: Array
    learning_rate: Array

    def key(self, stream: int, step: Number = 0) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), stream), step)


@dataclasses.dataclass(frozen=True)
class Forward:
    """A net under a loss: in training mode given a noise key, else in evaluation mode."""

    net: BuiltIn | OwnModel
    criterion: Criterion

    def __call__(
        self, params: PyTree, statistics: PyTree, batch: Batch, key: Any, tap: Tap = untapped
    ) -> tuple[Array, Array, PyTree]:
        """Each example's loss, the outputs, and the new running statistics."""
        outputs, statistics = self.net.apply(params, statistics, batch[0], key, tap)
        return self.criterion.per_example(outputs, batch[1]), outputs, statistics


@dataclasses.dataclass(frozen=True)
class Task:
    """A model and a loss, for data of a given shape."""

    config: RunConfig
    net: BuiltIn | OwnModel
    outputs: int
    classes: int | None
    batch_size: int
    mesh: Mesh | None = None  # The devices that share each batch.

    @property
    def parameters(self) -> int:
        return self.net.parameters

    @property
    def multiplications(self) -> int:
        """In one forward pass over a batch."""
        return self.batch_size * self.net.multiplications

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

    @property
    def forward(self) -> Forward:
        return Forward(self.net, self.criterion)

    @property
    def specs(self) -> Mapping[str, LayerSpec]:
        """Empty for the user's own model."""
        return self.net.specs if isinstance(self.net, BuiltIn) else {}

    def fit_for_loops(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, free of the native convolutions that only the user's own model has."""
        return fast_convolutions(function)

    def initial_state(self, member: Member, inputs: Callable[[], Array]) -> State:
        params, statistics = self.net.init(self.config.model, member.key(INIT), inputs)
        return State(params, statistics, make_optimizer(self.config.optimizer, 0.0).init(params))

    def batch(self, split: Split, rows: Array | slice | None, key: Array | None = None) -> Batch:
        """These rows, or all; augmented if there is a key and the config asks for it."""
        x, y = (split.x, split.y) if rows is None else (split.x[rows], split.y[rows])
        x = scale_inputs(x, split, self.config.data.scaling)
        if self.config.data.augment and key is not None:
            x = augment(x, key)
        if self.classes is not None:
            y = jax.nn.one_hot(y, self.classes)[:, -self.outputs :]
        batch = x, y.astype(x.dtype)
        if self.mesh is None:
            return batch
        by_example = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        return jax.lax.with_sharding_constraint(batch, by_example)

    def evaluation_loss(self, statistics: PyTree) -> Callable[[PyTree, Batch], Scalar]:
        """The mean loss an example in evaluation mode, as a function for the probes."""
        return lambda params, batch: self.forward(params, statistics, batch, None)[0].mean()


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
    def config(self) -> RunConfig:
        return self.task.config

    @property
    def params(self) -> PyTree:
        return self.state.params

    @property
    def layers(self) -> Layers:
        return self.task.net.layers

    @property
    def learning_rate(self) -> Scalar:
        multiple = rate_multiple(self.config.optimizer, self.config.train.steps, self.number)
        return self.member.learning_rate * multiple

    def __post_init__(self) -> None:
        # Made here, outside any transformation that a probe applies to `loss`.
        self.batch = self.batch_at(self.number)
        self.noise_key = self.member.key(NOISE, self.number)

    def forward(self, params: PyTree, tap: Tap = untapped) -> tuple[Scalar, tuple[Array, PyTree]]:
        """The loss in training mode, with the outputs and the new running statistics."""
        given = self.state.statistics, self.batch, self.noise_key, tap
        losses, outputs, statistics = self.task.forward(params, *given)
        return self.task.criterion.total(losses), (outputs, statistics)

    def loss(self, params: PyTree) -> Scalar:
        return self.forward(params)[0]

    def take(self) -> tuple[State, dict[str, Scalar]]:
        """The state after the update, and the metrics before it."""
        gradient_of = jax.value_and_grad(self.task.fit_for_loops(self.forward), has_aux=True)
        (loss, (outputs, statistics)), gradient = gradient_of(self.params)
        optimizer = make_optimizer(self.config.optimizer, self.learning_rate)
        updates, optimizer_state = optimizer.update(gradient, self.state.optimizer, self.params)
        metrics = {"train/loss": loss}
        if self.task.classes is not None:
            metrics["train/accuracy"] = self.task.criterion.correct(outputs, self.batch[1]).mean()
        params = optax.apply_updates(self.params, updates)
        return State(params, statistics, optimizer_state), metrics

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
