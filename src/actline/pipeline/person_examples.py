"""Restricting training examples and marks to the person whom they are about."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter
from pathlib import Path

import numpy as np

from actline.errors import InputError
from actline.files import compute_fingerprint
from actline.keyframes import interpolate_boxes
from actline.pipeline.people import PersonFinder, measure_area, restore_tracks
from actline.results import Timeline
from actline.tasks.people.crops import build_context_path, build_motion_path, get_track_boxes
from actline.tasks.tracker.tracks import Track, compute_ious
from actline.training.context import TrainingContext
from actline.training.examples import Example, PersonCrops
from actline.training.marks.mark import IGNORED, NONE, Mark
from actline.training.marks.read import MarkData, Recording, fill_gaps
from actline.training.subjects import Box, Subject
from actline.training.tables import normalize_name
from actline.video.source import VideoSource

log = logging.getLogger("actline")
_MIN_IOU = 0.3  # of a given box with a track's
_RIVAL_FRACTION = 0.5  # of the main person's area, from which a second person could be meant


@dataclass(frozen=True, eq=False)
class TrackCrops(PersonCrops):
    """The crops, with the track that they follow and all tracks of its video."""

    track: Track = field(repr=False)
    tracks: Sequence[Track] = field(repr=False)


class _VideoPeople:
    """The people of one video: given with its marks, stored beside them, or else detected."""

    def __init__(self, example: Example, subjects: Sequence[Subject], finder: PersonFinder) -> None:
        self.video = video = replace(example, part=None).open()
        self.is_ambiguous = False  # whether the main person was one of several of similar size
        self._ids_by_name: dict[str, int] = {}
        self._given = {
            subject: _build_given_track(index, subject)
            for index, subject in enumerate(dict.fromkeys(subjects))
            if subject.keyframes
        }
        files = dict.fromkeys(subject.file for subject in subjects if subject.file)
        if self._given:
            self.tracks = list(self._given.values())
        elif timeline := next(filter(None, (_find_timeline(f, video) for f in files)), None):
            people = timeline.people or ()
            self.tracks = [track for person in people for track in restore_tracks(video, person)]
            self._ids_by_name = {normalize_name(p.name): p.id for p in people if p.name}
        else:
            self.tracks = finder.find_tracks(video)
        self.build_crops = cache(self._build_crops)

    def find_named_tracks(self, subject: Subject) -> list[Track] | None:
        """None if `subject` is neither a number nor the name of a stored person."""
        if subject in self._given:
            return [self._given[subject]]
        track_id = self._ids_by_name.get(normalize_name(subject.name), subject.track_id)
        if track_id is None:
            return None
        if not (tracks := [track for track in self.tracks if track.id == track_id]):
            ids = ", ".join(map(str, dict.fromkeys(track.id for track in self.tracks))) or "none"
            cause = f"has no person {track_id}, whom {subject.file} names"
            raise InputError(self.video.name, f"{cause}; `analyze --people` numbers them: {ids}")
        return tracks

    def find_track(self, subject: Subject, frames: range, scope: range) -> Track | None:
        """The track that `subject` means in `frames`, or None if it is not in them.

        The main person is the largest over `scope`, so that all marks in it go to the same one.
        """
        if box := subject.get_box(self.video.display.width, self.video.display.height):
            return self._match_box(box, frames)
        named = self.find_named_tracks(subject)
        counts = {track: len(get_track_boxes(track, frames)) for track in named or self.tracks}
        min_count = max(1, max(counts.values(), default=0) / 2)
        areas = {t: measure_area(t, scope) for t, count in counts.items() if count >= min_count}
        if not areas:
            return None
        main, *others = sorted(areas, key=areas.__getitem__, reverse=True)
        rival = next((track for track in others if _overlap_in_time(track, main)), None)
        if not named and rival and areas[rival] > _RIVAL_FRACTION * areas[main]:
            if subject.name:
                raise _build_name_error(subject, self.video)
            self.is_ambiguous = True
        return main

    def _match_box(self, box: Box, frames: range) -> Track:
        """The track that overlaps `box` most in any of `frames`, or else the box itself."""
        overlaps = {
            track: compute_ious(np.array([box]), boxes)
            for track in self.tracks
            if len(boxes := get_track_boxes(track, frames))
        }
        # The mean breaks a tie with someone who only passes through the box.
        best = max(
            overlaps,
            key=lambda t: overlaps[t].max() + overlaps[t].sum() / len(frames),
            default=None,
        )
        if best and overlaps[best].max() >= _MIN_IOU:
            return best
        boxes = np.tile(np.array(box, np.float32), (len(frames), 1))
        return Track(0, frames.start, boxes, np.ones(len(frames), bool))

    def _build_crops(self, track: Track) -> PersonCrops:
        tracks = self.tracks if track in self.tracks else [track]
        context = build_context_path(self.video, track, tracks)
        return TrackCrops(track.id, context, build_motion_path(self.video, track), track, tracks)


def crop_examples[ExampleT: Example](
    context: TrainingContext, finder: PersonFinder, examples: Sequence[ExampleT]
) -> list[ExampleT]:
    """Give each example its person. One in which they are not found is skipped."""
    by_video = defaultdict(list)
    for example in examples:
        by_video[example.media or example.name, example.crop].append(example)

    def crop_video(group: list[ExampleT]) -> dict[ExampleT, ExampleT | InputError]:
        people = _VideoPeople(group[0], [e.subject for e in group if e.subject], finder)
        results: dict[ExampleT, ExampleT | InputError] = {}
        for example in group:
            try:
                frames = example.select_part(people.video).span
                if not (track := people.find_track(example.subject or Subject(), frames, frames)):
                    who = example.subject.describe() if example.subject else "any person"
                    raise InputError(example.name, f"does not show {who}")
                results[example] = replace(example, person=people.build_crops(track))
            except InputError as error:
                results[example] = error
        return results

    def get_result(example: ExampleT) -> ExampleT:
        if isinstance(result := results[example], InputError):
            raise result
        return result

    if not examples:
        return []
    source = Path(examples[0].name).parent
    results = {
        example: result
        for group in context.read_all(source, list(by_video.values()), crop_video)
        for example, result in group.items()
    }
    return context.read_all(source, [e for e in examples if e in results], get_result, shared=False)


def crop_marks(context: TrainingContext, finder: PersonFinder, data: MarkData) -> MarkData:
    """Return a recording for each track that has marks, which are clipped to it."""
    by_video = defaultdict(list)
    for recording in data.recordings:
        by_video[recording.example.name, recording.example.crop].append(recording)

    def crop_video(recordings: list[Recording]) -> list[Recording]:
        subjects = [recording.example.subject or Subject() for recording in recordings]
        people = _VideoPeople(recordings[0].example, subjects, finder)
        if not (cropped := list(_assign_marks(people, _select_recordings(people, recordings)))):
            raise InputError(people.video.name, "does not show the marked person in any mark")
        return cropped

    groups = context.read_all(data.path, list(by_video.values()), crop_video)
    return MarkData(data.path, [recording for group in groups for recording in group])


def _select_recordings(people: _VideoPeople, recordings: list[Recording]) -> list[Recording]:
    """Drop tiers that name nobody where others do. A single one is about the main person."""
    subjects = dict.fromkeys(r.example.subject for r in recordings)
    named = [subject for subject in subjects if subject and subject.name and not subject.box_cells]
    unknown = [subject for subject in named if people.find_named_tracks(subject) is None]
    if len(unknown) == len(named):
        if len(unknown) > 1:
            raise _build_name_error(unknown[0], people.video)
        return recordings
    if unknown:
        names = ", ".join(repr(subject.name) for subject in unknown)
        log.warning(f"{unknown[0].file}: skipping the marks of {names}, which name no person.")
    return [recording for recording in recordings if recording.example.subject not in unknown]


def _assign_marks(people: _VideoPeople, recordings: Sequence[Recording]) -> Iterator[Recording]:
    video, marks_by_track, missed = people.video, defaultdict(list), list[Mark]()
    for recording in recordings:
        example, subject = recording.example, recording.example.subject or Subject()
        scope = video.get_frame_range(recording.marks[0].start, max(m.end for m in recording.marks))
        for mark in recording.marks:
            if subject.box_cells and mark.label == NONE:
                continue  # Gaps between boxes are filled once it is known whose they are.
            if not (track := people.find_track(subject, video.get_frame_range(*mark[1:3]), scope)):
                missed += [mark] * (mark.label not in (NONE, IGNORED))
                continue
            start, end = video.edges[[track.start_frame, track.end_frame]].round(6).tolist()
            clipped = mark._replace(start=max(mark.start, start), end=min(mark.end, end))
            marks_by_track[track, replace(example, subject=None)].append(clipped)
    if people.is_ambiguous:
        log.warning(f"{video.name}: using the largest of several people; a track column names one.")
    if missed:
        cause = f"skipping {len(missed)} marks in which the person was not found"
        log.warning(f"{video.name}: {cause}, the first at {missed[0].start:g} s.")
    for (track, example), marks in marks_by_track.items():
        marks.sort(key=attrgetter("start", "end"))
        if any(mark.subject and mark.subject.box_cells for mark in marks):
            marks = list(fill_gaps(marks, ()))
        recording = Recording(replace(example, person=people.build_crops(track)), marks)
        if recording.steps or any(mark.label == NONE for mark in marks):
            yield recording


def _find_timeline(file: Path, video: VideoSource) -> Timeline | None:
    """The result with people beside `file`, if it is of `video`. Its tracks may be corrected."""
    path = file if file.name.endswith("timeline.json") else file.with_name("timeline.json")
    if not (path.is_file() and video.path and video.path.is_file()):
        return None
    timeline = Timeline.load(path)
    is_same = path == file or timeline.fingerprint == compute_fingerprint(video.path)
    return timeline if is_same and timeline.people is not None else None


def _build_given_track(index: int, subject: Subject) -> Track:
    frames = range(subject.keyframes[0][0], subject.keyframes[-1][0] + 1)
    boxes = interpolate_boxes(subject.keyframes, frames).astype(np.float32)
    return Track(index + 1, frames.start, boxes, np.ones(len(frames), bool))


def _overlap_in_time(first: Track, second: Track) -> bool:
    return first.start_frame < second.end_frame and second.start_frame < first.end_frame


def _build_name_error(subject: Subject, video: VideoSource) -> InputError:
    return InputError(
        subject.file or video.name,
        f"cannot tell which person in {video.name} is {subject.name!r}; use the number from "
        "`analyze --people`, as in 'Person 2', or name people in `review` and keep this file "
        "beside their timeline.json",
    )
