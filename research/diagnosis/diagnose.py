"""`diagnose`: from a model, a loss and a batch to findings."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from research.diagnosis import gradient_rules, unit_rules
from research.diagnosis.finding import Finding, listing
from research.diagnosis.non_finite import non_finite
from research.diagnosis.result import Diagnosis, rows
from research.diagnosis.snapshot import Snapshot, as_written, first_snapshot
from research.diagnosis.stepping import updates_of
from research.diagnosis.sums import count_non_finite
from research.diagnosis.trial import step_too_large, wake
from research.errors import InputError
from research.objective import Objective, pure
from research.probes.chunks import is_traced
from research.tracing.graph import from_jaxpr, nodes_within
from research.tracing.layers import Layers

UNSEEN = (
    "No output was found for {}, so only the weights and their gradients were checked there. "
    "This happens to weights that are joined to others before use, and inside long scans, "
    "lax.cond, shard_map and custom derivatives."
)


def diagnose(
    model: Any,
    loss_fn: Callable[..., Any],
    batch: Any = None,
    learning_rate: float | None = None,
    *,
    optimizer: Any = None,
    layers: Layers | None = None,
) -> Diagnosis:
    """Looks for the reasons why a network does not train, and leaves it as it was.

    >>> loss = lambda w, x: ((jax.nn.sigmoid(x @ w["hidden"]) @ w["head"] - x) ** 2).mean()
    >>> zeros = {"hidden": np.zeros((2, 8)), "head": np.zeros((8, 2))}
    >>> [found[:2] for found in diagnose(zeros, loss, np.eye(2)).findings]
    [('symmetric_units', 'hidden')]

    Args:
      model: An NNX module, a bound Linen module, or a pytree of arrays.
      loss_fn: `loss_fn(model, batch)`, or `loss_fn(model)` with no batch. A second call compiles
        nothing if the loss computes the same on the same shapes.
      batch: Any pytree, best with 16 examples or more.
      learning_rate: Also try a few steps of plain gradient descent at this rate.
      optimizer: Or try them with this optax optimizer, from a fresh state. It is called as your
        own step would call it, so it may have a mask, accumulate gradients or read the loss.
      layers: The layers to report on, as for the probes.

    Returns:
      The findings, and a table of statistics by layer.
    """
    if not callable(loss_fn) or isinstance(loss_fn, nnx.Module | linen.Module):
        raise InputError(
            f"loss_fn must be a function, not {type(loss_fn).__name__}. "
            "The order is diagnose(model, loss_fn, batch)."
        )
    stepper = _optimizer(learning_rate, optimizer)
    objective = pure(loss_fn, model, batch)
    _check(objective, layers)
    with np.errstate(all="ignore"):  # Overflows are what is being looked for.
        first = first_snapshot(objective, layers, often=stepper is not None)
        if _may_overflow_elsewhere(first, objective):
            written = as_written(pure(loss_fn, model, batch, lift=False), layers)
            first = first if first.is_finite() and written.is_finite() else written
        notes = _unseen(first)
        if not first.is_finite():
            return Diagnosis([non_finite(first, batch)], notes, first.loss, rows(first))
        awake, woken = wake(first)
        findings = _findings(first, awake)
        if woken:
            notes.append(
                "Gradients were judged after a small step of the all-zero "
                f"{listing(first.paths[leaf] for leaf in woken)}. "
                "The table shows the model before that step."
            )
        if stepper is not None:
            update = updates_of(stepper, model, objective, first)
            findings.append(step_too_large(first, update, learning_rate and stepper))
        return Diagnosis(list(filter(None, findings)), notes, first.loss, rows(first))


def _may_overflow_elsewhere(first: Snapshot, objective: Objective) -> bool:
    """Whether the user's own arithmetic must be run to find the first NaN or infinity.

    A fast convolution may overflow a little sooner, and spread an infinity to other positions.
    And float16 overflows at 65,504, where the float32 that it is lifted to does not.
    """
    if not first.is_finite():
        return not any(map(count_non_finite, first.leaves))
    nodes = nodes_within(from_jaxpr(objective.loss.code.jaxpr).nodes)
    return any(value.dtype == np.float16 for node, _ in nodes for value in node.outputs)


def _findings(first: Snapshot, awake: Snapshot) -> list[Finding | None]:
    """Units are judged as they are, and gradients after all-zero weights have taken a step."""
    symmetric = unit_rules.symmetric_units(first, awake)
    dead, saturated = unit_rules.dead_units(first.calls), unit_rules.saturated_units(first.calls)
    # In a net of zeros, the sizes of the gradients are those of the waking steps.
    all_zeros = symmetric is not None and awake is not first
    stuck = [name for found in (dead, saturated) if found for name in found.layers]
    vanishing = None if all_zeros else gradient_rules.vanishing_gradient(awake, stuck)
    absent = gradient_rules.no_gradient(awake, [*stuck, *(vanishing.layers if vanishing else ())])
    return [symmetric, dead, saturated, gradient_rules.exploding_gradient(awake), vanishing, absent]


def _unseen(snapshot: Snapshot) -> list[str]:
    """A note on the layers that are used, but whose outputs were not found."""
    used, seen = snapshot.layout.used, {call.layer for call in snapshot.calls}
    unseen = [
        name
        for name, leaves in snapshot.layout.layers.items()
        if name not in seen and not (used and used.isdisjoint(leaves))
    ]
    return [UNSEEN.format(listing(unseen))] if unseen else []


def _optimizer(learning_rate: Any, optimizer: Any) -> Any:
    """The optimizer, the rate of plain gradient descent as a float, or None."""
    if learning_rate is not None and optimizer is not None:
        raise InputError("Pass learning_rate or optimizer, not both: an optimizer has its rate.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            f"optimizer must be an optax optimizer, not {type(optimizer).__name__}. "
            "Pass one such as optax.adam(1e-3), or the .tx of an nnx.Optimizer or a TrainState."
        )
    if learning_rate is None:
        return optimizer
    is_number = hasattr(learning_rate, "__float__") and np.ndim(learning_rate) == 0
    if not (is_number and 0 < learning_rate < np.inf):
        shown = "a function" if callable(learning_rate) else f"{learning_rate!r:.40}"
        raise InputError(
            f"learning_rate must be a positive number, not {shown}. "
            "For a schedule or another optimizer, pass optimizer=."
        )
    return float(learning_rate)


def _check(objective: Objective, layers: Layers | None) -> None:
    if any(map(is_traced, jax.tree.leaves(objective[1:]))):
        raise InputError("diagnose reads values and writes words. Call it outside jax.jit.")
    sizes = [np.size(leaf) for leaf in objective.batch.examples if getattr(leaf, "ndim", 0)]
    if sizes and not any(sizes):
        raise InputError("The batch is empty. Pass one with examples, best 16 or more.")
    if layers is not None and (isinstance(layers, str) or not layers):
        raise InputError(f'layers must list paths, as ["stem", "head"] does, not be {layers!r}.')
