"""A net at one set of weights: the one compiled pass of a diagnosis, and what it shows."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from research.cpu import without_rewrites
from research.diagnosis.sums import (
    count_non_finite,
    is_nonzero,
    is_spread,
    mean_and_std,
    norm,
    readable,
    reduced,
)
from research.objective import Objective
from research.probes.units import count_distinct_units, dead_and_saturated
from research.tracing.capture import Capture, LayerCall, capture_groups
from research.tracing.layers import Layers, leaf_paths, named_groups

Leaves = Sequence[Any]

LEVEL = "xla_backend_optimization_level"
WORTH_OPTIMIZING = 40_000_000  # A pass that gives more numbers is optimized if it is run often.


class CallStats:
    """The statistics of one call of a layer.

    Attributes:
        layer: The layer's name.
        role: Where the call stands in the net.
        kernel: Each unit's incoming weights, or None if the layer only scales or shifts.
        output: The output, with a row for each example and position and a column for each unit.
        gradient: The gradient of the loss with respect to `output`.
        arriving: The norm of `gradient`.
        mean: The mean of `output`.
        std: Its standard deviation.
        units: How many units there are.
        distinct: How many of them differ in their incoming weights.
        dead: The share of units that are off on every example. This and the next two are NaN
            if the layer feeds no non-linearity.
        saturated: The share of values at which the non-linearity is flat.
        always_on: The share of units that are above 0 on every example.
    """

    def __init__(self, call: LayerCall) -> None:
        self.role, self.kernel, self.output, _, activated, slope, self.gradient = call
        self.layer, self.units = self.role.layer, self.output.shape[1]
        self.arriving, (self.mean, self.std) = norm([self.gradient]), mean_and_std(self.output)
        self.distinct = self.units
        if self.kernel is not None:
            self.distinct = int(reduced(count_distinct_units, self.kernel))
        shares = [math.nan] * 3 if slope is None else reduced(_shares, activated, slope)
        self.dead, self.saturated, self.always_on = map(float, shares)


def _shares(activated: Any, slope: Any) -> tuple[Any, ...]:
    return *dead_and_saturated(activated, slope), (activated > 0).all(0).mean()


class Snapshot:
    """One forward and one backward pass. Parameters are given by their index among the leaves.

    Attributes:
        leaves: The parameters.
        structure: The tree that they form.
        paths: Their names.
        gradients: Their gradients.
        loss: The value of the loss.
        layout: Which parameters form each layer, and how they meet the data.
    """

    def __init__(self, program: Callable[[PyTree], Capture], params: PyTree) -> None:
        loss, self.gradients, self._calls, self.layout = jax.tree.map(readable, program(params))
        self.leaves, self.structure = jax.tree.flatten(jax.tree.map(readable, params))
        self._program, self.paths, self.loss = program, leaf_paths(params), float(loss)

    def at(self, leaves: Leaves) -> "Snapshot":
        """The same net and batch, with other parameters."""
        pairs = zip(leaves, self.leaves, strict=True)
        placed = [
            jax.device_put(new, old.sharding) if is_spread(old) else new for new, old in pairs
        ]
        return Snapshot(self._program, jax.tree.unflatten(self.structure, placed))

    @functools.cached_property
    def calls(self) -> list[CallStats]:
        """The statistics of every call of a layer, in the order of the calls."""
        return list(map(CallStats, self._calls))

    def is_finite(self) -> bool:
        """Whether the loss, and every layer's parameters and gradients, are finite."""
        listed = [leaf for leaves in self.layout.layers.values() for leaf in leaves]
        arrays = (tree[leaf] for tree in (self.leaves, self.gradients) for leaf in listed)
        return not any(map(count_non_finite, (self.loss, *arrays)))

    def without_gradient(self) -> set[int]:
        """The parameters that the data cannot move. A weight penalty's gradient does not count."""
        layout, gradients = self.layout, self.gradients
        seen = {leaf for call in self._calls for leaf in call.role.weights.leaves}
        fed = [call for call in self._calls if is_nonzero(call.gradient)]
        reached = {leaf for call in fed for leaf in call.role.weights.leaves}

        def is_stuck(leaf: int) -> bool:
            # Before BatchNorm, or on attention's keys, a healthy offset's own gradient is 0.
            if leaf in seen and (leaf in layout.offsets or leaf not in reached):
                return leaf not in reached
            unused = bool(layout.used) and leaf not in layout.used and gradients[leaf].ndim > 1
            return unused or not is_nonzero(gradients[leaf])

        found = {i for i, gradient in enumerate(gradients) if gradient.size and is_stuck(i)}
        for leaves in layout.layers.values():
            if not found.issuperset(leaves):  # A loss on derivatives has no use for the last bias.
                found -= {i for i in leaves if i not in layout.used and gradients[i].ndim <= 1}
        return found


def first_snapshot(objective: Objective, layers: Layers | None, often: bool) -> Snapshot:
    """The net as it was given. `often` says that many more snapshots will be taken."""
    loss, params, batch = objective
    groups, options = named_groups(params, layers), dict(quick_options())
    results = jax.tree.leaves(_capture.eval_shape(loss, groups, params, batch))
    if often and sum(array.size for array in results) > WORTH_OPTIMIZING:
        options.pop(LEVEL, None)
    program = jax.jit(_capture, static_argnums=(0, 1), compiler_options=options)
    return Snapshot(lambda params: program(loss, groups, params, batch), params)


def as_written(objective: Objective, layers: Layers | None) -> Snapshot:
    """The same with no speed rewrite, for an objective whose 16-bit arithmetic is not lifted."""
    with without_rewrites():
        return first_snapshot(objective, layers, often=False)


@jax.jit(static_argnums=(0, 1))
def _capture(loss: Any, groups: Any, params: Any, batch: Any) -> Capture:
    captured = capture_groups(loss, params, batch, groups=groups)
    return captured._replace(calls=[call._replace(preactivation=None) for call in captured.calls])


@functools.cache
def quick_options() -> dict[str, Any]:
    """Compiler options for a program that runs too seldom to repay being optimized."""
    options: Any = {LEVEL: 0, "xla_llvm_disable_expensive_passes": True}
    older_emitters: Any = {"xla_cpu_use_fusion_emitters": False}
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Not every version of XLA has them.
        jax.jit(lambda: None).lower().compile(older_emitters)
        options |= older_emitters
    return options if jax.default_backend() == "cpu" else {}
