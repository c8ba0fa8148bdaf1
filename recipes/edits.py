"""Synthesis of edited videos from takes and images, with exact transition labels."""

import io
from collections import defaultdict

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter

from actline.video.render import Pixels, to_video_frame
from recipes.footage import SIZE, Take
from recipes.graphics import (
    draw_title,
    sample_colour,
    sample_foreground,
    sample_phrase,
    simulate_pan,
)

Floats = np.ndarray
_SAMPLING_WEIGHTS = {"kinetics": 0.48, "ucf101": 0.42, "arid": 0.05, "kth": 0.05}
_Y, _X = np.mgrid[0 : 1 : SIZE[1] * 1j, 0 : 1 : SIZE[0] * 1j].astype(np.float32)


class EditSynthesizer:
    def __init__(self, takes: list[Take], stills: list[Image.Image], style: str) -> None:
        """`style="hard"` adds smoke, light bursts and blur; "montage" cuts at a fixed period."""
        self.stills, self.style = stills, style
        self.collections, self.groups, self.actions = (defaultdict(list) for _ in range(3))
        for take in takes:
            self.collections[take.collection].append(take)
            self.groups[take.group].append(take)
            self.actions[take.action].append(take)
        self.rng = np.random.default_rng(0)
        self.stride = 1  # source frame stride, to simulate low frame rates
        self.strobes = False

    def sample_bool(self, probability: float) -> bool:
        return self.rng.random() < probability

    def choose(self, items: list):
        return items[self.rng.integers(len(items))]

    def sample_log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def generate(
        self, seed: int, length: int, join_fades: bool
    ) -> tuple[Pixels, list[tuple[int, int]]]:
        """Return the frames and each transition's (first, last) frame; a cut has first == last."""
        self.rng = rng = np.random.default_rng(seed)
        mean_length = self.choose([7, 25, 40, 40, 70, 120])  # mean shot length in frames
        gradual_fraction = self.choose([0.15, 0.5, 0.8])
        if self.stride > 1:
            mean_length = max(4, mean_length // self.stride**0.6)
            gradual_fraction = 0.25 * (self.stride < 10)
        video = np.zeros((length + 500, SIZE[1], SIZE[0], 3), np.float32)
        transitions, start, overlap, source, was_blank = [], 0, 0, None, False
        blank = self.sample_bool(0.08)  # start on a blank screen
        period = self.choose([2, 2, 3, 3, 4, 5, 6, 8]) if self.style == "montage" else 0
        while start < length:
            body_length = int(
                rng.integers(1, 30) if blank else min(200, 2 + rng.exponential(mean_length))
            )
            next_overlap = 0
            if self.sample_bool(0.75 if blank else gradual_fraction):
                next_overlap = round(
                    self.sample_log_uniform(3, 30) if self.sample_bool(0.4) else rng.uniform(10, 64)
                )
            next_overlap = next_overlap and max(2, next_overlap // self.stride)
            if period and self.sample_bool(0.97):
                body_length, next_overlap = period + self.choose([0, 0, 0, seed % 3]), 0
            if overlap or next_overlap:
                body_length = max(body_length, 4)
            count = overlap + body_length + next_overlap
            if blank:
                frames = np.full((count, 1, 1, 3), self._sample_blank_level(), np.float32)
                source = None
            else:
                frames, source = self._sample_shot(
                    count, source, video[max(start - 1, 0)], bool(overlap)
                )
            if overlap:
                video[start : start + overlap] = self._render_transition(
                    video[start : start + overlap], frames[:overlap], blank or was_blank
                )
            video[start + overlap : start + count] = frames[overlap:]
            start += overlap + body_length
            if join_fades and blank and transitions and (overlap or next_overlap):
                transitions[-1] = transitions[-1][0], start + next_overlap
            else:
                transitions.append((start, start + next_overlap))
            overlap, was_blank, blank = next_overlap, blank, not blank and self.sample_bool(0.07)
        video = self._postprocess(video[:length])
        return video, [
            (first, last) for first, last in transitions if first + last < 2 * length - 2
        ]

    def _sample_blank_level(self) -> float:
        return self.choose([0, 0, 0, 0, 8, 255])

    def _sample_shot(
        self, count: int, previous, last_frame: Floats, gradual: bool
    ) -> tuple[Floats, object]:
        """Sample a shot whose first frame differs visibly from `last_frame`."""
        for attempt in range(20):
            related = (
                isinstance(previous, Take)
                and attempt < 6
                and self.sample_bool(0.12 if gradual else 0.3)
            )
            if related:  # the same take, the same location or the same action
                pools = [[previous], self.groups[previous.group], self.actions[previous.action]]
                source = self.choose(self.choose(pools))
            elif self.sample_bool(0.74):
                weights = list(_SAMPLING_WEIGHTS.values())
                source = self.choose(
                    self.collections[self.rng.choice(list(_SAMPLING_WEIGHTS), p=weights)]
                )
            else:
                source = (
                    self.choose(self.stills)
                    if self.sample_bool(0.75)
                    else draw_title(self.rng, (192, 144))
                )
            if isinstance(source, Take):
                frames = self._sample_frames(source.frames, count)
            else:
                frames = simulate_pan(source, count, SIZE, self.rng, self.choose([0, 0.2, 0.5, 1]))
            frames = self._add_effects(frames)
            motion = np.abs(frames[1] - frames[0]).mean()
            if self.stride > 10 and np.abs(np.diff(frames, axis=0)).mean((1, 2, 3)).max() > 18:
                continue  # At this frame rate, camera motion is indistinguishable from cuts.
            if np.abs(frames[0] - last_frame).mean() > (12 if gradual else 4) + 1.6 * motion:
                break
        return frames, source

    def _sample_frames(self, frames: Pixels, count: int) -> Pixels:
        """Sample `count` frames at a random speed, reflecting at the ends of a short take."""
        speed = self.choose([1, 1, 1, 1, 1, 1, 1, 0.8, 0.5, 0.5, 0.34, 1.25, 2, 2, 3, 4])
        speed = speed if self.stride == 1 else self.stride * min(speed, 1.25)
        indices = (np.arange(count) * speed).astype(int)
        if self.sample_bool(0.05):  # held frames, as in animation
            indices = indices[np.arange(count) // (hold := self.rng.integers(2, 6)) * hold]
        if self.sample_bool(0.04):  # A freeze frame.
            indices = np.minimum(indices, self.choose(indices))
        indices += self.rng.integers(max(1, len(frames) - indices[-1]))
        period = 2 * len(frames) - 2
        return frames[np.minimum(indices % period, -indices % period)]

    def _add_effects(self, pixels: Pixels) -> Floats:
        """Add within-shot effects, which are hard negatives for transitions."""
        if self.sample_bool(0.3):
            pixels = self._move_camera(pixels)
        frames, count = pixels.astype(np.float32), len(pixels)
        if self.sample_bool(0.12):
            frames = self._grade_colour(frames)
        if self.sample_bool(0.15):  # exposure or lighting drift
            knots = self.rng.uniform(0.6, 1.35, 2 + count // self.choose([12, 40]))
            gain = np.interp(np.linspace(0, len(knots) - 1, count), range(len(knots)), knots)
            frames *= gain.astype(np.float32)[:, None, None, None]
        if count > 12 and self.sample_bool(0.12):
            for start in self.rng.integers(3, count - 7, self.choose([1, 1, 2, 5])):
                self._add_flash(frames[start : start + self.choose([1, 1, 2, 3, 4])])
        if count > 12 and self.strobes and self.sample_bool(0.7):
            self._add_strobe(frames)
        if count > 12 and self.sample_bool(0.08):
            self._add_occluder(frames)
        if self.style == "hard" and count > 20:
            for add_effect in (self._add_smoke, self._add_burst, self._add_blur):
                if self.sample_bool(0.13):
                    length = int(self.rng.integers(10, min(count, 60)))
                    start = self.rng.integers(count - length + 1)
                    add_effect(frames[start : start + length])
        if self.sample_bool(0.2):
            self._add_caption(frames)
        return frames.clip(0, 255, out=frames)

    def _grade_colour(self, frames: Floats) -> Floats:
        tint = self.sample_log_uniform(0.15, 1.2) * self.rng.uniform(0.75, 1.1, 3).astype(
            np.float32
        )
        haze = self.choose([0, 0, 0, 140]) * max(0, 1 - tint.mean())
        return (frames * tint + np.float32(haze)).clip(0, 255)

    def _move_camera(self, pixels: Pixels) -> Pixels:
        """Apply random pan, zoom and camera shake."""
        rng, count = self.rng, len(pixels)
        knots = rng.random((2 + count // self.choose([5, 10, 25, 60]), 3))
        progress = np.linspace(0, len(knots) - 1.001, count)
        ease = ((1 - np.cos(np.pi * (progress % 1))) / 2)[:, None]
        path = knots[progress.astype(int)] * (1 - ease) + knots[progress.astype(int) + 1] * ease
        path[:, :2] += rng.normal(0, self.choose([0, 0, 0.02, 0.06]), (count, 2))
        min_zoom = rng.uniform(0.35, 0.85)
        zoom = min_zoom + self.choose([0, 0, 0.3, 1]) * (0.99 - min_zoom) * path[:, 2:]
        extent = np.array(SIZE) * zoom
        corner = (SIZE - extent) * path[:, :2].clip(0, 0.999)
        boxes = np.hstack([corner, corner + extent]).tolist()
        resized = (
            Image.fromarray(frame).resize(SIZE, Image.Resampling.BILINEAR, tuple(box))
            for frame, box in zip(pixels, boxes, strict=True)
        )
        return np.stack([np.asarray(image) for image in resized])

    def _add_flash(self, frames: Floats) -> None:
        x, y = self.rng.random(2)
        mask = self.choose(
            [
                np.ones_like(_X),
                np.ones_like(_X),
                y < _Y,
                np.exp(-4 * ((_X - x) ** 2 + (_Y - y) ** 2)),
            ]
        )[..., None]
        gain, offset = self.rng.uniform(0, 1.5), self.rng.uniform(10, 220)
        fade = self.rng.uniform(0.4, 1)
        for step, frame in enumerate(frames):
            frame += mask * fade**step * (gain * frame + offset)

    def _add_strobe(self, frames: Floats) -> None:
        period, first = self.rng.integers(3, 13), self.rng.integers(2, len(frames) // 2)
        width, stop = self.rng.integers(1, period // 2 + 1), self.rng.integers(first, 200)
        gain, offset = self.choose([1, 1, 1.5, 2.5]), self.rng.uniform(50, 230)
        for start in range(first, min(stop, len(frames) - width - 1), period):
            frames[start : start + width] = frames[start : start + width] * gain + offset

    def _sample_noise(self, count: int) -> Floats:
        """Return smooth, drifting noise in [0, 1]."""
        noise = self.rng.integers(0, 256, (6, 8, 3), np.uint8)
        texture = Image.fromarray(noise).resize((192, 144), Image.Resampling.BICUBIC)
        return simulate_pan(texture, count, SIZE, self.rng, 1)[..., :1] / np.float32(255)

    def _build_envelope(self, count: int, rise: float) -> Floats:
        """Return a triangular envelope that peaks at 1 after the fraction `rise` of the frames."""
        shape = np.interp(np.linspace(0, 1, count), [0, rise, 1], [0, 1, 0])
        return shape.astype(np.float32)[:, None, None, None]

    def _add_smoke(self, frames: Floats) -> None:
        cover = self._sample_noise(len(frames)) * self._build_envelope(
            len(frames), self.rng.uniform(0.15, 0.5)
        )
        shade = self.rng.uniform(60, 230) * self.rng.uniform(0.85, 1, 3)
        frames += (cover * self.rng.uniform(0.6, 1.3)).clip(0, 0.8) * (shade - frames)

    def _add_burst(self, frames: Floats) -> None:
        """Add an explosion or flare, with a fast attack and a slow decay."""
        x, y = self.rng.random(2)
        falloff = np.exp(-self.rng.uniform(2, 14) * ((_X - x) ** 2 + (_Y - y) ** 2))[..., None]
        glow = (
            falloff
            * (0.4 + self._sample_noise(len(frames)))
            * self._build_envelope(len(frames), 0.08) ** 2
        )
        light = self.rng.uniform(80, 320) * np.array([1, *self.rng.uniform(0.5, 1, 2)])
        frames += glow * (light + 0.5 * frames)

    def _add_blur(self, frames: Floats) -> None:
        """Add defocus blur or horizontal motion blur."""
        strength = self._build_envelope(len(frames), 0.5).ravel() * self.rng.uniform(2, 9)
        smear = self.sample_bool(0.5)
        for frame, amount in zip(frames, strength, strict=True):
            frame[:] = gaussian_filter(
                frame, (0, amount, 0) if smear else (amount / 3, amount / 3, 0)
            )

    def _add_occluder(self, frames: Floats) -> None:
        """Add an occluder that crosses the frame."""
        occluder = np.asarray(
            self.choose(self.stills).resize((6, 5)).resize(SIZE, Image.Resampling.BICUBIC)
        )
        occluder = occluder * np.float32(self.rng.uniform(0.2, 1))
        count = min(len(frames), int(self.rng.integers(6, 30)))
        start, width = self.rng.integers(len(frames) - count + 1), self.rng.uniform(0.12, 0.4)
        bend = self.rng.uniform(-0.4, 0.4) * (_Y - 0.5) ** 2
        centres = np.linspace(-width - 0.1, 1.1 + width, count)[:: self.choose([1, -1])]
        for frame, centre in zip(frames[start : start + count], centres, strict=True):
            alpha = ((width - np.abs(_X - centre - bend)) * 15).clip(0, 1)[..., None]
            frame += alpha * (np.roll(occluder, int(centre * SIZE[0]), 1) - frame)

    def _add_caption(self, frames: Floats) -> None:
        """Overlay text, a banner or an inset image for a random interval, with optional fades."""
        rng, (width, height) = self.rng, (2 * SIZE[0], 2 * SIZE[1])
        layer = Image.new("RGBA", (width, height))
        draw, background = ImageDraw.Draw(layer), sample_colour(rng)
        y = height * self.choose([0.85, 0.85, 0.78, 0.12, 0.5])
        size = height * rng.uniform(0.06, 0.15)
        if self.sample_bool(0.15):
            inset = self.choose(self.stills).resize((width // 3, height // 3))
            layer.paste(inset, (self.choose([6, width * 2 // 3 - 6]), 8))
        else:
            if self.sample_bool(0.5):
                margin = self.choose([0, width // 10])
                draw.rectangle((margin, y - size * 0.8, width - margin, y + size * 0.8), background)
            font = ImageFont.load_default(size)
            text, colour = sample_phrase(rng), sample_foreground(background, rng)
            draw.text((width / 2, y), text, colour, font, "mm", stroke_width=0.5)
        overlay = np.asarray(layer.resize(SIZE, Image.Resampling.BOX), np.float32)
        start, time = rng.integers(-20, len(frames)), np.arange(len(frames), dtype=np.float32)
        ramp = self.choose([1, 1, 6, 15])
        strength = (
            np.minimum(time - int(start), int(start + rng.integers(15, 150)) - time) / ramp
        ).clip(0, 1)
        rows = overlay[..., 3].any(1)
        alpha = strength[:, None, None, None] * overlay[rows, :, 3:] / 255
        frames[:, rows] += alpha * (overlay[rows, :, :3] - frames[:, rows])

    def _render_transition(self, old: Floats, new: Floats, dissolve_only: bool) -> Floats:
        """Render a dissolve, a dip to a colour, a wipe or a push."""
        count = len(old)
        alpha = (np.arange(1, count + 1, dtype=np.float32) / (count + 1))[:, None, None, None]
        if self.sample_bool(0.3):
            alpha = alpha**2 * (3 - 2 * alpha)
        kind = self.choose(["dissolve"] * 13 + ["dip"] * 3 + ["wipe"] * 3 + ["push"])
        if dissolve_only or kind == "dissolve" or count < 6:
            if self.sample_bool(0.15):  # Mixed in linear light.
                return np.sqrt(old**2 * (1 - alpha) + new**2 * alpha)
            return old + alpha * (new - old)
        if kind == "dip":
            level, midpoint = self._sample_blank_level(), self.rng.uniform(0.35, 0.65)
            depth = np.maximum((midpoint - alpha) / midpoint, (alpha - midpoint) / (1 - midpoint))
            depth = (1.1 * depth - 0.1).clip(0, 1)
            return level + depth * (np.where(alpha < midpoint, old, new) - level)
        if kind == "push":
            axis = self.choose([0, 1, 1])
            backwards, moving = self.sample_bool(0.5), self.sample_bool(0.6)
            mixed, size = np.empty_like(old), old.shape[1 + axis]
            for index, offset in enumerate(np.rint(alpha.ravel() * size).astype(int)):
                a, b = (
                    np.moveaxis(x[index], axis, 0)[:: -1 if backwards else 1] for x in (old, new)
                )
                joined = np.concatenate([a[offset:] if moving else a[: size - offset], b[:offset]])
                mixed[index] = np.moveaxis(joined[:: -1 if backwards else 1], 0, axis)
            return mixed
        x, y = _X - 0.5, _Y - 0.5
        shapes = [
            x,
            x,
            x,
            y,
            x + y,
            x - y,
            np.hypot(x, y),
            np.abs(x),
            np.maximum(np.abs(x), np.abs(y)),
        ]
        order = self.choose([*shapes, np.arctan2(x, y), _X * 6 % 1]) * self.choose([1, -1])
        order = ((order - order.min()) / np.ptp(order))[None, ..., None]
        edge = self.choose([0.01, 0.01, 0.1, 0.3])
        return old + ((alpha * (1 + edge) - order) / edge).clip(0, 1) * (new - old)

    def _postprocess(self, video: Floats) -> Pixels:
        """Apply whole-video effects: colour grading, letterboxing, an overlay and noise."""
        if self.sample_bool(0.06):
            video = self._grade_colour(video)
        if self.sample_bool(0.05):
            video[:] = video.mean(-1, keepdims=True)
        if self.sample_bool(0.15):
            self._add_caption(video)
        if self.sample_bool(0.12):
            bar = self.rng.integers(4, 14)
            video[:, :bar] = video[:, -bar:] = 0
        elif self.sample_bool(0.08):
            bar = self.rng.integers(8, 32)
            video[:, :, :bar] = video[:, :, -bar:] = 0
        if self.sample_bool(0.25):
            grain = self.rng.standard_normal((23, *video.shape[1:3], 1), np.float32)
            video += self.rng.uniform(1, 6) * grain[self.rng.integers(23, size=len(video))]
        return video.clip(0, 255, out=video).round(out=video).astype(np.uint8)


def encode_h264(
    frames: Pixels, crf: int, key_interval: int, rate: int = 25, timestamps: list[int] | None = None
) -> bytes:
    """Encode `frames` as H.264 in MP4. `timestamps` are in units of 1 / `rate` seconds."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        options = {
            "crf": str(crf),
            "g": str(key_interval),
            "preset": "superfast",
            "threads": "1",
            **({"bf": "0"} if timestamps else {}),
        }
        stream = file.add_stream("libx264", rate, options=options)
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        scaler = av.video.reformatter.VideoReformatter()
        for pts, pixels in zip(timestamps or range(len(frames)), frames, strict=True):
            frame = scaler.reformat(to_video_frame(pixels), format="yuv420p", threads=1)
            frame.pts = pts
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()
