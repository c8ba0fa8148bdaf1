"""What a clip's pixels add to a track's boxes: the camera's motion, and that of the legs."""

from typing import NamedTuple

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.
from numpy.typing import NDArray

from actline.encoders.dense_motion import FRAME_SIZE
from actline.encoders.extractor import Clip
from actline.encoders.frames import ClipFrames
from actline.encoders.stabilization import align_frames
from actline.runtime.cache import Arrays
from actline.tasks.tracker.tracks import Boxes, Track
from actline.video.render import Renderer

_LEG_ROWS, _LEG_COLUMNS = np.linspace(0.6, 0.98, 16), np.linspace(0.1, 0.9, 16)  # of a box
_BLUR_SIGMA = 1.5  # pixels of the crop; hides the rounding of its position
_MIN_CONTRAST = 8  # pixel levels


class PixelMotion(NamedTuple):
    """`leg_changes` has a value for each two consecutive frames, at `times`.

    It is near 0 where the lower part of the box stays the same, and near 1 where it is replaced.
    """

    camera_velocity: NDArray[np.float64]  # of the background, right and down, in pixels a second
    times: NDArray[np.float64]
    leg_changes: NDArray[np.float64]


def measure_pixel_motion(clip: Clip, track: Track) -> PixelMotion:
    """`clip` holds the crops of `track`."""
    frames = clip.frames
    indices, positions = np.unique(frames.request.frame_indices, return_index=True)
    boxes = track.boxes[(indices - track.start_frame).clip(0, len(track.boxes) - 1)]
    times = frames.video.edges[indices]

    def compute() -> Arrays:
        if len(indices) < 2:
            return {"camera_velocity": np.zeros(2), "leg_changes": np.zeros(0)}
        return {
            "camera_velocity": _measure_camera_velocity(frames, positions.tolist(), times),
            "leg_changes": _measure_leg_changes(frames, positions.tolist(), boxes),
        }

    key = "pixel motion", frames.video.region, boxes.tolist()
    arrays = clip.load(key) or clip.store(key, compute())
    return PixelMotion(times=(times[1:] + times[:-1]) / 2, **arrays)


def _measure_camera_velocity(
    frames: ClipFrames, positions: list[int], times: NDArray[np.float64]
) -> NDArray[np.float64]:
    video = frames.video
    render = Renderer(video.display, video.region, *FRAME_SIZE, low_res=True)
    grey = np.array([render(frames.get_frame(at))[..., 1] for at in positions], np.float32)
    velocities = align_frames(grey).shifts[:, ::-1] / np.diff(times).clip(1e-3)[:, None]
    return np.asarray(np.median(velocities, axis=0) * np.divide(video.region[2:], FRAME_SIZE))


def _measure_leg_changes(
    frames: ClipFrames, positions: list[int], boxes: Boxes
) -> NDArray[np.float64]:
    """Compare consecutive frames at the same points of the picture, although the crop moves."""
    grey = frames.get_pixels(positions)[..., 1].astype(np.float32)
    grey = scipy.ndimage.gaussian_filter(grey, _BLUR_SIGMA, axes=(1, 2))
    changes = []
    for row, (x, y, width, height) in enumerate((boxes[1:] + boxes[:-1]) / 2):
        patches = []
        for image, position in zip(grey[row:], positions[row : row + 2], strict=False):
            region = frames.request.get_region(position)
            rows = (y + height * _LEG_ROWS - region.y) * image.shape[0] / region.height
            columns = (x + width * _LEG_COLUMNS - region.x) * image.shape[1] / region.width
            points = np.meshgrid(rows - 0.5, columns - 0.5)
            patches.append(scipy.ndimage.map_coordinates(image, points, order=1, mode="nearest"))
        changes.append(np.std(patches[1] - patches[0]) / (np.std(patches) + _MIN_CONTRAST))
    return np.array(changes, np.float64)
