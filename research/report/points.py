"""The numbers behind a figure, read back from what was drawn."""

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

from research.store.thinning import MAX_POINTS, thin


def record(artist: Artist, **columns: Any) -> None:
    """States an artist's rows in the CSV. Plain lines, dots, bars and images need no such call.

    A later call adds columns, or replaces them.
    """
    vars(artist).setdefault("recorded", {}).update(columns)


def series_name(artist: Any) -> str:
    """Returns what the CSV calls an artist: its recorded `series`, or else its label."""
    label = str(artist.get_label() or "")
    return getattr(artist, "recorded", {}).get("series", "" if label.startswith("_") else label)


def points(figure: Figure) -> pd.DataFrame:
    """Returns one row for each point, with its panel, its series and the labels of its axes."""
    panels = [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]
    frames = [
        pd.DataFrame({"panel": _panel_name(ax, number), **labels, **columns})
        for number, ax in enumerate(panels, 1)
        for labels in [_axis_labels(ax, panels)]
        for columns in _drawn(ax)
    ]
    frames = [frame for frame in frames if len(frame)]
    first = ["panel", "series", "x_label", "y_label", "x", "y"]
    table = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    return table.reindex(columns=[*first, *table.columns.drop(first, errors="ignore")])


def _axis_labels(ax: Axes, panels: list[Axes]) -> dict[str, str]:
    """An inner panel has the x label of one below it, and the y label of one to its left."""
    own, boxes = ax.get_position(), {other: other.get_position() for other in panels}
    below = [x for x, box in boxes.items() if box.y0 <= own.y0 and np.isclose(box.x0, own.x0)]
    left = [x for x, box in boxes.items() if box.x0 <= own.x0 and np.isclose(box.y0, own.y0)]
    found = {
        "x_label": [other.get_xlabel() for other in (ax, *below)],
        "y_label": [other.get_ylabel() for other in (ax, *reversed(left))],
    }
    return {name: " ".join(next(filter(None, texts), "").split()) for name, texts in found.items()}


def _panel_name(ax: Axes, number: int) -> str:
    name = ", ".join(filter(None, (ax.get_title(), ax.get_ylabel())))
    return " ".join(f"{number}: {name}".split()) if name else str(number)


def _drawn(ax: Axes) -> list[dict[str, Any]]:
    found, curves = [], []
    for artist in [*ax.lines, *ax.collections, *ax.images, *ax.patches]:
        recorded = getattr(artist, "recorded", {})
        if columns := recorded if "x" in recorded else _read(artist, ax) | recorded:
            found.append({"series": series_name(artist), **columns})
            if isinstance(artist, Line2D) and len(recorded.get("x", ())) > MAX_POINTS:
                curves.append(found[-1])
    _thin_alike(curves)
    for bars in ax.containers:
        if isinstance(bars, BarContainer):
            upright = bars.orientation == "vertical"
            places = [bar.get_center()[0 if upright else 1] for bar in bars]
            x, y = (places, bars.datavalues) if upright else (bars.datavalues, places)
            found.append({"series": series_name(bars), "x": x, "y": y})
    return found


def _thin_alike(curves: list[dict[str, Any]]) -> None:
    """Long curves that were logged at the same steps keep the same ones, to be compared."""
    alike: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for curve in curves:
        alike.setdefault(tuple(curve["x"][:2]), []).append(curve)
    for group in alike.values():
        values = [
            x[part] for x in group for part in ("y", "low", "high") if np.ndim(x.get(part, 0))
        ]
        table = pd.DataFrame(dict(enumerate(map(pd.Series, values))))  # Shorter ones end in NaN.
        ends = [len(curve["x"]) - 1 for curve in group]
        kept = np.union1d(thin(*table.to_numpy().T), ends)
        for curve, end in zip(group, ends, strict=True):
            curve |= {k: np.asarray(x)[kept[kept <= end]] for k, x in curve.items() if np.ndim(x)}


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
