"""The segment stage: dividing each shot where the predictions for its windows change."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from actline.models.feature_groups import log_softmax
from actline.pipeline.segments import build_segment
from actline.pipeline.windows import Window
from actline.results import Segment
from actline.tasks.prediction import KeyFrame, Prediction
from actline.tasks.viterbi import decode_states
from actline.video.stream import FrameStream

WindowOutput = tuple[Prediction, KeyFrame]
WindowResult = tuple[Window, WindowOutput]

_MAX_MARGIN = 2.0  # One window counts for no more, for or against showing a label.
_UNLABELLED_MARGIN = -1.0  # At or below it, a window is clearly without a label.


def segment_windows(
    video: FrameStream, results: Iterable[WindowResult], divides_shots: bool
) -> Iterator[tuple[Segment, Prediction, KeyFrame]]:
    """Yield the segments of each shot when it ends, with a prediction and a typical key frame."""
    shot: list[WindowResult] = []
    for result in results:
        shot.append(result)
        if result[0].ends_shot:
            yield from _divide_shot(video, shot, divides_shots)
            shot = []


def _divide_shot(
    video: FrameStream, shot: Sequence[WindowResult], divides: bool
) -> Iterator[tuple[Segment, Prediction, KeyFrame]]:
    windows, outputs = zip(*shot, strict=True)
    predictions, key_frames = zip(*outputs, strict=True)
    # In a slide show several windows can begin in one frame, and a segment needs a frame.
    first_rows: dict[int, int] = {}
    for row in [0, *segment_actions(predictions, ())] if divides else [0]:
        first_rows.setdefault(int(video.get_frame_indices_at(windows[row].span[0])), row)
    end_frame, previous = video.get_frame_range(*windows[-1].span).stop, None
    for (start, first), (end, stop) in pairwise([*first_rows.items(), (end_frame, len(shot))]):
        prediction = Prediction.average_logits(predictions[first:stop])
        if boundary := windows[first].cut:
            segment = build_segment(video, start, end, boundary.transition, boundary.confidence)
        else:
            assert previous
            segment = build_segment(video, start, end, None, measure_change(previous, prediction))
        yield segment, prediction, select_typical(key_frames[first:stop])
        previous = prediction


def select_typical(key_frames: Sequence[KeyFrame]) -> KeyFrame:
    key_frames = [key_frame for key_frame in key_frames if not key_frame.is_blank] or key_frames
    embeddings = np.stack([key_frame.embedding for key_frame in key_frames])
    return key_frames[int(np.argmax(embeddings @ embeddings.mean(0)))]


def measure_change(before: Prediction, after: Prediction) -> float:
    """The total variation distance between the distributions over labels."""
    distance = float(np.abs(before.probabilities - after.probabilities).sum() / 2)
    return 1.0 if before.known != after.known else distance


def segment_actions(predictions: Sequence[Prediction], events: Collection[int]) -> list[int]:
    """The windows that begin a segment: new labels, and `events` between unlabelled windows."""
    changes, previous = [], None
    starts = sorted({0, *events, *find_action_changes(predictions, events)})
    for first, stop in pairwise([*starts, len(predictions)]):
        prediction = Prediction.average_logits(predictions[first:stop])
        label = prediction.label_index
        if first and (label != previous or (label is None and first in events)):
            changes.append(first)
        previous = label
    return changes


def find_action_changes(
    predictions: Sequence[Prediction], events: Collection[int] = ()
) -> list[int]:
    """The windows that begin a new action, on the Viterbi path with a penalty for each change."""
    scores = np.maximum(log_softmax(np.stack([each.logits for each in predictions])), -8)
    margins = np.clip([each.margin for each in predictions], -_MAX_MARGIN, _MAX_MARGIN)
    scores = np.column_stack([scores, scores.max(1) - margins])  # The last state has no label.
    penalty = _compute_change_penalty(predictions[0])
    penalties = np.array([penalty / 4 if n in events else penalty for n in range(len(scores))])
    runs = decode_states(scores, -penalties, np.zeros((1, scores.shape[1])))
    return [after[0] for before, after in pairwise(runs) if before[2] != after[2]]


def can_skip_windows(before: WindowOutput, after: WindowOutput, window_count: int) -> bool:
    """Whether the `window_count` windows between two others are too few to form a segment."""
    is_unlabelled = max(before[0].margin, after[0].margin) <= _UNLABELLED_MARGIN
    return is_unlabelled and window_count * _MAX_MARGIN < 2 * _compute_change_penalty(before[0])


def _compute_change_penalty(prediction: Prediction) -> float:
    """More labels make a false change more likely."""
    return 1 + 0.5 * math.log(len(prediction.logits) + 1)
