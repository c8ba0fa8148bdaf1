"""What `analyze --people` says of each person. benchmarks/tracking.py measures the tracks.

python -m benchmarks.people jhmdb|caviar|falls|steps|repetitions|speed DATA WORK [CLIPS_PER_CLASS]
"""

import csv
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import starmap
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
from scipy.optimize import linear_sum_assignment

import actline
from actline.encoders.sampling import split_evenly
from actline.pipeline.segments import build_segment
from actline.tasks.tracker.checkpoint import load_checkpoint
from actline.tasks.tracker.detector import PersonDetector
from actline.tasks.tracker.tracks import compute_ious
from actline.training.marks.boxes import read_box_tracks
from actline.video.inputs import find_media, open_video
from actline.video.render import Region, to_video_frame
from benchmarks.common import check_target, exit_with_status, measure_medians

SHOPPING_CENTRE = "OneShopOneWait1cor OneShopOneWait2front ThreePastShop1cor TwoEnterShop1cor"
FALL_LABELS = "falling,walking,standing,sitting,lying down"


def compose_video(path: Path, size: tuple[int, int], clips: dict[Region, Path]) -> Path:
    """Draw each clip into its region of a grey picture. A shorter one holds its last frame."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    videos = {region: open_video(clip) for region, clip in clips.items()}
    times = np.arange(round(30 * max(video.duration for video in videos.values()))) / 30
    columns = [
        map(
            video.create_renderer(*region[2:]),
            video.get_frames_at(video.get_frame_indices_at(times).tolist()),
        )
        for region, video in videos.items()
    ]
    with av.open(temp_path := path.with_suffix(".partial.mp4"), "w") as file:
        stream = file.add_stream("libx264", 30, {"crf": "20", "preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = size
        for index, images in enumerate(zip(*columns, strict=True)):
            canvas = np.full((1, *size[::-1], 3), 110, np.uint8)
            for region, image in zip(videos, images, strict=True):
                region.crop(canvas)[:] = image
            frame = to_video_frame(canvas[0])
            frame.pts, frame.time_base = index, Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return temp_path.replace(path)


def pair_clips(paths: Sequence[Path], work: Path) -> dict[Path, dict[Region, Path]]:
    """Put clips of similar duration side by side. Returns the regions of each new video."""
    ordered = sorted(paths, key=lambda path: open_video(path).duration)
    pairs = {}
    for pair in zip(ordered[::2], [*ordered[1::2], ordered[0]], strict=False):
        path = work / ("+".join(f"{clip.parent.name}-{clip.stem}" for clip in pair) + ".mp4")
        sizes = [open_video(clip).region[2:] for clip in pair]
        left, right = (2 * round(120 * width / height) for width, height in sizes)
        pairs[path] = {Region(0, 0, left, 240): pair[0], Region(left, 0, right, 240): pair[1]}
        compose_video(path, (left + right, 240), pairs[path])
    return pairs


def select_people(timeline: actline.Timeline, region: Region) -> list[actline.Person]:
    """Those whose centre is in `region`, the one who covers the most pixels first."""
    areas = {}
    for person in timeline.people:
        boxes = person.get_boxes()
        if 0 <= np.median(boxes[:, 0] + boxes[:, 2] / 2) - region.x < region.width:
            areas[person.id] = boxes[:, 2:].prod(1).sum()
    return sorted((p for p in timeline.people if p.id in areas), key=lambda p: -areas[p.id])


def get_main_label(timeline: actline.Timeline, region: Region) -> str | None:
    people = select_people(timeline, region)
    return next(iter(people[0].summary), None) if people else None


def measure_jhmdb(data: Path, work: Path, clips_per_class: int | None, split: str = "test") -> None:
    directories = sorted((data / "jhmdb" / split).iterdir())
    paths = [
        path
        for clips in map(find_media, directories)
        for path in clips[:: max(1, len(clips) // (clips_per_class or len(clips)))][
            :clips_per_class
        ]
    ]
    model = actline.load_model(labels=[each.name for each in directories], threshold=0)
    results = actline.recognize(paths, model=model)
    alone = np.mean([r.label == path.parent.name for r, path in zip(results, paths, strict=True)])
    check_target(f"{len(paths)} clips alone, top-1", alone)
    shrunk = {}
    for index, clip in enumerate(paths):
        region = Region(40 + index * 97 % 880, 40 + index * 53 % 400, 320, 240)
        path = work / f"shrunk-{clip.parent.name}-{clip.stem}.mp4"
        shrunk[compose_video(path, (1280, 720), {region: clip})] = {region: clip}
    for name, videos, margin in (
        ("side by side", pair_clips(paths, work), 0.05),
        ("a third of the picture's height", shrunk, 0.1),
    ):
        hits, scene_hits = {}, {}
        for path, clips in videos.items():
            timeline = actline.analyze(path, model=model, people=True)
            for region, clip in clips.items():
                hits[clip] = get_main_label(timeline, region) == clip.parent.name
                scene_hits[clip] = next(iter(timeline.summary)) == clip.parent.name
        check_target(f"{name}, the scene's top-1", np.mean([*scene_hits.values()]))
        check_target(
            f"{name}, the person's top-1", np.mean([*hits.values()]), minimum=alone - margin
        )


def match_labels(data: Path, name: str, people: Sequence[actline.Person]) -> Counter:
    """Count pairs of a true label and the label of the box that matches it at an IoU of 0.5."""
    targets, pairs = defaultdict(list), Counter()
    for (video, _), by_frame in read_box_tracks(data / "caviar/boxes.csv").items():
        for frame, (row, box) in by_frame.items() if video == name else ():
            targets[frame].append((row.get_text("label"), box))
    for frame, rows in targets.items():
        present = [person for person in people if frame in person.frame_range]
        labels, boxes = zip(*rows, strict=True)
        predicted_boxes = np.reshape([person.get_boxes([frame]) for person in present], (-1, 4))
        ious, predictions = compute_ious(np.array(boxes), predicted_boxes), {}
        for row, column in zip(*linear_sum_assignment(-ious), strict=True):
            if ious[row, column] >= 0.5:
                segment = next(s for s in present[column].segments if frame < s.end_frame)
                predictions[row] = segment.label
        pairs.update((label, predictions.get(row, "missed")) for row, label in enumerate(labels))
    return pairs


def compute_balanced_accuracy(pairs: Counter, standing_labels: Sequence[str]) -> float:
    """Over matched boxes. One with no label or another label is wrong."""
    recalls = []
    for expected, labels in (("walking", ["walking"]), ("standing", standing_labels)):
        total = sum(n for (t, p), n in pairs.items() if t in labels and p != "missed")
        recalls.append(sum(pairs[label, expected] for label in labels) / total)
    return float(np.mean(recalls))


def measure_caviar(data: Path, *_: object) -> None:
    for labels in ("walking,standing", None):
        pairs = Counter()
        for name in SHOPPING_CENTRE.split():
            timeline = actline.analyze(data / f"caviar/{name}.mp4", labels=labels, people=True)
            pairs += match_labels(data, f"{name}.mp4", timeline.people)
        for standing in (["inactive"], ["inactive", "active"]):
            check_target(
                f"{labels or 'built-in labels'}, balanced accuracy with {'+'.join(standing)}",
                compute_balanced_accuracy(pairs, standing),
                minimum=0.85,
            )
    missed = sum(count for (_, prediction), count in pairs.items() if prediction == "missed")
    check_target("true boxes without a match", missed / pairs.total())


def read_falls(data: Path) -> dict[str, tuple[float, float]]:
    with (data / "falls/marks.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["label"] == "falling"]
    return {row["path"]: (float(row["start"]), float(row["end"])) for row in rows}


def measure_falls(data: Path, work: Path, _: object) -> None:
    falls, pairs = read_falls(data), pair_clips(find_media(data / "falls"), work)
    for labels in (FALL_LABELS, None):
        detected, false_alarms = set(), set()
        for path, clips in pairs.items():
            timeline = actline.analyze(path, labels=labels, people=True)
            for region, clip in clips.items():
                start, end = falls.get(clip.name, (0, 0))
                for person in select_people(timeline, region):
                    for s in (s for s in person.segments if s.label == "falling"):
                        is_true = s.start < end and s.end > start
                        (detected if is_true else false_alarms).add(clip.name)
        name = labels or "built-in labels"
        check_target(f"{name}, of {len(falls)} falls, found", len(detected), minimum=13)
        check_target(f"{name}, takes with a false fall", len(false_alarms))
        print("  missed:", *sorted(falls.keys() - detected), "false:", *sorted(false_alarms))


def measure_steps(data: Path, work: Path, _: object) -> None:
    """Teach from every other take of `falls`. Test on the rest, and on those shrunk and moved."""
    work.mkdir(parents=True, exist_ok=True)
    takes = find_media(data / "falls")
    with (data / "falls/marks.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["label"] in FALL_LABELS.split(",")]

    def write_marks(name: str, videos: dict[str, Path]) -> Path:
        with (work / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, ["path", "start", "end", "label"], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(r | {"path": videos[r["path"]]} for r in rows if r["path"] in videos)
        return work / name

    moved = {}
    for index, take in enumerate(takes[1::2]):
        width, height = open_video(take).region[2:]
        size = 2 * round(110 * width / height), 220
        region = Region(index % 2 * (640 - size[0]), index % 3 * 70, *size)
        moved[take.name] = compose_video(work / f"moved-{take.name}", (640, 360), {region: take})
    training = write_marks("train.csv", {take.name: take.absolute() for take in takes[::2]})
    tests = {
        "same camera": write_marks("test.csv", {t.name: t.absolute() for t in takes[1::2]}),
        "moved": write_marks("moved.csv", {name: path.absolute() for name, path in moved.items()}),
    }
    for name, people in (("whole picture", False), ("--people", True)):
        actline.teach(training, out=work / "steps", people=people, overwrite=True)
        for test_name, marks in tests.items():
            result = actline.evaluate("timeline", marks, model=work / "steps")
            check_target(f"{name}, {test_name}, frame accuracy", result.frame_accuracy)


def measure_repetitions(data: Path, work: Path, count: int | None) -> None:
    """`count` keeps the shortest videos of `quva`."""
    with (data / "quva/cycle_ends.csv").open() as file:
        targets = Counter(row["path"] for row in csv.DictReader(file))
    paths = sorted(find_media(data / "quva"), key=lambda path: open_video(path).duration)[:count]
    counts = {"alone": {path: actline.split(path, level="repetition").count for path in paths}}
    counts["side by side"] = {}
    for path, clips in pair_clips(paths, work).items():
        timeline = actline.split(path, level="repetition", people=True)
        for region, clip in clips.items():
            people = select_people(timeline, region)
            counts["side by side"][clip] = people[0].count if people else 0
    for name, by_path in counts.items():
        errors = [by_path[path] - targets[path.name] for path in paths]
        check_target(f"{name}, of {len(paths)}, within one", sum(abs(e) <= 1 for e in errors))
        print("  errors:", *errors)


def measure_speed(data: Path, work: Path, _: object) -> None:
    """Three people who keep moving, in 17 s of 720p. The peer gets the same frames and crops."""
    from transformers import AutoModelForObjectDetection, DetrImageProcessor

    from benchmarks.peers import TransformersXClip

    names = "016_shovel", "078_ski_waxing", "016_shovel"
    regions = Region(0, 0, 640, 360), Region(640, 0, 640, 360), Region(320, 360, 640, 360)
    clips = {r: data / f"quva/{name}.mp4" for r, name in zip(regions, names, strict=True)}
    video = open_video(path := compose_video(work / "three.mp4", (1280, 720), clips))
    images, detect_people = [], PersonDetector.detect_people
    with patch.object(
        PersonDetector,
        "detect_people",
        lambda self, image: (images.append(image), detect_people(self, image))[1],
    ):
        people = actline.analyze(path, people=True, cache=False).people
    command = "actline", "analyze", path, "--people", "--no-cache", "--json"
    (stats,) = measure_medians(command, repeats=1)
    print(f"{len(people)} people, {len(images)} detections, {stats.megabytes:.0f} MB")
    check_target("times real time", video.duration / stats.seconds, minimum=1)

    weights, xclip = load_checkpoint(None).weights, TransformersXClip()
    detector = weights.load(AutoModelForObjectDetection).requires_grad_(False)
    processor = DetrImageProcessor()
    start = time.perf_counter()
    for image in images:
        detector(**processor(image, do_resize=False, return_tensors="pt"))
    seconds = time.perf_counter() - start
    for start, end in [(0, video.duration), *((person.start, person.end) for person in people)]:
        spans = split_evenly(video, start, end, round((end - start) / 2))
        windows = [
            build_segment(video, r.start, r.stop, None, 1)
            for r in starmap(video.get_frame_range, spans)
        ]
        seconds += xclip.time_video(path, windows)
    check_target("times as fast as transformers", seconds / stats.seconds, minimum=3)


def main() -> None:
    name, data, work, *count = sys.argv[1:]
    globals()[f"measure_{name}"](Path(data), Path(work), int(count[0]) if count else None)
    exit_with_status()


if __name__ == "__main__":
    main()
