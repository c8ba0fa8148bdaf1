"""The pixels of clips, decoded in one pass and only as far as an encoder asks for them."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Literal

import av
import numpy as np

from actline.encoders.sampling import ClipRequest
from actline.video.framing import find_subject_offset, measure_bars, select_key_position
from actline.video.render import Pixels, Region
from actline.video.source import VideoSource

# What an encoder sees of a request's region: all of it, the square that moves most, or its most
# salient frame. The last two exclude black bars.
Framing = Literal["region", "subject", "key_frame"]

_FRAMING_FRACTION = 0.75  # of the frames. The rest may never have to be decoded.
MIN_CONTRAST = 1.5  # pixel levels; a frame with less is blank


def compute_contrast(pixels: Pixels) -> float:
    """The largest standard deviation of a colour channel in any of the frames [T, H, W, 3]."""
    return float(pixels[:, ::4, ::4].std(axis=(1, 2), dtype=np.float32).max())


class DecodingPass:
    """Decodes the frames of many requests once, in order, for any number of threads.

    It starts at the first frame that is asked for, and keeps a frame until its request is released.
    """

    def __init__(
        self, video: VideoSource, requests: Sequence[ClipRequest], size: tuple[int, int]
    ) -> None:
        self.video, self.requests, self.size = video, requests, size
        self._uses: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for row, request in enumerate(requests):
            for position, index in enumerate(request.frame_indices):
                self._uses[index].append((row, position))
        self._frames: dict[int, dict[int, av.VideoFrame]] = {
            row: {} for row in range(len(requests))
        }
        self._decoded: Iterator[tuple[int, av.VideoFrame]] | None = None
        self._get_renderer = lru_cache(8)(partial(video.create_renderer, *size))
        self._lock = threading.Lock()

    def get_frame(self, row: int, position: int) -> av.VideoFrame:
        """One frame of `requests[row]`, downscaled if it is large."""
        while position not in self._frames[row]:
            with self._lock:
                if position not in self._frames[row]:
                    self._decode_next_frame()
        return self._frames[row][position]

    def release(self, row: int) -> None:
        del self._frames[row]

    def _decode_next_frame(self) -> None:
        if self._decoded is None:
            rows = list(self._frames)
            indices = sorted({i for row in rows for i in self.requests[row].frame_indices})
            self._decoded = zip(indices, self.video.get_frames_at(indices), strict=True)
        try:
            index, frame = next(self._decoded)
        except BaseException:
            self._decoded = None  # Other threads must meet the same error, not an ended iterator.
            raise
        downscaled: dict[Region, av.VideoFrame] = {}
        for row, position in self._uses[index]:
            if (frames := self._frames.get(row)) is not None:
                region = self.requests[row].get_region(position)
                if region not in downscaled:
                    downscaled[region] = self._get_renderer(region).shrink(frame)
                frames[position] = downscaled[region]


class ClipFrames:
    """The frames of one request, each converted to RGB on first use. For one thread at a time."""

    def __init__(self, decoding_pass: DecodingPass, row: int) -> None:
        self.video, self.request = decoding_pass.video, decoding_pass.requests[row]
        self.size, self.get_frame = decoding_pass.size, partial(decoding_pass.get_frame, row)
        self._get_renderer = lru_cache(1)(partial(self.video.create_renderer, *self.size))
        self._images: dict[tuple[int, Region], Pixels] = {}

    def get_pixels(self, positions: Sequence[int], framing: Framing = "region") -> Pixels:
        """[T, H, W, 3] for these `positions` among the request's frames."""
        if framing == "region":
            return np.stack([self._render(position) for position in positions])
        picture = self._picture
        if framing == "key_frame":
            return picture.crop(self.get_pixels([self.key_position]))
        return picture.get_square(1, self._subject_offset).crop(self.get_pixels(positions))

    @cached_property
    def key_position(self) -> int:
        """That of the frame which represents the clip best."""
        count = len(self.request.frame_indices)
        return select_key_position(self._framing_pixels, count, MIN_CONTRAST)

    @cached_property
    def _framing_pixels(self) -> Pixels:
        count = len(self.request.frame_indices)
        pixels = self.get_pixels(range(max(1, round(_FRAMING_FRACTION * count))))
        is_blank = compute_contrast(pixels[-1:]) < MIN_CONTRAST
        return self.get_pixels(range(count)) if is_blank else pixels

    @cached_property
    def _picture(self) -> Region:
        (left, top), (width, height) = measure_bars(self._framing_pixels), self.size
        return Region(left, top, width - 2 * left, height - 2 * top)

    @cached_property
    def _subject_offset(self) -> float:
        return find_subject_offset(self._picture.crop(self._framing_pixels))

    def _render(self, position: int) -> Pixels:
        key = _, region = self.request.frame_indices[position], self.request.get_region(position)
        if key not in self._images:
            self._images[key] = self._get_renderer(region)(self.get_frame(position))
        return self._images[key]
