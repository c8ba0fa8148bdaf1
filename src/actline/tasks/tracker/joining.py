"""Building a whole shot's tracks from its detections."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from actline.tasks.tracker.linking import link_detections
from actline.tasks.tracker.sampling import Detections
from actline.tasks.tracker.tracks import Boxes, Track, resample_boxes

_BEST_COUNT = 3  # fewer in a short shot
# The least mean score of a track's best detections and of all.
_MIN_SCORES, _LENIENT_SCORES = (0.83, 0.5), (0.58, 0.42)
# The lenient scores are for a large figure, which is rarely false, and for a shot of about 2 s.
_LARGE_FRACTION, _SHORT_SAMPLE_COUNT = 0.4, 7
# Of the upper quartile, if it is small (a fraction of the picture) and static (of its own size).
_MIN_STATIC_SCORE, _SMALL_FRACTION, _STATIC_FRACTION = 0.95, 0.2, 0.15
_SMOOTHING_SECONDS = 0.2


def build_tracks(
    samples: Sequence[Detections],
    online_ids: NDArray[np.int64],
    frame_times: NDArray[np.float64],
    start_frame: int,
    picture_size: float,
) -> list[Track]:
    """Return the tracks of one shot, in order of first appearance, with ids of 0.

    Args:
        samples: The shot's detections.
        online_ids: The `Associator`'s id for each of the concatenated detections.
        frame_times: The time of each of the shot's frames.
        start_frame: The index of its first frame.
        picture_size: The geometric mean of the picture's width and height.
    """
    times = np.array([sample.time for sample in samples])
    sample_indices = np.repeat(np.arange(len(samples)), [len(s.boxes) for s in samples])
    boxes = np.concatenate([sample.stabilized_boxes for sample in samples])
    offsets = np.array([sample.offset for sample in samples])
    scores = np.concatenate([sample.scores for sample in samples])
    nearest_samples = np.searchsorted((times[1:] + times[:-1]) / 2, frame_times)
    tracks = []
    for chain in link_detections(samples, online_ids):
        if not _is_person(boxes[chain], scores[chain], len(samples), picture_size):
            continue
        indices = sample_indices[chain]
        start, stop = np.searchsorted(nearest_samples, (indices[0], indices[-1] + 1)).tolist()
        smoothed = _smooth_sizes(times[indices], boxes[chain])
        filled = resample_boxes(frame_times[start:stop], times[indices], smoothed)
        filled += resample_boxes(frame_times[start:stop], times, offsets)
        is_visible = np.isin(nearest_samples[start:stop], indices)
        tracks.append(Track(0, start_frame + start, filled, is_visible))
    return tracks


def _is_person(
    boxes: Boxes, scores: NDArray[np.float32], sample_count: int, picture_size: float
) -> bool:
    """Whether a chain of detections is a person. The shot has `sample_count` samples."""
    size = np.median(boxes[:, 2:].max(1))
    is_lenient = size > _LARGE_FRACTION * picture_size or sample_count <= _SHORT_SAMPLE_COUNT
    min_best, min_mean = _LENIENT_SCORES if is_lenient else _MIN_SCORES
    best_count = min(_BEST_COUNT, math.ceil(sample_count / _BEST_COUNT))
    if np.sort(scores)[-best_count:].sum() < min_best * best_count or scores.mean() < min_mean:
        return False
    # Mannequins, posters and clothes on a rack never move, and score a little lower than people.
    is_static = np.hypot(*boxes[:, :2].std(0)) < _STATIC_FRACTION * size
    is_small = size < _SMALL_FRACTION * picture_size and not is_lenient
    return not (is_static and is_small and np.quantile(scores, 0.75) < _MIN_STATIC_SCORE)


def _smooth_sizes(times: NDArray[np.float64], boxes: Boxes) -> Boxes:
    """Average each box's size with its neighbours', since a walker's width varies with the gait."""
    weights = np.exp(-0.5 * (np.diff(times) / _SMOOTHING_SECONDS) ** 2)[:, None]
    before, after = np.pad(weights, ((1, 0), (0, 0))), np.pad(weights, ((0, 1), (0, 0)))
    sizes = boxes[:, 2:]
    sums = sizes + before * np.roll(sizes, 1, 0) + after * np.roll(sizes, -1, 0)
    smoothed = sums / (1 + before + after)
    return np.hstack([boxes[:, :2] + (sizes - smoothed) / 2, smoothed]).astype(np.float32)
