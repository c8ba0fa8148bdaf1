"""Label Studio's JSON and JSON-MIN exports, and its webhook payload."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from actline.errors import InputError
from actline.training.marks.mark import IGNORED, Mark, MarkOptions, choose_tier
from actline.video.inputs import VIDEO_SUFFIXES

_Task = dict[str, Any]
_Region = tuple[str, dict[str, Any]]  # the name of its control, and its value


def is_label_studio(content: Any) -> bool:
    if isinstance(content, list):
        return any(key in task for task in content for key in ("annotations", "annotation_id"))
    return "annotation" in content and "task" in content


def read_label_studio(path: Path, content: Any, options: MarkOptions) -> list[Mark]:
    config = ""
    if isinstance(content, dict):  # A webhook includes the labelling configuration.
        config = content.get("project", {}).get("label_config", "")
        content = [content["task"] | {"annotations": [content["annotation"]]}]
    config_fps, marks = re.search(r'(?i)framerate="([\d.]+)"', config), []
    if is_minimal := any("annotation_id" in task for task in content):
        # JSON-MIN repeats a task for each of its annotations, of which the last one counts.
        content = {(task.get("id"), _get_video_name(task)): task for task in content}.values()
    for number, task in enumerate(content, 1):
        data = task if is_minimal else task["data"]
        video, task_id = _get_video_name(data), task.get("id", number)
        fps = options.fps or data.get("fps") or (config_fps and config_fps[1])
        for control, value in _get_minimal_regions(task) if is_minimal else _get_regions(task):
            if "ranges" in value and not fps:
                raise InputError(
                    path,
                    "counts frames, but not at the video's rate; give --fps the "
                    "frameRate of the labelling configuration, which is 24 unless it was set",
                )
            labels = value.get("timelinelabels") or value.get("labels") or [IGNORED]
            marks += [
                Mark(video, start, end, label, control, location=f"task {task_id}")
                for start, end in _get_ranges(value, float(fps or 1))
                for label in labels
            ]
    return choose_tier(path, marks, options.tier, "control")


def _get_video_name(data: _Task) -> str:
    urls = (value for value in data.values() if isinstance(value, str))
    names = [unquote(re.sub(r"^.*/local-files/\?d=|\?.*", "", url)) for url in urls]
    names = [name for name in names if re.search(r"\.\w{2,4}$", name)]
    videos = [name for name in names if os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES]
    return next(iter(videos + names), "")


def _get_regions(task: _Task) -> list[_Region]:
    """Return the regions of the ground-truth annotation, or else of the latest one."""
    submitted = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
    chosen: Any = max(
        reversed(submitted), key=lambda entry: bool(entry.get("ground_truth")), default={}
    )
    results = (result for result in chosen.get("result", ()) if "value" in result)
    return [(result["from_name"], result["value"]) for result in results]


def _get_minimal_regions(task: _Task) -> list[_Region]:
    """JSON-MIN has a list of regions under the name of each control."""
    controls = ((name, values) for name, values in task.items() if isinstance(values, list))
    return [(name, v) for name, values in controls for v in values if isinstance(v, dict)]


def _get_ranges(value: dict[str, Any], fps: float) -> Iterator[tuple[float, float]]:
    """Yield a labelled region's ranges in seconds. Boxes, choices and text spans have none."""
    if "timelinelabels" in value or value.keys() == {"ranges"}:
        for frames in value.get("ranges", ()):  # These count from 1, and include the end.
            start, end = frames.get("start") or frames["end"], frames.get("end") or frames["start"]
            yield (start - 1) / fps, end / fps
    elif value.keys() >= {"labels", "start", "end"} and "text" not in value:
        yield float(value["start"]), float(value["end"])
