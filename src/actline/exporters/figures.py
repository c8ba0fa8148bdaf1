"""Figures that explain a prediction."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from actline.exporters.text import format_score, sanitize_text
from actline.files import write_bytes
from actline.results import Score

MAX_ROWS = 50
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


def create_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def to_png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The font may lack a label's glyphs.
        figure.savefig(buffer, format="png", dpi=90, bbox_inches="tight")
    return buffer.getvalue()


def write_image(path: Path, png: bytes) -> None:
    from PIL import Image

    from actline.video.preview import encode_jpeg

    is_png = path.suffix.lower() == ".png"
    write_bytes(
        path, png if is_png else encode_jpeg(np.asarray(Image.open(io.BytesIO(png)).convert("RGB")))
    )


class KeptTokens(NamedTuple):
    title: str
    caption: str
    pixels: NDArray[np.uint8]  # [T, H, W, 3], the model's input
    kept: NDArray[np.floating]  # [T, P], from 0 to 1


def draw_kept_tokens(rows: Sequence[KeptTokens]) -> bytes:
    """Draw a row of frames for each clip, dimmed where tokens were dropped."""
    figure = create_figure(16, 2.35 * len(rows) + 0.4)
    figure.suptitle(rows[0].caption, size=10)
    for axes, (title, _, pixels, kept) in zip(
        figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True
    ):
        grid_size = round(kept.shape[1] ** 0.5)
        size = pixels.shape[1] // grid_size
        brightness = 0.15 + 0.85 * kept.reshape(-1, grid_size, grid_size).repeat(size, 1).repeat(
            size, 2
        )
        gain = 255 / max(np.percentile(pixels, 99.5), 1)  # Dark clips would hide the dimming.
        dimmed = (pixels * gain).clip(0, 255) * brightness[..., None]
        padded = np.pad(dimmed, ((0, 0), (0, 0), (0, 4), (0, 0)), constant_values=255)
        axes.imshow(np.hstack(list(padded)).astype(np.uint8))
        axes.set_title(sanitize_text(title)[-160:], size=9, loc="left", parse_math=False)
        axes.set_axis_off()
    return to_png(figure)


def draw_scores(scores: Sequence[Score], names: Sequence[str], bin_values: NDArray[Any]) -> bytes:
    """Draw each attempt's distributions, and the effect of each time range on its score."""
    figure = create_figure(12, 2.8 * len(scores))
    for (distribution_axes, effect_axes), result in zip(
        figure.subplots(len(scores), 2, squeeze=False), scores, strict=True
    ):
        for name, x, y in zip(names, bin_values, result.distributions, strict=True):
            distribution_axes.plot(
                x, y, marker="." * (len(x) <= 30), label=sanitize_text(name).replace("$", r"\$")
            )
        score_label = format_score(result.score, result.interval, result.known)
        title = f"{Path(result.source).name[-60:]}: {score_label}"
        distribution_axes.set_title(sanitize_text(title), size=9, loc="left", parse_math=False)
        distribution_axes.set(ylabel="probability", ylim=(0, None))
        distribution_axes.legend(fontsize=7)
        starts, ends, effects = np.array([(m.start, m.end, m.effect) for m in result.moments]).T
        colours = np.where(effects > 0, "tab:green", "tab:red")
        effect_axes.bar(
            starts, effects, ends - starts, align="edge", color=colours, edgecolor="white"
        )
        effect_axes.set(xlabel="seconds", ylabel="effect on the score")
    return to_png(figure)
