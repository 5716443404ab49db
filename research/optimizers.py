"""Optimizers and learning-rate schedules by name, from optax."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from research.config import OptimizerConfig

# Each gives the direction of the update; the rate and the weight decay are common to all.
OPTIMIZERS: dict[str, Callable[[OptimizerConfig], optax.GradientTransformation]] = {
    "sgd": lambda config: optax.identity(),
    "momentum": lambda config: optax.trace(config.momentum),
    "adam": lambda config: optax.scale_by_adam(b1=config.momentum),
    "adamw": lambda config: optax.scale_by_adam(b1=config.momentum),
}
DECOUPLED_DECAY = {"adamw"}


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


def make_optimizer(config: OptimizerConfig, rate: Array | float) -> optax.GradientTransformation:
    """`rate` may be traced, so that runs at different rates share a program."""
    direction = [OPTIMIZERS[config.name](config)]
    if config.weight_decay:
        decay = optax.add_decayed_weights(config.weight_decay, mask=_kernels)
        direction.insert(1 if config.name in DECOUPLED_DECAY else 0, decay)
    clipping = [optax.clip_by_global_norm(config.clip_norm)] if config.clip_norm else []
    return optax.chain(*clipping, *direction, optax.scale_by_learning_rate(rate))


def _kernels(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
