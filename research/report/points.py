"""The numbers behind a figure, read back from what was drawn."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

MAX_POINTS = 600  # The most points that are drawn of one curve.


def record(artist: Artist, **columns: Any) -> None:
    """States an artist's rows in the CSV. Plain lines, dots, bars and images need no such call.

    A later call adds columns, or replaces them.
    """
    vars(artist).setdefault("recorded", {}).update(columns)


def series_name(artist: Any) -> str:
    """Returns what the CSV calls an artist: its recorded `series`, or else its label."""
    label = str(artist.get_label() or "")
    return getattr(artist, "recorded", {}).get("series", "" if label.startswith("_") else label)


def thin(*curves: np.ndarray, most: int = MAX_POINTS) -> np.ndarray:
    """Returns the positions worth drawing: each stretch's two extremes, and where a gap begins.

    A fifth of them are spaced geometrically, so that a logarithmic axis keeps its early steps.
    """
    length = len(curves[0])
    if length <= most:
        return np.arange(length)
    stretch = math.ceil(2 * length * len(curves) / (0.8 * most))
    starts = np.arange(0, length, stretch)
    kept = [np.geomspace(1, length, most // 5).round().astype(int) - 1]
    for curve in curves:
        blocks = np.pad(curve, (0, -length % stretch), "edge").reshape(-1, stretch)
        gaps = np.isnan(blocks)
        kept.append(starts + np.where(gaps, np.inf, blocks).argmin(1))
        kept.append(starts + np.where(gaps, -np.inf, blocks).argmax(1))
        kept.append((starts + gaps.argmax(1))[gaps.any(1)])
    return np.unique(np.concatenate(kept).clip(max=length - 1))


def points(figure: Figure) -> pd.DataFrame:
    """Returns one row for each point, with its panel and its series."""
    frames = [
        pd.DataFrame({"panel": _panel_name(ax, number), **columns})
        for number, ax in enumerate(figure.axes, 1)
        if ax.get_label() != "<colorbar>"
        for columns in _drawn(ax)
    ]
    frames = [frame for frame in frames if len(frame)]
    empty = pd.DataFrame(columns=["panel", "series", "x", "y"])
    return pd.concat(frames, ignore_index=True) if frames else empty


def _panel_name(ax: Axes, number: int) -> str:
    name = ", ".join(filter(None, (ax.get_title(), ax.get_ylabel())))
    return " ".join(f"{number}: {name}".split()) if name else str(number)


def _drawn(ax: Axes) -> list[dict[str, Any]]:
    found = []
    for artist in [*ax.lines, *ax.collections, *ax.images, *ax.patches]:
        recorded = getattr(artist, "recorded", {})
        if columns := recorded if "x" in recorded else _read(artist, ax) | recorded:
            found.append({"series": series_name(artist), **columns})
    for bars in ax.containers:
        if isinstance(bars, BarContainer):
            upright = bars.orientation == "vertical"
            places = [bar.get_center()[0 if upright else 1] for bar in bars]
            x, y = (places, bars.datavalues) if upright else (bars.datavalues, places)
            found.append({"series": series_name(bars), "x": x, "y": y})
    return found


def _read(artist: Artist, ax: Axes) -> dict[str, Any]:
    if isinstance(artist, Line2D) and artist.get_transform() is ax.transData:  # Not a guide line.
        if hasattr(artist, "get_data_3d"):
            return dict(zip("xyz", artist.get_data_3d(), strict=True))
        return {"x": np.asarray(artist.get_xdata()), "y": np.asarray(artist.get_ydata())}
    if isinstance(artist, PathCollection):
        return dict(zip("xy", np.asarray(artist.get_offsets()).T, strict=True))
    if isinstance(artist, AxesImage | QuadMesh) and np.ndim(cells := artist.get_array()) == 2:  # type: ignore[arg-type]
        values: np.ndarray = np.ma.filled(np.ma.asarray(cells, float), np.nan)
        row, column = np.indices(values.shape).reshape(2, -1)
        return {"x": column, "y": row, "value": values.ravel()}
    return {}
