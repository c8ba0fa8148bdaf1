"""Conversion of decoded frames to the input of an H.264 encoder, without leaving YUV."""

from fractions import Fraction
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    Interpolation,
    VideoReformatter,
)
from numpy.typing import ArrayLike, NDArray

from actline.video.render import ACCURATE_FLAGS, Display, get_plane_arrays, guess_matrix
from actline.video.tone import HDR_TRANSFERS, tone_map

_TIME_BASE = Fraction(1, 1000)
_BT601_MATRICES = 5, 6  # BT.470 BG and SMPTE 170M
# The scaler changes a matrix through RGB, which takes half as long as encoding.
_BT601_TO_BT709 = "colorspace", "all=bt709:iall=bt709:ispace=smpte170m:irange=tv:range=tv:fast=1"
_RGB_TO_BT709 = np.array(
    [[0.2126, 0.7152, 0.0722], [-0.11457, -0.38543, 0.5], [0.5, -0.45415, -0.04585]], np.float32
)

Filter = tuple[str, str | None]  # its name and arguments


def convert_to_yuv(rgb: ArrayLike) -> NDArray[np.float32]:
    """Convert RGB [..., 3] from 0 to 255 to limited-range BT.709 YUV."""
    yuv = np.asarray(rgb, np.float32) @ _RGB_TO_BT709.T
    return np.asarray(yuv * np.float32([219, 224, 224]) / 255 + [16, 128, 128], np.float32)


class H264Converter:
    """Converts frames to upright SDR BT.709 `yuv420p`, with square pixels and an even `size`."""

    def __init__(self, display: Display) -> None:
        width, height = display.width + display.width % 2, display.height + display.height % 2
        self.size = width, height
        self._stored_size = (height, width) if display.transposed else (width, height)
        self._orientation = _get_orientation_filters(display)
        self._scaler = VideoReformatter()
        self._graphs: dict[tuple[Filter, ...], av.filter.Graph] = {}
        self._tone_mappers: dict[tuple[int, bool], _ToneMapper] = {}

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        matrix, filters = guess_matrix(frame), self._orientation
        if frame.color_trc in HDR_TRANSFERS:
            tone = frame.color_trc, frame.color_primaries != ColorPrimaries.BT709
            if tone not in self._tone_mappers:
                self._tone_mappers[tone] = _ToneMapper(*tone)
            frame = self._scale(frame, "yuv420p10le", None, Colorspace.BT2020)
            frame = self._tone_mappers[tone](frame)
        elif matrix == Colorspace.ITU601 or frame.colorspace in _BT601_MATRICES:
            frame = self._scale(frame, "yuv420p", Colorspace.ITU601, Colorspace.ITU601)
            filters = _BT601_TO_BT709, *filters
        else:
            frame = self._scale(frame, "yuv420p", matrix, Colorspace.ITU709)
        if not filters:
            return frame
        if filters not in self._graphs:
            self._graphs[filters] = graph = av.filter.Graph()
            graph.threads = 1
            source = graph.add_buffer(frame, time_base=_TIME_BASE)
            nodes = (graph.add(name, arguments) for name, arguments in filters)
            graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
        self._graphs[filters].vpush(frame)
        return self._graphs[filters].vpull()

    def _scale(
        self, frame: av.VideoFrame, pixel_format: str, source: Colorspace | None, target: Colorspace
    ) -> av.VideoFrame:
        is_yuv = frame.format.name.startswith("yuv")
        return self._scaler.reformat(
            frame,
            *self._stored_size,
            pixel_format,
            src_colorspace=source,
            dst_colorspace=target,
            dst_color_range=ColorRange.MPEG,
            interpolation=Interpolation.BILINEAR if is_yuv else ACCURATE_FLAGS,
        )


class _ToneMapper:
    """Applies `tone_map` to `yuv420p10le` frames, memoised by colour. It returns `yuv420p`.

    A video uses few of the possible colours, so most pages of the tables are never allocated.
    """

    def __init__(self, transfer: int, wide_gamut: bool) -> None:
        self._transfer, self._wide_gamut = transfer, wide_gamut
        # An entry of 0 is not computed yet. Limited-range values are at least 16.
        self._luma = np.zeros(2**26, np.uint8)  # by 8 bits of U, 8 of V and 10 of Y
        self._chroma = np.zeros(2**27, "<u2")  # U and V, by 10 bits of U, 10 of V and 7 of Y

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        y, u, v = (plane & 1023 for plane in get_plane_arrays(frame))
        u, v = u.astype(np.intp), v.astype(np.intp)
        result = av.VideoFrame(frame.width, frame.height, "yuv420p")
        luma, *chroma = get_plane_arrays(result)
        offsets = (u >> 2 << 18 | v >> 2 << 10).repeat(2, axis=1)
        for row in (0, 1):
            indices = offsets | y[row::2]
            luma[row::2] = self._look_up(self._luma, indices, (10, 8))
        pairs = self._look_up(self._chroma, u << 17 | v << 7 | y[::2, ::2] >> 3, (7, 10))
        chroma[0][:], chroma[1][:] = pairs & 255, pairs >> 8
        return result

    def _look_up(
        self, table: NDArray[Any], indices: NDArray[np.intp], bits: tuple[int, int]
    ) -> NDArray[Any]:
        """`bits` is how many an index has for Y, and for each of U and V."""
        values = table.take(indices)
        if not values.all():
            is_new = values == 0
            new, (y_bits, uv_bits) = indices[is_new], bits
            u, v, y = np.unravel_index(new, (2**uv_bits, 2**uv_bits, 2**y_bits))
            steps = 2 ** (10 - np.array([y_bits, uv_bits, uv_bits], np.float32))
            codes = (np.stack([y, u, v], axis=-1, dtype=np.float32) + 0.5) * steps - 0.5
            rgb = tone_map(64 * codes, self._transfer, self._wide_gamut)
            y, u, v = np.rint(convert_to_yuv(rgb)).astype(np.intp).T
            values[is_new] = table[new] = y if table is self._luma else u | v << 8
        return np.asarray(values)


def _get_orientation_filters(display: Display) -> tuple[Filter, ...]:
    if display.transposed:
        direction = ("cclock_flip", "clock", "cclock", "clock_flip")
        return (("transpose", direction[display.flip_x + 2 * display.flip_y]),)
    # `vflip` only negates the line size, so a copy follows it.
    return (("hflip", None),) * display.flip_x + (("vflip", None), ("copy", None)) * display.flip_y
