"""The single panels that the BatchNorm figures are laid out from."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from research.report.grouping import NOT_CONVERGED, failures, with_outcome
from research.report.parts import Measure, bands, ridge
from research.report.points import record
from research.report.style import colours, log_scale, note, page
from research.store.runs import Run, Runs

from . import measures
from .arms import NAMES, first_seed

Arms = Mapping[str, Runs]  # By norm.
COLOUR = colours(NAMES)


def beside_ridges(
    arms: Arms, layers: list[str], widths: list[float], height: float
) -> tuple[Figure, list[Axes]]:
    """Empty full-height panels of these widths, left of ridge plots that are 1 wide."""
    figure = page(height)
    ratios = widths + [1] * len(arms)
    grid = figure.add_gridspec(len(layers), len(ratios), width_ratios=ratios)
    empty = [figure.add_subplot(grid[:, column]) for column in range(len(widths))]
    cells = itertools.product(range(len(layers)), range(len(widths), len(ratios)))
    axes = np.array([figure.add_subplot(grid[cell]) for cell in cells])
    ridges(axes.reshape(len(layers), len(arms)), arms, layers)
    return figure, empty


def layer_title(layer: str) -> str:
    """A layer's name as a panel shows it."""
    return layer.replace("_", " ")


def curves(ax: Axes, arms: Arms, measure: Measure, *, rate: bool = False, **style: Any) -> None:
    """A seed band for each norm. One legend may serve several rates, so a failure names its own."""
    # An arm that blew up goes last, so that the others set the panel's limits.
    for norm in sorted(arms, key=lambda norm: all(run.status == "diverged" for run in arms[norm])):
        seeds, name = arms[norm], NAMES[norm]
        if rate or failures(seeds):
            name += f", rate {seeds[0].config.optimizer.learning_rate:g}"
        bands(ax, {name: seeds}, measure, colour={name: COLOUR[norm]}, **{"linewidth": 1, **style})


def training(ax: Axes, arms: Arms, **style: Any) -> None:
    """Training accuracy, or the loss where the task has no classes."""
    ax.set_xlabel("step")
    if next(iter(arms.values()))[0].data.class_frequencies is None:
        curves(ax, arms, "train/loss", **style)
        ax.set_ylabel("training loss")
        log_scale(ax)
    else:
        curves(ax, arms, _smoothed_accuracy, **style)
        ax.set(ylabel="training accuracy (%)", ylim=(0, 102))


def _smoothed_accuracy(run: Run) -> xr.DataArray:
    accuracy = 100 * run.series("train/accuracy")
    window = max(5, len(accuracy) // 100)
    return accuracy.copy(data=accuracy.to_series().rolling(window, min_periods=1).mean())


def testing(ax: Axes, arms: Arms, **style: Any) -> None:
    """Test accuracy against step."""
    curves(ax, arms, lambda run: 100 * run.series("test/accuracy"), **style)
    ax.set(xlabel="step", ylabel="test accuracy (%)", ylim=(0, 102))


def drift(difference: Axes, cosine: Axes, arms: Arms, layer: str) -> None:
    """One layer's L2 difference on the first panel, and its cosine on the second."""

    def at_layer(name: str) -> measures.Curve:
        return lambda run: run.series(f"drift/{name}").sel(layer=layer)

    curves(difference, arms, at_layer("l2"))
    log_scale(difference)
    curves(cosine, arms, at_layer("cosine"))
    cosine.set_yticks((-1, 0, 1))
    cosine.set_ylim(min(cosine.dataLim.y0, 0) - 0.1, 1.1)
    sound = [run for seeds in arms.values() for run in seeds if run.status != "diverged"]
    if undefined := sum(int(at_layer("cosine")(run).isnull().sum()) for run in sound):
        note(cosine, f"{undefined} NaN: zero gradient", y=0.25)


def sweep_range(ax: Axes, arms: Arms, name: str, label: str) -> None:
    """The range of a quantity over the sweep's sizes, in each arm's first seed."""
    overflows = 0
    for norm, seeds in arms.items():
        run = first_seed(seeds)
        values = measures.swept(run, name)
        finite = values.where(np.isfinite(values))
        overflows += int(finite.isnull().any("size").sum())
        steps, low, high = values["step"], finite.min("size"), finite.max("size")
        # Many fills blend to grey, so the more there are, the more their outlines must tell.
        fill = to_rgba(COLOUR[norm], 1.2 / max(len(arms), 2) ** 2)
        drawn = ax.fill_between(steps, low, high, fc=fill, ec=COLOUR[norm], linewidth=0.7)
        series = with_outcome(NAMES[norm], Runs([run]))
        record(drawn, series=series, x=steps.values, low=low.values, high=high.values)
    ax.set(xlabel="step", ylabel=label)
    log_scale(ax)
    if overflows:
        note(ax, f"probes that overflow: {overflows}")


def beta(ax: Axes, arms: Arms, curve: measures.Curve = measures.beta) -> None:
    """Effective β against step."""
    curves(ax, arms, curve)
    ax.set(xlabel="step", ylabel="effective β")
    log_scale(ax)


def moment(ax: Axes, arms: Arms, layer: str, name: str, *, since_start: bool) -> None:
    """The change in the first unit's mean or variance: signed since step 0, else its size."""

    def change(run: Run) -> xr.DataArray:
        unit = measures.moment_change(run, name, since_start=since_start).sel(layer=layer)[:, 0]
        return unit if since_start else abs(unit)

    curves(ax, arms, change)


def ridges(grid: np.ndarray, arms: Arms, layers: list[str], *, layers_across: bool = False) -> None:
    """One unit's histogram through time, in each arm's first seed. Layers go down by default."""
    same_steps = len({first_seed(seeds).step for seeds in arms.values()}) == 1
    for norm, strip in zip(arms, grid if layers_across else grid.T, strict=True):
        run = first_seed(arms[norm])
        net = NAMES[norm] + ("" if run.converged else f"\n({NOT_CONVERGED})")
        stored = [run.series(f"activations/unit_{name}") for name in ("histogram", "low", "high")]
        for ax, layer in zip(strip, layers, strict=True):
            counts, low, high = (series.sel(layer=layer) for series in stored)
            ridge(ax, counts, low, high, color=COLOUR[norm], rows=12)
            across, down = (layer_title(layer), net) if layers_across else (net, layer_title(layer))
            if ax in grid[0]:
                ax.set_title(across, size=8)
            if ax in grid[:, 0]:
                ax.set_ylabel(f"{down}\nstep", size=8)
            elif same_steps:
                ax.set_yticks([])
    for ax in grid[-1]:
        ax.set_xlabel("activation")
