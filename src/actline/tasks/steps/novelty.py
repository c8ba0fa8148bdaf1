"""Telling whether a shot resembles the training recordings, and whether anything moves in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.
from numpy.typing import NDArray

from actline.encoders.dense_motion import APPEARANCE, GRIDS, SAMPLE_RATE
from actline.models.feature_groups import Floats
from actline.runtime.cache import Arrays
from actline.tasks.steps.features import Samples, blur_grids, get_camera_velocity, get_flow

_MAX_REFERENCES = 400
_WINDOW = 5 * SAMPLE_RATE  # samples, over which similarities are averaged
# Both thresholds lie below the similarities of held-out recordings. The first also lies above those
# of foreign footage; the second accepts some of it rather than miss a step in a new scene.
_MIN_JOINT_SIMILARITY, _MIN_MOTION_SIMILARITY, _SIMILARITY_SCALE = 0.59, 0.32, 0.01
_MOTION_WEIGHT, _MOTION_DISTANCE_WEIGHT = 0.3, 0.25
_SAME_SCENE_CORRELATION = 0.53
_MIN_SCENE_FRACTION = 0.1  # of the marked samples, for a scene to count as a second one
_MIN_FLOW = 0.3  # of a cell that counts as moving
_IDLE_FRACTION = 0.4  # of the lowest activity within a step
_NOISE_ACTIVITY = 0.15  # Sensor noise stays below this.
_BLOCK_SIZE = 8192


def _describe_scenes(samples: Samples) -> Floats:
    """High-pass filtered images, scaled so that their dot product is a correlation."""
    images = samples[:, APPEARANCE].astype(np.float32).reshape(-1, *GRIDS["appearance"])
    details = (images - blur_grids(images, 2)).reshape(len(samples), -1)
    variances = (details**2).mean(1, keepdims=True) + 4  # A blank image resembles nothing.
    return np.asarray(details / np.sqrt(variances * details.shape[1]))


def _describe_motion(shot: Samples) -> Floats:
    """[T, 2]: the fraction of the frame that moves, and the camera's speed, on similar scales."""
    fractions = (get_flow(shot).max(1) > _MIN_FLOW).mean((1, 2))
    speeds = np.hypot(*get_camera_velocity(shot, 5).T)
    statistics = np.column_stack([3 * fractions, np.log(speeds + 0.1)]).astype(np.float32)
    return np.asarray(scipy.ndimage.uniform_filter1d(statistics, _WINDOW, 0))


def _measure_activity(shot: Samples) -> Floats:
    """[T, 2]: the largest flow, averaged over 2 s, and the maximum of that within 10 s."""
    activity = scipy.ndimage.uniform_filter1d(get_flow(shot).max((1, 2, 3)), 2 * SAMPLE_RATE)
    return np.column_stack([activity, scipy.ndimage.maximum_filter1d(activity, 20 * SAMPLE_RATE)])


def _count_scenes(scenes: Floats, shot_indices: NDArray[np.int64]) -> int:
    """The number of large clusters, when similar images and those of one shot are linked."""
    links = (scenes @ scenes.T > _SAME_SCENE_CORRELATION) | (shot_indices[:, None] == shot_indices)
    _, clusters = scipy.sparse.csgraph.connected_components(links, directed=False)
    sizes = np.bincount(clusters)
    return int((sizes >= _MIN_SCENE_FRACTION * len(clusters)).sum())


@dataclass(frozen=True)
class NoveltyDetector:
    """Nearest-neighbour tests against samples of the training recordings.

    Footage must resemble the training recordings in its scene and, with less weight, its motion.
    If they show several scenes, similar motion alone is enough.
    """

    arrays: Arrays

    @classmethod
    def fit(cls, shots: Sequence[Samples], step_masks: Sequence[NDArray[np.bool_]]) -> Self:
        """`step_masks` select the samples of each shot that lie within a step."""
        stride = -(-sum(int(mask.sum()) for mask in step_masks) // _MAX_REFERENCES)
        pairs = list(zip(shots, step_masks, strict=True))
        activity = np.concatenate([_measure_activity(shot)[mask] for shot, mask in pairs])
        motions = np.concatenate([_describe_motion(shot)[mask] for shot, mask in pairs])[::stride]
        scenes = _describe_scenes(np.concatenate([shot[mask] for shot, mask in pairs])[::stride])
        shot_indices = np.repeat(range(len(shots)), [mask.sum() for mask in step_masks])[::stride]
        short_term, long_term = np.quantile(activity, 0.01, axis=0)
        arrays: Arrays = {
            "scenes": scenes.astype(np.float16),
            "scene_count": np.array([_count_scenes(scenes, shot_indices)]),
            "motions": motions,
            "min_activity": np.array(
                [_IDLE_FRACTION * short_term, min(0.7 * long_term, _NOISE_ACTIVITY)]
            ),
        }
        return cls(arrays)

    def find_idle_samples(self, shot: Samples) -> NDArray[np.bool_]:
        """The samples with less motion than any step has."""
        return np.asarray((_measure_activity(shot) < self.arrays["min_activity"]).any(1))

    def predict_inlier_probabilities(self, shot: Samples, cosines: Floats) -> Floats:
        """For each sample, the probability that the footage around it is of the training kind.

        Args:
            shot: The samples.
            cosines: The cosine of each sample's vector to the nearest landmark of the step model.
        """
        references = self.arrays["scenes"].astype(np.float32)
        blocks = np.split(shot, range(_BLOCK_SIZE, len(shot), _BLOCK_SIZE))
        similarities = np.concatenate([(_describe_scenes(b) @ references.T).max(1) for b in blocks])
        distances, _ = scipy.spatial.KDTree(self.arrays["motions"]).query(_describe_motion(shot))
        scene, motion = scipy.ndimage.uniform_filter1d([similarities, cosines], _WINDOW)
        motion -= _MOTION_DISTANCE_WEIGHT * distances
        margins = scene + _MOTION_WEIGHT * motion - _MIN_JOINT_SIMILARITY
        if self.arrays["scene_count"][0] != 1:
            margins = np.maximum(margins, motion - _MIN_MOTION_SIMILARITY)
        return np.asarray(scipy.special.expit(margins / _SIMILARITY_SCALE))
