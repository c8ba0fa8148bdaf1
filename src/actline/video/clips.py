"""Writing ranges of a video as frame-exact H.264 files with every audio track."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import chain, groupby, pairwise
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc
from av.video.stream import VideoStream

from actline.progress import track_progress
from actline.video.audio import AudioTrack
from actline.video.deinterlace import deinterlace_frames
from actline.video.file import VideoFile
from actline.video.h264 import H264Converter
from actline.video.source import VideoSource
from actline.video.stream import TIME_TOLERANCE, TimedFrame

TIME_BASE = Fraction(1, 120_000)  # It divides the frame duration of every common rate.
_BT709_MATRIX = 1
# Without B-frames, an MP4 keeps the duration of every frame of a variable-rate video.
X264_OPTIONS = {"crf": "18", "preset": "veryfast", "bf": "0"}
# The default AAC coder can loop forever, as on a mono tone that starts after silence.
AAC_OPTIONS = {"aac_coder": "twoloop", "b": "192000"}

Draw = Callable[[float, av.VideoFrame], None]


def write_clips(
    video: VideoSource, ends: Sequence[float], paths: Sequence[Path], draw: Draw | None = None
) -> None:
    """Write the video's span in consecutive clips, each up to its end time in `ends`.

    `draw` receives each frame's time, and the output of `H264Converter` to modify in place.
    """
    converter = H264Converter(video.display)

    def convert_frames(frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
        for time, frame in deinterlace_frames(frames):
            converted = converter(frame)
            if draw:
                converted.make_writable()  # It may share its pixels with a reference frame.
                draw(time, converted)
            yield time, converted

    with ExitStack() as stack:
        audio_tracks = (
            AudioTrack.open_all(video.path, video.clock_start)
            if isinstance(video, VideoFile)
            else []
        )
        for track in audio_tracks:
            stack.enter_context(closing(track))
        task_name = f"{'Drawing on' if draw else 'Writing clips of'} {video.name}"
        frames = track_progress(video.iter_frames(), len(video.span), task_name)
        boundaries = np.array(ends[:-1]) - TIME_TOLERANCE
        for index, group in groupby(frames, lambda item: int(boundaries.searchsorted(item[0]))):
            clip = convert_frames(group)
            _write_clip(paths[index], clip, ends[index], video.rate, converter.size, audio_tracks)


def add_h264_stream(
    file: OutputContainer, rate: Fraction, size: tuple[int, int], options: Mapping[str, str]
) -> VideoStream:
    """Add an x264 stream for the output of `H264Converter`, with timestamps in `TIME_BASE`."""
    stream = file.add_stream("libx264", rate, dict(options), time_base=TIME_BASE)
    encoder = stream.cctx
    encoder.width, encoder.height = size
    encoder.time_base, encoder.thread_type = TIME_BASE, "AUTO"
    encoder.colorspace, encoder.color_range = _BT709_MATRIX, ColorRange.MPEG
    encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    return stream


def _write_clip(
    path: Path,
    frames: Iterable[tuple[float, av.VideoFrame]],
    end: float,
    rate: Fraction,
    size: tuple[int, int],
    audio_tracks: Sequence[AudioTrack],
) -> None:
    with av.open(f"file:{path}", "w", "mp4", container_options={"movflags": "faststart"}) as file:
        stream = add_h264_stream(file, rate, size, X264_OPTIONS)
        audio_streams = [
            file.add_stream("aac", s.rate, dict(AAC_OPTIONS), layout=s.layout) for s in audio_tracks
        ]
        durations: dict[int | None, int] = {}

        def encode_frame(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations.pop(packet.pts)
                file.mux(packet)

        start, previous_pts = None, -1
        for (time, frame), (next_time, _) in pairwise(chain(frames, [(end, None)])):
            assert frame is not None
            start = time if start is None else start
            frame.pts = previous_pts = max(round((time - start) / TIME_BASE), previous_pts + 1)
            durations[previous_pts] = max(1, round((next_time - time) / TIME_BASE))
            frame.time_base, frame.pict_type = TIME_BASE, PictureType.NONE
            encode_frame(frame)
            for track, audio_stream in zip(audio_tracks, audio_streams, strict=True):
                clip_offset, first, stop = (round(t * track.rate) for t in (start, time, next_time))
                if stop > first:
                    audio_frame = av.AudioFrame.from_ndarray(
                        track.read_samples(first, stop), "fltp", track.layout
                    )
                    audio_frame.sample_rate, audio_frame.pts = track.rate, first - clip_offset
                    file.mux(audio_stream.encode(audio_frame))
        encode_frame(None)
        for audio_stream in audio_streams:
            file.mux(audio_stream.encode())
