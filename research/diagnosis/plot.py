"""The figure of a diagnosis."""

import io
import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from research.diagnosis.finding import Finding
from research.report import style

MAX_LABELS = 30
MAX_LABEL_LENGTH = 36


def plot(table: pd.DataFrame, findings: Sequence[Finding]) -> Figure:
    """Layers run down the page, so that their names can be read."""
    depth = np.arange(len(table))
    panels = {
        "Gradient norm": {
            "gradient of the parameters": table.gradient_norm,
            "gradient at the output": table.arriving,
        },
        "Deviation of the output": {"": table["std"]},
        "Stuck units, %": {
            "dead": 100 * table.dead,
            "saturated": 100 * table.saturated,
            "copies": 100 * (1 - table.distinct / table.units),
        },
    }
    with style.paper_style():
        height = 0.9 + 0.15 * np.clip(len(table), 6, MAX_LABELS)
        figure, axes = style.panels(list(panels), height=height, sharey=True)
        looks = iter(zip(style.PALETTE, "osoXD+", strict=False))
        at_fault = depth[table.index.isin([name for found in findings for name in found.layers])]
        for ax, series in zip(axes, panels.values(), strict=True):
            for label, values in series.items():
                colour, marker = next(looks)
                shown = np.isfinite(values.to_numpy())
                ax.plot(values[shown], depth[shown], marker, color=colour, ms=4, label=label)
            for row in at_fault:
                ax.axhspan(row - 0.5, row + 0.5, color="#FBE3D6", lw=0, zorder=0, label="at fault")
        for ax, series in zip(axes[:2], panels.values(), strict=False):
            _log_scale(ax, np.concatenate(list(series.values())))
            ax.margins(x=0.08)
        axes[2].set_xlim(-5, 105)
        every = -(-len(table) // MAX_LABELS)
        if findings:
            title = "; ".join(f"{found.kind} in {found.layer}" for found in findings)
            figure.suptitle(textwrap.fill(title, 90))
        axes[0].set_ylim(len(table) - 0.5, -0.5)
        axes[0].set_yticks(depth[::every], [_shortened(name) for name in table.index[::every]])
        style.legend(figure)
        style.finish(figure)
    # Unless pyplot has been used, a notebook does not know how to show a figure.
    figure._repr_png_ = lambda: _png(figure)  # type: ignore[attr-defined]
    return figure


def _log_scale(ax: Axes, values: np.ndarray) -> None:
    if (np.isfinite(values) & (values > 0)).any():
        ax.set_xscale("log", nonpositive="mask")
    if (values == 0).any() and ax.get_xscale() == "log":
        ax.set_xlabel("Zeros are not drawn")


def _shortened(name: str) -> str:
    return name if len(name) <= MAX_LABEL_LENGTH else f"…{name[1 - MAX_LABEL_LENGTH :]}"


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
