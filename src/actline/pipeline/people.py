"""The person stage: from tracks, found or stored, to the people of a timeline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from actline.errors import InputError, UsageError
from actline.files import PathLike
from actline.keyframes import build_keyframes
from actline.pipeline.segments import build_segment, build_timeline
from actline.results import Person, RepetitionSet, Segment, Timeline
from actline.runtime.cache import hash_key
from actline.runtime.devices import DeviceConfig
from actline.tasks.people.crops import get_track_boxes, open_context_crop
from actline.tasks.repetitions.numbering import renumber_repetitions
from actline.tasks.splitter.detector import detect_boundaries
from actline.tasks.splitter.predict import Splitter
from actline.tasks.tracker.tracks import Track
from actline.video.source import VideoSource
from actline.video.stream import FrameStream


class TrackResult(NamedTuple):
    """Segments that tile one track, and its sets if they are repetitions."""

    segments: Sequence[Segment]
    sets: Sequence[RepetitionSet] | None = None
    is_limited: bool = False  # whether the crowd limit left a part of it unclassified


class PersonFinder:
    """Detects and tracks people, or takes them from an earlier result.

    Args:
        people: True, or the `people` of a timeline of the same video.
        detector: A detection checkpoint, or None for the default.
    """

    def __init__(
        self,
        people: bool | Sequence[Person],
        detector: PathLike | None,
        device: DeviceConfig,
        cache: bool,
    ) -> None:
        self._device, self._cache = device, cache
        self._stored: Sequence[Person] = ()
        self._tracker = None
        if isinstance(people, bool | np.bool_):
            from actline.tasks.tracker.predict import PersonTracker

            self._tracker = PersonTracker(detector, device)
        elif isinstance(people, Sequence) and all(isinstance(each, Person) for each in people):
            self._stored = people
        else:
            raise UsageError(f"`people` must be True or a timeline's people, not {people!r}")

    @property
    def key(self) -> object:
        """Changes with whatever the tracks depend on."""
        if self._tracker:
            return self._tracker.key
        return hash_key([(person.id, person.name, person.keyframes) for person in self._stored])

    def find_tracks(self, video: VideoSource, cuts: Sequence[float] | None = None) -> list[Track]:
        """`cuts` are those of the built-in shot splitter, if they are known already."""
        if not self._tracker:
            return [track for person in self._stored for track in restore_tracks(video, person)]
        if cuts is None:
            splitter = Splitter.load(None, "shot", self._device)
            cuts = [cut.time for cut in detect_boundaries(video, splitter, self._cache)]
        return self._tracker.track(video, cuts, self._cache)

    def open_main_crop(self, video: VideoSource) -> VideoSource:
        """The crop of the person who covers the most pixels."""
        tracks = self.find_tracks(video)
        return open_context_crop(video, get_main_track(video, tracks), tracks)

    def add_people(
        self, video: VideoSource, timeline: Timeline, results: Mapping[Track, TrackResult]
    ) -> Timeline:
        """Return `timeline` with a person for each id among the tracks."""
        stored, tracks_by_id = {person.id: person for person in self._stored}, defaultdict(list)
        for track in sorted(results, key=lambda track: (track.id, track.start_frame)):
            tracks_by_id[track.id].append(track)
        people = []
        for person_id, tracks in tracks_by_id.items():
            segments, sets, _ = _join_results(video, [results[track] for track in tracks])
            person = build_person(video, tracks[0], segments, sets)
            if previous := stored.get(person_id):
                person = replace(person, name=previous.name, keyframes=previous.keyframes)
            people.append(person)
        detector = self._tracker.name if self._tracker else None
        return replace(timeline, people=tuple(people), detector=detector)


def build_person(
    video: FrameStream,
    track: Track,
    segments: Iterable[Segment],
    sets: Iterable[RepetitionSet] | None = None,
) -> Person:
    """`segments` tile `track`. With `sets`, the repetitions among them are counted."""
    segments = tuple(segments)
    keyframes = build_keyframes(range(track.start_frame, track.end_frame), track.boxes)
    person = Person(track.id, segments[0].start, segments[-1].end, segments, keyframes=keyframes)
    if sets is None:
        return person
    counted = renumber_repetitions(
        replace(build_timeline(video, "repetition", segments), sets=tuple(sets))
    )
    return replace(person, segments=counted.segments, count=counted.count, sets=counted.sets)


def restore_tracks(video: FrameStream, person: Person) -> Iterator[Track]:
    """A track for each run of frames of `video` in which `person` has a box."""
    if person.frame_range.stop > video.frame_count:
        cause = f"has {video.frame_count} frames, but {person.display_name} was tracked"
        raise InputError(video.name, f"{cause} to frame {person.frame_range.stop}")
    first = max(person.frame_range.start, video.span.start)
    boxes = person.get_boxes(range(first, min(person.frame_range.stop, video.span.stop)))
    changes = np.diff(~np.isnan(boxes[:, 0]), prepend=False, append=False)
    for start, stop in np.flatnonzero(changes).reshape(-1, 2).tolist():
        run = boxes[start:stop].astype(np.float32)
        yield Track(person.id, first + start, run, np.ones(len(run), bool))


def build_track_segment(video: FrameStream, track: Track) -> Segment:
    return build_segment(video, track.start_frame, track.end_frame, None, 1.0)


def measure_area(track: Track, frames: range) -> float:
    """The pixels that `track` covers, summed over `frames`."""
    return float(get_track_boxes(track, frames)[:, 2:].prod(axis=1).sum())


def get_main_track(video: FrameStream, tracks: Sequence[Track]) -> Track:
    """The track that covers the most pixels."""
    if not tracks:
        raise InputError(video.name, "shows no person")
    return max(tracks, key=lambda track: measure_area(track, video.span))


def _join_results(video: FrameStream, results: Sequence[TrackResult]) -> TrackResult:
    """Concatenate the results of one person's tracks, with a segment for each absence."""
    segments: list[Segment] = []
    sets: list[RepetitionSet] = []
    for result in results:
        first = result.segments[0]
        if segments and segments[-1].end_frame < first.start_frame:
            absence = build_segment(video, segments[-1].end_frame, first.start_frame, None, 1.0)
            is_classified = first.actions is not None
            segments.append(replace(absence, actions=(), known=False) if is_classified else absence)
        # A track crosses no cut, so one that was found in its crop is false.
        segments += [
            replace(segment, transition=None, set=segment.set and segment.set + len(sets))
            for segment in result.segments
        ]
        sets += result.sets or ()
    return TrackResult(segments, None if results[0].sets is None else sets)
