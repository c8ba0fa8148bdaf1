"""Opening a video container safely, and detecting truncation."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from actline.errors import InputError, describe_error
from actline.video.stream import MAX_PIXELS

# Playlists would open other files, and FFmpeg renders plain text as a video.
_NON_VIDEO_FORMATS = {"hls", "dash", "concat", "imf", "sdp", "tty", "bin", "xbin", "adf", "idf"}
_ESSENTIAL_CHUNKS = (b"RIFF", b"mdat", b"moof", b"moov")
_MATROSKA_FRAME_STARTS = (b"\xa3", b"\xa0", b"\x1f")  # SimpleBlock, BlockGroup, Cluster
LARGE_FRAME_PIXELS = 500_000

# Errors spread from reference frames, so "all" is only for tiny images. "noref" is near exact.
UnfilteredFrames = Literal["none", "noref", "all"]


def open_container(path: Path) -> tuple[InputContainer, VideoStream]:
    """Open `path` and select its main video stream. The caller closes the container."""
    try:
        container = av.open(
            f"file:{path.absolute()}",
            options={"protocol_whitelist": "file", "max_pixels": str(MAX_PIXELS)},
        )
    except av.FFmpegError as error:
        raise InputError(path, _describe_open_error(path, error)) from error
    return container, select_video_stream(container, path)


def select_video_stream(
    container: InputContainer, source: Path | str, allows_playlist: bool = False
) -> VideoStream:
    """The main video stream. If there is no usable one, close the container and raise."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    areas = {s: s.cctx.width * s.cctx.height if s.cctx else 0 for s in streams}
    candidates = [
        s for s in streams if areas[s] >= max(areas.values()) / 2
    ]  # The others are previews.
    stream = max(
        candidates,
        key=lambda s: (bool(s.disposition & Disposition.default), areas[s]),
        default=None,
    )
    if container.format.name in _NON_VIDEO_FORMATS - ({"hls"} if allows_playlist else set()):
        cause = "is text or a playlist, not a video"
    elif stream is None:
        cause = "has no video stream"
    elif stream.cctx is None:
        cause = "uses a video codec that cannot be decoded"
    elif areas[stream] > MAX_PIXELS:
        cause = f"is {stream.cctx.width}x{stream.cctx.height}, over the limit of 16384x8192 pixels"
    else:
        stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}
        return stream
    container.close()
    raise InputError(source, cause)


def skip_loop_filter(stream: VideoStream, frames: UnfilteredFrames) -> None:
    """Decode these `frames` without deblocking, unless they are so small that it matters."""
    if (decoder := stream.cctx).width * decoder.height >= LARGE_FRAME_PIXELS:
        decoder.options = {**decoder.options, "skip_loop_filter": frames}


def _describe_open_error(path: Path, error: av.FFmpegError) -> str:
    if isinstance(error, PermissionError):
        return f"cannot be read: {describe_error(error)}"
    with path.open("rb") as file:
        header = file.read(8)
    if not header:
        return "is empty"
    if header[4:] == b"ftyp":
        return (
            "is truncated or damaged: its index (the moov box) is unusable, so 0 frames were read"
        )
    cause = describe_error(error)
    return f"is not a video in a known format, or is damaged: 0 frames were read ({cause})"


def is_truncated(path: Path, container: InputContainer, packets_end: int) -> bool:
    """Whether the file is shorter than its container structure declares.

    Header durations and frame counts are ignored, since they are often wrong in intact files.
    `packets_end` is the byte offset after the last readable packet.
    """
    size = path.stat().st_size
    format_name = container.format.name.split(",")[0]
    with path.open("rb") as file:
        if format_name in ("mov", "avi"):  # Phones append trailers that are not chunks at all.
            chunks = iter_top_level_chunks(file, size, riff=format_name == "avi")
            return any(end > size and name in _ESSENTIAL_CHUNKS for name, _, end in chunks)
        if format_name == "matroska":
            return _is_matroska_truncated(file, size, packets_end)
        if format_name == "mpegts":
            packet_size = _detect_packet_size(file)
            return packet_size is not None and size % packet_size != 0
        if format_name == "ogg":  # The last page, at most 64 kB long, has the end-of-stream flag.
            file.seek(max(0, size - 2**16))
            return not int.from_bytes(file.read().rpartition(b"OggS\0")[2][:1]) & 4
        if format_name == "gif":
            file.seek(max(0, size - 256))
            return not file.read().rstrip(b"\0\r\n").endswith(b"\0;")
    return False


def _detect_packet_size(file: BinaryIO) -> int | None:
    """Return the packet size of a transport stream, from the spacing of its sync bytes ("G")."""
    header = file.read(1024)
    layouts = (188, 0), (192, 4), (204, 0)
    return next(
        (size for size, offset in layouts if header[offset::size].startswith(b"GGGG")), None
    )


def has_sync_error(path: Path, start: int, stop: int) -> bool:
    """Whether a transport stream lacks a sync byte between the offsets `start` and `stop`."""
    with path.open("rb") as file:
        packet_size = _detect_packet_size(file)
        file.seek(start)
        data = file.read(min(max(stop - start, 0), 2**24))
    return packet_size is not None and bool(
        data[4 * (packet_size == 192) :: packet_size].strip(b"G")
    )


def iter_top_level_chunks(
    file: BinaryIO, size: int, riff: bool
) -> Iterator[tuple[bytes, int, int]]:
    """Yield (name, start, end) of each top-level chunk of an MP4 or, with `riff`, an AVI file."""
    position = 0
    while position + 16 <= size:
        file.seek(position)
        header = file.read(16)
        if riff:
            name, length = struct.unpack("<4sI", header[:8])
            length = 0 if length == 0xFFFFFFFF else length + 8  # all ones: written to a pipe
        else:
            length, name, long_length = struct.unpack(">I4sQ", header)
            length = long_length if length == 1 else length
        if length < 8:
            return
        yield name, position, position + length
        position += length


def _is_matroska_truncated(file: BinaryIO, size: int, packets_end: int) -> bool:
    header = file.read(256)
    offset = header.find(b"\x18\x53\x80\x67") + 4  # the Segment, whose length comes next
    if not 4 <= offset < len(header):
        return False
    width = 9 - header[offset].bit_length()
    unknown_length = (1 << 7 * width) - 1
    length = int.from_bytes(header[offset : offset + width]) & unknown_length
    if length != unknown_length:
        return offset + width + length > size
    # A live recording has no length. It is truncated if a frame starts after the last whole one.
    file.seek(packets_end + 4)  # A packet's position is that of its 4-byte block header.
    return file.read(1) in _MATROSKA_FRAME_STARTS
