"""What the BatchNorm studies measure in a stored run, and the thresholds that judge it."""

import math
from collections.abc import Callable

import numpy as np
import xarray as xr

from research.errors import MissingRuns
from research.store.runs import Run

# The paper gives words, not numbers. These readings of them were fixed before any run.
CLEAR_GAIN = 0.9  # "A clear improvement": at most this share of the plain net's value.
SIMILAR = 2.0  # "Marginal", "similar", "near": within this factor.
FAR_MORE = 3.0  # "Significantly higher": at least this factor.
SIMILAR_COSINE = 0.1  # Two cosines closer than this are "similar".
SIMILAR_ACCURACY = 3.0  # In points: the paper's whole gap between BatchNorm and the plain net.
IDENTITY_ERROR = 0.01  # Room for float32 and for the epsilon that Theorem 4.1 leaves out.
# Smoothness is a bound, so it is judged near the worst probe, but never on one spike.
NEAR_WORST = 0.9

Curve = Callable[[Run], xr.DataArray]
Statistic = Callable[[Run], float]


def quantile(values: xr.DataArray, share: float) -> float:
    """A quantile of the defined values. It never interpolates, so infinities are safe."""
    defined = values.values[~np.isnan(values.values)]
    return float(np.quantile(defined, share, method="inverted_cdf")) if defined.size else math.nan


def first_half(values: xr.DataArray) -> xr.DataArray:
    """The first half of the measured steps."""
    return values.isel(step=slice(math.ceil(values.sizes["step"] / 2)))


def second_half(values: xr.DataArray) -> xr.DataArray:
    """The second half of the measured steps."""
    return values.isel(step=slice(values.sizes["step"] // 2, None))


def mean_loss(run: Run) -> float:
    """The training loss's geometric mean over the run: the lower, the faster it trained."""
    if run.status == "diverged":
        return math.inf
    loss = run.series("train/loss").values.astype(float)
    return float(np.exp(np.log(np.maximum(loss, np.finfo(np.float32).tiny)).mean()))


def final_test_accuracy(run: Run) -> float:
    """The test accuracy at the end of the run, in percent."""
    return 100 * run.final("test/accuracy")


def swept(run: Run, name: str) -> xr.DataArray:
    """A step-sweep series over (step, size). A step that overflowed counts as infinite."""
    return run.series(f"step_sweep/{name}").astype(float).fillna(math.inf)


def loss_range(run: Run) -> xr.DataArray:
    """At each probe, the highest loss along the gradient less the lowest."""
    loss = swept(run, "loss")
    return (loss.max("size") - loss.min("size")).fillna(math.inf)


def gradient_change(run: Run) -> xr.DataArray:
    """At each probe, the largest change of the gradient along its own direction."""
    return swept(run, "gradient_change").max("size")


def beta(run: Run) -> xr.DataArray:
    """At each probe, the largest change of the gradient per distance moved."""
    return run.series("step_sweep/beta")


def beta_within_step(run: Run) -> xr.DataArray:
    """Effective beta over the sizes up to the step really taken."""
    distance = run.series("step_sweep/step_size") * run.series("step_sweep/gradient_norm")
    each = swept(run, "gradient_change") / distance.where(distance > 0)
    within = each.isel(size=each["size"].values <= 1)
    if not within.sizes["size"]:
        raise MissingRuns("Every size of the step sweep is beyond the step really taken.")
    return within.max("size")


def near_worst(curve: Curve) -> Statistic:
    """The curve's 90% quantile over the probes."""
    return lambda run: quantile(curve(run), NEAR_WORST)


def largest(curve: Curve) -> Statistic:
    """The curve's largest value over the probes."""
    return lambda run: quantile(curve(run), 1)


def settled(curve: Curve) -> Statistic:
    """The median over the second half of training."""
    return lambda run: quantile(second_half(curve(run)), 0.5)


def share_of_edge(run: Run) -> float:
    """The settled beta within the step, over 2 / rate."""
    return settled(beta_within_step)(run) * run.config.optimizer.learning_rate / 2


def drift(run: Run, name: str) -> xr.DataArray:
    """Drift where it is informative.

    Layer 1 has none by definition, and the paper calls late drift an artifact of convergence.
    """
    return first_half(run.series(f"drift/{name}")).isel(layer=slice(1, None))


def drift_cosine(run: Run) -> float:
    """The median cosine between a layer's gradients before and after earlier layers move."""
    return quantile(drift(run, "cosine"), 0.5)


def drift_l2(run: Run) -> float:
    """The median distance between a layer's gradients before and after earlier layers move."""
    return quantile(drift(run, "l2"), 0.5)


def moment_change(run: Run, moment: str, *, since_start: bool) -> xr.DataArray:
    """The change in each unit's "mean", "variance" or "std", since step 0 or in one step."""

    def read(prefix: str) -> xr.DataArray:
        stored = "variance" if moment == "std" else moment
        values = run.series(f"activations/{prefix}unit_{stored}").astype(float)
        # The last layer has no norm in any arm.
        return values.isel(layer=slice(-1)) ** (0.5 if moment == "std" else 1)

    now = read("")
    return now - now.isel(step=0, drop=True) if since_start else read("next_") - now


def movement(run: Run, *, since_start: bool = True) -> xr.DataArray:
    """How far each layer's units move, averaged over units and probes.

    The distance is the 2-Wasserstein one between Gaussians with the units' moments, which puts
    the mean and the variance on one scale.
    """
    mean, std = (moment_change(run, name, since_start=since_start) for name in ("mean", "std"))
    return ((mean**2 + std**2) ** 0.5).mean(["step", "unit"])


def total_movement(run: Run) -> float:
    """The movement since step 0, averaged over layers."""
    return float(movement(run).mean())


def step_movement(run: Run) -> float:
    """The movement in one step, averaged over layers."""
    return float(movement(run, since_start=False).mean())


def shallow_over_deep(run: Run) -> float:
    """The movement of the first third of the hidden layers, over that of the last third."""
    layers = movement(run)
    if len(layers) < 2:
        raise MissingRuns("Comparing depths needs two hidden layers.")
    third = math.ceil(len(layers) / 3)
    return float(layers[:third].mean() / layers[-third:].mean())


def identity_error(run: Run) -> xr.DataArray:
    """The relative gap between the two sides of Theorem 4.1; NaN where both are 0."""
    measured = run.series("norm_gradient/measured").astype(float)
    predicted = run.series("norm_gradient/predicted").astype(float)
    size = xr.apply_ufunc(np.maximum, abs(measured), abs(predicted))
    return abs(measured - predicted) / size.where(size > 0)


def worst_identity_error(run: Run) -> float:
    """The 99% quantile of that gap, over units, layers and probes."""
    return quantile(identity_error(run), 0.99)
