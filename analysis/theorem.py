"""The probe `norm_gradient`, which measures both sides of Theorem 4.1 of Santurkar et al. (2018).

It is also a template for a probe of your own. Write a function of the step, add it to `PROBES`,
and import the file from your config, as configs/batchnorm_dln.py does.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from research.errors import InputError
from research.measurements import BY_UNIT, PROBES, TRACKED_UNITS, Probe, tracked
from research.models.norms import EPSILON, NORMS, standard_moments
from research.probes.common import map_alike
from research.tracing.capture import capture


def norm_gradient(step: Any) -> dict[str, Array]:
    """The squared norm of the gradient at BatchNorm's input, as measured and as predicted.

    Let y be a unit's m inputs to BatchNorm, sigma their deviation, and yhat their standardized
    values. With d the gradient at y, and g that at BatchNorm's output, the theorem says that

        ||d||^2 = (gamma / sigma)^2 (||g||^2 - <1, g>^2 / m - <g, yhat>^2 / m).

    Args:
      step: A training step of a built-in net.

    Returns:
      Both sides, by layer and unit. They are NaN where there is no BatchNorm.
    """
    if step.config.model.name:
        raise InputError("norm_gradient needs a built-in model. Set probes.norm_gradient=0.")
    norm = NORMS[step.config.model.norm]
    is_batchnorm = norm.moments is standard_moments and not norm.per_example
    normalized = [name for name in step.layers if is_batchnorm and "scale" in step.params[name]]
    # Naming the kernel and the norm as two layers gives the output of each, and its gradient.
    parts = {f"{name} kernel": [f"{name}/kernel"] for name in normalized}
    parts |= {f"{name} norm": [f"{name}/scale", f"{name}/offset"] for name in normalized}
    calls = capture(step.loss, step.params, parts).by_layer()

    def arguments(name: str) -> list[Array]:
        if name not in normalized:
            return [jnp.full((1, TRACKED_UNITS), jnp.nan)] * 4
        (before,), (after,) = calls[f"{name} kernel"], calls[f"{name} norm"]
        arrays = before.output, before.gradient, after.gradient, step.params[name]["scale"][None]
        return [tracked(array) for array in arrays]

    return map_alike(both_sides, [arguments(name) for name in step.layers])


def both_sides(y: Array, d: Array, g: Array, gamma: Array) -> dict[str, Array]:
    """The theorem for one layer. Each argument has a column for each unit."""
    sigma = jnp.sqrt(y.var(0) + EPSILON)
    yhat = (y - y.mean(0)) / sigma
    left = jnp.square(g).sum(0) - (g.sum(0) ** 2 + (g * yhat).sum(0) ** 2) / len(y)
    predicted = (gamma[0] / sigma) ** 2 * left
    return {"measured": jnp.square(d).sum(0), "predicted": predicted}


PROBES["norm_gradient"] = Probe(norm_gradient, BY_UNIT)
