"""Synthetic graphics (titles, logos, slides) and simulated camera motion over images."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from actline.video.render import Pixels

_WORDS = (
    "the end chapter one part two presents directed by coming soon welcome thanks for watching "
    "news live studio pictures episode subscribe credits music written produced day final season "
    "introduction lesson how to summer world cup 2019 training video official trailer break"
).split()


def sample_colour(rng: np.random.Generator) -> tuple[int, int, int]:
    if rng.random() < 0.5:
        return (int(rng.choice([0, 0, 20, 128, 235, 255])),) * 3
    red, green, blue = rng.integers(0, 256, 3).tolist()
    return red, green, blue


def sample_foreground(
    background: tuple[int, int, int], rng: np.random.Generator
) -> tuple[int, int, int]:
    while abs(sum(foreground := sample_colour(rng)) - sum(background)) < 200:
        pass
    return foreground


def sample_phrase(rng: np.random.Generator) -> str:
    words = " ".join(rng.choice(_WORDS, rng.integers(1, 5)))
    return words.upper() if rng.random() < 0.5 else string.capwords(words)


def _draw_background(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    plain = Image.new("RGB", size, sample_colour(rng))
    if rng.random() < 0.7:
        return plain
    ramp = Image.linear_gradient("L") if rng.random() < 0.5 else Image.radial_gradient("L")
    return Image.composite(Image.new("RGB", size, sample_colour(rng)), plain, ramp.resize(size))


def draw_title(rng: np.random.Generator, size: tuple[int, int] = (480, 270)) -> Image.Image:
    """Draw a title, a list of credits, or a logo of a few shapes."""
    image = _draw_background(rng, size)
    draw, (width, height) = ImageDraw.Draw(image), size
    background = tuple(np.asarray(image)[height // 2, width // 2].tolist())
    is_logo = rng.random() < 0.45
    for _ in range(rng.integers(1, 4) if is_logo else 0):
        x, y = rng.normal((width / 2, height * 0.42), height / 14)
        radius, sides = rng.uniform(0.08, 0.3) * height, int(rng.choice([3, 4, 5, 6, 40, 40]))
        rotation = float(rng.choice([0, 45, rng.uniform(0, 90)]))
        draw.regular_polygon(
            (x, y, radius), sides, rotation, fill=sample_foreground(background, rng)
        )
    line_count = int(rng.integers(0, 2) if is_logo else rng.choice([1, 1, 2, 2, 3, 6, 9]))
    if line_count:
        font = ImageFont.load_default(height * rng.uniform(0.08, 0.22) / line_count**0.45)
        position = width / 2, height * (rng.choice([0.42, 0.82]) if is_logo else 0.5)
        text = "\n".join(sample_phrase(rng) for _ in range(line_count))
        weight = rng.uniform(0, 1.2)
        colour = sample_foreground(background, rng)
        draw.text(position, text, colour, font, "mm", align="center", stroke_width=weight)
    return image


class SlideDeck:
    """Slides that share a template and differ only in their text."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._background = (255, 255, 255) if rng.random() < 0.5 else sample_colour(rng)
        self._foreground, self._size = sample_foreground(self._background, rng), rng.uniform(7, 15)
        self._template = Image.new("RGB", (384, 216), self._background)
        if rng.random() < 0.4:
            top = int(rng.choice([0, 200]))
            ImageDraw.Draw(self._template).rectangle((0, top, 384, top + 12), sample_colour(rng))

    def draw_slide(self) -> list[Image.Image]:
        """Draw one slide twice: without and with an extra line or pointer, which is not a cut."""
        rng, image = self._rng, self._template.copy()
        draw, line_count = ImageDraw.Draw(image), int(rng.integers(2, 7))
        title = f"{sample_phrase(rng)} {sample_phrase(rng).lower()}"
        draw.text((20, 16), title, self._foreground, ImageFont.load_default(self._size * 1.7))
        for line in range(line_count + 1):
            previous = image.copy()
            words = " ".join(sample_phrase(rng).lower() for _ in range(rng.integers(1, 4)))
            if line == line_count and rng.random() < 0.6:
                draw.regular_polygon((*rng.uniform(20, 200, 2), 5), 3, fill=self._foreground)
            else:
                position = 32, 58 + line * self._size * 1.7
                draw.text(
                    position, f"- {words}", self._foreground, ImageFont.load_default(self._size)
                )
        return [previous, image]


def simulate_pan(
    image: Image.Image,
    frame_count: int,
    size: tuple[int, int],
    rng: np.random.Generator,
    amplitude: float,
) -> Pixels:
    """Simulate a pan and zoom over `image`. `amplitude`, from 0 to 1, scales the motion."""
    base_scale = min(image.width / size[0], image.height / size[1])
    zoom = 1 - amplitude * rng.uniform(0.05, 0.6)
    zooms = np.linspace(
        zoom, min(1, zoom * rng.uniform(1 - amplitude / 4, 1 + amplitude / 4)), frame_count
    )
    positions = np.linspace(*0.5 + amplitude * rng.uniform(-0.5, 0.5, (2, 2)), frame_count)
    pixels = np.empty((frame_count, size[1], size[0], 3), np.uint8)
    for index, (scale, position) in enumerate(zip(zooms, positions, strict=True)):
        extent = np.minimum(np.array(size) * base_scale * scale, image.size)
        corner = (image.size - extent) * position
        box = tuple(np.minimum([*corner, *corner + extent], image.size * 2).tolist())
        pixels[index] = image.resize(size, Image.Resampling.BILINEAR, box)
    return pixels
