"""The figures' fonts, and how wide text is in them."""

import atexit
import dataclasses
import functools
import itertools
import shutil
import tempfile
from pathlib import Path

from matplotlib import font_manager
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

POINTS_PER_INCH = 72
_FULL, _TRIMMED = "DejaVu Sans", "DejaVu Sans Trimmed"
_FALLBACKS = ("NanumGothic", "Malgun Gothic", "AppleGothic", "Noto Sans CJK JP")
_USUAL_LETTERS = (
    range(0x20, 0x100),  # Latin.
    range(0x391, 0x3CA),  # Greek.
    range(0x2010, 0x2027),  # Punctuation.
    range(0x2070, 0x208F),  # Superscripts and subscripts.
    (0x2212, 0x221E),  # Minus and infinity.
)


@functools.cache
def families() -> list[str]:
    """In the order in which they are searched for a letter."""
    installed = set(font_manager.get_font_names())
    _register_trimmed()
    return [_TRIMMED, _FULL, *(font for font in _FALLBACKS if font in installed)]


def inches(line: str, font: FontProperties) -> float:
    """The width of one line of plain text, without kerning, which only narrows it."""
    frozen = font.copy()  # A key of the cache must not change.
    return sum(_points(letter, frozen) for letter in line) / POINTS_PER_INCH


@functools.lru_cache(maxsize=4096)
def _points(letter: str, font: FontProperties) -> float:
    def width(text: str) -> float:
        return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]

    return width(f"|{letter}|") - width("||")  # Alone, only its ink would count.


def _register_trimmed() -> None:
    """Each PDF parses the font that it embeds, which for all 6,000 glyphs outlasts the drawing."""
    from fontTools import subset  # Slow to import, and only drawing needs it.

    folder = Path(tempfile.mkdtemp(prefix="dynamics-lab-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    regular = font_manager.findfont(FontProperties(family=_FULL, style="normal", weight="normal"))
    trimmed = str(folder / "trimmed.ttf")
    options = subset.Options(hinting=False, legacy_kern=True, glyph_names=True, notdef_outline=True)
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=itertools.chain(*_USUAL_LETTERS))
    with subset.load_font(str(regular), options) as font:
        subsetter.subset(font)
        font.save(trimmed)
    faces = font_manager.fontManager.ttflist
    for face in [face for face in faces if face.name == _FULL]:  # Bold and oblique stay whole.
        file = trimmed if Path(face.fname).name == Path(regular).name else face.fname
        faces.append(dataclasses.replace(face, name=_TRIMMED, fname=file))
