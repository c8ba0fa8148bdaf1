"""Broad states, such as walking and falling, from a box's motion and shape and from appearance.

A crop that follows a person hides how they move through the scene, which is what separates these
states. Lengths are in units of the person's own size, so the rules hold at any distance.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actline.encoders.text import normalize_label
from actline.models.feature_groups import Floats, log_softmax
from actline.tasks.people.pixel_motion import PixelMotion
from actline.tasks.prediction import Prediction, compute_log_odds
from actline.tasks.tracker.tracks import Boxes, Track
from actline.video.stream import FrameStream

# Each state's built-in label, and the spellings of a user's label that mean the same.
STATES = {
    "standing": r"(stand(s|ing)?|stood)( still| upright| around)?",
    "walking": r"walk(s|ing)?( around)?",
    "running": r"run(s|ning)?( around)?",
    "sitting": r"sit(s|ting)?( still| on (a|the) chair)?|seated",
    "lying down": r"(l(ie|ay)s?|l(y|ay)ing)( down)?( on the (floor|ground))?",
    "falling": r"(fall(s|ing|en)?|fell)( down| over)?( (on|to) the (floor|ground))?",
}
_SUBJECT = r"((an? |the )?(person|someone|somebody|man|woman) (is )?)?"

_SPEED_SECONDS = 2.0  # over which a velocity is fitted
_DEPTH_WEIGHT = 0.5  # A speed in depth comes from the box's size, which is noisy.
_LEG_CHANGE_COUNT = 4  # of the nearest pairs of frames
_FALL_SECONDS, _LEAD_SECONDS = 1.5, 0.5  # the longest descent; by which its label precedes it
_BORDER_FRACTION = 0.02  # of the picture's height; a box that comes closer is cut off

# Each cue at which its state has even odds, and the slope of the log-odds in the cue's logarithm.
_WALKING_SPEED, _WALKING_SLOPE = 0.085, 2.0  # low, for people who walk along the line of sight
_LEG_CHANGE, _LEG_SLOPE, _MAX_LEG_LOGIT = 0.42, 1.7, 0.7  # A moving camera changes any legs.
_RUNNING_SPEED, _RUNNING_SLOPE = 1.3, 4.0
_FALL_DROP, _FALL_DROP_SLOPE = 0.36, 10.0
_FALL_ASPECT_RATIO, _FALL_ASPECT_SLOPE, _MAX_ASPECT_LOGIT = 0.72, 6.0, 2.0
# The log-normal distribution of the aspect ratio in each state but falling.
_ASPECT_RATIOS, _ASPECT_RATIO_STD, _MIN_DENSITY = (0.36, 0.4, 0.5, 0.75, 1.9), 0.38, 0.03
_CUT_OFF_SHAPE_WEIGHT, _APPEARANCE_WEIGHT = 0.3, 0.6
_COVERAGE, _CUT_OFF_COVERAGE = 0.9, 0.7  # the probability that any of the states applies


class BoxCues(NamedTuple):
    """What a track shows around one time. Speeds are in body lengths a second."""

    lateral_speed: float  # relative to the background
    depth_speed: float  # towards or away from the camera
    seconds: float  # over which the speeds were measured
    leg_change: float
    aspect_ratio: float  # width over height
    is_cut_off: bool  # whether the box meets the picture's lower border, so may not be a whole body
    drop: float  # how far the top suddenly comes down and stays down, over the earlier height
    final_aspect_ratio: float  # after that


def measure_box_cues(
    video: FrameStream, track: Track, time: float, pixel_motion: PixelMotion
) -> BoxCues:
    """`pixel_motion` is that of the window which holds `time`."""
    times = video.edges[track.start_frame : track.end_frame]

    def select_rows(start: float, end: float) -> slice:
        """At least one frame, even if the range is outside the track."""
        first, stop = np.searchsorted(times, [start, end], side="right")
        return slice(max(first - 1, 0), max(stop, 1))

    def get_boxes(start: float, end: float) -> Boxes:
        lower_bounds = np.array([-np.inf, -np.inf, 1, 1], np.float32)
        return np.maximum(track.boxes[select_rows(start, end)], lower_bounds)

    start = max(min(time - _SPEED_SECONDS / 2, times[-1] - _SPEED_SECONDS), times[0])
    span = start, start + _SPEED_SECONDS
    speeds = _fit_speeds(video, times[select_rows(*span)], get_boxes(*span), pixel_motion)
    nearest = np.argsort(np.abs(pixel_motion.times - time))[:_LEG_CHANGE_COUNT]
    _, y, width, height = np.median(get_boxes(time - 0.25, time + 0.25), axis=0).tolist()
    end = min(time + _LEAD_SECONDS, times[-1])
    before, during, after = (
        get_boxes(end + n * _FALL_SECONDS, end + (n + 1) * _FALL_SECONDS) for n in (-2, -1, 0)
    )
    return BoxCues(
        *speeds,
        float(np.median(pixel_motion.leg_changes[nearest])) if len(nearest) else _LEG_CHANGE,
        width / height,
        y + height > video.region.y + (1 - _BORDER_FRACTION) * video.region.height,
        _measure_drop(before, during, after, pixel_motion.camera_velocity[1]),
        float((after[:, 2] / after[:, 3]).max()),
    )


def _fit_speeds(
    video: FrameStream, times: NDArray[np.float64], boxes: Boxes, pixel_motion: PixelMotion
) -> tuple[float, float, float]:
    """The first three of `BoxCues`, for a camera whose focal length is the picture's width."""
    offsets = times - times.mean()
    dx, dy, dwidth, dheight = offsets @ boxes / max(offsets @ offsets, 1e-9)
    # The feet stay in place while someone sits down or bends, and the head while legs are hidden.
    across, feet = np.array([dx + dwidth / 2, dy + dheight]) - pixel_motion.camera_velocity
    growth = np.clip(dheight, min(0, 2 * feet), max(0, 2 * feet))
    length = np.median(boxes[:, 2:].max(axis=1))
    return (
        float(np.hypot(across, min(abs(feet), abs(feet - dheight))) / length),
        float(abs(growth) * max(video.display.width, video.display.height) / length**2),
        float(np.ptp(times)),
    )


def _measure_drop(before: Boxes, during: Boxes, after: Boxes, camera_speed: float) -> float:
    """From the boxes of three consecutive periods of `_FALL_SECONDS`."""
    height = max(before[:, 3].max(), during[:, 3].max())
    descent = after[:, 1].min() - during[:, 1].min()
    # Someone who walks out of the picture's lower border was already descending.
    trend = max(before[-1, 1] - before[0, 1], camera_speed * _FALL_SECONDS, 0)
    # Someone who jumps down descends without getting shorter.
    return float(min((descent - trend) / height, 1.25 - after[:, 3].min() / height))


def compute_state_probabilities(cues: BoxCues, appearance_logits: Floats) -> Floats:
    """The probability of each of `STATES`. What they lack of 1 is that of none of them."""
    reliability = min(cues.seconds, 1)
    speed = math.hypot(cues.lateral_speed, _DEPTH_WEIGHT * cues.depth_speed)
    moving = _sigmoid(
        reliability * _compute_logit(speed, _WALKING_SPEED, _WALKING_SLOPE)
        + min(_compute_logit(cues.leg_change, _LEG_CHANGE, _LEG_SLOPE), _MAX_LEG_LOGIT)
    )
    running = _sigmoid(
        reliability * _compute_logit(cues.lateral_speed, _RUNNING_SPEED, _RUNNING_SLOPE)
    )
    still = 1 - moving
    motion = np.array([still, moving * (1 - running), moving * running, still, still])
    deviations = (math.log(cues.aspect_ratio) - np.log(_ASPECT_RATIOS)) / _ASPECT_RATIO_STD
    shape = np.log(np.exp(-(deviations**2) / 2) + _MIN_DENSITY)
    logits = np.log(motion + 1e-3) + _APPEARANCE_WEIGHT * appearance_logits[:-1]
    logits += shape * (_CUT_OFF_SHAPE_WEIGHT if cues.is_cut_off else 1)
    aspect_logit = _compute_logit(cues.final_aspect_ratio, _FALL_ASPECT_RATIO, _FALL_ASPECT_SLOPE)
    falling = _sigmoid(
        _compute_logit(cues.drop, _FALL_DROP, _FALL_DROP_SLOPE)
        + min(aspect_logit, _MAX_ASPECT_LOGIT)
    )
    coverage = _CUT_OFF_COVERAGE if cues.is_cut_off else _COVERAGE
    return np.append(coverage * (1 - falling) * np.exp(log_softmax(logits)), _COVERAGE * falling)


def _compute_logit(cue: float, threshold: float, slope: float) -> float:
    return slope * math.log(max(cue / threshold, 0.05))


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2


def match_states(labels: Sequence[str]) -> NDArray[np.bool_]:
    """[labels, states]: which state each label names, if any."""
    patterns = [re.compile(f"{_SUBJECT}({pattern})") for pattern in STATES.values()]
    texts = map(normalize_label, labels)
    return np.array([[bool(each.fullmatch(text)) for each in patterns] for text in texts])


def apply_states(
    prediction: Prediction, matches: NDArray[np.bool_], states: Floats, is_open_set: bool
) -> Prediction:
    """Give the labels that name states the probability that the other labels leave.

    Args:
        prediction: From the person's crop alone.
        matches: From `match_states`.
        states: From `compute_state_probabilities`.
        is_open_set: Whether the labels are the built-in ones. A state is then shown unless one
            action is more likely, since most of several hundred labels are only noise.
    """
    is_state = matches.any(axis=1)
    calibrated = np.exp(log_softmax(prediction.calibration_scale * prediction.logits))
    others = prediction.presence_probability * calibrated * ~is_state
    if is_open_set:
        others *= 1 - states[-1] / _COVERAGE  # No guess among so many may hide a fall.
    claimed = others.max() if is_open_set else others.sum()
    # Of two labels for one state, the first gets its probability.
    by_label = (1 - claimed) * (matches & (matches.cumsum(axis=0) == 1)) @ states
    if (excess := others.sum() + by_label.sum() - 1) > 0:
        is_minor = np.arange(len(others)) != others.argmax()
        others[is_minor] *= max(0, 1 - excess / (others[is_minor].sum() + 1e-9))
    probabilities = others + by_label + 1e-9
    return replace(
        prediction,
        logits=np.log(probabilities).astype(np.float32),
        presence=compute_log_odds(probabilities.sum()),
        calibration_scale=1.0,
    )
