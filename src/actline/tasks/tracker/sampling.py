"""Choosing the frames on which the detector runs, and measuring the camera's motion."""

import math
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from actline.encoders.stabilization import align_frames
from actline.tasks.tracker.appearance import compute_descriptors
from actline.tasks.tracker.detector import CONFIDENT_SCORE, PersonDetector, compute_relative_sizes
from actline.tasks.tracker.foreground import Blocks, ForegroundFollower
from actline.tasks.tracker.tracks import Boxes, compute_ious
from actline.video.render import Pixels
from actline.video.stream import FrameStream

TICK_RATE = 5  # Hz; the highest detection rate
_SLOW_TICKS, _STATIC_TICKS = 2, 10  # between detections if people move slowly, or nothing moves
_FAST_IOU = 0.6  # a person moves fast if consecutive boxes overlap less
# A token bucket for detections that are only one tick apart. It limits the mean rate to 3 Hz.
_CREDIT_PER_TICK, _MAX_CREDIT = 0.2, 8.0
_BLOCK_SIZE, _CHANGE_THRESHOLD = 4, 12  # pixels; pixel levels of a block's mean
_MAX_STATIC_BLOCKS = 2
_MIN_SHIFT = 0.25  # blocks for each tick; less is noise
_SMALL_SIZE = 0.25  # relative to the picture
_FOLLOWED_SCORE = CONFIDENT_SCORE + 0.05


class Detections(NamedTuple):
    """The people in the frame at `time`."""

    time: float
    boxes: Boxes
    scores: NDArray[np.float32]
    descriptors: NDArray[np.uint8]
    offset: Boxes  # [4]: how far the camera has shifted the picture since the shot began

    @property
    def stabilized_boxes(self) -> Boxes:
        return self.boxes - self.offset


class DetectionSampler:
    """Runs the detector on some of a stream's frames, more often the more there is motion."""

    def __init__(self, detector: PersonDetector, video: FrameStream) -> None:
        self._detector, self._region = detector, video.region
        self._render = video.create_renderer(*detector.get_input_size(*video.region[2:]))
        self.last_time = -math.inf  # of the last frame that was not skipped
        self._credit = _MAX_CREDIT
        self.reset()

    def reset(self) -> None:
        """Begin a shot: the detector runs on the next frame."""
        self._tick = self._detection_tick = -1
        self._previous: tuple[Detections, Blocks] | None = None  # of the last detection
        self._tick_blocks: Blocks | None = None
        self._shift = np.zeros(2)  # since the last detection, in fractions of the picture
        self._follower, self._is_fast, self._is_reduced = ForegroundFollower(), True, False

    def update(self, time: float, frame: av.VideoFrame) -> Detections | None:
        """Return the frame's detections, or None to skip it. A static frame repeats the last."""
        if (tick := get_tick(time)) <= self._tick:
            return None
        self._credit = min(self._credit + _CREDIT_PER_TICK, _MAX_CREDIT)
        self._tick, image = tick, self._render(frame)
        blocks = np.asarray(Image.fromarray(image).reduce(_BLOCK_SIZE), np.float32)
        if self._previous:
            previous, previous_blocks = self._previous
            is_changed = np.abs(blocks - previous_blocks)[..., 1] > _CHANGE_THRESHOLD
            elapsed_ticks = tick - self._detection_tick
            if is_changed.sum() <= _MAX_STATIC_BLOCKS and elapsed_ticks < _STATIC_TICKS:
                self.last_time = time
                return previous._replace(time=time)
        self._measure_shift(blocks)
        if self._previous and elapsed_ticks < _SLOW_TICKS:
            if not (self._is_fast and self._credit >= 1):
                return None
            self._credit -= 1
        detections = self._detect_people(time, image, blocks)
        if self._previous:
            detections = self._compare_with_previous(previous, detections)
        self._previous, self._detection_tick, self.last_time = (detections, blocks), tick, time
        self._shift = np.zeros(2)
        return detections

    def _measure_shift(self, blocks: Blocks) -> None:
        if self._tick_blocks is not None:
            (shift,) = align_frames(np.stack([self._tick_blocks[..., 1], blocks[..., 1]])).shifts
            if np.hypot(*shift) > _MIN_SHIFT:
                self._shift += (shift / blocks.shape[:2])[::-1]
                self._follower.forget_background()
        self._tick_blocks = blocks

    def _detect_people(self, time: float, image: Pixels, blocks: Blocks) -> Detections:
        pixels = self._detector.reduce_image(image) if self._is_reduced else image
        fractions, scores = self._detector.detect_people(pixels)
        # Alternate between two input sizes, unless someone is too small for the reduced one.
        sizes = compute_relative_sizes(fractions, (image.shape[1], image.shape[0]))
        has_small_person = ((sizes < _SMALL_SIZE) & (scores >= CONFIDENT_SCORE)).any()
        self._is_reduced = not (self._is_reduced or has_small_person)
        followed = self._follower.update(time, blocks, fractions, scores)
        fractions = np.concatenate([fractions, followed])
        scores = np.pad(scores, (0, len(followed)), constant_values=_FOLLOWED_SCORE)
        x, y, width, height = self._region
        boxes = (fractions * (width, height, width, height) + (x, y, 0, 0)).astype(np.float32)
        descriptors = compute_descriptors(image, fractions)
        return Detections(time, boxes, scores, descriptors, np.zeros(4, np.float32))

    def _compare_with_previous(self, previous: Detections, current: Detections) -> Detections:
        """Set the offset of `current`, and record whether anyone moves fast."""
        shift = np.pad(self._shift * self._region[2:], (0, 2)).astype(np.float32)
        boxes = previous.boxes[previous.scores >= CONFIDENT_SCORE]
        ious, shifted_ious = (
            compute_ious(each, current.boxes).max(1, initial=0) for each in (boxes, boxes + shift)
        )
        self._is_fast = bool((ious < _FAST_IOU).any())
        # If the camera follows the people, they are steadier in the picture than in the scene.
        areas = boxes[:, 2:].prod(1)
        is_following = ious @ areas > 2 * shifted_ious @ areas
        return current._replace(offset=previous.offset if is_following else previous.offset + shift)


def get_tick(time: float) -> int:
    return math.floor(time * TICK_RATE + 1e-3)
