"""Probing the stream properties that exports to editing programs need."""

from fractions import Fraction
from typing import Literal

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from actline.results import MediaInfo, TimecodeSource
from actline.video.render import Display


def probe_media(
    stream: VideoStream,
    first_frame: av.VideoFrame,
    display: Display,
    first_frame_time: float,
    timecode_source: TimecodeSource | None,
) -> MediaInfo:
    """Describe the file of `stream`. `first_frame_time` is in seconds on the container's clock."""
    container = stream.container
    assert isinstance(container, InputContainer)
    # Audio that starts before 0 is encoder priming, which players skip.
    container_start = max((container.start_time or 0) / av.time_base, 0)
    aspect = stream.sample_aspect_ratio or 1
    return MediaInfo(
        coded_width=first_frame.width,
        coded_height=first_frame.height,
        pixel_aspect=Fraction(aspect.numerator, aspect.denominator),
        rotation=_get_rotation(display),
        audio_tracks=tuple(
            track.cctx.channels
            for track in container.streams.audio
            if track.cctx and track.cctx.channels
        ),
        video_delay=round(max(first_frame_time - container_start, 0.0), 6),
        timecode_source=timecode_source,
    )


def _get_rotation(display: Display) -> Literal[0, 90, 180, 270]:
    if display.transposed:
        return 90 if display.flip_x else 270
    return 180 if display.flip_y else 0
