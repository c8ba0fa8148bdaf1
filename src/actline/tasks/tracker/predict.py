"""Tracking the people in a file or a stream."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from operator import attrgetter

import numpy as np

from actline.errors import UsageError
from actline.files import PathLike
from actline.progress import track_progress
from actline.runtime.cache import ArrayCache, Arrays
from actline.runtime.devices import DeviceConfig
from actline.tasks.tracker.association import Associator
from actline.tasks.tracker.checkpoint import load_checkpoint
from actline.tasks.tracker.detector import PersonDetector
from actline.tasks.tracker.joining import build_tracks
from actline.tasks.tracker.sampling import Detections, DetectionSampler, get_tick
from actline.tasks.tracker.session import TrackingSession
from actline.tasks.tracker.tracks import Track
from actline.video.source import VideoSource
from actline.video.stream import FrameStream

# Increment when a change alters the cached detections, or the tracks that are built from them.
_DETECTIONS_VERSION, _TRACKS_VERSION = 5, 6
_DETECTION_CACHE = ArrayCache("detections")
_BOX_FIELDS = "boxes", "scores", "descriptors"  # of `Detections`, with a row for each box


class PersonTracker:
    """Finds each person's box in every frame. Any number of threads may share it.

    Args:
        detector: A Hugging Face id or a transformers directory; by default DETR ResNet-50.
        device: The device and the precision.
    """

    def __init__(self, detector: PathLike | None, device: DeviceConfig) -> None:
        if not (find_spec("trackers") and find_spec("timm")):
            raise UsageError('tracking people needs trackers and timm; run pip install ".[people]"')
        self.detector = PersonDetector(load_checkpoint(detector), device)

    @property
    def name(self) -> str:
        """The detector's id or directory."""
        return self.detector.checkpoint.weights.repository

    @property
    def key(self) -> object:
        """A cache key that changes with whatever the tracks depend on."""
        return self.detector.key, _DETECTIONS_VERSION, _TRACKS_VERSION

    def compile(self, width: int = 1280, height: int = 720) -> None:
        """Download and compile the detector for pictures of this size, unless it is cached."""
        self.detector.get_engine(self.detector.get_input_size(width, height)).compile()

    def start(self, video: FrameStream) -> TrackingSession:
        """Begin to track a stream whose frames the caller decodes."""
        return TrackingSession(self.detector, video)

    def track(
        self, video: VideoSource, cuts: Sequence[float] = (), cache: bool = True
    ) -> list[Track]:
        """Track the whole of `video`, and join broken tracks. Tracks end at the times `cuts`."""
        span, picture_size = video.span, math.sqrt(video.region.width * video.region.height)
        cut_frames = {i for i in video.get_frame_indices_at(cuts).tolist() if i in span}
        shot_edges = sorted({span.start, *cut_frames, span.stop})
        samples, tracks = self._get_detections(video, shot_edges[:-1], cache), []
        for start, stop in pairwise(shot_edges):
            low, high = (
                bisect_left(samples, video.edges[i], key=attrgetter("time")) for i in (start, stop)
            )
            associator, shot_samples = Associator(), samples[low:high]
            online_ids = np.concatenate([associator.update(sample) for sample in shot_samples])
            tracks += build_tracks(
                shot_samples, online_ids, video.edges[start:stop], start, picture_size
            )
        return [replace(track, id=number) for number, track in enumerate(tracks, 1)]

    def _get_detections(
        self, video: VideoSource, shot_starts: list[int], cache: bool
    ) -> list[Detections]:
        model = self.detector.key, _DETECTIONS_VERSION
        key = model, video.identity, video.region, video.span, shot_starts
        arrays = _DETECTION_CACHE.get_or_compute(
            key, lambda: self._detect_people(video, shot_starts), video, cache
        )
        columns = (np.split(arrays[name], arrays["ends"][:-1]) for name in _BOX_FIELDS)
        rows = zip(arrays["times"].tolist(), *columns, arrays["offsets"], strict=True)
        return [Detections(*row) for row in rows]

    def _detect_people(self, video: VideoSource, shot_starts: list[int]) -> Arrays:
        """Sample the first frame of each tick and of each shot. Others may not be decoded."""
        ticks = [get_tick(time) for time in video.edges[video.span].tolist()]
        resets = set(shot_starts)
        indices = sorted(
            resets.union((video.span.start + 1 + np.flatnonzero(np.diff(ticks))).tolist())
        )
        sampler, samples = DetectionSampler(self.detector, video), []
        frames = zip(indices, video.get_frames_at(indices), strict=True)
        for index, frame in track_progress(frames, len(indices), "Detecting people"):
            if index in resets:
                sampler.reset()
            if sample := sampler.update(float(video.edges[index]), frame):
                samples.append(sample)
        return {
            "times": np.array([sample.time for sample in samples]),
            "offsets": np.array([sample.offset for sample in samples]),
            "ends": np.cumsum([len(sample.boxes) for sample in samples]),
            **{name: np.concatenate([getattr(s, name) for s in samples]) for name in _BOX_FIELDS},
        }
