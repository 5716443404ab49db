"""Does a norm that does not centre smooth the loss, as BatchNorm is said to?

python launch.py --config=examples/new_norm.py
"""

import jax.numpy as jnp
from jax import Array
from matplotlib.figure import Figure

import research
from research.models.norms import NORMS, Norm
from research.report import Evidence, Run, Runs, Study, bands, below, legend, panels, per_seed


def root_mean_square(y: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The centre and the spread."""
    spread = jnp.sqrt(jnp.square(y).mean(axes, keepdims=True) + 1e-5)
    return jnp.zeros_like(spread), spread


NORMS["rms"] = Norm(root_mean_square)


def runs(scale: str) -> list[research.RunConfig]:
    base = research.RunConfig().set(hidden=(32,) * 4, steps=300, probes={"step_sweep": 10})
    return [base.set(norm=norm, seed=seed) for norm in ("none", "rms") for seed in range(6)]


study = Study("A new norm", "Does dividing by the RMS smooth the loss?", axes=("model.norm",))


@study.figure("Effective β")
def beta(runs: Runs) -> Figure:
    """The gradient's largest change per distance moved along it."""
    figure, (ax,) = panels(x="step", y="effective β")
    bands(ax, runs.by("norm"), "step_sweep/beta")
    legend(figure)
    return figure


@study.claim(threshold="Its median β is below 0.9 of the plain net's.", figure=beta)
def smooths(runs: Runs) -> Evidence:
    """The norm lowers effective β."""

    def ratio(*pair: Run) -> float:
        normed, plain = (run.series("step_sweep/beta").median() for run in pair)
        return float(normed / plain)

    return below("β ratio", per_seed(ratio, runs.where(norm="rms"), runs.where(norm="none")), 0.9)
