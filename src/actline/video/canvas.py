"""Drawing on a `yuv420p` frame in place. Only the pixels that a shape covers are touched."""

from collections.abc import Iterator
from functools import lru_cache

import av
import numpy as np
from numpy.typing import NDArray

from actline.video.h264 import convert_to_yuv
from actline.video.render import Pixels, Region, get_plane_arrays

Colour = tuple[int, int, int]  # RGB


class Sprite:
    """An RGBA image [H, W, 4], converted once to YUV planes with premultiplied alpha."""

    def __init__(self, rgba: Pixels) -> None:
        self.height, self.width = rgba.shape[:2]
        padded = np.pad(rgba, [(0, self.height % 2), (0, self.width % 2), (0, 0)], mode="edge")
        alpha = np.rint(padded[..., 3] * np.float32(256 / 255))
        y, u, v = np.moveaxis(convert_to_yuv(padded[..., :3]), -1, 0) * alpha
        layers = (y, alpha), (_subsample(u), _subsample(alpha)), (_subsample(v), _subsample(alpha))
        # In 8.8 fixed point. A blend is then `(pixel * transmission + colour) >> 8`.
        self.layers = [
            ((colour + 128).astype(np.uint16), (256 - opacity).astype(np.uint16))
            for colour, opacity in layers
        ]


class Canvas:
    """The planes of a writable `yuv420p` frame. Shapes are clipped to it."""

    def __init__(self, frame: av.VideoFrame) -> None:
        self._planes = get_plane_arrays(frame)

    def fill(self, region: Region, colour: Colour) -> None:
        x, y, width, height = region
        for plane, shift, value in zip(self._planes, (0, 1, 1), _get_yuv(colour), strict=True):
            left, top, right, bottom = (
                max(edge, 0) >> shift for edge in (x, y, x + width + shift, y + height + shift)
            )
            plane[top:bottom, left:right] = value

    def outline(self, region: Region, thickness: int, colour: Colour) -> None:
        """Draw a rectangle's border, on its inside."""
        for edge in _iter_edges(region, thickness):
            self.fill(edge, colour)

    def blend(self, sprite: Sprite, x: int, y: int) -> None:
        """Draw `sprite` with its top left corner at `x` and `y`."""
        for plane, shift, (colour, transmission) in zip(
            self._planes, (0, 1, 1), sprite.layers, strict=True
        ):
            left, top, (height, width) = x >> shift, y >> shift, colour.shape
            target = plane[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
            row, column = max(-top, 0), max(-left, 0)
            visible = np.s_[row : row + target.shape[0], column : column + target.shape[1]]
            blended = target * transmission[visible]
            blended += colour[visible]
            np.right_shift(blended, 8, out=target, casting="unsafe")


def _iter_edges(region: Region, thickness: int) -> Iterator[Region]:
    x, y, width, height = region
    yield from (Region(x, top, width, thickness) for top in (y, y + height - thickness))
    yield from (Region(left, y, thickness, height) for left in (x, x + width - thickness))


def _subsample(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    return (plane[::2, ::2] + plane[::2, 1::2] + plane[1::2, ::2] + plane[1::2, 1::2]) / 4


@lru_cache(1024)
def _get_yuv(colour: Colour) -> list[int]:
    return [round(value) for value in convert_to_yuv(colour).tolist()]
