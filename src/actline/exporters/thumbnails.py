"""The archive of a result's thumbnails, and decoding those that it lacks."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import av
import numpy as np

from actline.errors import InputError
from actline.results import Keyframe, Person, Segment, Timeline
from actline.video.render import Region
from actline.video.source import VideoSource

# JPEGs by the start and end of a scene's segment, or by the `Keyframe` of a person's. That key does
# not depend on the person's id, which a merge or a split changes.
Thumbnails = dict[tuple[float, ...], bytes]

_CROP_SIZE = 224, 120  # width and height
_CROP_MARGIN = 1.25  # of the box's size


def serialize_thumbnails(thumbnails: Thumbnails) -> bytes:
    """Build a ZIP archive with an entry such as START_END.jpg for each thumbnail."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for key, jpeg in sorted(thumbnails.items()):
            name = f"{'_'.join(str(float(number)) for number in key)}.jpg"
            archive.writestr(zipfile.ZipInfo(name), jpeg)  # with a fixed date
    return buffer.getvalue()


def read_thumbnails(path: Path) -> Thumbnails:
    """Read an archive of thumbnails. A missing or corrupt one has none."""
    thumbnails = {}
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            thumbnails[tuple(map(float, name.removesuffix(".jpg").split("_")))] = archive.read(name)
    return thumbnails


def collect_thumbnails(
    timeline: Timeline, stored: Thumbnails, video: VideoSource | None
) -> Thumbnails:
    """Take each segment's thumbnail from itself, from `stored`, or from its middle frame.

    While a segment has none, all of `stored` is kept, because `video` cannot replace it.
    """
    thumbnails: Thumbnails = {}
    missing: dict[tuple[float, ...], int] = {}
    for segment in timeline.segments:
        span = segment.start, segment.end
        if jpeg := segment.thumbnail or stored.get(span):
            thumbnails[span] = jpeg
        else:
            missing[span] = (segment.start_frame + segment.end_frame) // 2
    if video and missing:
        from actline.video.preview import THUMBNAIL_SIZE, iter_frame_jpegs

        with suppress(InputError, av.FFmpegError, OSError, IndexError):
            jpegs = iter_frame_jpegs(video, list(missing.values()), THUMBNAIL_SIZE)
            thumbnails.update(zip(missing, jpegs, strict=True))
    thumbnails |= _collect_crops(timeline, stored, video)
    is_complete = missing.keys() <= thumbnails.keys() and (video or not timeline.people)
    return thumbnails if is_complete else stored | thumbnails


def select_crops(person: Person, segments: Sequence[Segment]) -> list[Keyframe | None]:
    """For each of a person's `segments`, its middle frame that has a box, and that box."""
    boxes, first = person.get_boxes(), person.frame_range.start
    crops: list[Keyframe | None] = []
    for segment in segments:
        widths = boxes[segment.start_frame - first : segment.end_frame - first, 2]
        if len(offsets := np.flatnonzero(widths > 0)):
            frame = segment.start_frame + int(offsets[len(offsets) // 2])
            x, y, width, height = map(round, boxes[frame - first].tolist())
            crops.append((frame, x, y, width, height))
        else:
            crops.append(None)
    return crops


def iter_crop_jpegs(video: VideoSource, crops: Sequence[Keyframe]) -> Iterator[bytes]:
    """Encode the surroundings of each box, dimmed outside it. `crops` ascend by frame."""
    from actline.video.preview import encode_jpeg

    picture, (output_width, output_height) = video.display, _CROP_SIZE
    frames = video.get_frames_at([crop[0] for crop in crops])
    for (_, x, y, width, height), frame in zip(crops, frames, strict=True):
        scale = _CROP_MARGIN * max(width / output_width, height / output_height, 0.25)
        crop_width = min(round(scale * output_width), picture.width)
        crop_height = min(round(scale * output_height), picture.height)
        left = min(max(x + (width - crop_width) // 2, 0), picture.width - crop_width)
        top = min(max(y + (height - crop_height) // 2, 0), picture.height - crop_height)
        zoom = min(output_width / crop_width, output_height / crop_height)
        size = max(1, round(crop_width * zoom)), max(1, round(crop_height * zoom))
        pixels = video.create_renderer(*size, Region(left, top, crop_width, crop_height))(frame)
        box = np.s_[
            max(0, round((y - top) * zoom)) : max(0, round((y + height - top) * zoom)),
            max(0, round((x - left) * zoom)) : max(0, round((x + width - left) * zoom)),
        ]
        dimmed = pixels - pixels // 2
        dimmed[box] = pixels[box]
        yield encode_jpeg(dimmed)


def _collect_crops(timeline: Timeline, stored: Thumbnails, video: VideoSource | None) -> Thumbnails:
    """Take the thumbnail of each person's segment from `stored`, from `video` or from itself."""
    thumbnails: Thumbnails = {}
    missing = set()
    for person in timeline.people or ():
        for segment, crop in zip(
            person.segments, select_crops(person, person.segments), strict=True
        ):
            if crop and (jpeg := stored.get(crop) or segment.thumbnail):
                thumbnails[crop] = jpeg
            if crop and crop not in stored:
                missing.add(crop)
    if video and (crops := sorted(missing)):
        with suppress(InputError, av.FFmpegError, OSError, IndexError):
            thumbnails.update(zip(crops, iter_crop_jpegs(video, crops), strict=True))
    return thumbnails


def find_thumbnail(stored: Thumbnails, start: float, end: float) -> bytes | None:
    """The thumbnail of this range, or else of a stored range that contains its midpoint."""
    middle = (start + end) / 2
    overlapping = (
        jpeg for key, jpeg in stored.items() if len(key) == 2 and key[0] <= middle < key[1]
    )
    return stored.get((start, end)) or next(overlapping, None)
