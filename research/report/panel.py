"""The interactive panel: its data, and the scripts that draw it with plotly.js."""

import base64
import hashlib
import itertools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from research.report.grouping import with_outcome
from research.report.parts import aligned, summarize
from research.report.style import PALETTE, colours
from research.report.views import View, views
from research.store.runs import Runs
from research.store.thinning import thin

MAX_POINTS = 400  # Of one curve. Each point adds about 20 bytes to the page.


def panel_data(title: str, arms: Mapping[str, Runs]) -> dict[str, Any]:
    """Returns one section's arms, and the curve of each arm in each series over steps."""
    runs = Runs(run for arm in arms.values() for run in arm)
    over_steps = [view for group in views(runs).values() for view in group if view.axis == "step"]
    tints = colours(arms).values() if len(arms) <= len(PALETTE) else itertools.cycle(PALETTE)
    return {
        "title": title,
        "arms": [
            {"name": label, "label": with_outcome(label, arm), "colour": colour}
            for (label, arm), colour in zip(arms.items(), tints, strict=False)
        ],
        "series": [
            {
                "name": ", ".join(filter(None, (view.series, view.title))),
                "curves": [_curve(arm, view) for arm in arms.values()],
            }
            for view in over_steps
        ],
    }


def _curve(arm: Runs, view: View) -> dict[str, Any] | None:
    """Runs that diverged count only in an arm that has no other."""
    if not (having := [run for run in arm if view.applies_to(run)]):
        return None
    sound = [run for run in having if run.status != "diverged"]
    steps, values = aligned([view(run) for run in sound or having])
    low, median, high = summarize(values)
    parts = {"y": median} if len(values) == 1 else {"y": median, "low": low, "high": high}
    kept = thin(*parts.values(), most=MAX_POINTS)
    rounded = {
        name: [float(f"{x:.4g}") if np.isfinite(x) else None for x in part[kept].tolist()]
        for name, part in parts.items()
    }
    return {"x": steps[kept].tolist(), **rounded, "diverged": not sound}


def scripts() -> dict[str, str]:
    """Returns the page's scripts by their hashes, which let the browser run those and no other."""
    with warnings.catch_warnings():  # Its import adds a filter, and this may be the user's process.
        from plotly.offline import get_plotlyjs

    texts = get_plotlyjs(), Path(__file__).with_name("panel.js").read_text("utf-8")
    return {base64.b64encode(hashlib.sha256(x.encode()).digest()).decode(): x for x in texts}
