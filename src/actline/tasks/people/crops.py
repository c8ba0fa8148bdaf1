"""Steady crops that follow a person: one for the encoders, and a tighter one for motion."""

from collections.abc import Iterable

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.
from numpy.typing import NDArray

from actline.tasks.tracker.tracks import Boxes, Track, to_corners
from actline.video.moving_crop import CropPath, MovingCrop
from actline.video.source import VideoSource
from actline.video.stream import FrameStream

_SMOOTHING_SECONDS = 1.0  # so that the crop follows a walk, but not a jump or a repetition
_CONTEXT_SCALE, _MOTION_SCALE = 1.3, 1.15  # of the crop's size to the person's extent
_MIN_MOTION_ASPECT_RATIO = 0.6
_MIN_CONTACT_SECONDS = 1.0  # A shorter overlap is someone passing.
_MAX_FOOT_OFFSET = 0.15  # in body lengths; boxes further apart in depth only overlap in the picture


def build_context_path(video: FrameStream, track: Track, tracks: Iterable[Track]) -> CropPath:
    """A square within the region of `video`, around `track` and any of `tracks` that it touches.

    Where the region is too narrow for a square, the crop is elongated, and will be squeezed.
    """
    rate, corners = _get_frame_rate(video, track), to_corners(track.boxes)
    extents = corners.copy()
    for other in tracks:
        start, stop = (
            max(track.start_frame, other.start_frame),
            min(track.end_frame, other.end_frame),
        )
        if other is track or start >= stop:
            continue
        rows = np.arange(start, stop) - track.start_frame
        other_corners = to_corners(get_track_boxes(other, range(start, stop)))
        is_touching = _find_contacts(corners[rows], other_corners, rate)
        rows, other_corners = rows[is_touching], other_corners[is_touching]
        pairs = np.stack([extents[rows], other_corners])
        extents[rows, :2], extents[rows, 2:] = pairs.min(0)[:, :2], pairs.max(0)[:, 2:]
    centers, sizes = _smooth_extents(extents, rate)
    origin, limits = np.reshape(video.region, (2, 2))
    side = np.minimum(_CONTEXT_SCALE * sizes.max(axis=1, keepdims=True), limits.min())
    sizes = np.maximum(side, sizes).clip(1, limits)
    positions = (centers - sizes / 2).clip(origin, origin + limits - sizes)
    return CropPath(track.start_frame, np.hstack([positions, sizes]).astype(np.float32))


def build_motion_path(video: FrameStream, track: Track) -> CropPath:
    """A rectangle centred on the person alone, so that a neighbour's motion stays outside it."""
    centers, sizes = _smooth_extents(to_corners(track.boxes), _get_frame_rate(video, track))
    min_sizes = _MIN_MOTION_ASPECT_RATIO * sizes[:, ::-1]
    sizes = _MOTION_SCALE * sizes.clip(min_sizes).clip(1)
    return CropPath(track.start_frame, np.hstack([centers - sizes / 2, sizes]).astype(np.float32))


def open_context_crop(video: VideoSource, track: Track, tracks: Iterable[Track]) -> MovingCrop:
    """What a recogniser or a scorer sees of a person."""
    return MovingCrop(video, build_context_path(video, track, tracks))


def open_motion_crop(video: VideoSource, track: Track) -> MovingCrop:
    """What a step model, the event model or the repetition counter sees of a person."""
    return MovingCrop(video, build_motion_path(video, track))


def get_track_boxes(track: Track, frames: range) -> Boxes:
    """The boxes of those of `frames` that are in `track`."""
    start, stop = (max(frame - track.start_frame, 0) for frame in (frames.start, frames.stop))
    return track.boxes[start:stop]


def _get_frame_rate(video: FrameStream, track: Track) -> float:
    seconds = video.edges[track.end_frame] - video.edges[track.start_frame]
    return len(track.boxes) / max(float(seconds), 1e-3)


def _find_contacts(first: Boxes, second: Boxes, rate: float) -> NDArray[np.bool_]:
    """The frames in which two people's corners overlap, at one depth, for more than a moment."""
    pairs = np.stack([first, second])
    starts, ends = pairs[..., :2], pairs[..., 2:]
    overlaps, lengths = ends.min(0) - starts.max(0), (ends - starts).max((0, 2))
    is_level = np.abs(first[:, 3] - second[:, 3]) < _MAX_FOOT_OFFSET * lengths
    is_touching = (overlaps > 0).all(axis=1) & is_level
    size = 2 * round(_MIN_CONTACT_SECONDS * rate) + 1
    return np.asarray(scipy.ndimage.uniform_filter1d(is_touching.astype(float), size) > 0.5)


def _smooth_extents(corners: Boxes, rate: float) -> tuple[Boxes, Boxes]:
    """Slowly changing centres [T, 2] and sizes [T, 2] of rectangles that contain `corners`."""
    sigma = _SMOOTHING_SECONDS * rate
    centers = scipy.ndimage.gaussian_filter1d((corners[:, :2] + corners[:, 2:]) / 2, sigma, 0)
    before, after = centers - corners[:, :2], corners[:, 2:] - centers
    radii = np.maximum(before, after)
    radii = scipy.ndimage.maximum_filter1d(radii, 2 * round(sigma) + 1, 0)
    return centers, 2 * scipy.ndimage.gaussian_filter1d(radii, sigma / 2, 0)
