"""A colour descriptor of a person's clothes."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from actline.tasks.tracker.tracks import Boxes, to_corners
from actline.video.render import Pixels

_CROP_WIDTH, _CROP_HEIGHT, _STRIPE_COUNT = 12, 24, 4
_LUMA_BINS, _CHROMA_BINS, _CHROMA_RANGE = 6, 3, 16  # the range is in pixel levels from grey
_DESCRIPTOR_SIZE = _STRIPE_COUNT * _LUMA_BINS * _CHROMA_BINS**2
# The sides of a box are mostly background.
_COLUMN_WEIGHTS = np.exp(-0.5 * (np.linspace(-2.75, 2.75, _CROP_WIDTH) ** 2))


def compute_descriptors(image: Pixels, boxes: Boxes) -> NDArray[np.uint8]:
    """For each box, in fractions of `image`: the square roots of its stripes' colour histograms."""
    source = Image.fromarray(image)
    corners = to_corners(boxes).clip(0, 1) * (2 * source.size)
    size = _CROP_WIDTH, _CROP_HEIGHT
    crops = [source.resize(size, Image.Resampling.BOX, box) for box in corners.tolist()]
    return np.array([_compute_histograms(crop) for crop in crops], np.uint8).reshape(
        -1, _DESCRIPTOR_SIZE
    )


def _compute_histograms(crop: Image.Image) -> NDArray[np.float64]:
    pixels = np.asarray(crop.convert("YCbCr"), float).reshape(_STRIPE_COUNT, -1, _CROP_WIDTH, 3)
    luma = _assign_bins(pixels[..., 0] / 255, _LUMA_BINS) * _COLUMN_WEIGHTS[:, None]
    chroma = _assign_bins((pixels[..., 1:] - 128) / (2 * _CHROMA_RANGE) + 0.5, _CHROMA_BINS)
    joint = chroma[..., 0, :, None] * chroma[..., 1, None, :]
    counts = luma.reshape(_STRIPE_COUNT, -1, _LUMA_BINS).mT @ joint.reshape(
        _STRIPE_COUNT, -1, _CHROMA_BINS**2
    )
    return np.asarray(255 * np.sqrt(counts / counts[0].sum())).round().ravel()


def _assign_bins(values: NDArray[np.float64], bin_count: int) -> NDArray[np.float64]:
    """Divide each of `values`, from 0 to 1, linearly between its two nearest bins."""
    distances = np.abs(values.clip(0, 1)[..., None] * (bin_count - 1) - np.arange(bin_count))
    return np.asarray((1 - distances).clip(0))
