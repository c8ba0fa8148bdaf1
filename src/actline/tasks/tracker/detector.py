"""Finding the people in one image."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_lazy_engine
from actline.runtime.spec import Engine, Graph, Graphs, ModelSpec
from actline.tasks.tracker.checkpoint import DetectorCheckpoint, Size
from actline.tasks.tracker.tracks import Boxes, compute_intersections, compute_ious
from actline.video.render import Pixels

# Scores are mapped so that every model has these thresholds for continuing and starting a track.
MIN_SCORE, CONFIDENT_SCORE = 0.2, 0.6
_SOFTMAX_THRESHOLDS, _SIGMOID_THRESHOLDS = (0.6, 0.95), (0.25, 0.55)
# A softmax model's false positives are mostly small, so a box's odds rise with its relative size.
_ODDS_GAINS = (0.25, 0.45), (1, 4)
_REDUCTION = 5 / 8
_INPUT_AREA, _STRIDE = 640 * 480, 32  # pixels
_MAX_CONTAINMENT, _MAX_IOU = 0.8, 0.7
_GRAPH_REVISION = 1


def _build_graphs(checkpoint: DetectorCheckpoint, size: Size | None) -> Graphs:
    from actline.tasks.tracker.network import build_detector_graphs

    return build_detector_graphs(checkpoint, size)


def build_detector_spec(checkpoint: DetectorCheckpoint, size: Size | None = None) -> ModelSpec:
    """The model for inputs of `size`. None is any size, which requires `is_resnet_detr`."""
    revision = checkpoint.weights.revision, _GRAPH_REVISION, size
    title = f"the person detector {checkpoint.weights.repository}"
    return ModelSpec("detector", revision, title, partial(_build_graphs, checkpoint, size))


class PersonDetector:
    """A detection model on a device. Any number of threads may share it."""

    def __init__(self, checkpoint: DetectorCheckpoint, device: DeviceConfig) -> None:
        self.checkpoint = checkpoint
        self._is_dynamic = checkpoint.is_resnet_detr and not checkpoint.input_size
        # bfloat16 would round box coordinates by several pixels.
        is_int8 = device.precision == "int8" and self._is_dynamic
        self._device = device if is_int8 else device.float32

    @property
    def key(self) -> str:
        return build_detector_spec(self.checkpoint).get_cache_key(self._device)

    def get_input_size(self, width: int, height: int) -> Size:
        """The input size for a picture: a constant area, and so a constant cost."""
        aspect_ratio = min(max(width / height, 1 / 8), 8)
        columns, rows = (
            round(math.sqrt(_INPUT_AREA * ratio) / _STRIDE)
            for ratio in (aspect_ratio, 1 / aspect_ratio)
        )
        return self.checkpoint.input_size or (columns * _STRIDE, rows * _STRIDE)

    def get_engine(self, size: Size) -> Engine:
        spec = build_detector_spec(self.checkpoint, None if self._is_dynamic else size)
        return load_lazy_engine(spec, self._device)

    def reduce_image(self, image: Pixels) -> Pixels:
        """A smaller copy of an input, if the model takes any size.

        Detection in it is 2.5 times as fast, and finds some large people whom the full size misses.
        """
        if not self._is_dynamic:
            return image
        width, height = (
            _STRIDE * max(1, round(side * _REDUCTION / _STRIDE)) for side in image.shape[1::-1]
        )
        return np.asarray(Image.fromarray(image).resize((width, height)))

    def detect_people(self, image: Pixels) -> tuple[Boxes, NDArray[np.float32]]:
        """Return boxes as fractions of `image` [H, W, 3], and their scores, highest first."""
        size = image.shape[1], image.shape[0]
        scores, predicted = self.get_engine(size).run(Graph.DETECT, image)
        centres, sizes = predicted[:, :2], predicted[:, 2:]
        starts, ends = np.clip([centres - sizes / 2, centres + sizes / 2], 0, 1)
        boxes, (low, high) = np.hstack([starts, ends - starts]), _SIGMOID_THRESHOLDS
        if self.checkpoint.has_softmax:
            gains = np.interp(compute_relative_sizes(boxes, size), *_ODDS_GAINS)
            scores, (low, high) = gains * scores / (1 + (gains - 1) * scores), _SOFTMAX_THRESHOLDS
        is_valid = (scores >= low) & (boxes[:, 2:] > 1e-3).all(1)
        order = np.flatnonzero(is_valid)[np.argsort(-scores[is_valid], kind="stable")]
        mapped = np.interp(scores[order], (low, high, 1), (MIN_SCORE, CONFIDENT_SCORE, 1))
        return _drop_duplicates(boxes[order], mapped.astype(np.float32))


def compute_relative_sizes(fractions: Boxes, size: Size) -> NDArray[np.float64]:
    """Each box's longer side, relative to the geometric mean of the image's sides."""
    return np.asarray((fractions[:, 2:] * size).max(1) / math.sqrt(math.prod(size)))


def _drop_duplicates(
    boxes: Boxes, scores: NDArray[np.float32]
) -> tuple[Boxes, NDArray[np.float32]]:
    """Drop a box that repeats an earlier one, or is unconfident and nested with one."""
    areas = boxes[:, 2:].prod(1)
    overlaps = np.tril(compute_intersections(boxes, boxes), -1) / np.minimum.outer(areas, areas)
    is_kept = (scores >= CONFIDENT_SCORE) | (overlaps <= _MAX_CONTAINMENT).all(1)
    is_kept &= (np.tril(compute_ious(boxes, boxes), -1) <= _MAX_IOU).all(1)
    return boxes[is_kept], scores[is_kept]
