"""Losses by name. An entry is a function `loss(model, batch)`, a `Loss`, or a `Criterion`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from research.errors import InputError
from research.tracing.program import run_once, trace


class Loss(NamedTuple):
    """A loss of any model and any batch.

    Attributes:
      function: `function(model, batch)` returns a scalar, or `(scalar, {name: number})`. It may
        also take `key`, `train`, and `mode`, which holds the keywords to call the model with.
      guessing: Its value for the best answer that ignores the input, if that is known.
      summed: Whether it is a sum over the batch, and not a mean.
      by_example: Whether it treats each example alone, so that any number can be evaluated at once.
    """

    function: Callable[..., Any]
    guessing: float | None = None
    summed: bool = False
    by_example: bool = False


class Criterion(NamedTuple):
    """A loss that compares a model's outputs with targets, which are one-hot rows for classes."""

    per_example: Callable[[Array, Array], Array]  # (outputs, targets) -> one loss an example
    best_guess: Callable[[Array], Array]  # The mean target -> the best output that is constant.
    needs_classes: bool = False  # It cannot take regression targets.
    one_logit: bool = False  # Two classes share one output: the log-odds of the second.
    summed: bool = False  # Over the batch, where the others take the mean.

    def for_data(self, labels: np.ndarray | None, classes: int | None, batch_size: int) -> Loss:
        """The loss of a batch `(inputs, labels)`, given all the training labels or targets."""
        if labels is None:
            raise InputError("This data has no targets. Name a loss of your own in train.loss.")
        if self.needs_classes and classes is None:
            raise InputError("This data has no classes. Set train.loss=squared_error.")
        if self.one_logit and classes != 2:
            raise InputError(f"This data has {classes} classes. Set train.loss=cross_entropy.")

        def function(model: Any, batch: Any, mode: dict[str, Any]) -> tuple[Array, dict]:
            outputs, targets = model(batch[0], **mode), self._targets(batch[1], classes)
            if getattr(outputs, "shape", None) != targets.shape:
                raise InputError(
                    f"For {len(targets)} examples it must return one array of shape "
                    f"{targets.shape}, but returned {jax.tree.map(jnp.shape, outputs)}."
                )
            losses = self.per_example(outputs, targets)
            metrics = {"accuracy": self._correct(outputs, targets).mean()} if classes else {}
            return losses.sum() if self.summed else losses.mean(), metrics

        scale = batch_size if self.summed else 1
        return Loss(function, scale * self._guessing(labels, classes), self.summed, by_example=True)

    def _targets(self, labels: Any, classes: int | None) -> Array:
        if classes is None:
            return labels.astype(float)
        return jax.nn.one_hot(labels, classes)[:, -1 if self.one_logit else 0 :]

    def _correct(self, outputs: Array, targets: Array) -> Array:
        if self.one_logit:
            right = (outputs[:, 0] > 0) == (targets[:, 0] > 0)
        else:
            right = outputs.argmax(-1) == targets.argmax(-1)
        return right & ~jnp.isnan(outputs).any(-1)

    def _guessing(self, labels: np.ndarray, classes: int | None) -> float:
        labels, counts = np.unique(labels, return_counts=True) if classes else (labels, None)

        def losses(labels: Array) -> Array:
            targets = self._targets(labels, classes)
            guess = self.best_guess(jnp.average(targets, 0, counts))
            return self.per_example(jnp.broadcast_to(guess, targets.shape), targets)

        found = run_once(trace(losses, labels, derivatives=False), labels)
        return float(np.average(np.asarray(found, np.float64), 0, counts))


def cross_entropy(logits: Array, targets: Array) -> Array:
    """The negative log-probability of each example's class."""
    return optax.losses.safe_softmax_cross_entropy(logits, targets)


def binary_cross_entropy(logits: Array, targets: Array) -> Array:
    """The same, for two classes that share one logit."""
    return optax.losses.sigmoid_binary_cross_entropy(logits, targets)[:, 0]


def squared_error(outputs: Array, targets: Array) -> Array:
    """The squared distance between each example's outputs and its targets."""
    return jnp.square(outputs - targets).sum(-1)


LOSSES: dict[str, Criterion | Loss | Callable[..., Any]] = {
    "cross_entropy": Criterion(cross_entropy, jnp.log, needs_classes=True),
    "binary_cross_entropy": Criterion(
        binary_cross_entropy, lambda p: jnp.log(p / (1 - p)), needs_classes=True, one_logit=True
    ),
    "squared_error": Criterion(lambda y, t: squared_error(y, t) / 2, jnp.asarray),
    "summed_squared_error": Criterion(squared_error, jnp.asarray, summed=True),
}
