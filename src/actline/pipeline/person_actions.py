"""Dividing each person's track where the predictions for their crop change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from actline.encoders.sampling import split_evenly
from actline.pipeline.action_segmentation import segment_actions
from actline.pipeline.people import TrackResult
from actline.pipeline.segments import build_segment
from actline.tasks.people.classify import PersonClassifier, PersonWindow
from actline.tasks.prediction import Prediction
from actline.tasks.tracker.tracks import Track
from actline.video.source import VideoSource
from actline.video.stream import Span

_WINDOW_SECONDS = 2.0
_MAX_PENDING_WINDOWS = 150  # A longer track is divided in blocks, which bounds the memory.


class _Run(NamedTuple):
    """Consecutive parts of windows with one label. Over the crowd limit, `prediction` is None."""

    start_frame: int
    prediction: Prediction | None
    part_count: int


def plan_shared_windows(video: VideoSource, tracks: Sequence[Track]) -> list[Span]:
    """Windows over the times at which anyone is tracked. People in one window share its frames."""
    runs: list[list[int]] = []
    for track in sorted(tracks, key=lambda track: track.start_frame):
        if runs and track.start_frame < runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], track.end_frame)
        else:
            runs.append([track.start_frame, track.end_frame])
    return [
        span
        for start, end in (video.edges[run].tolist() for run in runs)
        for span in split_evenly(video, start, end, round((end - start) / _WINDOW_SECONDS))
    ]


def classify_tracks(
    video: VideoSource,
    tracks: Sequence[Track],
    classifier: PersonClassifier,
    top: int,
    divides: bool,
) -> dict[Track, TrackResult]:
    """Segments with `top` actions each, or with none where a person is over the crowd limit."""
    pending: defaultdict[Track, list[PersonWindow]] = defaultdict(list)
    runs: defaultdict[Track, list[_Run]] = defaultdict(list)
    results = {}
    for window in classifier.classify(video, tracks, plan_shared_windows(video, tracks)):
        pending[track := window.track].append(window)
        has_ended = window.span[1] >= video.edges[track.end_frame]
        if has_ended or len(pending[track]) == _MAX_PENDING_WINDOWS:
            for run in _divide_windows(video, pending.pop(track), classifier, divides):
                _append_run(runs[track], run, divides)
        if has_ended:
            results[track] = _build_result(video, track, runs.pop(track), classifier, top)
    return results


def _divide_windows(
    video: VideoSource, windows: Sequence[PersonWindow], classifier: PersonClassifier, divides: bool
) -> Iterator[_Run]:
    for is_classified, group in groupby(windows, lambda window: bool(window.parts)):
        members = list(group)
        if not is_classified:
            yield _Run(int(video.get_frame_indices_at(members[0].span[0])), None, len(members))
            continue
        spans, predictions = zip(*(part for each in members for part in each.parts), strict=True)
        fall_edges = np.flatnonzero(np.diff(list(map(classifier.is_fall, predictions)))) + 1
        changes = segment_actions(predictions, set(fall_edges.tolist())) if divides else []
        for first, stop in pairwise([0, *changes, len(spans)]):
            prediction = Prediction.average_logits(predictions[first:stop])
            yield _Run(int(video.get_frame_indices_at(spans[first][0])), prediction, stop - first)


def _append_run(runs: list[_Run], run: _Run, divides: bool) -> None:
    """Append `run`, or merge it into the last of `runs` if it continues that one."""
    if runs and runs[-1].start_frame == run.start_frame:  # as in a slide show
        runs.pop()
    if not runs or (runs[-1].prediction is None) != (run.prediction is None):
        runs.append(run)
    elif (before := runs[-1].prediction) and (after := run.prediction):
        if divides and before.label_index != after.label_index:
            runs.append(run)
            return
        count = runs[-1].part_count + run.part_count
        weight = run.part_count / count
        merged = replace(
            before,
            logits=before.logits + weight * (after.logits - before.logits),
            presence=before.presence + weight * (after.presence - before.presence),
        )
        runs[-1] = _Run(runs[-1].start_frame, merged, count)


def _build_result(
    video: VideoSource, track: Track, runs: Sequence[_Run], classifier: PersonClassifier, top: int
) -> TrackResult:
    segments = []
    stops = [*(run.start_frame for run in runs[1:]), track.end_frame]
    for (start, prediction, _), stop in zip(runs, stops, strict=True):
        confidence = prediction.label_probability if prediction and prediction.known else 1.0
        segment = replace(
            build_segment(video, start, stop, None, confidence), actions=(), known=False
        )
        if prediction:
            segment = replace(segment, **classifier.recognizer.get_result_fields(prediction, top))
        segments.append(segment)
    return TrackResult(segments, is_limited=any(run.prediction is None for run in runs))
