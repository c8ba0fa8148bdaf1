"""The latency of `watch`, its agreement with `analyze`, and its memory and idle cost.

python -m benchmarks.watch labels|falls|cuts|steps|repetitions|latency|people|idle|memory DATA WORK

The first five read files, so their delays are in stream time, without the time to compute.
`latency`, `people` and `idle` read 720p at 30 fps in real time. `idle` and `memory` need Linux.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import av
import numpy as np

import actline
from actline import Event, Segment
from actline.exporters.text import format_csv
from actline.tasks.splitter.online import OnlineCutDetector
from actline.tasks.steps.metrics import TimelineCounts, compare_timelines
from actline.training.marks.mark import Mark
from actline.video.inputs import open_video
from actline.video.live.recent import Position, RecentClip, RecentFrames
from actline.video.stream import ReadOptions
from benchmarks.common import check_target, exit_with_status
from benchmarks.labels import FALL_LABELS
from benchmarks.repetitions import compare_counts, read_quva_counts
from benchmarks.steps import read_recordings, run_ffmpeg, split_by_person

_SHOT_SECONDS = 6
_ENCODING = "-an", "-c:v", "libx264", "-g", "60"


def make_montage(data: Path, work: Path, height: int, rounds: int) -> tuple[Path, list[Mark]]:
    """Join the first seconds of `rounds` Kinetics clips of each class, and return their marks."""
    clips = [
        [path for path in sorted(directory.iterdir()) if open_video(path).duration > _SHOT_SECONDS]
        for directory in sorted((data / "kinetics").iterdir())
    ]
    paths = [each[index] for index in range(rounds) for each in clips]
    size = f"{height * 8 // 9 * 2}:{height}"
    filters = f"fps=30,trim=end_frame={30 * _SHOT_SECONDS},setpts=N/30/TB,scale={size},setsar=1"
    graph = "".join(f"[{n}:v]{filters}[v{n}];" for n in range(len(paths)))
    graph += "".join(f"[v{n}]" for n in range(len(paths))) + f"concat={len(paths)},fps=30"
    inputs = [argument for path in paths for argument in ("-i", path)]
    output = work / f"montage-{height}-{rounds}.mp4"
    marks = [
        Mark("", n * _SHOT_SECONDS, (n + 1) * _SHOT_SECONDS, path.parent.name.replace("_", " "))
        for n, path in enumerate(paths)
    ]
    return run_ffmpeg(output, *inputs, "-filter_complex", graph, *_ENCODING), marks


def get_segments(events: Iterable[Event]) -> list[Segment]:
    return [event.segment for event in events if event.segment]


def count_frames(segments: Iterable[Segment], targets: Sequence[Mark]) -> TimelineCounts:
    return compare_timelines(
        [Mark("", s.start, s.end, s.label) for s in segments if s.label], targets
    )


def measure_start_delays(starts: Sequence[tuple[float, str]], marks: Sequence[Mark]) -> list[float]:
    """For each mark that is recognised, the seconds until the first (time, label) that names it."""
    delays = (
        [t - m.start for t, label in starts if label == m.label and m.start <= t < m.end + 3]
        for m in marks
    )
    return [each[0] for each in delays if each]


def report_delays(name: str, delays: Sequence[float], maximum: float) -> None:
    if not delays:
        check_target(f"{name}, events", 0, minimum=1)
        return
    within = np.mean(np.array(delays) <= maximum)
    print(f"{name}: {len(delays)} events, median {np.median(delays):.2f} s, {within:.0%} on time")
    check_target(f"{name}, 95th percentile", float(np.percentile(delays, 95)), maximum=maximum)


def compare_with_analyze(name: str, cases: Iterable[tuple[Path, Sequence[Mark], dict]]) -> None:
    """Each case is a video, its marks and the options of both functions."""
    offline, live, delays, start_count, labelled_count = [], [], [], 0, 0
    for path, marks, options in cases:
        timeline, events = actline.analyze(path, **options), list(actline.watch(path, **options))
        offline.append(count_frames(timeline.segments, marks))
        live.append(count_frames(get_segments(events), marks))
        starts = [(event.time, event.label) for event in events if event.event == "start"]
        delays += measure_start_delays(starts, marks)
        start_count += len(starts)
        labelled_count += sum(bool(segment.label) for segment in timeline.segments)
    expected, actual = (TimelineCounts.sum_counts(c).frame_accuracy for c in (offline, live))
    print(f"{name}: {start_count} start events for {labelled_count} labelled segments of analyze")
    check_target(f"{name}, frame accuracy of analyze", expected)
    check_target(f"{name}, frame accuracy of watch", actual, minimum=expected - 0.05)
    report_delays(f"{name}, start", delays, 2.5)


def measure_labels(data: Path, work: Path) -> None:
    path, marks = make_montage(data, work, 240, 2)
    compare_with_analyze("built-in labels", [(path, marks, {})])
    labels = sorted({mark.label for mark in marks})
    compare_with_analyze(f"{len(labels)} labels", [(path, marks, {"labels": labels})])


def measure_falls(data: Path, work: Path) -> None:
    """Actions that change without a cut."""
    options = {"model": actline.load_model(labels=FALL_LABELS)}
    recordings = read_recordings(data / "falls/marks.csv")
    falls = [r for r in recordings if any(mark.label == "falling" for mark in r.marks)]
    compare_with_analyze("falls", ((r.example.media, r.marks, options) for r in falls))


def measure_steps(data: Path, work: Path) -> None:
    """Each surgeon's first two trials teach a model for their third."""
    for task in ("Suturing", "Knot_Tying"):
        cases = []
        for index, (training, testing) in enumerate(split_by_person(data / "jigsaws" / task, 2)):
            if not (model := work / f"{task}-{index}").exists():
                rows = [(r.example.media, *mark[1:4]) for r in training for mark in r.steps]
                table = model.with_suffix(".csv")
                table.write_text(format_csv([("path", "start", "end", "label"), *rows]))
                actline.teach(table, out=model)
            cases += [(r.example.media, r.marks, {"model": model}) for r in testing[:1]]
        compare_with_analyze(task, cases)


def measure_cuts(data: Path, work: Path) -> None:
    splitter, delays, match_count, counts = actline.load_splitter().splitter, [], 0, [0, 0]
    for path in sorted([*(data / "shots").glob("*.mp4"), *(data / "films").glob("*.mp4")]):
        video, cuts = open_video(path), []
        frames = RecentFrames(
            RecentClip("", video.display, video.rate, ReadOptions()), Position(0, 0)
        )
        detector, step = OnlineCutDetector(splitter), round(video.rate / 2)
        for number, (frame_time, frame) in enumerate(video.iter_frames(), 1):
            frames.append(frame_time, frame)
            if (is_final := number == video.frame_count) or number % step == 0:
                for cut in detector.detect(frames.take_snapshot(), is_final)[0]:
                    cuts.append(int(video.get_frame_indices_at(cut.time)))
                    delays.append(frames.end - cut.time)
        expected = [segment.start_frame for segment in actline.split(path).segments[1:]]
        match_count += sum(any(abs(cut - other) <= 2 for other in cuts) for cut in expected)
        counts = [counts[0] + len(expected), counts[1] + len(cuts)]
    print(f"cuts: {counts[0]} of split, {counts[1]} of watch, {match_count} within 2 frames")
    report_delays("end after a cut", delays, 3)


def measure_repetitions(data: Path, work: Path) -> None:
    targets, offline, live, delays = read_quva_counts(data), [], [], []
    for path in targets:
        offline.append(actline.split(path, level="repetition").count)
        ends = [e for e in actline.watch(path, level="repetition") if e.segment and e.segment.set]
        live.append(len(ends))
        delays += [event.time - event.segment.end for event in ends]
    for name, counts in ("split", offline), ("watch", live):
        hit_count, error = compare_counts(counts, list(targets.values()))
        print(f"{name}: {hit_count} of {len(targets)} within one, mean relative error {error:.3f}")
    print(f"end after a repetition: median {np.median(delays):.2f} s")


@contextmanager
def start_watch(
    path: Path, input_options: Sequence[str], *options: object
) -> Iterator[subprocess.Popen]:
    """Pipe `path` through FFmpeg into `actline watch --json`."""
    source = [
        "ffmpeg",
        "-v",
        "error",
        *input_options,
        "-i",
        path,
        "-c",
        "copy",
        "-f",
        "mpegts",
        "-",
    ]
    command = [sys.executable, "-m", "actline", "watch", "-", "--json", *map(str, options)]
    with (
        subprocess.Popen(source, stdout=subprocess.PIPE) as writer,
        subprocess.Popen(command, stdin=writer.stdout, stdout=subprocess.PIPE) as process,
    ):
        writer.stdout.close()
        yield process


def watch_in_real_time(path: Path, *options: object) -> list[dict]:
    """Return the events, each with `elapsed`: its wall time since the first frame was sent."""
    start_time = time.time()
    with start_watch(path, ["-re"], *options) as process:
        events = [json.loads(line) for line in process.stdout]
    for event in events:
        event["elapsed"] = datetime.fromisoformat(event["wall_time"]).timestamp() - start_time
        if event.get("status") == "slow" or event.get("gap"):
            print(f"at {event['time']:.1f} s:", event.get("message", "a gap"))
    return events


def measure_latency(data: Path, work: Path) -> None:
    """The first shot is left out, since the models load during it."""
    path, marks = make_montage(data, work, 720, 1)
    events = watch_in_real_time(path)
    starts = [(event["elapsed"], event["label"]) for event in events if event["event"] == "start"]
    report_delays("start", measure_start_delays(starts, marks[1:]), 2.5)
    ends = [event for event in events if event["event"] == "end"]
    cuts = [before for before, after in pairwise(ends) if after["transition"]]
    report_delays("end after a cut", [event["elapsed"] - event["end"] for event in cuts[1:]], 3)


def measure_people(data: Path, work: Path) -> None:
    """Two people side by side. A delay is from the `start` time that the event itself gives."""
    paths = [data / "falls" / f"s2_fall_{number}.mp4" for number in (12, 14)]
    inputs = [argument for path in paths for argument in ("-stream_loop", "-1", "-i", path)]
    graph = "hstack,fps=30,scale=1280:-2,pad=1280:720:0:-1"
    path = run_ffmpeg(work / "two.mp4", *inputs, "-filter_complex", graph, "-t", 50, *_ENCODING)
    events = watch_in_real_time(path, "--people", "--labels", FALL_LABELS)
    events = [event for event in events if "person" in event and event["start"] > 10]
    starts = [event for event in events if event["event"] == "start" and "replaces" not in event]
    report_delays("start", [event["elapsed"] - event["start"] for event in starts], 4)
    report_delays("end", [e["elapsed"] - e["end"] for e in events if e["event"] == "end"], 4)


def read_process_usage(pid: int) -> tuple[float, float]:
    """Return a process's CPU seconds and resident megabytes."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure_idle(data: Path, work: Path) -> None:
    """A still picture with sensor noise, over the last 20 of 35 seconds."""
    filters = "select=eq(n\\,0),scale=1280:720,loop=-1:1,setpts=N/30/TB,noise=alls=6:allf=t"
    source = "-i", data / "films/big_buck_bunny.mp4", "-vf", filters, "-r", 30, "-t", 36
    path = run_ffmpeg(work / "idle.mp4", *source, "-maxrate", "4M", "-bufsize", "4M", *_ENCODING)
    with start_watch(path, ["-re"]) as process:
        time.sleep(15)
        first, _ = read_process_usage(process.pid)
        time.sleep(20)
        cores = (read_process_usage(process.pid)[0] - first) / 20
        process.stdout.read()
    start_time = time.process_time()
    with av.open(path) as container:
        frame_count = sum(1 for _ in container.decode(video=0))
    decoding_cores = (time.process_time() - start_time) / (frame_count / 30)
    check_target("cores for decoding", decoding_cores)
    check_target("cores beyond decoding", cores - decoding_cores, maximum=0.25)


def measure_memory(data: Path, work: Path) -> None:
    """Eight hours at 160x90 and 0.5 fps, with `--out`. Every ten minutes, 6 s show an action."""
    montage, _ = make_montage(data, work, 240, 2)
    filters = (
        "fps=1/2,trim=18:24,setpts=PTS-STARTPTS,scale=160:90,tpad=stop_duration=594:stop_mode=clone"
    )
    path = run_ffmpeg(work / "sparse.mp4", "-i", montage, "-vf", filters, *_ENCODING)
    samples = []
    with start_watch(path, ["-stream_loop", "47"], "--out", work / f"out-{os.getpid()}") as process:
        for event in map(json.loads, process.stdout):
            if event["event"] != "status":
                samples.append((event["time"], read_process_usage(process.pid)[1]))
    first = max(size for seconds, size in samples if seconds < 620)
    last = max(size for seconds, size in samples if seconds > samples[-1][0] - 620)
    print(f"{samples[-1][0] / 3600:.2f} hours, from {first:.0f} MB to {last:.0f} MB")
    check_target("memory in the last and the first ten minutes", last / first, maximum=1.1)


if __name__ == "__main__":
    name, data_directory, work_directory = sys.argv[1:]
    Path(work_directory).mkdir(parents=True, exist_ok=True)
    globals()[f"measure_{name}"](Path(data_directory).resolve(), Path(work_directory).resolve())
    exit_with_status()
