"""The annotations of ActivityNet, THUMOS and JIGSAWS."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actline.training.marks.mark import IGNORED, Mark
from actline.training.tables import SUBSETS

JIGSAWS_FPS = 30


def read_activitynet(content: dict[str, Any]) -> Iterator[Mark]:
    for video, entry in (content.get("database") or content.get("results") or content).items():
        metadata = entry if isinstance(entry, dict) else {"annotations": entry}
        subset = SUBSETS.get(metadata.get("subset", "").lower())
        for number, annotation in enumerate(metadata["annotations"], 1):
            start, end = map(float, annotation["segment"])
            label = IGNORED if annotation["label"] == "Ambiguous" else str(annotation["label"])
            location = f"annotation {number} of {video}"
            yield Mark(video, start, end, label, subset=subset, location=location)


def read_listing(path: Path, text: str) -> list[Mark]:
    """Read THUMOS's file for a class, or JIGSAWS's for a trial. Return [] for another format."""
    numbered = enumerate(map(str.split, text.splitlines()), 1)
    rows = {f"line {number}": cells for number, cells in numbered if cells}
    if all(re.fullmatch(r"\d+ \d+ G\d+", " ".join(cells)) for cells in rows.values()):
        surgeon, fps = path.stem.rpartition("_")[2][:1], JIGSAWS_FPS
        return [
            Mark(path.stem, (int(start) - 1) / fps, int(end) / fps, label, "", surgeon, None, line)
            for line, (start, end, label) in rows.items()
        ]
    if all(re.fullmatch(r"\S*[^\d.:,\s]\S*( \d+\.\d+){2}", " ".join(row)) for row in rows.values()):
        label = re.sub(r"_(val|test)$", "", path.stem)
        label = IGNORED if label == "Ambiguous" else label
        return [
            Mark(video, float(start), float(end), label, location=line)
            for line, (video, start, end) in rows.items()
        ]
    return []
