"""Readers for boundary annotations: actline's CSV format and the benchmarks' native formats."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from actline.errors import InputError, UsageError
from actline.files import PathLike
from actline.results import Level
from actline.tasks.splitter.config import check_level
from actline.tasks.splitter.metrics import Interval
from actline.training.marks.benchmarks import read_listing
from actline.training.marks.mark import IGNORED, Mark, MarkOptions
from actline.training.marks.read import Recording, read_marks
from actline.training.media_index import MediaIndex
from actline.training.pickles import load_plain_data
from actline.training.tables import (
    MissingColumnError,
    TimeRange,
    read_label_text,
    read_ranges,
    read_seconds,
    read_table,
    wrap_label_errors,
)
from actline.video.inputs import get_natural_sort_key

_MIN_CONSISTENCY = 0.3  # GEBD excludes videos with lower inter-rater agreement.
_MAX_GAP_SECONDS = 0.5  # between marks; a longer gap without a background mark is unlabelled
_SHORT_EVENT_SECONDS = 1.0  # twice the default tolerance, so that neighbouring targets overlap
_MIN_TOLERANCE_SECONDS = 0.07  # two frames at 30 fps
_MIN_GAP_COUNT = 10
_SUFFIXES = (".csv", ".tsv", ".pkl", ".json")


@dataclass(frozen=True)
class BoundaryLabels:
    """One video's annotations. A boundary is an interval, of zero length if it is sharp."""

    name: str
    media: Path | None  # None if the video file is missing
    group: str
    raters: list[list[Interval]]
    unit: Literal["seconds", "frames", "shots"] = "seconds"
    trusted_rater: int = 0  # index of the rater used for training
    fold: str | None = None
    subset: str | None = None  # train, val or test, if the benchmark defines a split
    span: Interval | None = None  # the annotated time range in seconds; None for the whole video
    shots: NDArray[np.int64] | None = field(default=None, repr=False)  # first and last frames


@dataclass(frozen=True)
class BoundaryData:
    path: Path
    items: list[BoundaryLabels]
    level: Level | None = None  # set if the format implies it
    benchmark: Literal["gebd", "soccernet"] | None = None  # selects the benchmark's metric


def read_boundaries(data: PathLike) -> BoundaryData:
    """Read an annotation file or directory, without opening any video."""
    with wrap_label_errors(path := Path(data), "boundaries"):
        dataset = _read_directory(path) if path.is_dir() else _read_file(path)
    if not dataset.items:
        raise InputError(path, "contains no labelled videos in a supported format")
    return dataset


def _read_file(path: Path) -> BoundaryData:
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        return BoundaryData(path, list(_read_gebd(path, load_plain_data(path))), "event", "gebd")
    if suffix == ".safetensors":
        return BoundaryData(path, [_read_features(path)], "scene")
    if suffix != ".json":
        try:
            return BoundaryData(path, list(_read_csv(path)))
        except MissingColumnError:
            if not (marks := read_marks(path, MarkOptions())):
                raise
        return BoundaryData(path, [i for r in marks.recordings for i in _convert_marks(r)], "event")
    content = _read_json(path)
    if "transitions" in content:
        return BoundaryData(path, [_read_sidecar(path, MediaIndex(path.parent))], "shot")
    if "annotations" in content:
        return BoundaryData(path, list(_read_soccernet(path)), "shot", "soccernet")
    if "train" in content:
        return _read_directory(path.parent.parent if path.parent.name == "meta" else path.parent)
    if all("transitions" in entry for entry in content.values()):
        return BoundaryData(path, list(_read_clipshots(path, content)), "shot")
    return BoundaryData(path, list(_read_tapos(path, content)), "event", "gebd")


def _read_directory(root: Path) -> BoundaryData:
    def list_files(pattern: str) -> list[Path]:
        return sorted((f for f in root.glob(pattern) if f.name[0] != "."), key=get_natural_sort_key)

    videos = MediaIndex(root)
    if (root / "label318").is_dir():
        return BoundaryData(root, list(_read_movienet(root)), "scene")
    if paths := list_files("transcriptions/*.txt") or list_files("*/transcriptions/*.txt"):
        return BoundaryData(root, [_read_jigsaws(file, videos) for file in paths], "event")
    if paths := list_files("*.safetensors"):
        return BoundaryData(root, [_read_features(file) for file in paths], "scene")
    if paths := list_files("**/Labels-cameras.json"):
        return BoundaryData(
            root, [i for f in paths for i in _read_soccernet(f)], "shot", "soccernet"
        )
    if any(videos.find_media(file.stem) for file in list_files("*.json")):
        return BoundaryData(root, [_read_sidecar(f, videos) for f in list_files("*.json")], "shot")
    paths = [file for file in list_files("*") if file.suffix.lower() in _SUFFIXES]
    if len(paths) > 1:
        raise InputError(root, f"contains several label files; pass one, e.g. {paths[0]}")
    return _read_file(paths[0]) if paths else BoundaryData(root, [])


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_label_text(path))
    except json.JSONDecodeError as error:
        raise InputError(path, f"is not JSON: {error}") from error


def _to_intervals(times: Any) -> list[Interval]:
    return [(float(time), float(time)) for time in times]


def _read_csv(path: Path) -> Iterator[BoundaryLabels]:
    """Read a `path,time` table. A row with an empty time declares a video without boundaries."""
    rows = read_table(path, ("path", "time"))
    times: defaultdict[tuple[Path, TimeRange | None], set[float]] = defaultdict(set)
    tags: defaultdict[Path, dict[str, str]] = defaultdict(dict)
    for row, time, clip in zip(
        rows, read_seconds(rows, "time"), read_ranges(rows, ["time", "frame"]), strict=True
    ):
        video = Path(os.path.normpath(row.get_path()))
        if clip and (
            clip.in_frames
            or not clip.start <= (clip.start if time is None else time) <= (clip.end or math.inf)
        ):
            raise row.build_error("`start` and `end` must be in seconds, with start <= time <= end")
        times[video, clip].update([] if time is None else [time - (clip.start if clip else 0)])
        row_tags = {
            "group": row.get_key("group"),
            "fold": row.get_key("fold"),
            "split": row.get_subset(),
        }
        for column, value in row_tags.items():
            if value and tags[video].setdefault(column, value) != value:
                raise row.build_error(
                    f"{video.name} already has the {column} {tags[video][column]!r}"
                )
    for video, clip in sorted(times, key=lambda key: get_natural_sort_key(key[0])):
        group, fold, subset = map(tags[video].get, ("group", "fold", "split"))
        span = (clip.start, clip.end or math.inf) if clip else None
        points = [_to_intervals(sorted(times[video, clip]))]
        yield BoundaryLabels(
            str(video), video, group or str(video), points, fold=fold, subset=subset, span=span
        )


def _convert_marks(recording: Recording) -> Iterator[BoundaryLabels]:
    """Yield an item for each contiguous run of marks. The run's own ends are not boundaries."""
    example, end = recording.example, -math.inf
    runs: list[list[Mark]] = []
    for mark in (mark for mark in recording.marks if mark.label != IGNORED):
        if mark.start - end >= _MAX_GAP_SECONDS:
            runs.append([])
        runs[-1].append(mark)
        end = max(end, mark.end)
    for run in runs:
        start, *times = sorted({mark.start for mark in run})
        yield BoundaryLabels(
            example.name,
            example.media,
            example.group or example.name,
            [_to_intervals(time - start for time in times)],
            subset=example.subset,
            span=(start, max(mark.end for mark in run)),
        )


def _read_sidecar(path: Path, videos: MediaIndex) -> BoundaryLabels:
    """Read NAME.json, next to its video, whose `transitions` are [first, last] frame pairs."""
    try:
        content = _read_json(path)
        transitions = [(float(first), float(last)) for first, last in content["transitions"]]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(path, "requires `transitions`, a list of [first, last] frames") from error
    video = videos.find_media(path.stem)
    return BoundaryLabels(
        str(video or path), video, path.stem, [transitions], "frames", subset=content.get("subset")
    )


def _read_clipshots(path: Path, content: dict[str, Any]) -> Iterator[BoundaryLabels]:
    videos = MediaIndex(path.parent.parent if path.parent.name == "annotations" else path.parent)
    for name, entry in content.items():
        # A pair is the last frame of the previous shot and the first frame of the next.
        transitions = [(float(min(a + 1, b)), float(b)) for a, b in entry["transitions"]]
        yield BoundaryLabels(
            name, videos.find_media(Path(name).stem), name, [transitions], "frames"
        )


def _read_gebd(path: Path, content: dict[str, Any]) -> Iterator[BoundaryLabels]:
    videos = MediaIndex(path.parent)
    for name, entry in content.items():
        if entry["f1_consis_avg"] < _MIN_CONSISTENCY:
            continue
        source = Path(entry.get("path_video", name)).stem
        video, span = videos.find_media(name), None
        if video is None:
            video, span = videos.find_media(source), _parse_span(name)
        raters = [_to_intervals(times) for times in entry["substages_timestamps"]]
        yield BoundaryLabels(
            name, video, source, raters, trusted_rater=int(np.argmax(entry["f1_consis"])), span=span
        )


def _parse_span(name: str) -> Interval | None:
    """Parse the start and end time from an instance name such as s00002_79_481_81_895."""
    match = re.search(r"s\d+_(\d+)_(\d+)_(\d+)_(\d+)$", name)
    return (float(f"{match[1]}.{match[2]}"), float(f"{match[3]}.{match[4]}")) if match else None


def _read_tapos(path: Path, content: dict[str, Any]) -> Iterator[BoundaryLabels]:
    videos = MediaIndex(path.parent)
    for source, instances in content.items():
        for instance, entry in instances.items():
            start, *inner, end = entry["substages_timestamps"]
            if inner:
                name = f"{source}_{instance}"
                clip = videos.find_media(name)
                span = None if clip else _parse_span(instance) or (start, end)
                raters = [_to_intervals(time - start for time in inner)]
                video = clip or videos.find_media(source)
                yield BoundaryLabels(
                    name, video, source, raters, subset=entry.get("subset"), span=span
                )


def _read_soccernet(path: Path) -> Iterator[BoundaryLabels]:
    changes = defaultdict(list)
    for entry in _read_json(path)["annotations"]:
        if entry["change_type"] in ("abrupt", "smooth", "logo"):
            changes[entry["gameTime"].split()[0]].append(int(entry["position"]) / 1000)
    for half, times in sorted(changes.items()):
        video = MediaIndex(path.parent).find_media(f"{half}_224p", f"{half}_720p", half)
        yield BoundaryLabels(
            f"{path.parent}, half {half}", video, str(path.parent), [_to_intervals(sorted(times))]
        )


def _read_jigsaws(path: Path, videos: MediaIndex) -> BoundaryLabels:
    """Read the gesture start times. The group is the surgeon's letter in the trial name."""
    times = _to_intervals(
        mark.start for mark in read_listing(path, read_label_text(path)) if mark.start
    )
    video = videos.find_media(f"{path.stem}_capture1", f"{path.stem}_capture2")
    return BoundaryLabels(str(video or path), video, path.stem.rpartition("_")[2][:1], [times])


def _get_scene_starts(ends: Any) -> list[list[Interval]]:
    """Convert per-shot end flags to the first shot indices of all scenes but the first."""
    return [_to_intervals(np.flatnonzero(np.asarray(ends)[:-1]) + 1)]


def _read_features(path: Path) -> BoundaryLabels:
    """Read the per-shot arrays `features`, `shots` (first and last frame) and `scene_ends`."""
    try:
        arrays = safetensors.numpy.load_file(path)
        shots, ends = arrays["shots"], arrays["scene_ends"]
        is_valid = shots.shape == (len(ends), 2) and arrays["features"].shape[:-1] == ends.shape
    except safetensors.SafetensorError, KeyError, TypeError:
        is_valid = False
    if not is_valid:  # reported and skipped later, like an unreadable video
        return BoundaryLabels(str(path), path, path.stem, [[]], "shots")
    return BoundaryLabels(str(path), path, path.stem, _get_scene_starts(ends), "shots", shots=shots)


def _read_movienet(root: Path) -> Iterator[BoundaryLabels]:
    split_file = next(
        (f for f in (root / "meta/split318.json", root / "split318.json") if f.exists()), None
    )
    subsets = _read_json(split_file) if split_file else {}
    for file in sorted((root / "label318").glob("*.txt")):
        shots = np.loadtxt(root / "shot_movie318" / file.name, np.int64, usecols=(0, 1), ndmin=2)
        labels = np.loadtxt(file, np.int64, ndmin=2)
        ends = np.zeros(len(shots), bool)
        ends[labels[:, 0]] = labels[:, 1] != 0
        name, starts = file.stem, _get_scene_starts(ends)
        subset = next((s for s in ("train", "val", "test") if name in subsets.get(s, ())), None)
        frames = next(filter(Path.is_dir, (root / d / name for d in ("240P", "shot_keyf"))), None)
        yield BoundaryLabels(name, frames, name, starts, "shots", subset=subset, shots=shots)


def resolve_level(data: BoundaryData, level: Level | None) -> Level:
    """Return `level`, or the level that the annotation format implies if it is None."""
    check_level(level)
    if level not in (None, "scene") and data.items[0].unit == "shots":
        raise UsageError(f"{data.path} has per-shot data: `level` must be 'scene', got {level!r}")
    return level or data.level or "shot"


def infer_event_timing(data: BoundaryData) -> dict[str, float]:
    """Return the `tolerance` and `rate` that resolve short events, or {} if the defaults do."""
    gaps = [
        gap
        for item in data.items
        if item.unit == "seconds" and item.subset != "test"
        for gap in np.diff(np.sort(np.reshape(item.raters[item.trusted_rater], (-1, 2)).mean(1)))
    ]
    if len(gaps) < _MIN_GAP_COUNT or (short_gap := np.quantile(gaps, 0.25)) >= _SHORT_EVENT_SECONDS:
        return {}
    tolerance = max(round(float(short_gap) / 4, 2), _MIN_TOLERANCE_SECONDS)
    return {
        "tolerance": tolerance,
        "rate": next((r for r in (10.0, 15.0) if r * tolerance >= 2), 30.0),
    }
