"""A region that moves, as a video of its own."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from actline.video.render import Display, Pixels, Region, to_video_frame
from actline.video.source import VideoSource

_IMAGE_SIZE = 224  # pixels


@dataclass(frozen=True, eq=False)
class CropPath:
    """A rectangle for each frame from `start_frame`: x, y, width and height in display pixels."""

    start_frame: int
    boxes: NDArray[np.float32]

    @property
    def frame_range(self) -> range:
        return range(self.start_frame, self.start_frame + len(self.boxes))

    @cached_property
    def key(self) -> object:
        return self.start_frame, hashlib.sha256(self.boxes.tobytes()).hexdigest()

    def get_box(self, frame: int) -> list[float]:
        """A frame outside `frame_range` gets the nearest rectangle."""
        return list(self.boxes[np.clip(frame - self.start_frame, 0, len(self.boxes) - 1)].tolist())

    def get_region(self, frame: int) -> Region:
        """The rectangle in whole pixels. It stays within any bounds that it was within."""
        x, y, width, height = map(int, self.get_box(frame))
        return Region(x, y, max(width, 1), max(height, 1))


class MovingCrop(VideoSource):
    """The pixels of `video` along `path`, squeezed to a square, with the same indices and times.

    Where a rectangle leaves the region of `video`, that region's border pixels are repeated.
    """

    def __init__(self, video: VideoSource, path: CropPath) -> None:
        self._video, self._path = video, path
        self.name, self.rate, self.edges = video.name, video.rate, video.edges
        self.display = Display(_IMAGE_SIZE, _IMAGE_SIZE)
        self.region, self.span = Region(0, 0, _IMAGE_SIZE, _IMAGE_SIZE), path.frame_range
        self.is_still = video.is_still

    @property
    def damage(self) -> str | None:
        return self._video.damage

    @property
    def identity(self) -> object:
        identity = self._video.identity
        return identity and (identity, self._video.region, self._path.key)

    def require_unchanged(self) -> None:
        self._video.require_unchanged()

    def get_frames_at(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        # One scale for all frames keeps the crop steady to a fraction of a pixel.
        left, top, *size = self._video.region
        scale = min(1.0, _IMAGE_SIZE / float(np.median(self._path.boxes[:, 2:].min(axis=1))))
        width, height = (max(1, round(scale * length)) for length in size)
        render = self._video.create_renderer(width, height)
        scales = np.tile([width / size[0], height / size[1]], 2)
        for index, frame in zip(indices, self._video.get_frames_at(indices), strict=True):
            box = np.subtract(self._path.get_box(index), [left, top, 0, 0]) * scales
            yield to_video_frame(_resample(render(frame), *box))


def _resample(image: Pixels, x: float, y: float, width: float, height: float) -> Pixels:
    rows, columns = (
        np.arange(int(np.floor(start)), int(np.ceil(start + length)) + 1)
        for start, length in ((y, height), (x, width))
    )
    patch = image.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    x, y = x - columns[0], y - rows[0]
    resized = Image.fromarray(patch).resize(
        (_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BILINEAR, (x, y, x + width, y + height)
    )
    return np.asarray(resized)
