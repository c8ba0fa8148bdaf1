"""Which frames of a video a network reads, and which region of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from actline.video.render import Pixels, Region
from actline.video.source import VideoSource
from actline.video.stream import FrameStream, Span

_MAX_SHIFT_SECONDS = 0.8


class View(NamedTuple):
    """Offsets from 0 to 1: `phase` within each temporal segment, `place` along the longer side."""

    phase: float = 0.5
    place: float = 0.5
    backwards: bool = False


CENTRE = View()


class ClipRequest(NamedTuple):
    """The frames that represent `span`. `region` is fixed, or a list with one for each frame."""

    span: Span
    region: Region | list[Region]
    frame_indices: tuple[int, ...]

    def get_region(self, position: int) -> Region:
        return self.region[position] if isinstance(self.region, list) else self.region


def build_view_grid(temporal_count: int, spatial_count: int) -> list[View]:
    offsets = (0.5,) if spatial_count == 1 else (0.0, 0.5, 1.0)
    phases = ((index + 1) / (temporal_count + 1) for index in range(temporal_count))
    return [View(phase, offset) for phase in phases for offset in offsets]


@dataclass(frozen=True)
class ClipSampler:
    """Samples `frames` square images of `side` pixels from a span of video."""

    frames: int = 8
    side: int = 224
    crop: float | None = 1.0  # fraction of the shorter side; None resizes the whole frame

    def get_frame_indices(
        self, video: FrameStream, span: Span, phase: ArrayLike = 0.5
    ) -> list[int]:
        """One frame from each equal segment of `span`. A short clip repeats its frames."""
        fractions = (np.arange(self.frames) + np.asarray(phase)) / self.frames
        return list(video.get_frame_indices_at(span[0] + fractions * (span[1] - span[0])).tolist())

    def get_region(self, video: FrameStream, offset: float = 0.5) -> Region:
        return video.region.get_square(self.crop, offset) if self.crop else video.region

    def read_pixels(self, video: VideoSource, indices: ArrayLike, region: Region) -> Pixels:
        """An image in place of each of the frame `indices`."""
        render = video.create_renderer(self.side, self.side, region)
        unique, inverse = np.unique(indices, return_inverse=True)
        images = [render(frame) for frame in video.get_frames_at(unique.tolist())]
        return np.asarray(np.stack(images)[inverse])

    def read_centre_view(self, video: VideoSource) -> Pixels:
        indices = self.get_frame_indices(video, (video.start, video.end))
        return self.read_pixels(video, indices, self.get_region(video))


def snap_to_keyframes(video: FrameStream, span: Span, indices: Sequence[int]) -> list[int]:
    """Replace each of the `indices` of a centre view by a nearby keyframe, if that saves decoding.

    A frame stays within its segment of `span`. The video's first frame is often blank, so it is
    not chosen.
    """
    keyframes = video.keyframe_indices[1:]
    max_shift = min((span[1] - span[0]) / len(indices) / 2, _MAX_SHIFT_SECONDS)
    snapped = list(indices)
    for position in reversed(range(len(indices))):
        index, row = indices[position], int(np.searchsorted(keyframes, indices[position], "right"))
        following = snapped[position + 1] if position + 1 < len(indices) else math.inf
        if following < (keyframes[row] if row < len(keyframes) else math.inf):
            continue  # The next frame needs this one's references decoded anyway.
        centre = span[0] + (position + 0.5) / len(indices) * (span[1] - span[0])
        neighbours = keyframes[max(row - 1, 0) : row + 1]
        shifts = np.abs(video.edges[neighbours] - centre)
        if len(shifts) and shifts.min() < max_shift and index not in neighbours:
            snapped[position] = int(neighbours[shifts.argmin()])
    return snapped


def merge_samplers(main: ClipSampler, *others: ClipSampler) -> ClipSampler:
    """The crop of `main`, with enough frames and pixels for every sampler."""
    samplers = main, *others
    return ClipSampler(max(s.frames for s in samplers), max(s.side for s in samplers), main.crop)


def spread_positions(total: int, count: int) -> list[int]:
    """The middle position of each of `count` equal segments of `total` positions."""
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def resize_frames(frames: Pixels, side: int) -> Pixels:
    if frames.shape[1:3] == (side, side):
        return np.ascontiguousarray(frames)
    from PIL import Image

    return np.array(
        [Image.fromarray(f).resize((side, side), Image.Resampling.BILINEAR) for f in frames]
    )


def split_evenly(video: VideoSource, start: float, end: float, count: int) -> list[Span]:
    """`count` equal windows, or fewer so that no two begin in one frame."""
    times = np.linspace(start, end, max(1, count) + 1)[:-1]
    starts = times[np.unique(video.get_frame_indices_at(times), return_index=True)[1]]
    return list(pairwise([*starts.tolist(), end]))


def split_into_clips(video: VideoSource, max_seconds: float) -> list[Span]:
    """All of `video`, in the fewest equal windows of at most `max_seconds`."""
    count = math.ceil((video.end - video.start) / max_seconds)
    return split_evenly(video, video.start, video.end, count)
