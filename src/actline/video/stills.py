"""Inputs that are not video files: a still, a directory of numbered frames, or an array."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from actline.errors import InputError, describe_error
from actline.progress import record_heartbeat
from actline.video.render import Display, Pixels, to_video_frame
from actline.video.source import VideoSource, get_file_identity, get_file_version
from actline.video.stream import MAX_PIXELS, ReadOptions

DEFAULT_FPS = 25.0
# Pillow can also open formats by running other programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")


def read_still(path: Path) -> Pixels:
    """Read RGB [H, W, 3], applying the EXIF orientation and compositing alpha over white."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=_FORMATS) as original,
        ):
            if original.width * original.height > MAX_PIXELS:
                raise ValueError(f"{original.width}x{original.height} is too many pixels")
            image = ImageOps.exif_transpose(original)
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.asarray(image.convert("RGB"))
    except UnidentifiedImageError as error:
        raise InputError(path, "is not a picture in a known format") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(path, f"cannot be read as a picture: {describe_error(error)}") from error


def is_still_file(path: Path) -> bool:
    """Detect a still from the file's content. A GIF counts as a video."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=_FORMATS[:-1]):
        return True
    return False


def _build_frame_times(count: int, options: ReadOptions) -> tuple[NDArray[np.float64], Fraction]:
    fps = options.fps or DEFAULT_FPS
    return np.arange(count + 1) / fps, Fraction(fps).limit_denominator(1001)


class Stills(VideoSource):
    """A sequence of image files. A still is a video of one frame."""

    def __init__(self, path: Path, files: Sequence[Path], options: ReadOptions) -> None:
        self.path, self._files, self.is_still = path, files, len(files) == 1
        versions = {file: get_file_version(file) for file in files}
        self._first_image = read_still(files[0])
        self._read_errors: dict[int, InputError] = {}
        height, width = self._first_image.shape[:2]
        times = _build_frame_times(len(files), options)
        super().__init__(str(path), Display(width, height), *times, options, versions)

    @property
    def identity(self) -> object:
        return (
            None
            if self.temporary_directory
            else ([*map(get_file_identity, self._files)], self.rate)
        )

    @property
    def damage(self) -> str | None:
        if not self._read_errors:
            return None
        index = min(self._read_errors)
        return (
            f"damaged at {self.edges[index]:.2f} s (frame {index}), where "
            f"{self._read_errors[index]}; the rest was read, to {self.end:.2f} s"
        )

    def get_frames_at(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        current_index, frame = 0, to_video_frame(self._first_image)
        for index in indices:
            record_heartbeat()
            if index != current_index:
                try:
                    current_index, frame = index, to_video_frame(read_still(self._files[index]))
                except InputError as error:
                    self._read_errors[index] = error
            yield frame


class ArrayClip(VideoSource):
    """RGB frames in memory: uint8 [T, H, W, 3], or [H, W, 3] for a still."""

    NAME = "<array>"

    def __init__(self, pixels: Pixels, options: ReadOptions) -> None:
        self._pixels = pixels[None] if pixels.ndim == 3 else pixels
        shape = self._pixels.shape
        if pixels.dtype != np.uint8 or len(shape) != 4 or shape[3] != 3 or not pixels.size:
            raise InputError(
                self.NAME,
                f"a clip must be uint8 RGB [frames, height, width, 3], not {pixels.dtype} "
                f"{list(pixels.shape)}",
            )
        self.is_still, times = shape[0] == 1, _build_frame_times(shape[0], options)
        super().__init__(self.NAME, Display(shape[2], shape[1]), *times, options)

    def get_frames_at(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        return (to_video_frame(self._pixels[index]) for index in indices)
