"""Rasterising a line of text in any script that an installed font covers.

Matplotlib's wheels include FreeType, HarfBuzz and the bidirectional algorithm on every system.
Pillow's shape text only where FriBiDi is installed, and have no font fallback.
"""

import logging
import math
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager, get_data_path
from matplotlib.ft2font import FaceFlags, FT2Font, LoadFlags, StyleFlags
from numpy.typing import NDArray

from actline.exporters.text import sanitize_text

log = logging.getLogger("actline.results")

_MAX_CHARACTERS = 200
_SANS_SERIF_NAMES = "sans", "gothic", "hei", " ui", "arial", "pingfang", "sangam"
_POINTS_PER_INCH = 72  # At this resolution a point is a pixel.


class TextMask(NamedTuple):
    """The coverage [H, W] of a line's glyphs, and the count of its rows above the baseline."""

    coverage: NDArray[np.uint8]
    ascent: int


class _Face(NamedTuple):
    path: str
    font: FT2Font


_used_faces: dict[bool, dict[str, _Face]] = {False: {}, True: {}}  # by boldness, then by path


def rasterize_text(text: str, size: int, is_bold: bool, max_width: int) -> TextMask:
    """Shape and draw `text` at `size` pixels per em, with an ellipsis if it exceeds `max_width`."""
    text = unicodedata.normalize("NFC", sanitize_text(text)).strip()
    font = font_manager.get_font(_select_fonts(text[:_MAX_CHARACTERS], is_bold))
    font.set_size(size, _POINTS_PER_INCH)
    length = min(len(text), _MAX_CHARACTERS)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `_select_fonts` warns.
        while True:
            shown = text if length == len(text) else f"{text[:length].rstrip()}…"
            font.set_text(shown, flags=LoadFlags.NO_BITMAP | LoadFlags.TARGET_LIGHT)
            width = font.get_width_height()[0] / 64
            if width <= max_width or length <= 1:
                break
            length = max(1, min(length - 1, math.floor(length * max_width / width)))
    font.draw_glyphs_to_bitmap()
    ascent = (font.get_width_height()[1] - font.get_descent()) // 64 + 1
    return TextMask(np.array(font.get_image()), ascent)


@lru_cache(1024)
def _select_fonts(text: str, is_bold: bool) -> tuple[str, ...]:
    """Return font files in fallback order: few, since a word is shaped only within one font."""
    default = _open_default_face(is_bold)
    missing = {ord(character) for character in text if _needs_glyph(character)}
    if _get_coverage(default, missing) == missing:
        return (default.path,)
    paths: list[str] = []
    while missing:
        face = _find_best_face(missing, is_bold)
        if not (covered := _get_coverage(face, missing)):
            log.warning(f"No installed font has U+{min(missing):04X} of {text!r}; install one.")
            break
        paths.append(face.path)
        missing -= covered
    return tuple(dict.fromkeys([*paths, default.path]))


def _needs_glyph(character: str) -> bool:
    """False for spaces, joiners and variation selectors, which a shaper handles without one."""
    is_selector = "VARIATION SELECTOR" in unicodedata.name(character, "")
    return unicodedata.category(character) not in ("Cf", "Zs") and not is_selector


def _find_best_face(codepoints: set[int], is_bold: bool) -> _Face:
    """Reuse a face that covers all `codepoints`, or else search the installed ones."""
    for face in _used_faces[is_bold].values():
        if _get_coverage(face, codepoints) == codepoints:
            return face

    def get_rank(face: _Face) -> tuple[object, ...]:
        family, style = face.font.family_name.lower(), face.font.style_flags
        return (
            len(_get_coverage(face, codepoints)),
            StyleFlags.ITALIC not in style and "mono" not in family,
            any(name in family for name in _SANS_SERIF_NAMES),
            face.font.style_name.lower() == ("bold" if is_bold else "regular"),
            (StyleFlags.BOLD in style) == is_bold,
        )

    face = max(chain([_open_default_face(is_bold)], _open_system_faces()), key=get_rank)
    return _used_faces[is_bold].setdefault(face.path, face)


def _get_coverage(face: _Face, codepoints: set[int]) -> set[int]:
    return {codepoint for codepoint in codepoints if face.font.get_char_index(codepoint)}


@cache
def _open_default_face(is_bold: bool) -> _Face:
    path = str(Path(get_data_path(), "fonts/ttf", f"DejaVuSans{'-Bold' * is_bold}.ttf"))
    return _Face(path, FT2Font(path))


def _open_system_faces() -> Iterator[_Face]:
    """Open the installed outline fonts one at a time, since each holds a file descriptor."""
    for path in _list_system_fonts():
        with suppress(OSError, RuntimeError):  # FreeType cannot read it.
            font = FT2Font(path)
            is_bitmap = FaceFlags.COLOR | FaceFlags.FIXED_SIZES in font.face_flags
            # A last-resort font maps every code point to a placeholder.
            if font.scalable and not is_bitmap and "lastresort" not in font.postscript_name.lower():
                yield _Face(path, font)


@cache
def _list_system_fonts() -> list[str]:
    # Matplotlib's own list is cached on disk, and lacks the fonts that were installed since.
    return sorted(font_manager.findSystemFonts())
