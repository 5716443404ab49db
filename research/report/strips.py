"""The figure of one check: each seed's value, their estimate and its interval, and the threshold.

The page draws it as SVG, which costs no time, and follows the screen's width and colours.
"""

from typing import NamedTuple

import numpy as np
from matplotlib import ticker
from numpy.typing import ArrayLike

from research.report.evidence import Check
from research.report.style import tick_label

MARGIN = 7  # In percent of the width. An infinite value stands in the middle of it.
LOG_RATIO = 30  # Positive values that span more than this factor get a logarithmic axis.


class Strip(NamedTuple):
    """Places along the axis, in percent of the figure's width."""

    seeds: list[tuple[float, float]]  # The place and the value of each seed that is not NaN.
    estimate: float | None  # None if it is NaN.
    interval: list[float]  # Its two ends, or none.
    accepted: list[float]  # The two ends of the range that meets the condition.
    thresholds: list[float]  # The finite ones of those ends.
    ticks: list[tuple[float, str]]  # The place and the label of each tick.
    log: bool  # Whether the axis is logarithmic.


def strip(check: Check) -> Strip:
    """Lays out a check on an axis that holds all of its finite numbers."""
    every = np.array([*check.values, check.estimate, *(check.interval or ()), *check.thresholds])
    finite = every[np.isfinite(every)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
    log = bool(0 < low < high / LOG_RATIO)
    if log:
        ticks = ticker.LogLocator(numticks=5).tick_values(low, high)
    elif low < high:
        ticks = ticker.MaxNLocator(4, steps=[1, 2, 5]).tick_values(low, high)
    else:
        ticks, low, high = [low], low - max(1, abs(low)), high + max(1, abs(low))

    def places(values: ArrayLike) -> list[float]:
        with np.errstate(all="ignore"):
            scale = (lambda x: np.log(np.maximum(x, 0))) if log else np.asarray
            shares = (scale(values) - scale(low)) / (scale(high) - scale(low))
            inside = MARGIN + (100 - 2 * MARGIN) * shares
        return inside.clip(MARGIN / 3, 100 - MARGIN / 3).round(2).tolist()

    values = [x for x in check.values if not np.isnan(x)]
    ticks = [x for x in ticks if low <= x <= high]
    return Strip(
        seeds=list(zip(places(values), values, strict=True)),
        estimate=None if np.isnan(check.estimate) else places([check.estimate])[0],
        interval=places(check.interval or ()),
        accepted=places(check.accepted),
        thresholds=places(check.thresholds),
        ticks=list(zip(places(ticks), map(tick_label, ticks), strict=True)),
        log=log,
    )
