"""Synthetic edits with the artefacts of frame rate conversion, screen recording and low rates."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from actline.video.render import Pixels
from recipes.edits import EditSynthesizer
from recipes.footage import SIZE
from recipes.graphics import SlideDeck

Transitions = list[tuple[int, int]]
_MIN_VISIBLE_WEIGHT = 0.12  # minimum blend weight at which a shot is visible


class ConvertedEdit(NamedTuple):
    """`timestamps` are in units of 1/25 s; None means consecutive frames."""

    frames: Pixels
    transitions: Transitions
    timestamps: list[int] | None = None


def generate_converted_edit(
    editor: EditSynthesizer, seed: int, length: int, join_fades: bool
) -> ConvertedEdit:
    """Generate an edit with blended frames, a low frame rate or a strobe, or a slideshow."""
    editor.rng = np.random.default_rng((seed, 1))
    kind = editor.choose(["mixed"] * 6 + ["slow"] * 8 + ["strobe"] * 2 + ["stills"] * 4)
    if kind == "stills":
        return _apply_timing(editor, *_generate_slideshow(editor, length))
    if kind == "slow":
        editor.stride = editor.choose([2, 3, 3, 4, 5, 5, 5, 5, 6, 8, 12, 25])
        length = length * 3 // 4 if editor.stride < 14 else length // 6
    editor.strobes = kind == "strobe"
    frames, transitions = editor.generate(seed, length, join_fades)
    if kind == "mixed":
        return _mix_frames(editor, frames, transitions)
    return _apply_timing(editor, frames, transitions, np.full(length, editor.stride))


def _mix_frames(editor: EditSynthesizer, frames: Pixels, transitions: Transitions) -> ConvertedEdit:
    """Apply blended frame rate conversion, 3:2 pulldown, or unflagged interlacing."""
    kind = editor.choose(["blend", "blend", "pulldown", "fields"])
    if kind == "blend":
        speed = editor.choose([0.8, 0.8, 0.834, 0.96, 1.2, 1.25])
        positions = np.arange(editor.rng.random(), len(frames) - 1, speed)
        indices, alpha = positions.astype(int), (positions % 1).astype(np.float32)
        if editor.sample_bool(0.4):  # Some converters blend only near the middle.
            alpha = (2 * alpha - 0.5).clip(0, 1)
        old, new = frames[indices].astype(np.float32), frames[indices + 1]
        mixed = (old + alpha[:, None, None, None] * (new - old)).round().astype(np.uint8)
        positions = indices + alpha
    else:
        fields = np.arange(len(frames)).repeat(
            np.resize([2, 3] if kind == "pulldown" else [2], len(frames))
        )[1:]
        top, bottom = fields[: len(fields) // 2 * 2].reshape(-1, 2).T
        mixed, positions = frames[top], (top + bottom) / 2
        mixed[:, 1::2] = frames[bottom][:, 1::2]
    remapped = [
        np.searchsorted(
            positions, [first - 1 + _MIN_VISIBLE_WEIGHT, last - _MIN_VISIBLE_WEIGHT]
        ).tolist()
        for first, last in transitions
    ]
    return ConvertedEdit(mixed, [(a, b) for a, b in remapped if a + b < 2 * len(mixed) - 2])


def _generate_slideshow(
    editor: EditSynthesizer, length: int
) -> tuple[Pixels, Transitions, np.ndarray]:
    """Generate photographs or slides. Return frames, transitions and durations in ticks."""
    deck = SlideDeck(editor.rng) if editor.sample_bool(0.5) else None
    median_ticks = editor.choose([25, 50, 50, 100] if deck else [3, 6, 12, 25, 50, 75])
    images, cuts = [], []
    for _ in range(length // 4 if median_ticks < 14 else length // 20):
        cuts.append(len(images))
        take = editor.choose(editor.collections[editor.choose(["kinetics", "ucf101"])])
        photo = editor.choose([editor.choose(editor.stills), Image.fromarray(take.frames[0])])
        variants = deck.draw_slide() if deck else [photo]
        images += variants if editor.sample_bool(0.3) else variants[:1]
    frames = np.stack([np.asarray(p.resize(SIZE, Image.Resampling.BOX)) for p in images])
    sigma = editor.choose([0, 0.3])
    ticks = median_ticks * np.exp(editor.rng.normal(0, sigma, len(frames)))
    return frames, [(cut, cut) for cut in cuts[1:]], ticks.round().astype(int).clip(2)


def _apply_timing(
    editor: EditSynthesizer, frames: Pixels, transitions: Transitions, ticks: np.ndarray
) -> ConvertedEdit:
    """Store each frame once with a timestamp, or duplicate frames to a constant rate."""
    starts = np.cumsum(ticks) - ticks
    if ticks.sum() > 1000 or editor.sample_bool(0.5):
        return ConvertedEdit(frames, transitions, starts.tolist())
    remapped = [(int(starts[a]), int(starts[min(b, len(starts) - 1)])) for a, b in transitions]
    return ConvertedEdit(frames.repeat(ticks, 0), remapped)
