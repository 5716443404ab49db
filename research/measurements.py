"""The probes that a run can switch on, each a function of a training step.

A probe returns a dict of arrays, and each is stored as the series "name/key". It sees only the
step's loss, parameters and update, so it works on any model. analysis/theorem.py shows how to add
one of your own.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from research.errors import InputError, NoUpdate
from research.probes.common import map_alike
from research.probes.drift import gradient_drift
from research.probes.layer_activations import describe, histogram, non_linearities
from research.probes.layer_stats import layer_stats
from research.probes.sharpness import sharpness
from research.probes.step_sweep import step_sweep
from research.tracing.capture import capture
from research.tracing.layers import leaf_paths
from research.tracing.meshes import on_any_mesh

if TYPE_CHECKING:
    from research.training.step import Step

TRACKED_UNITS = 16  # So many units of each layer are followed one by one.


class Probe(NamedTuple):
    """A measurement that a run takes every so many steps.

    Attributes:
        measure: Takes a `Step`, and returns a dict of arrays. It is traced, as under `jax.jit`.
        dims: The names of a result's axes, found by the result's key or by its number of axes.
            Without them, a vector with one entry for each layer has the axis "layer", and any
            other array has axes of its own.
        remembers: Whether `measure` also returns "memory", shaped like the parameters, which it
            then finds in `step.memory` at its next call.
    """

    measure: Callable[["Step"], Mapping[str, Any]]
    dims: Mapping[int | str, tuple[str, ...]] = MappingProxyType({})
    remembers: bool = False

    def take(self, step: "Step") -> tuple[dict[str, Any], dict[str, tuple[str, ...] | None]]:
        """The results at a step, and the names of each one's axes, or None for axes of its own."""
        found, layers = dict(self.measure(step)), len(step.layers)
        shapes = {key: jnp.shape(value) for key, value in found.items() if key != "memory"}
        axes = {key: self.dims.get(key) or self.dims.get(len(shapes[key])) for key in shapes}
        for key, names in axes.items():
            sizes = dict(zip(names or (), shapes[key], strict=False))
            if names and (len(sizes) != len(shapes[key]) or sizes.get("layer", layers) != layers):
                raise InputError(
                    f"The probe's {key!r} has shape {shapes[key]}, which does not fit the axes "
                    f"{names} in a net of {layers} layers. Name its axes in the probe's dims."
                )
        if unsure := [key for key in shapes if shapes[key] == (layers,) and not axes[key]]:
            axes |= dict.fromkeys(self._by_layer(step, unsure), ("layer",))
        return found, axes

    def _by_layer(self, step: "Step", keys: list[str]) -> list[str]:
        """Those of these vectors whose length is no coincidence: it grows with one more layer."""

        def growing(**unchanged: Any) -> set[str] | None:
            def measure() -> dict[str, Any]:
                return dict(self.measure(dataclasses.replace(_with_spare_layer(step), **unchanged)))

            try:
                grown = jax.eval_shape(measure)
            except Exception:  # It depends on which layers there are.
                return None
            return {key for key in keys if jnp.shape(grown[key]) != (len(step.layers),)}

        found = growing()
        # One that follows the parameters has their sorted order, which may not be the calls'.
        places = [min(map(leaf_paths(step.params).index, paths)) for paths in step.layers.values()]
        is_sorted = places == sorted(places)
        misordered = set() if is_sorted else growing(layers=step.layers) or set()
        return [key for key in keys if (found is None or key in found) and key not in misordered]


def _with_spare_layer(step: "Step") -> "Step":
    """The step, with a copy of the last layer's parameters that the loss does not use."""
    last = list(step.params)[-1]

    def extended(tree: Any) -> Any:
        return tree and {**tree, "spare": tree[last]}

    def loss(params: Any, *batch: Any, **named: Any) -> Any:
        return step.loss({name: params[name] for name in step.params}, *batch, **named)

    return dataclasses.replace(
        step,
        params=extended(step.params),
        layers={**step.layers, "spare": leaf_paths({"spare": step.params[last]})},
        loss=loss,
        following=lambda: _with_spare_layer(step.following()),
        memory=extended(step.memory),
    )


def drift(step: "Step") -> dict[str, Array]:
    """How far each layer's gradient moves when the earlier layers take their update."""
    return gradient_drift(step.loss, step.params, step.new_params(), step.layers)._asdict()


def sweep_steps(step: "Step") -> dict[str, Array]:
    """The loss and the gradient along the gradient, at multiples of the learning rate."""
    sizes = step.learning_rate * jnp.array(step.config.probe_options.step_sizes)
    return {**step_sweep(step.loss, step.params, sizes)._asdict(), "step_size": sizes}


def layers(step: "Step") -> dict[str, Array]:
    """The norms of each layer's gradient, weights and update, and its distinct units."""
    return layer_stats(step.loss, step.params, step.new_params(), step.layers)._asdict()


def activations(step: "Step") -> dict[str, Array]:
    """Each non-linearity's input: the whole layer, its first unit, and a few units' moments.

    The moments are also taken at the next step, so that their movement can be measured. They
    are NaN at the last step of a recorded loop.
    """

    def at(step: "Step") -> list[Any]:
        return non_linearities(capture(step.loss, step.params, step.layers, backward=False))

    def of_layer(now: Any, later: Array) -> dict[str, Array]:
        stats = describe(*now)._asdict()
        stats["unit_histogram"], stats["unit_low"], stats["unit_high"] = histogram(now[0][:, 0])
        for prefix, x in (("unit", tracked(now[0])), ("next_unit", tracked(later))):
            stats[f"{prefix}_mean"], stats[f"{prefix}_variance"] = x.mean(0), x.var(0)
        return stats

    now = at(step)
    try:
        later = [x for x, *_ in at(step.following())]
    except NoUpdate:
        later = [x * jnp.nan for x, *_ in now]
    return on_any_mesh(functools.partial(map_alike, of_layer), list(zip(now, later, strict=True)))


def warm_sharpness(step: "Step") -> dict[str, Any]:
    """The Hessian's top eigenvalue, starting from the eigenvector of the last call."""
    found = sharpness(step.loss, step.params, start=step.memory)
    kept = {key: getattr(found, key) for key in ("value", "residual", "converged")}
    return {**kept, "memory": found.vector}


def tracked(x: Array) -> Array:
    """The first columns of a matrix, padded with NaN where it has fewer."""
    return jnp.pad(x, ((0, 0), (0, TRACKED_UNITS)), constant_values=jnp.nan)[:, :TRACKED_UNITS]


BY_LAYER: dict[int | str, tuple[str, ...]] = {1: ("layer",)}
BY_UNIT: dict[int | str, tuple[str, ...]] = {**BY_LAYER, 2: ("layer", "unit")}
_BINS = ("layer", "bin")

PROBES = {
    "drift": Probe(drift, BY_LAYER),
    "step_sweep": Probe(sweep_steps, {1: ("size",)}),
    "layer_stats": Probe(layers, BY_LAYER),
    "activations": Probe(activations, {**BY_UNIT, "histogram": _BINS, "unit_histogram": _BINS}),
    "sharpness": Probe(warm_sharpness, remembers=True),
}
