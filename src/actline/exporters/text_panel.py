"""Laying out lines of text on a rectangle."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from actline.exporters.fonts import TextMask, rasterize_text
from actline.video.canvas import Colour

_MIN_ASCENT, _MIN_DESCENT, _MAX_EXTENT = 1.0, 0.36, 2.0  # in em, from the baseline
_RUN_SPACING = 0.7  # em


class Run(NamedTuple):
    """Text that is shaped on its own, so that a right-to-left label reorders no other run."""

    text: str
    size: int  # pixels per em
    colour: Colour
    is_bold: bool = False


def render_panel(
    lines: Sequence[Sequence[Run]],
    background: tuple[int, int, int, int],
    padding: tuple[int, int, int],
    max_width: int,
) -> Image.Image:
    """Draw `lines` on an RGBA image of an even size. Empty runs and lines are omitted.

    Args:
        lines: The runs of each line, from left to right.
        background: An RGBA colour.
        padding: In pixels: on the left, on the right, and both above and below.
        max_width: The width of a line from which its widest runs are shortened.
    """
    left, right, vertical = padding
    width, y, placements = 0, vertical, []
    for runs in filter(None, ([run for run in line if run.text.strip()] for line in lines)):
        size = max(run.size for run in runs)
        spacing = round(_RUN_SPACING * size)
        masks = _rasterize_line(runs, max_width - spacing * (len(runs) - 1))
        ascent = max(_MIN_ASCENT * size, *(mask.ascent for mask in masks))
        descent = max(_MIN_DESCENT * size, *(len(mask.coverage) - mask.ascent for mask in masks))
        x, baseline = left, y + round(min(ascent, _MAX_EXTENT * size))
        for run, mask in zip(runs, masks, strict=True):
            placements.append((run.colour, (x, baseline - mask.ascent), mask.coverage))
            x += mask.coverage.shape[1] + spacing
        width, y = max(width, x - spacing), baseline + round(min(descent, _MAX_EXTENT * size))
    width, height = max(2, width + right), max(2, y + vertical)
    image = Image.new("RGBA", (width + width % 2, height + height % 2), background)
    for colour, position, coverage in placements:
        image.paste((*colour, 255), position, Image.fromarray(coverage))
    return image


def _rasterize_line(runs: Sequence[Run], max_width: int) -> list[TextMask]:
    """Give each run an equal part of the width that the shorter ones leave."""
    masks = {}
    order = sorted(range(len(runs)), key=lambda index: len(runs[index].text))
    for rank, index in enumerate(order):
        text, size, _, is_bold = runs[index]
        masks[index] = rasterize_text(text, size, is_bold, max_width // (len(runs) - rank))
        max_width -= masks[index].coverage.shape[1]
    return [masks[index] for index in range(len(runs))]
