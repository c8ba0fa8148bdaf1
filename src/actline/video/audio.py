"""Reading a video's audio by sample index, aligned with its frames."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
from av.audio.stream import AudioStream
from numpy.typing import NDArray

from actline.video.container import open_container
from actline.video.index import DISCONTINUOUS_FORMATS, MAX_JUMP_SECONDS

_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
_LAYOUTS = {1: "mono", 6: "5.1"}  # Anything else is mixed to stereo.
_MAX_DRIFT_SECONDS = 0.02  # Timestamps are rounded; only more drift is a gap or an overlap.
_MIN_JUMP_SECONDS = -0.5  # Drift below this or above `MAX_JUMP_SECONDS` is a discontinuity.

Samples = NDArray[np.float32]  # [channels, count]


class AudioTrack:
    """One audio track. Sample 0 is at `origin` seconds on the container's clock."""

    def __init__(self, path: Path, index: int, origin: float) -> None:
        self._container = open_container(path)[0]
        stream = self._container.streams.audio[index]
        self.rate = stream.cctx.rate if stream.cctx.rate in _AAC_RATES else 48000
        self.layout = _LAYOUTS.get(stream.cctx.channels, "stereo")
        self._buffer: Samples = np.zeros((av.AudioLayout(self.layout).nb_channels, 0), np.float32)
        self._buffer_start = 0
        self._blocks = self._decode(stream, origin)

    @classmethod
    def open_all(cls, path: Path, origin: float) -> list[AudioTrack]:
        with open_container(path)[0] as container:
            indices = [
                i for i, s in enumerate(container.streams.audio) if s.cctx and s.cctx.channels
            ]
        return [cls(path, index, origin) for index in indices]

    def read_samples(self, start: int, stop: int) -> Samples:
        """Return samples `start` to `stop`, which must follow the last call's. Gaps are zeros."""
        samples = np.zeros((len(self._buffer), stop - start), np.float32)
        while True:
            offset, buffer_stop = self._buffer_start, self._buffer_start + self._buffer.shape[1]
            low, high = max(start, offset), min(stop, buffer_stop)
            if low < high:
                overlap = self._buffer[:, low - offset : high - offset]
                samples[:, low - start : high - start] = overlap
            if buffer_stop >= stop or not (block := next(self._blocks, None)):
                return samples
            self._buffer_start, self._buffer = block

    def close(self) -> None:
        self._container.close()

    def _decode(self, stream: AudioStream, origin: float) -> Iterator[tuple[int, Samples]]:
        can_jump = self._container.format.name in DISCONTINUOUS_FORMATS
        position, input_format = None, None
        for packet in self._container.demux(stream):
            frames = []
            with suppress(av.FFmpegError):  # Skip a corrupt packet, as players do.
                frames = packet.decode()
            for frame in frames:
                if frame.time is not None:
                    pts_position = round((frame.time - origin) * self.rate)
                    drift = 0.0 if position is None else (pts_position - position) / self.rate
                    if can_jump and not _MIN_JUMP_SECONDS < drift < MAX_JUMP_SECONDS:
                        origin += drift
                    elif position is None or abs(drift) > _MAX_DRIFT_SECONDS:
                        position = pts_position
                position = position or 0
                frame_format = frame.format.name, frame.layout.name, frame.rate
                if frame_format != input_format:
                    input_format = frame_format
                    resampler = av.AudioResampler("fltp", self.layout, self.rate)
                for converted in resampler.resample(frame):
                    yield position, np.asarray(converted.to_ndarray(), np.float32)
                    position += converted.samples
