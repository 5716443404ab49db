"""Which panels a set of runs calls for, whatever their series and layers are named."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from research.report.grouping import axes_of, metrics, scalars
from research.store.runs import Run, Runs
from research.store.tracking import SUPPORTING

QUANTITIES = {
    "drift/l2": "l2 distance",
    "activations/dead": "share dead",
    "activations/saturated": "share saturated",
    "sharpness/value": "top eigenvalue",
}
HELD_OUT = ("val/", "valid/", "validation/", "eval/", "test/")
HISTOGRAM = "activations/histogram"


@dataclass(frozen=True)
class View:
    """One panel: a series along one of its axes, averaged over the others."""

    series: str  # The stored name.
    axes: tuple[str, ...]  # All of the series'. Another run may have others under the same name.
    axis: str  # The one along the panel.
    quantity: str  # The label of the y axis.

    @property
    def title(self) -> str:
        """What the panel averages over."""
        others = [f"{axis}s" for axis in self.axes if axis != self.axis]
        return f"mean over {' and '.join(others)}" if others else ""

    def applies_to(self, run: Run) -> bool:
        """Returns whether the run has this series, over these axes."""
        return self.series in run.series_names and axes_of(run, self.series) == self.axes

    def has_values(self, run: Run) -> bool:
        """Returns whether the run has this series, with any finite value in it."""
        return self.applies_to(run) and bool(np.isfinite(run.arrays(self.series)[1]).any())

    def mean(self, run: Run, keep: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the run's steps, and the mean of its finite values over all other axes."""
        steps, values = run.arrays(self.series)
        if not (others := tuple(i for i, axis in enumerate(self.axes) if axis not in keep)):
            return steps, values.astype(float)
        finite = np.isfinite(values := values.astype(float))
        with np.errstate(invalid="ignore"):
            return steps, values.sum(others, where=finite) / finite.sum(others)

    def __call__(self, run: Run) -> pd.Series:
        """Returns the run's curve. Layers are numbered from 1."""
        steps, mean = self.mean(run, keep=(self.axis,))
        numbers = np.arange(len(mean))
        known = {"step": steps, "layer": numbers + 1, "size": run.config.probe_options.step_sizes}
        return pd.Series(mean, pd.Index(known.get(self.axis, numbers), name=self.axis))


def headline_series(runs: Runs) -> list[str]:
    """Returns the series that best say how the runs ended: the loss, and one on held-out data."""
    names = scalars(runs)
    held_out = [name for name in names if name.startswith(HELD_OUT)]
    best = sorted(held_out, key=lambda name: name.endswith("/loss"))[:1]
    return ["train/loss", *best] if "train/loss" in names else best or names[:1]


def curve_name(series: str) -> str:
    """Returns an axis label, such as "training loss" for "train/loss"."""
    return series.replace("train/", "training ").replace("test/", "test ")


def views(runs: Runs) -> dict[str, list[View]]:
    """Returns the learning curves, and then the panels of each prefix, which may be empty."""
    stored = {(name, axes_of(run, name)): None for run in runs for name in run.series_names}
    curves = metrics(runs)
    groups = {"curves": [View(name, ("step",), "step", curve_name(name)) for name in curves]}
    for name, axes in sorted(stored, key=lambda found: -len(found[1])):
        if name in curves or name.startswith(SUPPORTING):
            continue
        if len(axes) > 2 and set(axes) != {"step", "layer", "unit"}:
            continue  # A histogram or a surface, which no curve can stand for.
        prefix, _, key = name.partition("/") if "/" in name else ("", "", name)
        quantity = QUANTITIES.get(name, key.replace("_", " "))
        groups.setdefault(prefix, []).extend(View(name, axes, axis, quantity) for axis in axes[:2])
    return {prefix: group for prefix, group in groups.items() if group}
