"""No label of a figure overlaps another, or is cut off."""

import io
import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from matplotlib.font_manager import findfont
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

from research.report import heat_map, legend, line, note, panels, paper_style
from research.report.fitting import wrap
from research.report.style import finish

LONG_NAMES = [
    pytest.param("blocks/11/attention/query_projection/" * 2, id="path"),
    pytest.param("W" * 120, id="endless"),
    # No Korean font need be installed.
    pytest.param("긴 이름 " * 14, id="korean", marks=pytest.mark.filterwarnings("ignore:Glyph")),
]
SLACK = 1  # In pixels. A text's box is a little larger than its ink.


def outline(text):
    """The text's box on the canvas, turned as the text is."""
    centre, angle = text.get_window_extent().get_points().mean(0), text.get_rotation()
    text.set_rotation(0)
    size = text.get_window_extent().size - 2 * SLACK
    text.set_rotation(angle)
    place = Affine2D().translate(-0.5, -0.5).scale(*size).rotate_deg(angle).translate(*centre)
    return Path.unit_rectangle().transformed(place)


def label_faults(figure):
    """What is wrong with the texts that drawing the figure really draws."""
    drawn, draw = [], Text.draw

    def spy(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            box = outline(text)
            drawn.append((text, box, box.get_extents()))

    with mock.patch.object(Text, "draw", spy):
        figure.draw_without_rendering()
    faults = []
    for text, _, extent in drawn:
        frame = text.axes if text.axes and text in text.axes.texts else figure
        if frame.bbox.count_contains(extent.corners()) < 4:
            faults.append(f"{text.get_text()!r} is cut off")
    for (one, box, extent), (other, other_box, other_extent) in itertools.combinations(drawn, 2):
        if extent.overlaps(other_extent) and box.intersects_path(other_box):
            faults.append(f"{one.get_text()!r} overlaps {other.get_text()!r}")
    return faults


def test_the_checker_sees_overlaps_and_cuts_but_not_slanted_neighbours():
    figure, (ax,) = panels()
    ax.set_axis_off()
    for x in (0.1, 0.15):
        ax.text(x, 0.1, "a long, slanted label", rotation=45)
    for name in ("one", "two"):
        ax.text(0.6, 0.6, name)
    figure.text(0.98, 0.5, "edge")
    assert label_faults(figure) == ["'edge' is cut off", "'one' overlaps 'two'"]


@pytest.mark.parametrize("name", LONG_NAMES)
def test_long_names_are_wrapped_and_crowded_ticks_thinned(name):
    with paper_style():
        figure, axes = panels([name] * 3, x=name, y=name)
        for ax in axes:
            line(ax, [0, 1], [0, 1], label=name)
            note(ax, name)
        axes[0].set_xticks(np.linspace(0, 1, 21))
        legend(figure)
        finish(figure)
        assert label_faults(figure) == []
    assert 1 < len(axes[0].get_xticks()) < 21


@pytest.mark.parametrize("size", [3e-5, 3e-4, 1.04e-3, 3e7])
def test_no_common_factor_stands_where_the_title_is(size):
    with paper_style():
        figure, axes = panels(["a title as wide as its own panel"] * 3)
        line(axes[0], [0, 1], [0, size])
        finish(figure)
        assert label_faults(figure) == []
    assert axes[0].yaxis.get_offset_text().get_text() == ""


def test_a_heat_map_keeps_every_name():
    names = [f"a rather long name {i}" for i in range(7)]
    with paper_style():
        figure, (ax,) = panels()
        heat_map(ax, pd.DataFrame(np.eye(7), names, names), label="share")
        finish(figure)
        assert label_faults(figure) == []
    assert [label.get_text() for label in ax.get_xticklabels()] == names


def test_wrapping_breaks_at_slashes_and_loses_only_an_endless_middle():
    assert wrap("blocks/0/attention/query_weights", 1.4) == "blocks/0/attention/\nquery_weights"
    lines = wrap(f"start {'x' * 200} end", 1).split("\n")
    assert (lines[0][:5], lines[2], lines[-1][-3:], len(lines)) == ("start", "…", "end", 5)


@pytest.mark.filterwarnings("error")  # Matplotlib warns of a letter that no font has.
def test_rare_letters_and_bold_are_drawn():
    with paper_style():
        figure, (ax,) = panels(["Жук ∇ ≈ β 10⁻³"])
        figure.savefig(io.BytesIO(), format="pdf")
        bold = ax.text(0, 0, "bold", weight="bold").get_fontproperties()
    assert "Bol" in findfont(bold)
