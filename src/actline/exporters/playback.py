"""The properties of a video file that make a browser display the wrong frame.

Measured in Chromium 156 and Firefox 153; `player.js` compensates for each.
"""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import av
import numpy as np

from actline.errors import InputError
from actline.strip import to_data_url
from actline.video.container import open_container
from actline.video.inputs import open_video
from actline.video.preview import iter_frame_jpegs
from actline.video.source import VideoSource

_MAX_STILLS, _STILL_SIZE = 50, 480
_TIME_TOLERANCE = 0.0015  # seconds; Matroska rounds times to milliseconds


class PlaybackInfo(TypedDict, total=False):
    preroll: float  # seconds that an MP4 edit list hides, and that Firefox plays
    isReordered: bool  # Matroska with B-frames, in which Firefox seeks a few frames early
    audioDelay: float  # seconds; in such a file Chromium cannot seek to before the audio starts


def probe_playback(path: str | Path | None) -> PlaybackInfo:
    """Read the header and the first packet. The result is empty if `path` is not a video file."""
    if not path or not Path(path).is_file():
        return {}
    with suppress(InputError, av.FFmpegError):
        container, stream = open_container(Path(path))
        with container:
            packet = next(container.demux(stream))
            start = float((packet.pts or 0) * (packet.time_base or 0))
            if container.format.name.startswith("matroska") and stream.cctx.has_b_frames:
                audio = [(s.start_time or 0) * (s.time_base or 0) for s in container.streams.audio]
                return {"isReordered": True, "audioDelay": float(min(audio, default=0)) - start}
            return {"preroll": -start} if packet.is_discard and start < 0 else {}
    return {}


def list_frame_times(video: VideoSource) -> list[float] | None:
    """Return each frame's start and the video's end, or None if they are evenly spaced."""
    uniform = np.linspace(0, video.duration, video.frame_count + 1)
    is_uniform = np.abs(video.edges - uniform).max() < _TIME_TOLERANCE
    return None if is_uniform else video.edges.round(6).tolist()


def encode_leading_frames(path: Path, duration: float, segment_starts: list[int]) -> dict[int, str]:
    """Return JPEG data URLs by frame number for the first `duration` seconds of the video.

    At most `_MAX_STILLS` frames are encoded, those in `segment_starts` first.
    """
    with suppress(InputError, av.FFmpegError):
        video = open_video(path)
        frames = range(int(video.get_frame_indices_at(duration)))
        candidates = dict.fromkeys([*(n for n in segment_starts if n in frames), *frames])
        numbers = sorted(list(candidates)[:_MAX_STILLS])
        urls = map(to_data_url, iter_frame_jpegs(video, numbers, _STILL_SIZE))
        return dict(zip(numbers, urls, strict=True))
    return {}
