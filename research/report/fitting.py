"""Makes labels fit: long ones are wrapped, and crowded ticks are thinned."""

import itertools
import re
from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from research.report.fonts import inches

NOTE = "_note"  # Marks a text that must stay inside its panel. Legends skip the underscore.
MOST_LINES = 5
# In inches: how much longer than its panel a label may be, and the least gap between tick labels.
OVERHANG_ACROSS, OVERHANG_UP, TICK_GAP = 0.1, 0.24, 0.02


def wrap(label: str, room: float, font: FontProperties) -> str:
    """Breaks a label into lines of at most `room` inches. An endless one loses its middle."""
    lines = [line for given in label.split("\n") for line in _lines(given, room, font)]
    if len(lines) > max(MOST_LINES, label.count("\n") + 1):
        lines[MOST_LINES // 2 : -(MOST_LINES // 2)] = ["…"]
    return "\n".join(lines)


def _lines(text: str, room: float, font: FontProperties) -> list[str]:
    if inches(text, font) <= room:
        return [text]
    lines = [""]
    for word in re.findall(r"[^ /_]*[ /_]+|[^ /_]+", text):
        for piece in [word] if inches(word.rstrip(), font) <= room else word:
            if lines[-1] and inches((lines[-1] + piece).rstrip(), font) > room:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def lay_out(figure: Figure) -> None:
    """Places the panels for good, so that each format is then drawn in one pass."""
    flat = [ax for ax in figure.axes if ax.name == "rectilinear" and ax.axison]
    engine, unwrapped = figure.get_layout_engine(), dict[Text, str]()
    for _ in range(3):  # A wrapped label takes room from its panel, and so from other labels.
        if engine:
            engine.execute(figure)
        long = [(label, room) for ax in flat for label, room in _too_long(ax)]
        before = _caption_inches(flat) if long else 0
        for label, room in long:
            text = unwrapped.setdefault(label, label.get_text())
            label.set_text(wrap(text, room, label.get_fontproperties()))
        if not any(label.get_in_layout() for label, _ in long):
            break
        figure.set_figheight(figure.get_figheight() + _caption_inches(flat) - before)
    figure.set_layout_engine(None)
    for ax in flat:
        _thin_ticks(ax.xaxis)
        _thin_ticks(ax.yaxis)


def _caption_inches(axes: list[Axes]) -> float:
    """The height that titles and x labels take from the rows of panels."""
    rows: dict[int, float] = {}
    for ax in axes:
        labels = (ax.title, ax.xaxis.label)
        height = sum(label.get_window_extent().height for label in labels) / ax.figure.dpi
        row = round(ax.bbox.y1)
        rows[row] = max(rows.get(row, 0), height)
    return sum(rows.values())


def _too_long(ax: Axes) -> Iterator[tuple[Text, float]]:
    dpi, page, panel = ax.figure.dpi, ax.figure.bbox, ax.bbox
    x, y = panel.get_points().mean(0) - page.p0
    across = min(panel.width + OVERHANG_ACROSS * dpi, 2 * x, 2 * (page.width - x))
    up = min(panel.height + OVERHANG_UP * dpi, 2 * y, 2 * (page.height - y))
    rooms = [(ax.title, across), (ax.xaxis.label, across), (ax.yaxis.label, up)]
    rooms += [(text, 0.92 * panel.width) for text in ax.texts if text.get_label() == NOTE]
    for label, room in rooms:
        if label.get_text() and not label.get_parse_math():
            box = label.get_window_extent()
            if (box.height if label.get_rotation() == 90 else box.width) > room:
                yield label, 0.97 * room / dpi  # Leaves the layout some play.


def _thin_ticks(axis: Axis) -> None:
    along = 0 if axis is axis.axes.xaxis else 1
    low, high = sorted(axis.get_view_interval())
    labels = [
        label
        for label in axis.get_ticklabels()
        if label.get_text() and low <= label.get_position()[along] <= high
    ]
    if any(label.get_rotation() % 90 for label in labels):
        return  # Slanted labels slide past each other.
    spans = [label.get_window_extent().get_points()[:, along] for label in labels]
    gap = TICK_GAP * axis.axes.figure.dpi

    def is_clear(stride: int) -> bool:
        neighbours = itertools.pairwise(sorted(spans[::stride], key=min))
        return all(first[1] + gap <= second[0] for first, second in neighbours)

    if (stride := next(filter(is_clear, itertools.count(1)))) > 1:
        kept = labels[::stride]
        axis.set_ticks([k.get_position()[along] for k in kept], [k.get_text() for k in kept])
