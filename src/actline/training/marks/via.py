"""The VGG Image Annotator's projects and its two CSV exports."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from actline.errors import InputError
from actline.training.marks.mark import Mark, MarkOptions, choose_tier


class _Entry(NamedTuple):
    metadata_id: str
    file_id: str
    video: str
    times: Sequence[float]
    values: dict[str, Any]  # by attribute


def read_via_project(path: Path, project: dict[str, Any], options: MarkOptions) -> list[Mark]:
    entries = []
    for metadata_id, entry in project["metadata"].items():
        file_id = str(project["view"][str(entry["vid"])]["fid_list"][0])
        file = project["file"][file_id]
        # `src` is the full path or URL, or empty for a file that was chosen in the browser.
        video = file["src"] if str(file.get("src")).endswith(file["fname"]) else file["fname"]
        entries.append(_Entry(metadata_id, file_id, video, entry["z"], entry["av"]))
    return _build_marks(path, entries, project["attribute"], options)


def read_via_csv(path: Path, text: str, options: MarkOptions) -> list[Mark]:
    comments = dict(re.findall(r"(?m)^# (\w+) = (.*)", text))
    lines = (line for line in text.splitlines() if line.strip(", ")[:1] not in "#")
    entries = []
    for row in csv.DictReader(lines, comments["CSV_HEADER"].strip().split(",")):
        ends = (row.get(f"temporal_segment_{name}") for name in ("start", "end"))
        times = json.loads(row.get("temporal_coordinates") or "[]") or [float(t) for t in ends if t]
        view_id = "".join(re.findall(r"^\d+(?=_)", row["metadata_id"]))
        video, values = json.loads(row["file_list"])[0], json.loads(row["metadata"])
        entries.append(_Entry(row["metadata_id"], view_id, video, times, values))
    return _build_marks(path, entries, json.loads(comments.get("ATTRIBUTE", "{}")), options)


def _build_marks(
    path: Path, entries: Iterable[_Entry], attributes: dict[str, Any], options: MarkOptions
) -> list[Mark]:
    marks, file_ids = [], dict[str, str]()
    for metadata_id, file_id, video, times, values in entries:
        if len(times) != 2:  # An entry with one time is a shape on a frame.
            continue
        if file_id and file_ids.setdefault(video, file_id) != file_id:
            raise InputError(path, f"marks several files named {video}; give each its own name")
        for key, value in values.items():
            attribute = attributes.get(key, {})
            choices, tier = attribute.get("options", {}), attribute.get("aname", key)
            # A checkbox attribute stores the ids of its ticked options, separated by commas.
            ids = str(value).split(",")
            labels = [choices[id] for id in ids] if choices.keys() >= set(ids) else [str(value)]
            marks += [
                Mark(video, times[0], times[1], label, tier, location=f"metadata {metadata_id}")
                for label in labels
                if label not in ("", "_DEFAULT")
            ]
    return choose_tier(path, marks, options.tier, "attribute")
