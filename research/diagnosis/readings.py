"""What one pass shows about each layer. All sums are in float64, where 1e-25 can be squared."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from research.diagnosis.passes import Leaves, Pass
from research.probes.layer_stats import FLAT_SLOPE
from research.tracing.capture import Signals, by_unit
from research.tracing.sites import Role

SAME = 1e-4  # The relative difference up to which two units are copies, apart from rounding.
MOST_COMPARED = 2048  # Rows.
WAKING_GAIN = 0.1
MOST_WAKINGS = 8


class Reading(NamedTuple):
    """Of one call of a layer."""

    role: Role
    output: np.ndarray  # (example and place, unit)
    gradient: np.ndarray  # The same shape.
    mean: float
    std: float
    arriving: float  # The norm of `gradient`.
    distinct: int  # Units whose outputs differ.
    dead: float = math.nan  # The share of units that are off on every example.
    always_on: float = math.nan  # The share that are above 0 on every example.
    saturated: float = math.nan  # The share of values at which the non-linearity is flat.

    @property
    def layer(self) -> str:
        return self.role.layer

    @property
    def units(self) -> int:
        return self.output.shape[1]


def read(done: Pass) -> list[Reading]:
    anatomy = done.anatomy
    axes = anatomy.output_axes, anatomy.activation_axes
    return list(map(_reading, anatomy.roles, done.captured.signals, *axes))


def _reading(
    role: Role, signals: Signals, axes: tuple[int, ...], activation_axes: tuple[int, ...]
) -> Reading:
    output, gradient = by_unit(signals.output, axes), by_unit(signals.gradient, axes)
    mean = float(output.mean(dtype=np.float64))
    std = float(np.sqrt(np.maximum(dot(output, output) / output.size - mean * mean, 0)))
    reading = Reading(role, output, gradient, mean, std, norm([gradient]), count_distinct(output))
    if signals.slope is None:
        return reading
    value, slope = (by_unit(x, activation_axes) for x in (signals.activated, signals.slope))
    flat = np.abs(slope) < FLAT_SLOPE
    # GELU and SiLU come up to 0 from below, where a sigmoid's foot is above it.
    off = flat & (value <= 0) & (value > -0.1)
    has_ceiling = (flat & (value > 0.5)).any()
    return reading._replace(
        dead=float(off.all(0).mean()),
        always_on=float((value > 0).all(0).mean()),
        saturated=float((flat if has_ceiling else flat & ~off).mean()),
    )


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """In float64, without a float64 copy of either array."""
    return float(np.einsum("i,i", np.ravel(a), np.ravel(b), dtype=np.float64, casting="unsafe"))


def norm(arrays: Iterable[np.ndarray]) -> float:
    return math.sqrt(sum(dot(array, array) for array in arrays))


def varies(columns: np.ndarray) -> bool:
    """Whether any unit depends on the example, by more than rounding."""
    high, low = (extreme(columns, axis=0).astype(np.float64) for extreme in (np.max, np.min))
    return bool((high - low > SAME * np.abs(high)).any())


def count_distinct(columns: np.ndarray) -> int:
    """How many columns differ, in their means or in three random sums of what is left."""
    random = np.random.default_rng(0)
    if len(columns) > MOST_COMPARED:
        columns = columns[random.choice(len(columns), MOST_COMPARED, replace=False)]
    columns = np.asarray(columns, np.float64)
    means, mixer = columns.mean(0), random.standard_normal((3, len(columns)))
    sums = mixer @ (columns - means) if varies(columns) else means[None]
    order = np.argsort(sums[0])
    sums, means = sums[:, order], means[order]
    size = np.abs(sums).max(0)[1:]
    same = np.abs(np.diff(sums)).max(0) <= SAME * size
    same &= np.abs(np.diff(means)) <= SAME * (size + np.abs(means[1:]))
    return len(means) - int(same.sum())


def without_gradient(done: Pass) -> set[int]:
    """The leaves that the data cannot move. A weight penalty's gradient does not count."""
    anatomy, (_, gradients, signals) = done.anatomy, done.captured
    reached: dict[int, bool] = {}
    for role, at_site in zip(anatomy.roles, signals, strict=True):
        arrives = bool(at_site.gradient.any())
        reached |= {leaf: arrives or reached.get(leaf, False) for leaf in role.weights.leaves}

    def stuck(leaf: int) -> bool:
        if leaf in anatomy.offsets and leaf in reached:
            return not reached[leaf]  # Before BatchNorm, or on attention's keys, its own sum is 0.
        unused = bool(anatomy.used) and leaf not in anatomy.used and gradients[leaf].ndim > 1
        return unused or not reached.get(leaf, True) or not gradients[leaf].any()

    found = {leaf for leaf, gradient in enumerate(gradients) if gradient.size and stuck(leaf)}
    for leaves in anatomy.layers.values():
        if not found.issuperset(leaves):  # A loss on derivatives has no use for the last bias.
            found -= {i for i in leaves if i not in anatomy.used and gradients[i].ndim <= 1}
    return found


def wake(first: Pass, at: Callable[[Leaves], Pass]) -> tuple[Pass, list[int]]:
    """The pass after all-zero weights have taken a small step, and the leaves that took one.

    A zero last layer or branch scale blocks the gradient for one step only, which is no fault.
    A step along the gradient lifts such a block, and keeps any symmetry.
    """
    done = first
    woken: list[int] = []
    for _ in range(MOST_WAKINGS):
        leaves, gradients = list(done.leaves), done.captured.gradients
        asleep = [
            leaf
            for leaf, gradient in enumerate(gradients)
            if leaf not in done.anatomy.offsets and not leaves[leaf].any() and gradient.any()
        ]
        if not asleep or not without_gradient(done):
            break
        for leaf in asleep:
            direction = gradients[leaf].astype(np.float64) / norm([gradients[leaf]])
            length = WAKING_GAIN * math.sqrt(direction.shape[-1] if direction.ndim else 1)
            leaves[leaf] = np.asarray(-length * direction).astype(leaves[leaf].dtype)
        if not is_finite(following := at(leaves)):
            break
        done, woken = following, woken + asleep
    return done, woken


def is_finite(done: Pass) -> bool:
    loss, gradients, _ = done.captured
    listed = [leaf for leaves in done.anatomy.layers.values() for leaf in leaves]
    arrays = (tree[leaf] for tree in (done.leaves, gradients) for leaf in listed)
    return all(np.isfinite(array).all() for array in (loss, *arrays))
