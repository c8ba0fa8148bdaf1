"""Resolving the user's inputs (files, directories, arrays) and opening them as videos."""

import io
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeGuard, cast

import av
import numpy as np

from actline.errors import InputError, UsageError, describe_error
from actline.files import MANIFEST_NAME, PathLike
from actline.video.file import VideoFile
from actline.video.render import Pixels
from actline.video.source import VideoSource, get_file_identity
from actline.video.stream import ReadOptions

log = logging.getLogger("actline")

Source = PathLike | Pixels | BinaryIO

STILL_SUFFIXES = frozenset(".jpg .jpeg .jfif .png .webp .bmp .tif .tiff .avif".split())
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .qt .mkv .webm .avi .gif .ts .mts .m2ts .mpg .mpeg .m2v .vob .mxf .flv .f4v "
    ".wmv .asf .ogv .3gp .3g2 .dv .y4m .h264 .h265 .hevc .m2t .360 .dav .264 .265 .mpe "
    ".m1v .m2p .mp2v .mod .tod .tp .trp .wtv .dvr-ms .divx .ogm .rm .rmvb .nut .ivf .obu .mjpeg "
    ".mjpg .mj2 .mk3d .3gpp .insv .dif .gxf".split()
)
# FFmpeg would decode only one tile of these images.
_TILED_SUFFIXES = frozenset((".heic", ".heif"))
MEDIA_SUFFIXES = STILL_SUFFIXES | VIDEO_SUFFIXES | _TILED_SUFFIXES


# Any other suffix in a directory might be a video, so it causes a warning.
_NON_MEDIA_SUFFIXES = frozenset(
    ".txt .md .csv .tsv .json .jsonl .xml .xmp .html .pdf .srt .vtt .edl .otio .eaf .py .log .ini "
    ".db .thm .lrv .wav .mp3 .m4a .aac .flac .npy .npz .safetensors .pkl .xlsx .docx".split()
)


def get_natural_sort_key(path: Path | str) -> list[str | int]:
    """A sort key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def walk_directory(
    directory: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory under `directory` once, with its file names.

    Symlinks are followed. Hidden directories and actline's result directories are skipped.
    """
    visited, pending_roots = set(), [directory]
    while pending_roots:  # Symlinks come last, so that a directory's real path takes precedence.
        start = pending_roots.pop(0)
        for parent, subdirectories, files in os.walk(start, onerror=on_error):
            if (real_path := os.path.realpath(parent)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = [
                name for name in sorted(subdirectories) if is_searchable(Path(parent, name))
            ]
            pending_roots += filter(
                Path.is_symlink, (Path(parent, name) for name in subdirectories)
            )
            yield Path(parent), sorted(name for name in files if not name.startswith("."))


def is_searchable(directory: Path) -> bool:
    return not directory.name.startswith((".", "__MACOSX")) and not os.path.exists(
        directory / MANIFEST_NAME
    )


def find_media(directory: Path) -> list[Path]:
    """List the videos and stills under `directory`, and unreadable paths, which fail on opening."""
    paths: list[Path] = []
    unknown_paths = []
    for parent, files in walk_directory(
        directory, lambda error: paths.append(Path(error.filename))
    ):
        for path in (parent / name for name in files):
            if path.suffix.lower() in MEDIA_SUFFIXES or not os.path.exists(path):
                paths.append(path)
            elif path.suffix.lower() not in _NON_MEDIA_SUFFIXES:
                unknown_paths.append(path)
    if unknown_paths:
        log.warning(
            f"Skipping {len(unknown_paths)} files of unknown types, such as {unknown_paths[0]}. "
            "To read such a file, pass its path directly."
        )
    return sorted(paths, key=get_natural_sort_key)


def to_sources(value: object) -> Source | list[Source]:
    """Normalize a Python argument to one input or a list of inputs.

    A tensor becomes an array, and so does a list of frames of one size.
    """
    if isinstance(value, str | os.PathLike | np.ndarray | io.RawIOBase | io.BufferedIOBase):
        return cast(Source, value)
    if hasattr(value, "detach"):  # a PyTorch tensor, usually channels-first
        pixels: Pixels = value.detach().cpu().numpy()
        channels_first = pixels.ndim > 2 and pixels.shape[-3] == 3 != pixels.shape[-1]
        return np.moveaxis(pixels, -3, -1) if channels_first else pixels
    if isinstance(value, av.VideoFrame):
        return cast(Pixels, value.to_ndarray(format="rgb24"))
    if hasattr(value, "getbands") and hasattr(value, "convert"):  # a Pillow image
        return np.asarray(value.convert("RGB"))
    if hasattr(value, "read") and isinstance(value.read(0), bytes):
        return cast(BinaryIO, value)
    if not isinstance(value, Iterable) or isinstance(
        value, bytes | bytearray | Mapping | io.IOBase
    ):
        raise UsageError(
            "an input must be a path, a file opened in binary mode, a uint8 array or tensor, "
            f"or a list of frames, not {type(value).__name__}"
        )
    items = [to_sources(item) for item in value]
    if any(isinstance(item, list) for item in items):
        raise UsageError("a list within a list of inputs must hold frames of one size")
    shapes = {item.shape if isinstance(item, np.ndarray) else () for item in items}
    is_clip = len(shapes) == 1 and len(shapes.pop()) == 3
    return np.array(items) if is_clip else cast(list[Source], items)


def is_path(source: object) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike)


def is_pipe(source: object) -> TypeGuard[PathLike]:
    """Whether `source` is "-", for standard input, or the path of a FIFO."""
    return is_path(source) and (os.fspath(source) == "-" or Path(source).is_fifo())


def open_pipe(source: PathLike) -> BinaryIO:
    """Unbuffered, so that a read returns what has been written so far."""
    return open(os.dup(0) if os.fspath(source) == "-" else source, "rb", buffering=0)


def is_collection(source: Source, options: ReadOptions) -> bool:
    """Whether `source` is a directory of inputs rather than one input."""
    return is_path(source) and options.fps is None and os.path.isdir(source)


def expand_directories(sources: Source | list[Source], options: ReadOptions) -> list[Source]:
    expanded: list[Source] = []
    for source in sources if isinstance(sources, list) else [sources]:
        media_paths = (
            is_path(source) and is_collection(source, options) and find_media(Path(source))
        )
        expanded += media_paths or [source]
    return expanded


def get_source_name(source: Source) -> str:
    if isinstance(source, np.ndarray):
        return "<array>"
    name = source if is_path(source) else getattr(source, "name", None)
    return os.fspath(name) if is_path(name) else "<file>"


def get_source_identity(source: Source) -> object | None:
    """Return a value that changes whenever the input may have changed, without opening it."""
    with suppress(OSError):
        if is_path(source) and not is_pipe(source):
            files = _list_frame_files(Path(source)) if os.path.isdir(source) else [Path(source)]
            return [get_file_identity(file) for file in files]
    return None


def _list_frame_files(directory: Path) -> list[Path]:
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(
        (p for p in paths if p.suffix.lower() in STILL_SUFFIXES), key=get_natural_sort_key
    )


def open_video(source: Source, options: ReadOptions | None = None) -> VideoSource:
    """Open one input.

    Args:
        source: A video, still, array or open file or, with `options.fps`, a directory of frames.
        options: Which part of it to read.

    Returns:
        The video, with only its first frame decoded.
    """
    name, options = get_source_name(source), options or ReadOptions()
    try:
        video = _open_source(source, options)
    except OSError as error:
        is_url = re.match(r"[a-zA-Z][\w+.-]+:[/\\]", name)
        cause = "actline opens no URL; download it first" if is_url else describe_error(error)
        raise InputError(name, f"cannot be read: {cause}") from error
    except InputError as error:
        raise (
            error if is_path(source) and not is_pipe(source) else InputError(name, error.cause)
        ) from None
    video.name = name
    return video


def _open_source(source: Source, options: ReadOptions) -> VideoSource:
    if is_pipe(source):
        with open_pipe(source) as file:
            return _open_copy(file, options)
    if is_path(source):
        path = Path(source)
        path.stat()
        if path.is_file() and path.suffix.lower() not in STILL_SUFFIXES | _TILED_SUFFIXES:
            return VideoFile(path, options)

    from actline.video.stills import ArrayClip, Stills  # Only these inputs need Pillow.

    if isinstance(source, np.ndarray):
        return ArrayClip(source, options)
    if not is_path(source):
        return _open_copy(cast(BinaryIO, source), options)
    if path.is_dir():
        frames = _list_frame_files(path)
        if not frames or options.fps is None:
            raise InputError(path, f"holds no {'frames' if options.fps else 'videos or stills'}")
        return Stills(path, frames, options)
    if not path.is_file():
        raise InputError(path, "is not a regular file")
    if path.suffix.lower() in _TILED_SUFFIXES:
        raise InputError(path, "is a HEIF image, which cannot be read; save it as JPEG")
    return Stills(path, [path], options)


def _open_copy(file: BinaryIO, options: ReadOptions) -> VideoSource:
    """Copy `file` to a temporary file, since several decoders read a video concurrently."""
    from actline.video.stills import Stills, is_still_file

    temp_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with (path := Path(temp_directory.name, "input")).open("wb") as copy:
        if file.seekable():
            file.seek(0)
        shutil.copyfileobj(file, copy)
    video = Stills(path, [path], options) if is_still_file(path) else VideoFile(path, options)
    video.temporary_directory = temp_directory
    return video
