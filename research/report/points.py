"""The numbers behind a figure, read back from what was drawn."""

import math
import weakref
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

MOST_POINTS = 600  # Of one curve.
_recorded: weakref.WeakKeyDictionary[Artist, dict[str, Any]] = weakref.WeakKeyDictionary()
_names: weakref.WeakKeyDictionary[Artist, dict[int, str]] = weakref.WeakKeyDictionary()


def record(artist: Artist, **columns: Any) -> None:
    """States an artist's rows in the CSV. Plain lines, dots, bars and images need no such call."""
    _recorded[artist] = columns


def name_places(artist: Artist, names: dict[int, str]) -> None:
    """Gives the CSV a column that says what each x of the artist stands for."""
    _names[artist] = names


def thin(*curves: np.ndarray, most: int = MOST_POINTS) -> np.ndarray:
    """The positions worth drawing: each stretch's two extremes, and where a gap begins.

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
    """One row for each point, with its panel and its series."""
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
        if columns := _recorded.get(artist) or _read(artist, ax):
            found.append({"series": _label(artist), **columns})
            if artist in _names:
                found[-1]["name"] = [_names[artist].get(x) for x in columns["x"]]
    for bars in ax.containers:
        if isinstance(bars, BarContainer):
            upright = bars.orientation == "vertical"
            places = [bar.get_center()[0 if upright else 1] for bar in bars]
            x, y = (places, bars.datavalues) if upright else (bars.datavalues, places)
            found.append({"series": _label(bars), "x": x, "y": y})
    return found


def _label(artist: Any) -> str:
    label = str(artist.get_label() or "")
    return "" if label.startswith("_") else label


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
