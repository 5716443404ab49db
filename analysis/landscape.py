"""The loss surface with and without BatchNorm, and the edge of stability."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.contour import QuadContourSet
from matplotlib.figure import Figure

from research.errors import MissingRuns
from research.report import (
    Evidence,
    Fair,
    Headline,
    Run,
    Runs,
    Study,
    all_of,
    arms,
    bands,
    below,
    between,
    colours,
    legend,
    line,
    log_scale,
    note,
    panels,
    per_seed,
    record,
)

study = Study(
    title="The loss landscape",
    question="What does the loss look like around a trained net, and how sharp does it get?",
    axes=("tag", "model.norm", "optimizer.learning_rate"),
    source="Cohen et al. 2021",
    notes="Surfaces follow Li et al. 2018, and show each arm's first seed that did not diverge.",
    headlines=(
        Headline(
            "sharpness_rises_to_the_edge",
            holds="gradient descent makes the loss sharper until it reaches 2 / rate, the most "
            "that its step can bear, and keeps it there",
            fails="sharpness does not rise to 2 / rate and stay there at every rate",
            numbers="late in training, sharpness is {estimate} times 2 / rate",
            check=-1,
        ),
    ),
    trust={
        "quick": "Descent has one rate, a narrow net and 250 examples. With so few examples, the "
        "net fits them before it reaches the limit of a lower rate. Each surface is of one seed.",
        **dict.fromkeys(
            ("small", "paper"),
            "Descent has the paper's net and number of examples. Each surface is of one seed.",
        ),
    },
    terms={
        "sharpness": "The loss's largest curvature in any direction: the Hessian's top eigenvalue.",
        "full-batch descent": "Gradient descent in which every step uses all the examples.",
        "edge of stability": "A sharpness of 2 / rate, above which descent would diverge on a "
        "quadratic loss.",
    },
    links={
        "Cohen et al. 2021": "https://arxiv.org/abs/2103.00065",
        "Li et al. 2018": "https://arxiv.org/abs/1712.09913",
    },
)


def surface_arms(runs: Runs) -> dict[str, Runs]:
    """The arms whose surface is measured, named by their norm."""
    return arms(runs.where(tag="surface"), named_by="norm")


def first_seeds(runs: Runs) -> dict[str, Run]:
    """Each arm's first seed that did not diverge, by a title that names any later one."""
    nets = {}
    for name, arm in surface_arms(runs).items():
        if run := next((run for run in arm if run.status != "diverged"), None):
            nets[name if run is arm[0] else f"{name}, seed {run.config.seed}"] = run
    if not nets:
        raise MissingRuns("Every net diverged.")
    return nets


def name_diverged(figure: Figure, runs: Runs) -> None:
    """Says above the figure which arms it cannot show."""
    nets = surface_arms(runs)
    if lost := [name for name in nets if all(run.status == "diverged" for run in nets[name])]:
        figure.suptitle(f"Diverged in every seed: {'; '.join(lost)}", size=7.5)


def last(run: Run, name: str) -> np.ndarray:
    """A series at its last measured step."""
    return run.series(name).to_numpy()[-1]


def grid(run: Run, probe: str) -> tuple[np.ndarray, ...]:
    """The x, y and loss of each point on a probe's plane."""
    x, y = np.meshgrid(last(run, f"{probe}/x"), last(run, f"{probe}/y"))
    return x, y, np.maximum(last(run, f"{probe}/loss"), 1e-12)


def shared_scale(nets: dict[str, Run], probe: str) -> LogNorm:
    """One colour scale for the losses of all the nets."""
    losses = np.concatenate([grid(run, probe)[2].ravel() for run in nets.values()])
    return LogNorm(np.nanmin(losses), 1.001 * np.nanmax(losses))


def contours(ax: Axes, run: Run, probe: str, scale: LogNorm) -> QuadContourSet:
    """Draws the loss on a probe's plane."""
    x, y, loss = grid(run, probe)
    levels = scale.inverse(np.linspace(0, 1, 21)) * np.linspace(0.9999, 1.0001, 21)
    drawn = ax.contourf(x, y, loss, levels, norm=scale)
    ax.contour(x, y, loss, levels, colors="white", linewidths=0.3)
    ax.grid(False)
    record(drawn, series="loss", x=x.ravel(), y=y.ravel(), value=loss.ravel())
    if masked := last(run, f"{probe}/masked"):
        note(ax, f"{masked} cells overflow")
    return drawn


def colour_bar(figure: Figure, axes: list[Axes], drawn: QuadContourSet) -> None:
    """Adds one colour bar for several contour plots."""
    ticks = [float(f"{level:.2g}") for level in list(drawn.levels)[1::4]]
    figure.colorbar(drawn, ax=axes, label="training loss", ticks=ticks, format="%g")


def edge(run: Run) -> float:
    """The sharpness above which descent on a quadratic diverges."""
    return 2 / run.config.optimizer.learning_rate


def descents(runs: Runs) -> dict[str, Runs]:
    """By 2 / rate, and then whatever else tells the arms apart."""
    nets = {}
    for label, arm in arms(runs.where(tag="sharpness"), named_by="learning_rate").items():
        _rate, *others = label.split(", ")
        nets[", ".join([f"{edge(arm[0]):.4g}", *others])] = arm
    return nets


def sharpness(run: Run) -> xr.DataArray:
    """Where Lanczos converged."""
    return run.series("sharpness/value").where(run.series("sharpness/converged"))


@study.figure("The surface around the trained weights")
def surface_contours(runs: Runs) -> Figure:
    """Training loss in evaluation mode, on two random directions that the seed decides, with each
    filter scaled to the norm of the same filter in the weights. The trained net is at the centre.
    """
    nets = first_seeds(runs)
    figure, axes = panels(list(nets), x="direction 1", y="direction 2", height=2.9, sharey=True)
    scale = shared_scale(nets, "surface")
    drawn = [
        contours(ax, run, "surface", scale) for ax, run in zip(axes, nets.values(), strict=True)
    ]
    colour_bar(figure, axes, drawn[0])
    name_diverged(figure, runs)
    return figure


@study.figure("The same surfaces in three dimensions")
def surface_3d(runs: Runs) -> Figure:
    """Height is the base-10 logarithm of the loss, on one scale for all panels."""
    nets = first_seeds(runs)
    figure, axes = panels(list(nets), height=3.0, projection="3d")
    low, high = np.log10(shared_scale(nets, "surface").inverse([0, 1]))
    for ax, run in zip(axes, nets.values(), strict=True):
        x, y, loss = grid(run, "surface")
        drawn = ax.plot_surface(x, y, np.log10(loss), cmap="viridis", vmin=low, vmax=high)  # type: ignore[attr-defined]
        ax.set(xlabel="direction 1", ylabel="direction 2", zlabel="log₁₀ loss", zlim=(low, high))
        ax.set(xticks=[-1, 0, 1], yticks=[-1, 0, 1])
        ax.set_box_aspect(None, zoom=0.8)  # type: ignore[call-arg]
        record(drawn, series="loss", x=x.ravel(), y=y.ravel(), value=loss.ravel())
    name_diverged(figure, runs)
    return figure


@study.figure("The path that training took")
def trajectory(runs: Runs) -> Figure:
    """Top: the saved weights on their first two principal components, over the loss in that plane,
    with each component's share of the variance. The path ends at the star. Bottom: the true loss at
    the saved weights, which lie off the plane. Both are in training mode."""
    nets = first_seeds(runs)
    figure, axes = panels([*nets, *[""] * len(nets)], columns=len(nets), x="step", height=2.3)
    planes, losses = axes[: len(nets)], axes[len(nets) :]
    scale = shared_scale(nets, "trajectory")
    for plane, along, run in zip(planes, losses, nets.values(), strict=True):
        drawn = contours(plane, run, "trajectory", scale)
        x, y = last(run, "trajectory/path").T
        plane.plot(x, y, color="#D55E00", marker="o", markersize=2, label="path")
        plane.plot(x[-1], y[-1], color="white", marker="*", markersize=8)
        first, second = last(run, "trajectory/explained")
        plane.set(xlabel=f"component 1 ({first:.0%})", ylabel=f"component 2 ({second:.0%})")
        line(
            along, last(run, "trajectory/path_step"), last(run, "trajectory/path_loss"), c="#D55E00"
        )
    losses[0].set_ylabel("true loss")
    log_scale(*losses)
    colour_bar(figure, planes, drawn)
    name_diverged(figure, runs)
    return figure


@study.figure("Sharpness under full-batch descent")
def edge_of_stability(runs: Runs) -> Figure:
    """A tanh MLP with squared error. Sharpness is the Hessian's largest eigenvalue; the dashed
    lines are at 2 / rate, above which descent on a quadratic would diverge."""
    nets = {f"rate 2/{label}": arm for label, arm in descents(runs).items()}
    figure, (sharp, loss) = panels(2, x="step", y="sharpness", height=2.6)
    bands(sharp, nets, sharpness)
    bands(loss, nets, "train/loss")
    for arm, colour in zip(nets.values(), colours(nets).values(), strict=True):
        sharp.axhline(edge(arm[0]), color=colour, linestyle="--", linewidth=0.8)
    loss.set_ylabel("training loss")
    log_scale(loss)
    legend(figure)
    return figure


@study.claim(
    threshold="At every rate, sharpness starts below 0.9 x 2 / rate, and its median over the last "
    "third of the run is from 0.9 to 1.2 x 2 / rate.",
    figure=edge_of_stability,
    fair=Fair("quick", "The run is long enough for sharpness to level off at its one rate."),
    note="At the small scale, in one seed, sharpness also ended near 2 / rate at all three rates. "
    "But the larger net on CIFAR-10 started above 0.9 x 2 / rate at two of them.",
)
def sharpness_rises_to_the_edge(runs: Runs) -> Evidence:
    """Under full-batch descent, sharpness rises to 2 / rate and stays near it."""

    def start_and_end(run: Run) -> tuple[float, float]:
        ratio = sharpness(run) / edge(run)
        late = ratio[ratio.step >= 2 / 3 * run.config.train.steps]
        return float(ratio[0]), float(late.median()) if run.status == "finished" else np.inf

    checks = []
    for label, arm in descents(runs).items():
        start, end = per_seed(start_and_end, arm).T
        name = f"Sharpness over 2 / rate = {label}"
        checks += [below(f"{name}, at first", start, 0.9), between(f"{name}, late", end, 0.9, 1.2)]
    return all_of(*checks)
