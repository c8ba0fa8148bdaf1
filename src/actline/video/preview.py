"""Downscaled copies of a video for browsers: JPEG frames, and an H.264 preview."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import av

from actline.files import write_atomically
from actline.video.render import Pixels
from actline.video.source import VideoSource

THUMBNAIL_SIZE, PREVIEW_SIZE = 256, 960


def encode_jpeg(image: Pixels) -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def encode_thumbnail(video: VideoSource, frame: av.VideoFrame) -> bytes:
    """The region of `video` in one of its frames, as a small JPEG."""
    return encode_jpeg(video.create_renderer(*fit_size(*video.region[2:], THUMBNAIL_SIZE))(frame))


def iter_frame_jpegs(video: VideoSource, indices: Sequence[int], max_size: int) -> Iterator[bytes]:
    """The frames with the ascending `indices`, at most `max_size` pixels wide and high."""
    render = video.create_renderer(*fit_size(*video.region[2:], max_size))
    return (encode_jpeg(render(frame)) for frame in video.get_frames_at(indices))


def write_preview(video: VideoSource, path: Path) -> None:
    """Write the whole video as a small MP4, with its audio and its timestamps starting at 0."""
    from actline.video.clips import write_clips

    preview = video.get_subclip(range(video.frame_count))
    width, height = fit_size(video.display.width, video.display.height, PREVIEW_SIZE)
    preview.display = replace(video.display, width=width, height=height)
    with write_atomically(path) as temp_path:
        write_clips(preview, [video.duration], [temp_path])


def fit_size(width: int, height: int, max_size: int) -> tuple[int, int]:
    scale = min(1, max_size / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
