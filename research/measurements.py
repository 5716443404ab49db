"""The probes that a run can switch on, each a function of a training step.

A probe returns a dict of arrays, and each is stored as the series "name/key".
"""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from research.models.activations import ACTIVATIONS
from research.models.norms import EPSILON, NORMS, standard_moments
from research.probes.common import map_alike
from research.probes.drift import gradient_drift
from research.probes.layer_stats import activation_stats, histogram, layer_stats
from research.probes.sharpness import sharpness
from research.probes.step_sweep import step_sweep
from research.registry import Registry
from research.tracing.capture import layer_activations

if TYPE_CHECKING:
    from research.training.step import Step

TRACKED_UNITS = 16


class Probe(NamedTuple):
    measure: Callable[["Step"], Mapping[str, Any]]
    # The names of a result's axes by its number of axes, or by its key where that is not enough.
    dims: Mapping[int | str, tuple[str, ...]] = MappingProxyType({1: ("layer",)})
    # It also returns "memory", shaped like the parameters, and finds it in `step.memory` next time.
    remembers: bool = False

    def axes(self, key: str, count: int) -> tuple[str, ...] | None:
        return self.dims.get(key) or self.dims.get(count)


def drift(step: "Step") -> dict[str, Array]:
    return gradient_drift(step.loss, step.params, step.new_params(), step.layers)._asdict()


def sweep_steps(step: "Step") -> dict[str, Array]:
    sizes = step.learning_rate * jnp.array(step.config.probe_options.step_sizes)
    return {**step_sweep(step.loss, step.params, sizes)._asdict(), "step_size": sizes}


def layers(step: "Step") -> dict[str, Array]:
    return layer_stats(step.loss, step.params, step.new_params(), step.layers)._asdict()


def activations(step: "Step") -> dict[str, Array]:
    """Each non-linearity's input: the whole layer, its first unit, and a few units' moments.

    The moments are also taken at the next step, so that their movement can be measured. Of the
    user's own model, only whole layers are measured.
    """
    if step.config.model.name:
        return layer_activations(step.loss, step.params, step.layers)._asdict()
    now, following = (s.values_at("preactivation") for s in (step, step.following()))

    def of_layer(activation: Partial, x: Array, next_x: Array) -> dict[str, Array]:
        stats = activation_stats(x, activation)._asdict()
        stats["unit_histogram"], stats["unit_low"], stats["unit_high"] = histogram(x[..., 0])
        for prefix, units in (("unit", _by_unit(x)), ("next_unit", _by_unit(next_x))):
            stats[f"{prefix}_mean"] = _padded(units.mean(0))
            stats[f"{prefix}_variance"] = _padded(units.var(0))
        return stats

    @functools.cache  # One object for each kind, so that like layers are seen to be alike.
    def function(name: str, pieces: int) -> Partial:
        return Partial(lambda x: ACTIVATIONS[name](x, pieces))

    calls = [
        (function(spec.activation, spec.pieces), now[name], following[name])
        for name, spec in step.task.specs.items()
    ]
    return map_alike(of_layer, calls)


def norm_gradient(step: "Step") -> dict[str, Array]:
    """Both sides of Theorem 4.1 of Santurkar et al., by unit; NaN where there is no BatchNorm.

    With g the gradient at BatchNorm's output and d that at its input, over m values,
    ||d||^2 = (gamma / sigma)^2 (||g||^2 - <1, g>^2 / m - <g, yhat>^2 / m).
    """
    inputs = step.values_at("affine")

    def nudged_loss(nudges: Mapping[str, Mapping[str, Array]]) -> Array:
        def nudge(layer: str, point: str, value: Array) -> Array:
            return value + nudges[point][layer] if point in nudges else value

        return step.forward(step.params, nudge)[0]

    zeros = jax.tree.map(jnp.zeros_like, inputs)
    gradients = jax.grad(nudged_loss)({"affine": zeros, "normalized": zeros})

    def both_sides(y: Array, d: Array, g: Array, gamma: Array) -> dict[str, Array]:
        y, d, g = map(_by_unit, (y, d, g))
        sigma = jnp.sqrt(y.var(0) + EPSILON)
        yhat = (y - y.mean(0)) / sigma
        left = jnp.square(g).sum(0) - (g.sum(0) ** 2 + (g * yhat).sum(0) ** 2) / len(y)
        gamma = gamma[:TRACKED_UNITS]
        measured = jnp.where(jnp.isnan(gamma), jnp.nan, jnp.square(d).sum(0))
        return {"measured": _padded(measured), "predicted": _padded((gamma / sigma) ** 2 * left)}

    def gamma(name: str) -> Array:
        norm = NORMS[step.task.specs[name].norm]
        if norm.moments is standard_moments and not norm.per_example:
            return step.params[name]["scale"]
        return jnp.full(inputs[name].shape[-1], jnp.nan)

    found = inputs, gradients["affine"], gradients["normalized"]
    return map_alike(both_sides, [(*(f[name] for f in found), gamma(name)) for name in step.layers])


def warm_sharpness(step: "Step") -> dict[str, Any]:
    found = sharpness(step.loss, step.params, start=step.memory)
    kept = {key: getattr(found, key) for key in ("value", "residual", "converged")}
    return {**kept, "memory": found.vector}


def _by_unit(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])[:, :TRACKED_UNITS]


def _padded(values: Array) -> Array:
    return jnp.pad(values, (0, TRACKED_UNITS - len(values)), constant_values=jnp.nan)


_BY_UNIT: dict[int | str, tuple[str, ...]] = {1: ("layer",), 2: ("layer", "unit")}
_BINS = ("layer", "bin")

PROBES = Registry(
    {
        "drift": Probe(drift),
        "step_sweep": Probe(sweep_steps, {1: ("size",)}),
        "layer_stats": Probe(layers),
        "activations": Probe(
            activations, {**_BY_UNIT, "histogram": _BINS, "unit_histogram": _BINS}
        ),
        "norm_gradient": Probe(norm_gradient, _BY_UNIT),
        "sharpness": Probe(warm_sharpness, remembers=True),
    }
)
