"""Losses by name. Targets are (example, output): one-hot rows for classes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from research.registry import Registry


class Criterion(NamedTuple):
    per_example: Callable[[Array, Array], Array]  # (outputs, targets) -> one loss an example
    best_guess: Callable[[Array], Array]  # The mean target -> the best output that is constant.
    needs_classes: bool = False
    one_logit: bool = False  # Two classes share one output: the log-odds of the second.
    summed: bool = False  # Over the batch, where the others take the mean.

    def total(self, losses: Array) -> Array:
        return losses.sum() if self.summed else losses.mean()

    def correct(self, outputs: Array, targets: Array) -> Array:
        if self.one_logit:
            right = (outputs[:, 0] > 0) == (targets[:, 0] > 0)
        else:
            right = outputs.argmax(-1) == targets.argmax(-1)
        return right & ~jnp.isnan(outputs).any(-1)


def cross_entropy(logits: Array, targets: Array) -> Array:
    return optax.losses.safe_softmax_cross_entropy(logits, targets)


def binary_cross_entropy(logits: Array, targets: Array) -> Array:
    return optax.losses.sigmoid_binary_cross_entropy(logits, targets)[:, 0]


def squared_error(outputs: Array, targets: Array) -> Array:
    return jnp.square(outputs - targets).sum(-1)


def log_odds(share: Array) -> Array:
    return jnp.log(share / (1 - share))


LOSSES = Registry(
    {
        "cross_entropy": Criterion(cross_entropy, jnp.log, needs_classes=True),
        "binary_cross_entropy": Criterion(
            binary_cross_entropy, log_odds, needs_classes=True, one_logit=True
        ),
        "squared_error": Criterion(lambda y, t: squared_error(y, t) / 2, jnp.asarray),
        "summed_squared_error": Criterion(squared_error, jnp.asarray, summed=True),
    }
)
