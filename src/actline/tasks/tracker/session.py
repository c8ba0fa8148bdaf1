"""Tracking people in a stream, with a bounded look-ahead."""

import heapq
import math
from collections import deque

import av
import numpy as np

from actline.tasks.tracker.association import Associator
from actline.tasks.tracker.detector import PersonDetector
from actline.tasks.tracker.sampling import DetectionSampler
from actline.tasks.tracker.tracks import Boxes, FrameBoxes, resample_boxes
from actline.video.stream import FrameStream


class TrackingSession:
    """Takes one stream's frames in order, and returns their boxes as they become final.

    A frame is final when every active track has been detected in it or after it. A lost track is
    active for `MAX_LOST_SECONDS`, which bounds the look-ahead. Not thread-safe.
    """

    def __init__(self, detector: PersonDetector, video: FrameStream) -> None:
        self._sampler, self._associator = DetectionSampler(detector, video), Associator()
        self._pending: deque[tuple[int, float]] = deque()  # frame indices and times
        self._observations: dict[int, deque[tuple[float, Boxes]]] = {}  # times and boxes, by id
        self._cut_times: list[float] = []

    def get_latest_boxes(self) -> dict[int, Boxes]:
        """The last detected box of each active track, without look-ahead."""
        return {key: self._observations[key][-1][1] for key in sorted(self._associator.active_ids)}

    def add_cut(self, time: float) -> None:
        """End all tracks before the first frame from `time` that has not been pushed yet."""
        heapq.heappush(self._cut_times, time)

    def update(self, frame_index: int, time: float, frame: av.VideoFrame) -> list[FrameBoxes]:
        """Push the next frame, which may be downscaled. Return the frames that became final."""
        final_frames = []
        while self._cut_times and self._cut_times[0] <= time:
            heapq.heappop(self._cut_times)
            final_frames += self.flush()
        self._pending.append((frame_index, time))
        if (detections := self._sampler.update(time, frame)) is None:
            return final_frames
        ids = self._associator.update(detections)
        for track_id, box in zip(ids[ids > 0].tolist(), detections.boxes[ids > 0], strict=True):
            self._observations.setdefault(track_id, deque()).append((time, box))
        last_times = (self._observations[key][-1][0] for key in self._associator.active_ids)
        return final_frames + self._pop_frames(min(last_times, default=time))

    def flush(self) -> list[FrameBoxes]:
        """End all tracks, and return the remaining frames. More frames may follow."""
        for observations in map(self._observations.__getitem__, self._associator.active_ids):
            if observations[-1][0] == self._sampler.last_time:
                observations.append((math.inf, observations[-1][1]))
        self._associator.reset()
        self._sampler.reset()
        final_frames = self._pop_frames(math.inf)
        self._observations.clear()
        return final_frames

    def _pop_frames(self, until: float) -> list[FrameBoxes]:
        final_frames = []
        while self._pending and self._pending[0][1] <= until:
            frame_index, time = self._pending.popleft()
            boxes = {}
            for track_id, observations in list(self._observations.items()):
                while len(observations) > 1 and observations[1][0] <= time:
                    observations.popleft()
                if observations[-1][0] < time:
                    del self._observations[track_id]
                elif observations[0][0] <= time:
                    boxes[track_id] = resample_boxes(time, *zip(*observations, strict=True))
            ids, values = np.array(list(boxes), np.int64), np.array([*boxes.values()], np.float32)
            final_frames.append(FrameBoxes(frame_index, time, ids, values.reshape(-1, 4)))
        return final_frames
