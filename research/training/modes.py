"""Checks that a user's model really trains in training mode, and is evaluated in the other.

A model may keep its mode where a launch does not know to set it.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import Array, PyTree, Scalar

from research.errors import InputError
from research.models.own import evaluating_default, mode_keywords, state_of
from research.objective import scalar_loss
from research.tracing.graph import graph_of

# `call(params, state, batch, key, training)` gives the model, after the loss's result for it.
Call = Callable[[PyTree, PyTree, PyTree, Array, bool], tuple[Any, Any]]


class _Conduct(NamedTuple):
    signs: list[str]  # What the model does that belongs to training.
    defaults: list[str]  # The `evaluating_default` of the model, and then of each of its parts.
    takes_mode: bool  # Whether the model's own call has an argument for the mode.


def check_training(name: str, call: Call, shapes: PyTree, is_told: bool) -> None:
    """Refuses a model that waits for an argument which never reaches it.

    Args:
      name: The model's name.
      call: Calls the loss with the model.
      shapes: Those of the parameters, the other state and a batch.
      is_told: Whether the loss takes the mode, and so can pass it on.
    """
    signs, defaults, takes_mode = _watch(call, shapes, training=True)
    if signs or not any(defaults) or (is_told and takes_mode):
        return
    fix = "Give the model's own call that argument, and pass it down."
    if takes_mode:
        fix = "Give your loss an argument `mode`, and call model(x, **mode)."
    raise InputError(
        f"The model {name!r} would train in evaluation mode, since nothing sets the argument "
        f"`{next(filter(None, defaults))}` of its call or of one of its parts. {fix}"
    )


def check_evaluation(name: str, call: Call, shapes: PyTree, is_own_loss: bool) -> None:
    """Refuses a model that is noisy in evaluation. With a VAE's loss, say, that may be meant."""
    if signs := _watch(call, shapes, training=False).signs:
        message = (
            f"In evaluation, the model {name!r} still {' and '.join(signs)}. Give its call an "
            "argument `train`, and use that for the mode."
        )
        if not is_own_loss:
            raise InputError(message)
        warnings.warn(f"{message} Until then, its test series are noisy.", stacklevel=2)


def _watch(call: Call, shapes: PyTree, training: bool) -> _Conduct:
    signs, parts = [], []

    def note(method: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        parts.append(context.module)
        return method(*arguments, **keywords)

    def loss(key: Array) -> Scalar:
        params, state, batch = jax.tree.map(jnp.zeros_like, shapes)
        with linen.intercept_methods(note):
            result, model = call(params, state, batch, key, training)
        parts.insert(0, model)
        if isinstance(model, nnx.Module):
            parts.extend(part for _, part in nnx.iter_modules(model))
        after = state_of(model, state)
        if any(path.endswith("mean") and after[path] is not state[path] for path in state):
            signs.append("normalizes by the batch's statistics")
        return scalar_loss(result)

    if graph_of(loss, jax.random.key(0)).result.learned:
        signs.append("draws random numbers, as dropout does")
    return _Conduct(
        signs, [evaluating_default(part) for part in parts], bool(mode_keywords(parts[0], True))
    )
