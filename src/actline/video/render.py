"""Conversion of decoded frames to RGB as a player displays them, for every model's input."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, cast

import av
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    Interpolation,
    VideoReformatter,
)
from numpy.typing import NDArray

from actline.video.deinterlace import TopFieldFilter
from actline.video.tone import HDR_TRANSFERS, tone_map

Pixels = NDArray[np.uint8]

_UNSPECIFIED_MATRIX = 2
# Without these flags the scaler's conversion to RGB is up to three levels too dark.
ACCURATE_FLAGS = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_SMALL_FRAME_PIXELS = 180_000  # pixels; shrinking one of these first would save little
_MIN_LINES_PER_OUTPUT_LINE = 1.5  # Aliasing then changes features about as much as int8 does.
_PLANAR_FORMATS = "yuv420p", "yuvj420p", "yuv422p", "yuv420p10le", "yuv422p10le"


class Region(NamedTuple):
    """A rectangle in display pixels."""

    x: int
    y: int
    width: int
    height: int

    def get_square(self, fraction: float = 1.0, offset: float = 0.5) -> Region:
        """A square of `fraction` of the shorter side, at `offset` (0 to 1) along the longer."""
        side = max(1, round(fraction * min(self.width, self.height)))
        offset_x, offset_y = (offset, 0.5) if self.width >= self.height else (0.5, offset)
        left, top = int((self.width - side) * offset_x), int((self.height - side) * offset_y)
        return Region(self.x + left, self.y + top, side, side)

    def crop(self, frames: Pixels) -> Pixels:
        """Crop `frames` [T, H, W, 3] to this rectangle."""
        return frames[:, self.y : self.y + self.height, self.x : self.x + self.width]


@dataclass(frozen=True)
class Display:
    """A video's display size, and the transform from its stored orientation."""

    width: int
    height: int
    transposed: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, pixel_aspect: float) -> Self:
        width, height = max(1, round(frame.width * pixel_aspect)), frame.height
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls(width, height)
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return cls(height, width, transposed=True, flip_x=c < 0, flip_y=b < 0)
        return cls(width, height, flip_x=a < 0, flip_y=d < 0)


class Renderer:
    """Renders one region of a video's frames at a fixed size. Not thread-safe."""

    def __init__(
        self, display: Display, region: Region, width: int, height: int, low_res: bool = False
    ) -> None:
        self._display, self._is_low_res = display, low_res
        self._size, self._top_field, self._region = (width, height), TopFieldFilter(), region
        self._downscaler, self._scaler, self._upscaler = (VideoReformatter() for _ in range(3))
        self._line_buffers: dict[tuple[int, int, str], av.VideoFrame] = {}
        # Scale the whole frame so that the region comes out at the output size, then slice.
        # A small region is upscaled after slicing, to avoid upscaling the whole frame.
        scale_x, scale_y = width / region.width, height / region.height
        if display.width * scale_x * display.height * scale_y > max(
            display.width * display.height, 4 * width * height
        ):
            scale_x = scale_y = 1.0
        crop_width, crop_height = round(region.width * scale_x), round(region.height * scale_y)
        scaled_width, scaled_height = (
            round(display.width * scale_x),
            round(display.height * scale_y),
        )
        left = min(round(region.x * scale_x), scaled_width - crop_width)
        top = min(round(region.y * scale_y), scaled_height - crop_height)
        self.stored_size = (
            (scaled_height, scaled_width) if display.transposed else (scaled_width, scaled_height)
        )
        self._slice = np.s_[top : top + crop_height, left : left + crop_width]

    def __call__(self, frame: av.VideoFrame) -> Pixels:
        pixels = self._to_rgb(frame)
        if self._display.transposed:
            pixels = pixels.swapaxes(0, 1)
        pixels = pixels[:: -1 if self._display.flip_y else 1, :: -1 if self._display.flip_x else 1]
        pixels = np.ascontiguousarray(pixels[self._slice])
        if pixels.shape[1::-1] != self._size:
            upscaled = self._upscaler.reformat(
                to_video_frame(pixels), *self._size, interpolation=ACCURATE_FLAGS, threads=1
            )
            pixels = np.ascontiguousarray(upscaled.to_ndarray())
        return pixels

    def copy(self) -> Renderer:
        """Return an equivalent renderer for another thread."""
        return Renderer(self._display, self._region, *self._size, self._is_low_res)

    def shrink(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Downscale a large frame in YUV: a fast first step whose output is small to buffer."""
        (width, height), frame = self.stored_size, self._top_field(frame)
        is_large = frame.width * frame.height > max(2 * width * height, _SMALL_FRAME_PIXELS)
        if not is_large or not frame.format.name.startswith("yuv"):
            return frame
        pixel_format = "yuv420p10le" if frame.color_trc in HDR_TRANSFERS else "yuv420p"
        matrix = guess_matrix(frame)  # It could not be guessed from the new size.
        return self._downscaler.reformat(
            self._drop_lines(frame), width, height, pixel_format, matrix, matrix, threads=1
        )

    def _drop_lines(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Keep every nth line of a very large frame, since each line costs the scaler the same."""
        step = int(frame.height / self.stored_size[1] / _MIN_LINES_PER_OUTPUT_LINE)
        # A remainder would shift the picture.
        step = next((n for n in range(step, 1, -1) if frame.height % (2 * n) == 0), 1)
        if step == 1 or frame.format.name not in _PLANAR_FORMATS:
            return frame
        layout = frame.width, frame.height // step, frame.format.name
        if layout not in self._line_buffers:
            self._line_buffers = {layout: av.VideoFrame(*layout)}
        lines = self._line_buffers[layout]
        for target, source in zip(get_plane_arrays(lines), get_plane_arrays(frame), strict=True):
            target[:] = source[step // 2 :: step]
        for name in ("colorspace", "color_range", "color_trc", "color_primaries"):
            setattr(lines, name, getattr(frame, name))
        return lines

    def _to_rgb(self, frame: av.VideoFrame) -> Pixels:
        (width, height), frame = self.stored_size, self._top_field(frame)
        if not self._is_low_res:
            frame = self.shrink(frame)
        elif frame.width > 6 * width and frame.height > 6 * height:
            # Subsample to 4x4 pixels per output pixel before area averaging.
            frame = self._downscaler.reformat(
                frame, 4 * width, 4 * height, interpolation=Interpolation.POINT, threads=1
            )
        flags = Interpolation.AREA if self._is_low_res else ACCURATE_FLAGS
        scale = partial(self._scaler.reformat, frame, width, height, interpolation=flags, threads=1)
        if frame.color_trc in HDR_TRANSFERS:
            # The scaler's own 16-bit RGB has wrong colours at some sizes.
            planes = scale(
                "yuv444p16le", dst_colorspace=Colorspace.BT2020, dst_color_range=ColorRange.MPEG
            )
            wide_gamut = frame.color_primaries != ColorPrimaries.BT709
            return tone_map(planes.to_ndarray(channel_last=True), frame.color_trc, wide_gamut)
        return cast(Pixels, scale("rgb24", src_colorspace=guess_matrix(frame)).to_ndarray())


def guess_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """For untagged video, as players do: BT.709 for HD, else BT.601."""
    if frame.colorspace != _UNSPECIFIED_MATRIX or frame.format.is_rgb:
        return None
    return Colorspace.ITU709 if frame.width >= 1280 or frame.height > 576 else Colorspace.ITU601


def get_plane_arrays(frame: av.VideoFrame) -> list[NDArray[Any]]:
    """Return a view [H, W] of each plane of a planar frame."""
    dtype = np.dtype("<u2" if frame.format.components[0].bits > 8 else "u1")
    return [
        np.ndarray((plane.height, plane.width), dtype, plane, 0, (plane.line_size, dtype.itemsize))
        for plane in frame.planes
    ]


def to_video_frame(pixels: Pixels) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
