"""Where a NaN or an infinity starts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from research.diagnosis.finding import Finding, finding
from research.diagnosis.snapshot import Leaves, Snapshot
from research.diagnosis.sums import count_non_finite
from research.tracing.layers import leaf_paths


def non_finite(snapshot: Snapshot, batch: Any) -> Finding:
    """Looks in the weights, then forwards from the data to the loss, then backwards."""
    calls, layers, loss = snapshot.calls, snapshot.layout.layers, snapshot.loss
    found = functools.partial(finding, "non_finite")

    def spoiled(arrays: Leaves) -> list[tuple[str, int]]:
        return [
            (name, leaf)
            for name in layers
            for leaf in layers[name]
            if count_non_finite(arrays[leaf])
        ]

    if weights := spoiled(snapshot.leaves):
        leaf = weights[0][1]
        return found(
            (name for name, _ in weights),
            f"{_describe(snapshot.paths[leaf], snapshot.leaves[leaf])}.",
            "Check its initializer. If training did this, go back to an earlier checkpoint and "
            "lower the learning rate.",
        )
    outputs = [call for call in calls if count_non_finite(call.output)]
    last = calls[-1].layer if calls else list(layers)[-1]
    for path, leaf in zip(leaf_paths(batch), jax.tree.leaves(batch), strict=True):
        if _spoils(leaf, bool(outputs)):
            return found(
                [outputs[0].layer if outputs else last],
                f"{_describe(f'batch/{path}'.rstrip('/'), leaf)}, and the loss is {loss:.3g}.",
                "Clean the data: look for missing values, or a division by a deviation of 0.",
            )
    if outputs:
        return found(
            [outputs[0].layer],
            f"{_describe('Its output', outputs[0].output)}, though all weights and all earlier "
            "outputs are finite.",
            "Look in and just before it for an overflow, a division by 0, a log or root of a "
            "negative number, or an index out of range.",
        )
    if count_non_finite(loss):
        return found(
            [last],
            f"The loss is {loss:.3g}, though every layer's output is finite.",
            "Look in the loss for a log of 0, an overflow, an infinite target or a label out of "
            "range. Work from logits, as optax's losses do.",
        )
    name, leaf = spoiled(snapshot.gradients)[-1]
    what = _describe(f"The gradient of {snapshot.paths[leaf]}", snapshot.gradients[leaf])
    return found(
        [name],
        f"{what}, though the loss and all later layers' gradients are finite.",
        "Look at and just after this layer for a root or norm of 0, or a jnp.where whose other "
        "branch is not finite.",
    )


def _spoils(data: Any, any_output: bool) -> bool:
    """Whether this leaf of the batch is to blame, given whether any output is not finite."""
    if not (hasattr(data, "dtype") and jnp.issubdtype(data.dtype, jnp.floating)):
        return False
    is_mask = ((data == 0) | (data == -np.inf)).all()  # As attention adds to its logits.
    return bool((data != data).any() or (any_output and count_non_finite(data) and not is_mask))


def _describe(what: str, array: Any) -> str:
    return f"{what} has NaN or infinity in {count_non_finite(array):,} of {np.size(array):,} values"
