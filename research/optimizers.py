"""Optimizers and learning-rate schedules by name, from optax."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from research.config import OptimizerConfig
from research.errors import InputError

Direction = Callable[[OptimizerConfig], optax.GradientTransformation]


class Optimizer(NamedTuple):
    """An entry of `OPTIMIZERS`. The learning rate and the weight decay are common to all.

    Attributes:
      direction: Gives the optax transformation that turns a gradient into the update's direction.
      decoupled: Whether weight decay is added to that direction, as in AdamW. Otherwise it is
        added to the gradient, as an L2 penalty is.
    """

    direction: Direction
    decoupled: bool = False

    def __call__(self, config: OptimizerConfig) -> optax.GradientTransformation:
        """The direction for a config, as an entry that is a plain function gives it."""
        return self.direction(config)


def adam(config: OptimizerConfig) -> optax.GradientTransformation:
    """The gradient's running mean over the root of its running square (Kingma and Ba, 2015)."""
    return optax.scale_by_adam(config.momentum, config.b2, config.eps)


OPTIMIZERS: dict[str, Optimizer | Direction] = {
    "sgd": Optimizer(lambda config: optax.identity()),
    "momentum": Optimizer(lambda config: optax.trace(config.momentum)),
    "adam": Optimizer(adam),
    "adamw": Optimizer(adam, decoupled=True),
}


def step_drops(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Divides by 10 at each share of the run in `config.drops`."""
    boundaries = [round(share * steps) for share in config.drops]
    return optax.piecewise_constant_schedule(1, {b: 0.1 ** boundaries.count(b) for b in boundaries})


# Each gives the multiple of the learning rate to use at a step.
SCHEDULES: dict[str, Callable[[OptimizerConfig, int], optax.Schedule]] = {
    "constant": lambda config, steps: optax.constant_schedule(1.0),
    "cosine": lambda config, steps: optax.cosine_decay_schedule(1, steps),
    "linear": lambda config, steps: optax.linear_schedule(1, 0, steps),
    "step": step_drops,
}


def rate_multiple(config: OptimizerConfig, steps: int, step: int | Array) -> Array:
    """The schedule, times a linear ramp over the warm-up steps."""
    ramp = jnp.minimum(1, (step + 1) / config.warmup_steps) if config.warmup_steps else 1
    return jnp.asarray(ramp * SCHEDULES[config.schedule](config, steps)(step))


def make_optimizer(
    config: OptimizerConfig, rate: Array | float, kernels: Callable[[PyTree], PyTree]
) -> optax.GradientTransformation:
    """The whole update.

    Args:
      config: Names the optimizer, and holds its settings.
      rate: It may be traced, so that runs at different rates share a program.
      kernels: Given the parameters, it says which of them weight decay acts on.
    """
    entry = OPTIMIZERS[config.name]
    direction = [entry(config)]
    if config.weight_decay:
        if not isinstance(entry, Optimizer):
            raise InputError(
                f"The optimizer {config.name!r} does not say how it takes weight decay. Register "
                "Optimizer(function, decoupled=True) for AdamW's kind, or decoupled=False for L2."
            )
        direction.insert(entry.decoupled, optax.add_decayed_weights(config.weight_decay, kernels))
    clipping = [optax.clip_by_global_norm(config.clip_norm)] if config.clip_norm else []
    return optax.chain(*clipping, *direction, optax.scale_by_learning_rate(rate))
