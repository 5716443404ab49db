"""Makes labels fit: long ones are wrapped, and crowded ticks are thinned."""

import re

from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

SMALL = 9  # The size of legends, notes and tick labels, in points.
LINE_INCHES = 0.16
MAX_LINES = 5


def inches(label: str, size: float = SMALL) -> float:
    """Returns the width of a label's longest line, at a font size in points."""
    font = FontProperties(size=size)
    measure = text_to_path.get_text_width_height_descent
    return max(measure(line, font, ismath=False)[0] for line in label.split("\n")) / 72


def wrap(label: str, room: float, size: float = SMALL) -> str:
    """Breaks a label into lines of about `room` inches. An endless label loses its middle.

    Matplotlib's own wrapping breaks only at spaces and at the figure's edge. A layer's name has no
    spaces, and must stay over its panel.
    """
    if (width := inches(label, size)) <= room:
        return label
    letters = max(1, int(0.92 * max(map(len, label.split("\n"))) * room / width))
    most = f".{{1,{letters}}}"  # A line ends at a space, or else after / or _, or else anywhere.
    lines = re.findall(rf"{most}(?:$| )|{most}(?<=[/_])|{most}", label, re.MULTILINE)
    if len(lines) > MAX_LINES:
        lines[2:-2] = ["…"]
    return "\n".join(map(str.strip, lines))


def lay_out(figure: Figure) -> None:
    """Places the panels for good, so that each format is then drawn in one pass."""
    flat = [ax for ax in figure.axes if ax.name == "rectilinear" and ax.axison]
    for label in figure.findobj(Text):
        label.set_linespacing(1.15)  # The font asks for much more.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        # A label may reach a little past its panel. Wrapping takes room from the panels.
        if sum(_fit(ax.yaxis.label, ax.bbox.height * 1.15) for ax in flat):
            engine.execute(figure)
        gains = [_fit(ax.title, ax.bbox.width) + _fit(ax.xaxis.label, ax.bbox.width) for ax in flat]
        if any(gains):
            rows = len({round(ax.bbox.y1) for ax in flat})
            figure.set_figheight(figure.get_figheight() + LINE_INCHES * max(gains) * rows)
            engine.execute(figure)
    figure.set_layout_engine(None)
    for ax in flat:
        _thin_ticks(ax.xaxis, ax.bbox.width, 0)
        _thin_ticks(ax.yaxis, ax.bbox.height, 1)
        for remark in ax.texts:
            if remark.get_transform() is ax.transAxes:
                _fit(remark, 0.92 * ax.bbox.width)


def _fit(label: Text, pixels: float) -> int:
    """Wraps a label unless it is math, and returns how many lines it gained."""
    given, dpi = label.get_text(), label.figure.dpi
    if given and not label.get_parse_math():
        label.set_text(wrap(given, pixels / dpi, float(label.get_fontsize())))
    return label.get_text().count("\n") - given.count("\n")


def _thin_ticks(axis: Axis, pixels: float, along: int) -> None:
    """Matplotlib spaces the ticks that it chooses, but not those that were set by hand."""
    if isinstance(locator := axis.get_major_locator(), ticker.FixedLocator):
        labels = axis.get_ticklabels()
        if labels and not labels[0].get_rotation() % 90:  # Slanted labels slide past each other.
            longest = max(label.get_window_extent().size[along] for label in labels)
            locator.set_params(nbins=max(1, int(pixels / (longest + 2))))
