"""Frame-to-frame association of detections, by the BoT-SORT of the `trackers` library."""

from itertools import count

import numpy as np
from numpy.typing import NDArray

from actline.errors import UsageError
from actline.tasks.tracker.detector import CONFIDENT_SCORE
from actline.tasks.tracker.sampling import Detections
from actline.tasks.tracker.tracks import to_corners

MAX_LOST_SECONDS = 1.3
# A longer interval between frames counts as this, so that sparse frames do not end every track.
MAX_STEP_SECONDS = 0.6
_FILTER_RATE = 5  # Hz; the Kalman filter's process noise is defined for each step at this rate
_BUFFER_RATIO = 0.3  # of a box's size, added on each side before computing IoU
_MIN_IOU, _MIN_UNCONFIDENT_IOU = 0.1, 0.25


class Associator:
    """Assigns track ids to the detections of consecutive frames."""

    def __init__(self) -> None:
        try:
            from trackers import BIoU, BoTSORTTracker
        except ImportError as error:  # opencv-python needs libGL, which servers may lack.
            raise UsageError(
                f"the trackers package cannot be imported ({error}); without a display, run "
                "pip install --force-reinstall --no-deps opencv-python-headless"
            ) from error
        self._tracker = BoTSORTTracker(
            lost_track_buffer=round(30 * MAX_LOST_SECONDS),  # in frames at 30 Hz
            frame_rate=_FILTER_RATE,
            track_activation_threshold=CONFIDENT_SCORE,
            high_conf_det_threshold=CONFIDENT_SCORE,
            minimum_iou_threshold_first_assoc=_MIN_IOU,
            minimum_iou_threshold_second_assoc=_MIN_UNCONFIDENT_IOU,
            minimum_iou_threshold_unconfirmed_assoc=_MIN_IOU,
            enable_cmc=False,  # The boxes are stabilized already.
            iou=BIoU(_BUFFER_RATIO),
        )
        self._id_counter = count(1)
        self._ids: dict[int, int] = {}  # by the library's id, which restarts on a reset
        self._clock, self._time = 0.0, -np.inf

    @property
    def active_ids(self) -> set[int]:
        """The ids that a later frame may still get."""
        return set(self._ids.values())

    def reset(self) -> None:
        """End all tracks. Ids are not reused."""
        self._tracker.reset()
        self._ids.clear()

    def update(self, detections: Detections) -> NDArray[np.int64]:
        """Return each detection's id, from 1, or 0 if it belongs to no confirmed track."""
        import supervision

        self._clock += min(detections.time - self._time, MAX_STEP_SECONDS)
        self._time, ids = detections.time, np.zeros(len(detections.boxes), np.int64)
        tracked = self._tracker.update(
            supervision.Detections(
                to_corners(detections.stabilized_boxes),
                confidence=detections.scores,
                class_id=np.arange(len(ids)),  # carries each row through the reordering
            ),
            timestamp=self._clock,
        )
        active = self._tracker.tracked_objects.tracker_id
        assert active is not None and tracked.tracker_id is not None
        self._ids = {key: self._ids.get(key) or next(self._id_counter) for key in active.tolist()}
        if len(tracked):
            ids[tracked.class_id] = [self._ids.get(key, 0) for key in tracked.tracker_id.tolist()]
        return ids
