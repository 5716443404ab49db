"""A model with its data, its optimizer and its label, and the training that checks the label."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from benchmarks.diagnosis.families import CLASSES, Shape, build
from research.cpu.passes import fast_convolutions
from research.data.small import mnist_5k
from research.objective import pure, take_apart
from research.tracing.layers import leaf_paths

Edit = Callable[[np.ndarray], np.ndarray]
Batch = tuple[np.ndarray, np.ndarray]

# A model learns if, after so many steps, it gets this share of unseen digits right. Chance is 0.1.
STEPS, LEARNED = 400, 0.6
TEST_DIGITS = 512


def cross_entropy(model: Any, batch: Batch) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def summed_cross_entropy(model: Any, batch: Batch) -> Array:
    return len(batch[1]) * cross_entropy(model, batch)


def squared_error(model: Any, batch: Batch) -> Array:
    return optax.l2_loss(model(batch[0]), jax.nn.one_hot(batch[1], CLASSES)).sum(-1).mean()


@functools.cache
def digits() -> Batch:
    """4,000 MNIST digits, cropped and shrunk to 8 x 8, from 0 to 1."""
    data = mnist_5k(Path())
    x = data.x_train[:, 2:26, 2:26].reshape(-1, 8, 3, 8, 3, 1).mean((2, 4)) / 255
    return x.astype(np.float32), data.y_train


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    fault: str | None  # The kind of finding that the planted fault should get.
    framework: str
    shape: Shape
    edits: Mapping[str, Edit] = dataclasses.field(default_factory=dict)  # By parameter pattern.
    spoil: Edit = np.asarray  # Applied to the inputs.
    loss: Callable[[Any, Batch], Array] = cross_entropy
    optimizer: str = "adam"
    rate: float = 3e-3
    batch_size: int = 32
    seed: int = 0

    def batch(self, rows: np.ndarray) -> Batch:
        x, y = digits()
        return self.spoil(x[rows]), y[rows]

    def rows(self) -> np.ndarray:
        """The digits of each step. The first step's are the ones diagnosed."""
        random = np.random.RandomState(self.seed)
        return random.randint(TEST_DIGITS, len(digits()[0]), (STEPS, self.batch_size))

    def model(self) -> Any:
        model = build(self.framework, self.shape, self.seed)
        params, state, rebuild, _ = take_apart(model)
        leaves, structure = jax.tree.flatten(params)
        paths = leaf_paths(params)
        for pattern, edit in self.edits.items():
            if not (matches := fnmatch.filter(paths, pattern)):
                raise ValueError(f"{self.name}: no parameter matches {pattern!r}.")
            for i in map(paths.index, matches):
                leaves[i] = jax.numpy.asarray(edit(np.array(leaves[i])).astype(np.float32))
        return rebuild(jax.tree.unflatten(structure, leaves), state)

    def make_optimizer(self) -> optax.GradientTransformation:
        return getattr(optax, self.optimizer)(self.rate)

    def accuracy_after_training(self, model: Any) -> float:
        """On unseen digits. Norms stay in training mode, and dropout keeps its first mask."""
        rows, optimizer = self.rows(), self.make_optimizer()
        loss, params, inputs = pure(self.loss, model, self.batch(rows[0]))

        @jax.jit
        def step(params: Any, state: Any, batch: Batch) -> tuple[Any, Any]:
            on_batch = inputs._replace(examples=list(batch))
            gradient = jax.grad(fast_convolutions(loss))(params, on_batch)
            updates, state = optimizer.update(gradient, state, params)
            return optax.apply_updates(params, updates), state

        state = jax.jit(optimizer.init)(params)
        for chosen in rows:
            params, state = step(params, state, self.batch(chosen))
        x, y = self.batch(np.arange(TEST_DIGITS))
        rebuild = take_apart(model).rebuild
        logits = np.asarray(jax.jit(lambda params, x: rebuild(params, inputs.state)(x))(params, x))
        return float(np.mean((logits.argmax(-1) == y) & np.isfinite(logits).all(-1)))


def times(factor: float) -> Edit:
    return lambda array: array * np.float32(factor)


def filled(value: float, share: float = 1.0) -> Edit:
    """Sets this share of the last axis to `value`."""
    return lambda a: np.where(np.arange(a.shape[-1]) < share * a.shape[-1], np.float32(value), a)


def one_entry(value: float) -> Edit:
    return lambda a: np.where(np.arange(a.size).reshape(a.shape) == 5, np.float32(value), a)


def first_unit_copied(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array[..., :1], array.shape)
