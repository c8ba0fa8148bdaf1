"""Predictions for each person in windows of time, from one decoding pass over all their crops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actline.encoders.extractor import Clip
from actline.encoders.sampling import ClipRequest, View, split_evenly
from actline.errors import UsageError
from actline.models.feature_groups import Floats
from actline.tasks.people.crops import build_context_path, get_track_boxes
from actline.tasks.people.pixel_motion import PixelMotion, measure_pixel_motion
from actline.tasks.people.states import (
    STATES,
    apply_states,
    compute_state_probabilities,
    match_states,
    measure_box_cues,
)
from actline.tasks.prediction import Prediction
from actline.tasks.recognizer.predict import Recognizer
from actline.tasks.recognizer.zero_shot import ZeroShotHead
from actline.tasks.tracker.tracks import Track
from actline.video.source import VideoSource
from actline.video.stream import Span

DEFAULT_MAX_PEOPLE = 8
_PART_SECONDS = 0.5
_MIN_WINDOW_SECONDS = 0.8  # A shorter start or end of a track joins the adjacent window.


class PersonWindow(NamedTuple):
    """One person's part of a window. `parts` tile `span`, and are empty over the crowd limit."""

    track: Track
    span: Span
    parts: Sequence[tuple[Span, Prediction]] = ()

    @property
    def track_id(self) -> int:
        return self.track.id

    @property
    def prediction(self) -> Prediction | None:
        predictions = [prediction for _, prediction in self.parts]
        return Prediction.average_probabilities(predictions) if predictions else None


class _PlannedWindow(NamedTuple):
    track: Track
    span: Span
    is_classified: bool


class _CropResult(NamedTuple):
    prediction: Prediction
    state_evidence: tuple[Floats, PixelMotion] | None = None  # with the logits of `STATES`


def check_max_people(max_people: int) -> None:
    if not isinstance(max_people, int | np.integer) or max_people < 1:
        raise UsageError(f"`max_people` must be a whole number of 1 or more, not {max_people!r}")


def plan_person_windows(
    video: VideoSource, tracks: Sequence[Track], spans: Sequence[Span], max_people: int
) -> list[_PlannedWindow]:
    """Clip `spans` to each track, in time order. Only the `max_people` largest are classified."""
    starts, ends = np.reshape(spans, (-1, 2)).T
    candidates = defaultdict(list)
    for track in tracks:
        start, end = video.edges[[track.start_frame, track.end_frame]].tolist()
        first, stop = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end)
        rows = list(range(first, stop))
        if not rows:
            continue
        start, end = max(start, starts[first]), min(end, ends[stop - 1])
        if len(rows) > 1 and ends[rows[0]] - start < _MIN_WINDOW_SECONDS:
            del rows[0]
        if len(rows) > 1 and end - starts[rows[-1]] < _MIN_WINDOW_SECONDS:
            del rows[-1]
        for row in rows:
            span = (
                float(start if row == rows[0] else starts[row]),
                float(end if row == rows[-1] else ends[row]),
            )
            sizes = get_track_boxes(track, video.get_frame_range(*span))[:, 2:]
            candidates[row].append((float(sizes.prod(axis=1).mean()), track, span))
    return [
        _PlannedWindow(track, span, rank < max_people)
        for row in sorted(candidates)
        for rank, (_, track, span) in enumerate(sorted(candidates[row], key=lambda c: -c[0]))
    ]


class PersonClassifier:
    """Runs a recogniser on people's crops. It keeps no state between calls."""

    def __init__(
        self, recognizer: Recognizer, max_people: int = DEFAULT_MAX_PEOPLE, cache: bool = False
    ) -> None:
        check_max_people(max_people)
        self.recognizer, self.max_people, self._cache = recognizer, max_people, cache

    @cached_property
    def _state_matches(self) -> NDArray[np.bool_]:
        return match_states(self.recognizer.labels)

    def is_fall(self, prediction: Prediction) -> bool:
        """Whether its label is a fall, which is too brief to outweigh a penalty for change."""
        row = int(prediction.logits.argmax())
        return prediction.known and bool(self._state_matches[row, list(STATES).index("falling")])

    def classify(
        self, video: VideoSource, tracks: Sequence[Track], spans: Sequence[Span]
    ) -> Iterator[PersonWindow]:
        """Yield each person's part of each of the ascending `spans`, in time order."""
        recognizer = self.recognizer
        head = recognizer.heads["still" if video.is_still else "shot"]
        views = recognizer.custom_views or head.views
        # A still has no motion, without which the shape of a box misleads.
        uses_states = self._state_matches.any() and not video.is_still

        def predict(clips: list[Clip]) -> list[_CropResult]:
            predictions = recognizer.predict_clips(head, clips, len(views))
            if not (uses_states and isinstance(head, ZeroShotHead)):
                return list(map(_CropResult, predictions))
            evidence = (
                (
                    _get_state_logits(head, clip),
                    measure_pixel_motion(clip, tracks_by_request[id(clip.frames.request)]),
                )
                for clip in clips[len(views) // 2 :: len(views)]
            )
            return list(map(_CropResult, predictions, evidence, strict=True))

        windows = plan_person_windows(video, tracks, spans, self.max_people)
        paths = {track: build_context_path(video, track, tracks) for track in tracks}

        def build_request(window: _PlannedWindow, view: View) -> ClipRequest:
            request = head.extractor.build_request(video, window.span, view)
            regions = list(map(paths[window.track].get_region, request.frame_indices))
            return request._replace(region=regions)

        pairs = [(build_request(w, v), w.track) for w in windows if w.is_classified for v in views]
        requests = [request for request, _ in pairs]
        tracks_by_request = {id(request): track for request, track in pairs}
        results = head.extractor.map_clips(predict, video, requests, self._cache, len(views))
        for track, span, is_classified in windows:
            parts = self._split_window(video, track, span, next(results)) if is_classified else ()
            yield PersonWindow(track, span, parts)
        next(results, None)  # This ends the progress bar.

    def _split_window(
        self, video: VideoSource, track: Track, span: Span, result: _CropResult
    ) -> list[tuple[Span, Prediction]]:
        """The crop's prediction holds for the whole window, but the box's motion changes in it."""
        if result.state_evidence is None:
            return [(span, result.prediction)]
        state_logits, pixel_motion = result.state_evidence
        parts = split_evenly(video, *span, round((span[1] - span[0]) / _PART_SECONDS))
        is_open_set, predictions = not self.recognizer.custom_labels, []
        for start, end in parts:
            cues = measure_box_cues(video, track, (start + end) / 2, pixel_motion)
            states = compute_state_probabilities(cues, state_logits)
            predictions.append(
                apply_states(result.prediction, self._state_matches, states, is_open_set)
            )
        return list(zip(parts, predictions, strict=True))


def _get_state_logits(head: ZeroShotHead, clip: Clip) -> Floats:
    """The logits of `STATES`, from the image encoder if the head has it."""
    role = "image" if "image" in head.encoders else "video"
    rows = [head.texts.index(state) for state in STATES]
    return head.compute_logits(role, clip.features)[rows]
