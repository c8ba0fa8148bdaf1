"""The default model's tags, actions and search on edited footage.

python -m benchmarks.footage shots|search DATA
python -m benchmarks.footage archive DATA WORK

shot_descriptions.csv and searches.csv were written before any tag or search had run.
shot_verdicts.csv judges each action and first tag against its shot. All three are model-labelled.
A label that has no verdict is printed, and counts as false.
"""

import csv
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np

import actline
from actline.pipeline.queries import TextQuery
from actline.pipeline.search_index import Indexer
from actline.results import rank_matches
from actline.runtime.devices import DeviceConfig
from actline.video.inputs import get_source_identity, open_video
from actline.video.stream import ReadOptions
from benchmarks.common import check_target, exit_with_status, run_process

# No setting of the subject and setting tags was chosen on these videos.
_HELD_OUT = "big_buck_bunny", "sintel_trailer", "climate", "soccer"
_GENERAL_TAGS = "person animal vehicle food graphics outdoors indoors landscape buildings".split()
_UNMATCHED_QUERIES = {
    "absent things": "giraffe pizza wedding piano tennis baby train kitchen horse knitting",
    "non-words": "asdfghjk zxcvbnm jjjjjj blorptang hjkl ??? 123456 ngfrvkhmq xrmclp ulcinyc",
}


def _read_rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(Path(__file__).with_name(name).read_text().splitlines()))


def _find_shot(path: str, start: float, end: float) -> dict[str, str]:
    shots = [row for row in _read_rows("shot_descriptions.csv") if path.endswith(row["path"])]
    return max(shots, key=lambda row: min(end, float(row["end"])) - max(start, float(row["start"])))


def _list_videos(data: Path) -> list[Path]:
    return sorted({data / row["path"] for row in _read_rows("shot_descriptions.csv")})


def measure_shots(data: Path) -> None:
    verdicts = {
        (row["path"], row["start"], row["label"]): row["true"] == "yes"
        for row in _read_rows("shot_verdicts.csv")
    }
    is_described, is_general = [], []
    is_true = {"first tags": [], "held-out first tags": [], "actions shown": []}
    for timeline in actline.analyze(_list_videos(data)):
        is_held_out = Path(timeline.source).stem in _HELD_OUT
        for segment in timeline.segments:
            shot = _find_shot(timeline.source, segment.start, segment.end)
            tag = segment.tags and segment.tags[0]
            is_described.append(bool(segment.label or tag))
            is_general += [tag in _GENERAL_TAGS] if tag else []
            for kind, label in zip(is_true, (tag, is_held_out and tag, segment.label), strict=True):
                if label:
                    key = shot["path"], shot["start"], label
                    is_true[kind].append(verdicts.get(key, False))
                    if key not in verdicts:
                        print(*key, shot["shows"], sep=" | ")
    check_target(
        f"of {len(is_described)} segments, with an action or a tag",
        np.mean(is_described),
        minimum=0.9,
    )
    for (kind, values), minimum in zip(is_true.items(), (0.85, 0.85, 0.8), strict=True):
        check_target(f"of {len(values)} {kind}, true", np.mean(values), minimum=minimum)
    print(f"of {len(is_general)} first tags, general: {np.mean(is_general):.2f}")


def measure_search(data: Path) -> None:
    videos, is_correct = _list_videos(data), []
    for row in _read_rows("searches.csv"):
        best = rank_matches(actline.find(videos, text=row["text"]), 1)
        descriptions = [_find_shot(source, hit.start, hit.end)["shows"] for source, hit in best]
        is_correct.append(any(re.search(row["right_if_shot_shows"], d) for d in descriptions))
        if not is_correct[-1]:
            print(f"{row['text']}: {descriptions}")
    check_target(
        f"of {len(is_correct)} searches, the best hit is correct", np.mean(is_correct), minimum=0.85
    )
    for kind, texts in _UNMATCHED_QUERIES.items():
        has_hit = [bool(rank_matches(actline.find(videos, text=t), 1)) for t in texts.split()]
        print(f"of {len(has_hit)} searches for {kind}, {sum(has_hit)} have a hit")


def measure_archive(data: Path, work_dir: Path) -> None:
    """Search 100 files of an hour each, with synthetic features for windows of 4 s."""
    shutil.rmtree(directory := work_dir / "hours", ignore_errors=True)
    directory.mkdir(parents=True)
    indexer, window_count = Indexer(TextQuery("", DeviceConfig.from_options()), ReadOptions()), 900
    template = indexer.build(open_video(data / "shots/ngc.mp4"), True)
    rng, edges = np.random.default_rng(0), 4.0 * np.arange(window_count + 1)
    for number in range(100):
        (path := directory / f"{number}.mp4").write_bytes(os.urandom(8))
        rows = rng.integers(len(template["blank"]), size=window_count)
        index = {name: values[rows] for name, values in template.items()}
        indexer.store(get_source_identity(path), index | {"edges": edges})
    for text in ("a lighthouse", "someone juggling"):
        seconds = [
            run_process("actline", "find", directory, "--text", f"{text} {suffix}").seconds
            for suffix in rng.random(4)
        ]
        check_target(
            f"seconds for a new search such as {text!r}", np.median(seconds[1:]), maximum=2
        )


if __name__ == "__main__":
    commands = {"shots": measure_shots, "search": measure_search, "archive": measure_archive}
    commands[sys.argv[1]](*map(Path, sys.argv[2:]))
    exit_with_status()
