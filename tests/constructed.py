"""Runs that are made up in memory, so that their verdicts are known by hand."""

import math
from types import SimpleNamespace

import numpy as np
import xarray as xr

from research.config import RunConfig
from research.report import Run

STEPS, SIZES = np.arange(0, 100, 10), np.array([0.5, 1, 2, 4])


class MadeUp(Run):
    """`series` maps a name to its values at evenly spread steps, and `weights` likewise."""

    # These hide the properties that read a stored folder.
    status, code = "finished", property(lambda run: {"made up"})
    folder = SimpleNamespace(manifest={"segments": 1})

    def __init__(self, series, weights=None, *, depth=2, status="finished", data=(), **fields):
        self.config = RunConfig().set(**{"steps": 100, **fields})
        self.layers = [f"layer_{i + 1}" for i in range(depth)]
        self.status, self.saved = status, weights
        self.stored = {name: self._over_steps(values) for name, values in series.items()}
        facts = {"class_frequencies": [0.5, 0.5], "chance_loss": math.log(2), "name": "made up"}
        self.data = SimpleNamespace(**{**facts, "constant_inputs": [0], **dict(data)})

    def _over_steps(self, values):
        if isinstance(values, xr.DataArray):
            return values
        values = np.asarray(values)
        axes = {"step": np.linspace(0, self.config.train.steps, len(values)), "layer": self.layers}
        return xr.DataArray(values, dict(list(axes.items())[: values.ndim]))

    @property
    def series_names(self):
        return list(self.stored)

    def series(self, name):
        return self.stored[name]

    def final(self, name):
        return float(self.series(name)[-1])

    def weights(self, name):
        return self.saved[name]


class Quadratic(MadeUp):
    """A run on a quadratic of the given curvature, whose units drift at a steady pace."""

    def __init__(self, norm, rate=0.1, seed=0, *, depth=4, status="finished", **knobs):
        fields = {"norm": norm, "learning_rate": rate, "seed": seed}
        super().__init__({}, depth=depth, status=status, data={"chance_loss": 2.0}, **fields)
        self.stored = self.build(rate, **knobs)

    def build(
        self,
        rate,
        loss=1.0,
        accuracy=0.8,
        curvature=20.0,
        cosine=0.5,
        difference=1.0,
        pace=1.0,
        jump=0.1,
        growth=1.0,
        gap=0.0,
    ):
        step = xr.DataArray(np.ones(len(STEPS)), {"step": STEPS})
        size = step * xr.DataArray(rate * SIZES, {"size": SIZES})
        layer = step * xr.DataArray(np.ones(len(self.layers)), {"layer": self.layers})
        unit = layer * xr.DataArray([1, 1, np.nan], dims="unit")
        mean = unit * pace * step.step * (layer * growth ** np.arange(len(self.layers)))
        return {
            "train/loss": loss * step,
            "train/accuracy": accuracy * step,
            "test/accuracy": accuracy * step,
            "drift/cosine": cosine * layer,
            "drift/l2": difference * layer,
            "step_sweep/step_size": size,
            "step_sweep/gradient_norm": 3 * step,
            "step_sweep/loss": loss + 9 * (curvature * size**2 / 2 - size),
            "step_sweep/gradient_change": 3 * curvature * size,
            "step_sweep/beta": curvature * step,
            "activations/unit_mean": mean,
            "activations/next_unit_mean": mean + jump,
            "activations/unit_variance": unit,
            "activations/next_unit_variance": unit,
            "norm_gradient/predicted": unit,
            "norm_gradient/measured": unit * (1 + gap),
        }
