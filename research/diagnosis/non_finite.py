"""Where a NaN or an infinity starts."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from research.diagnosis.finding import Finding, finding
from research.diagnosis.passes import Pass
from research.diagnosis.readings import Reading
from research.tracing.layers import leaf_paths


def non_finite(readings: Sequence[Reading], done: Pass, batch: Any) -> Finding:
    """Looks in the weights, then forwards from the data to the loss, then backwards."""
    anatomy, (loss, gradients, _) = done.anatomy, done.captured
    names = list(anatomy.layers)

    def spoiled(arrays: Sequence[np.ndarray]) -> list[tuple[str, int]]:
        every = ((name, leaf) for name, leaves in anatomy.layers.items() for leaf in leaves)
        return [(name, leaf) for name, leaf in every if _count(arrays[leaf])]

    def found(layers: Iterable[str], evidence: str, remedy: str) -> Finding:
        return finding("non_finite", layers, evidence, remedy)

    if weights := spoiled(done.leaves):
        leaf = weights[0][1]
        return found(
            (name for name, _ in weights),
            f"{_describe(anatomy.paths[leaf], done.leaves[leaf])}.",
            "Check its initializer. If training did this, go back to an earlier checkpoint and "
            "lower the learning rate.",
        )
    outputs = [reading for reading in readings if _count(reading.output)]
    last = readings[-1].layer if readings else names[-1]
    for path, leaf in zip(leaf_paths(batch), jax.tree.leaves(batch), strict=True):
        # A lone -inf in an array is usually an attention mask.
        if _is_real(leaf) and (np.isnan(leaf).any() or (outputs and _count(leaf))):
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
    if _count(loss):
        return found(
            [last],
            f"The loss is {loss:.3g}, though every layer's output is finite.",
            "Look in the loss for a log of 0, an overflow, an infinite target or a label out of "
            "range. Work from logits, as optax's losses do.",
        )
    name, leaf = spoiled(gradients)[-1]
    return found(
        [name],
        f"{_describe(f'The gradient of {anatomy.paths[leaf]}', gradients[leaf])}, though the loss "
        "and all later layers' gradients are finite.",
        "Look at and just after this layer for a root or norm of 0, or a jnp.where whose other "
        "branch is not finite.",
    )


def _is_real(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _count(array: Any) -> int:
    return int(np.size(array) - np.isfinite(np.asarray(array)).sum())


def _describe(what: str, array: Any) -> str:
    return f"{what} has NaN or infinity in {_count(array):,} of {np.size(array):,} values"
