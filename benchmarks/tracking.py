"""Tracking accuracy compared with untuned DETR and ByteTrack, and the tracker's speed.

python -m benchmarks.tracking DATA [mot|shopping|lobby...]
python -m benchmarks.tracking --speed VIDEO

DATA contains mot/ and caviar/, each with its videos and boxes.csv.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import supervision
from trackers import ByteTrackTracker

from actline.pipeline.evaluate_people import read_annotated_videos, tabulate_people
from actline.pipeline.people import PersonFinder, build_person, build_track_segment
from actline.runtime.devices import DeviceConfig
from actline.runtime.spec import Graph
from actline.tasks.tracker.metrics import BoxTable, pool_metrics
from actline.tasks.tracker.predict import PersonTracker
from actline.tasks.tracker.sampling import TICK_RATE, get_tick
from actline.tasks.tracker.tracks import resample_boxes
from actline.video.inputs import open_video
from actline.video.source import VideoSource
from benchmarks.common import check_target, exit_with_status

DEVICE = DeviceConfig.from_options()
LOBBY_PREFIXES = "Fight_", "Rest_"
TARGETS = {"mot": 0.65, "shopping": 0.75, "lobby": None}


def track_with_baseline(video: VideoSource) -> BoxTable:
    """The same DETR graph at a short side of 480 and 5 Hz, ByteTrack, and linear interpolation."""
    picture_size = np.array(video.region[2:])
    size = tuple((32 * (picture_size * 15 / picture_size.min()).round()).astype(int).tolist())
    engine = PersonTracker(None, DEVICE).detector.get_engine(size)
    tracker = ByteTrackTracker(frame_rate=TICK_RATE, track_activation_threshold=0.93)
    ticks = [get_tick(seconds) for seconds in video.edges[:-1]]
    indices = np.unique(ticks, return_index=True)[1].tolist()
    render, tracks = video.create_renderer(*size), defaultdict(dict)
    for index, frame in zip(indices, video.get_frames_at(indices), strict=True):
        scores, boxes = engine.run(Graph.DETECT, render(frame))
        centres, sizes = np.hsplit(boxes * np.tile(picture_size, 2), 2)
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
        tracked = tracker.update(supervision.Detections(corners, confidence=scores)[scores > 0.6])
        for track_id, box in zip(tracked.tracker_id, tracked.xyxy, strict=True):
            if track_id >= 0:
                tracks[track_id][index] = supervision.xyxy_to_xywh(box[None])[0]
    rows = []
    for track_id, boxes in tracks.items():
        frames = range(min(boxes), max(boxes) + 1)
        filled = resample_boxes(frames, list(boxes), list(boxes.values()))
        rows += [(index, track_id, box, "") for index, box in zip(frames, filled, strict=True)]
    return BoxTable.from_rows(rows)


def track_with_actline(video: VideoSource) -> BoxTable:
    """The boxes that `evaluate people` scores."""
    tracks = PersonFinder(True, None, DEVICE, cache=True).find_tracks(video)
    return tabulate_people(build_person(video, t, [build_track_segment(video, t)]) for t in tracks)


def track_as_stream(video: VideoSource) -> BoxTable:
    """The boxes of `watch --people`, whose tracks are not joined."""
    session, frames = PersonTracker(None, DEVICE).start(video), []
    for index, (seconds, frame) in enumerate(video.iter_frames()):
        frames += session.update(index, seconds, frame)
    frames += session.flush()
    return BoxTable.from_rows(
        [(f.frame, key, box, "") for f in frames for key, box in zip(f.ids, f.boxes, strict=True)]
    )


def measure_accuracy(data: Path, name: str) -> None:
    table = data / ("mot" if name == "mot" else "caviar") / "boxes.csv"
    videos = [
        annotated
        for annotated in read_annotated_videos(table)
        if annotated.example.media.name.startswith(LOBBY_PREFIXES) == (name == "lobby")
    ]
    methods = {
        "baseline": track_with_baseline,
        "stream": track_as_stream,
        "file": track_with_actline,
    }
    for method, track in methods.items():
        metrics = pool_metrics([each.compare_boxes(track(each.open())) for each in videos])
        values = ", ".join(f"{key} {metrics[key]:.3f}" for key in ("idf1", "hota", "mota"))
        print(f"{name}, {method}: {values}", flush=True)
    check_target(f"{name} IDF1", metrics["idf1"], minimum=TARGETS[name])


def measure_speed(path: Path) -> None:
    """Tracking may take half of real time, since each person must then be classified."""
    tracker, video = PersonTracker(None, DEVICE), open_video(path)
    tracker.track(video.get_subclip(range(1)), cache=False)
    start = time.perf_counter()
    tracker.track(video, cache=False)
    check_target("Time / duration", (time.perf_counter() - start) / video.duration, maximum=0.5)


if __name__ == "__main__":
    if sys.argv[1] == "--speed":
        measure_speed(Path(sys.argv[2]))
    else:
        for name in sys.argv[2:] or TARGETS:
            measure_accuracy(Path(sys.argv[1]), name)
    exit_with_status()
