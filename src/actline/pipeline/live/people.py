"""The people of a live source: tracking them, and a stage for each on their own crop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from actline.pipeline.live.actions import WINDOW_SECONDS, ActionSegmenter, LiveWindow
from actline.pipeline.live.models import LiveModels
from actline.pipeline.live.stage import SegmentBuilder, ShotStage
from actline.results import Segment
from actline.tasks.people.classify import PersonWindow
from actline.tasks.people.crops import open_motion_crop
from actline.tasks.prediction import Prediction
from actline.tasks.tracker.tracks import Boxes, FrameBoxes, Track, resample_boxes
from actline.video.live.recent import Position, RecentClip
from actline.video.render import Region

_HOP_SECONDS, _MIN_TRACK_SECONDS = 0.9, 0.8  # between windows, and before a person's first
_MIN_PRESENCE_SECONDS = 0.4  # A shorter track is a false detection.
_DETECTION_FRACTION = 0.5  # of the wall time that a live source may spend on the detector
_COST_DECAY = 0.9  # of the estimated duration of a detection, at each call of the tracker


class PersonUpdate(NamedTuple):
    """What one call adds to a person. `frames` index the whole stream, and have the `boxes`."""

    id: int
    segments: Sequence[Segment]
    open_segment: Segment | None
    frames: Sequence[int]
    boxes: Sequence[Boxes]
    has_left: bool


@dataclass
class _Person:
    start_time: float
    builder: SegmentBuilder
    stage: ShotStage | None  # for steps and repetitions
    segmenter: ActionSegmenter | None = None  # for actions, while the person is classified
    observations: deque[tuple[int, Boxes]] = field(default_factory=deque)  # by frame
    new_count: int = 0  # of observations since the last update
    window_end: float = -math.inf
    is_falling: bool = False
    has_left: bool = False


class PeopleStage:
    """Follows one source through all its shots. No track crosses the end of a shot.

    Args:
        models: They must include a tracker and a classifier.
        template: The source's format.
        is_live: Tells whether the detector's rate must be limited to keep up with the source.
    """

    def __init__(
        self, models: LiveModels, template: RecentClip, is_live: Callable[[], bool]
    ) -> None:
        assert models.tracker and models.classifier
        self._models, self._classifier, self._is_live = models, models.classifier, is_live
        self._session = models.tracker.start(template)
        self._people: dict[int, _Person] = {}
        self._tracked_time = self._window_end = -math.inf
        self._next_frame, self._detection_seconds = 0, 0.0
        self.max_people = models.classifier.max_people
        self.is_crowded = False  # whether the latest window left someone unclassified

    def get_latest_boxes(self) -> dict[int, Region]:
        boxes = self._session.get_latest_boxes().items()
        return {person_id: Region(*map(round, box.tolist())) for person_id, box in boxes}

    def advance(self, clip: RecentClip, end: Position, is_final: bool) -> list[PersonUpdate]:
        """As `ShotStage.advance`, with an update for each person who is or was just tracked."""
        for frame_boxes in self._track(clip, end, is_final):
            self._add_boxes(clip, frame_boxes)
        tracks = {}
        for person_id, person in list(self._people.items()):
            person.has_left |= is_final
            track = _build_track(clip, person_id, person)
            if clip.edges[track.end_frame] - person.start_time >= _MIN_PRESENCE_SECONDS:
                tracks[person_id] = track
            elif person.has_left:
                del self._people[person_id]
        windows = {} if self._models.segmenter else self._classify(clip, tracks)
        updates = []
        for person_id, track in tracks.items():
            person = self._people[person_id]
            track_end = clip.get_frame_position(track.end_frame)
            if person.stage is None:
                result = self._add_window(clip, person, windows.get(person_id), track_end)
            elif track_end.frame > person.builder.start.frame:
                video = open_motion_crop(clip, track)
                segments = person.stage.advance(clip, video, track_end, person.has_left)
                result = segments, person.stage.open_segment
            else:
                result = [], None
            new = list(person.observations)[len(person.observations) - person.new_count :]
            frames, boxes = [frame for frame, _ in new], [box for _, box in new]
            open_segment, person.new_count = None if person.has_left else result[1], 0
            updates.append(
                PersonUpdate(person_id, result[0], open_segment, frames, boxes, person.has_left)
            )
            if person.has_left:
                del self._people[person_id]
        return updates

    def _track(self, clip: RecentClip, end: Position, is_final: bool) -> Iterator[FrameBoxes]:
        """Give the tracker as many of the new frames as the detector has time for."""
        first = max(self._next_frame - clip.first_index, clip.span.start)
        indices = range(first, end.frame - clip.first_index)
        self._next_frame = max(self._next_frame, end.frame)
        interval = self._detection_seconds / _DETECTION_FRACTION if self._is_live() else 0.0
        selected: list[int] = []
        for index in reversed(indices):  # The newest frame matters most.
            frame_time = clip.edges[index]
            is_due = frame_time - self._tracked_time >= interval or (is_final and not selected)
            if is_due and (not selected or clip.edges[selected[-1]] - frame_time >= interval):
                selected.append(index)
        selected.reverse()
        for index, frame in zip(selected, clip.get_frames_at(selected), strict=True):
            self._tracked_time, start_time = float(clip.edges[index]), time.monotonic()
            yield from self._session.update(clip.first_index + index, self._tracked_time, frame)
            seconds = time.monotonic() - start_time
            self._detection_seconds = max(seconds, _COST_DECAY * self._detection_seconds)
        if is_final:
            yield from self._session.flush()

    def _add_boxes(self, clip: RecentClip, frame_boxes: FrameBoxes) -> None:
        boxes = dict(zip(frame_boxes.ids.tolist(), frame_boxes.boxes, strict=True))
        for person_id, box in boxes.items():
            if person_id not in self._people:
                builder = SegmentBuilder(clip.get_position(frame_boxes.time))
                stage = (
                    self._models.create_stage_factory()(builder) if self._models.segmenter else None
                )
                self._people[person_id] = _Person(frame_boxes.time, builder, stage)
            self._people[person_id].observations.append((frame_boxes.frame, box))
            self._people[person_id].new_count += 1
        for person_id, person in self._people.items():
            person.has_left = person_id not in boxes

    def _classify(self, clip: RecentClip, tracks: dict[int, Track]) -> dict[int, PersonWindow]:
        """Classify everyone's latest window, if one is due or someone leaves without any."""
        ready, is_urgent = [], False
        for person_id, track in tracks.items():
            person, end = self._people[person_id], float(clip.edges[track.end_frame])
            is_new = person.window_end == -math.inf
            if person.has_left:
                is_urgent |= (is_ready := is_new or end - person.window_end > _HOP_SECONDS)
            else:
                is_ready = not is_new or end - person.start_time >= _MIN_TRACK_SECONDS
            ready += [track] * is_ready
        end = max((float(clip.edges[track.end_frame]) for track in ready), default=-math.inf)
        if not ready or not (is_urgent or end - self._window_end > _HOP_SECONDS):
            return {}
        span = max(min(self._window_end, end - WINDOW_SECONDS), clip.start), end
        windows, self._window_end = list(self._classifier.classify(clip, ready, [span])), end
        self.is_crowded = not all(window.parts for window in windows)
        return {window.track_id: window for window in windows}

    def _add_window(
        self, clip: RecentClip, person: _Person, window: PersonWindow | None, end: Position
    ) -> tuple[list[Segment], Segment | None]:
        """Return the person's final segments and the open one. A crowd's are unlabelled."""
        builder, segments = person.builder, []
        if window:
            boundary = max(clip.get_position(max(person.window_end, 0)), builder.start)
            if bool(window.parts) != bool(person.segmenter) and boundary > builder.start:
                segments.append(_close_segment(person, boundary))
            if not window.parts:
                person.segmenter = None
            for (start, stop), prediction in window.parts:
                is_new = (start + stop) / 2 > person.window_end or stop == window.span[1]
                if is_new and (position := max(clip.get_position(start), boundary)) < end:
                    segments += self._add_prediction(person, position, prediction)
            person.window_end = window.span[1]
        if end <= builder.start:
            return segments, None
        if person.has_left:
            return [*segments, _close_segment(person, end)], None
        if person.segmenter:
            return segments, person.segmenter.build_open_segment(end)
        return segments, builder.build(end, actions=(), known=False)

    def _add_prediction(
        self, person: _Person, start: Position, prediction: Prediction
    ) -> list[Segment]:
        """A fall is too brief to wait for confirmation."""
        if not person.segmenter:
            person.segmenter = ActionSegmenter(
                person.builder, self._models.recognizer, self._models.top
            )
        was_falling, person.is_falling = person.is_falling, self._classifier.is_fall(prediction)
        is_event = person.is_falling != was_falling
        window = LiveWindow(start, prediction, is_event=is_event, is_decisive=person.is_falling)
        return person.segmenter.add_window(window)


def _close_segment(person: _Person, end: Position) -> Segment:
    if person.segmenter:
        return person.segmenter.close(end)
    return person.builder.close(end, 1.0, actions=(), known=False)


def _build_track(clip: RecentClip, person_id: int, person: _Person) -> Track:
    """Return the part of the person's track that `clip` holds, and forget earlier boxes."""
    observations, first_frame = person.observations, clip.first_index + clip.span.start
    while len(observations) > max(person.new_count, 1) and observations[1][0] <= first_frame:
        observations.popleft()
    frames, boxes = zip(*observations, strict=True)
    indices = np.arange(min(max(frames[0], first_frame), frames[-1]), frames[-1] + 1)
    values = resample_boxes(indices, frames, boxes)
    return Track(person_id, int(indices[0]) - clip.first_index, values, np.ones(len(values), bool))
