"""Cold and warm times of every command, in a shell and in Python, with a peer and a baseline.

python -m benchmarks.speed DATA WORK
python -m benchmarks.speed DATA WORK long HEIGHT-CODEC...

A cold run has no cached features, and a warm one has. Graphs are compiled in both. The baseline is
decoding alone, plus each default encoder alone on all frames of the windows that reach it. `long`
runs `split` and `analyze` once on ten minutes of each named format, such as 1080-hevc.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np

import actline
from actline.encoders.registry import IMAGE_ENCODER, VIDEO_ENCODER
from actline.encoders.spec import EncoderSpec
from actline.parallel import map_concurrently
from actline.pipeline.queries import TextQuery
from actline.pipeline.search_index import Indexer
from actline.runtime.cache import get_cache_root
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_engine
from actline.runtime.spec import Graph
from actline.tasks.recognizer.predict import MAX_CLIP_SECONDS
from actline.video.inputs import find_media, open_video
from actline.video.stream import ReadOptions
from benchmarks.common import (
    check_target,
    exit_with_status,
    loop_video,
    make_test_video,
    measure_medians,
    run_process,
)
from benchmarks.peers import TransformersXClip

_SHOTS = "films/big_buck_bunny.mp4", "quva/013_weights_floor.mp4"
_CODECS = {
    "h264": ("libx264", {"crf": "21", "preset": "veryfast"}),
    "hevc": ("libx265", {"crf": "24", "preset": "ultrafast", "x265-params": "log-level=none"}),
    "vp9": ("libvpx-vp9", {"crf": "33", "deadline": "realtime", "cpu-used": "8"}),
}


def _make_clip(data_dir: Path, work_dir: Path, height: int, codec: str) -> Path:
    """Two shots of five seconds, scaled: one without an action, and one with."""
    if not (path := work_dir / f"shots-{height}p-{codec}.mp4").exists():
        with av.open(temp_path := work_dir / "temp.mp4", "w") as file:
            stream = file.add_stream(_CODECS[codec][0], 25, _CODECS[codec][1])
            stream.cctx.height, stream.cctx.width, stream.cctx.thread_type = (
                height,
                height * 8 // 9 * 2,
                "AUTO",
            )
            shots = (islice(open_video(data_dir / name).iter_frames(), 125) for name in _SHOTS)
            for index, (_, frame) in enumerate(chain.from_iterable(shots)):
                frame = frame.reformat(stream.cctx.width, height, interpolation="BICUBIC")
                frame.pts = index
                frame.time_base = 1 / stream.cctx.framerate
                frame.pict_type = 0
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        temp_path.rename(path)
    return path


def _measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _time_scenedetect(video: Path) -> float:
    return run_process("scenedetect", "--quiet", "--input", video, "detect-adaptive").seconds


def _time_encoder(encoder: EncoderSpec) -> float:
    engine, sampler = load_engine(encoder.model, DeviceConfig.from_options()), encoder.sampler
    encode = partial(engine.run, Graph.VIDEO)
    encode(pixels := np.zeros((sampler.frames, sampler.side, sampler.side, 3), np.uint8))
    return _measure_seconds(lambda: list(map_concurrently(encode, [pixels] * 10, 2))) / 10


class _TimingTable:
    def __init__(self) -> None:
        self.video_seconds = _time_encoder(VIDEO_ENCODER)
        self.window_seconds = self.video_seconds + _time_encoder(IMAGE_ENCODER)
        self.transformers = TransformersXClip()
        print("| Input | Command | Cold | Warm | Python, cold | Python, warm | Peer | Baseline |")

    def print_row(
        self, name: str, command: str, *arguments: object, peer=None, baseline=None, **options
    ) -> float:
        flags = [f"--{n}" if value is True else f"--{n}={value}" for n, value in options.items()]
        command_line, call = (
            ("actline", command, *arguments, *flags, "--json"),
            getattr(actline, command),
        )
        for kind in ("features", "boundaries", "search", "motion"):
            shutil.rmtree(Path(os.environ["ACTLINE_CACHE"], kind), ignore_errors=True)
        cold, warm = run_process(*command_line).seconds, run_process(*command_line).seconds
        python_warm = min(_measure_seconds(lambda: call(*arguments, **options)) for _ in range(2))
        python_cold = _measure_seconds(lambda: call(*arguments, cache=False, **options))
        timings = cold, warm, python_cold, python_warm, peer, baseline
        command = " ".join([command, *map(str, arguments[:-1])])
        print(
            f"| {name} | `{command}` |", *(f"{s:.2f} |" if s else "|" for s in timings), flush=True
        )
        return cold

    def print_video_rows(
        self, name: str, video: Path, extra_commands: dict[str, tuple[int, dict]]
    ) -> None:
        source, shots = open_video(video), actline.split(video, cache=False).segments
        decode_seconds = _measure_seconds(
            lambda: sum(1 for _ in source.iter_low_res_batches(48, 36))
        )
        split_seconds, label_seconds = (
            _time_scenedetect(video),
            self.transformers.time_video(video, shots),
        )
        self.print_row(name, "split", video, peer=split_seconds, baseline=decode_seconds)
        indexer = Indexer(TextQuery("a rabbit", DeviceConfig.from_options()), ReadOptions())
        uses_video_encoder = indexer.build(source, True)["has_clip"] | (
            source.duration <= MAX_CLIP_SECONDS
        )
        encode_seconds = len(uses_video_encoder) * self.window_seconds
        baseline = (
            decode_seconds + encode_seconds - (~uses_video_encoder).sum() * self.video_seconds
        )
        self.print_row(
            name, "analyze", video, peer=split_seconds + label_seconds, baseline=baseline
        )
        if source.duration < 12:
            baseline = (
                _measure_seconds(lambda: VIDEO_ENCODER.sampler.read_centre_view(source))
                + self.window_seconds
            )
            self.print_row(
                name,
                "recognize",
                video,
                peer=self.transformers.time_video(video),
                baseline=baseline,
            )
        for command, (window_count, options) in extra_commands.items():
            baseline = decode_seconds + (
                encode_seconds if command == "find" else window_count * self.video_seconds
            )
            self.print_row(name, command, video, baseline=baseline, **options)


def benchmark_long_videos(data_dir: Path, work_dir: Path, *formats: str) -> None:
    work_dir.mkdir(parents=True, exist_ok=True)
    transformers = TransformersXClip()
    print("| Input | Shots | `split` | PySceneDetect | `analyze` | Then transformers |")
    for video_format in formats:
        height, codec = video_format.split("-")
        video = loop_video(
            _make_clip(data_dir, work_dir, int(height), codec), work_dir / "long.mp4", 60
        )
        split, analyze = (
            run_process("actline", command, video, "--json", "--no-cache")
            for command in ("split", "analyze")
        )
        shots = [SimpleNamespace(**segment) for segment in split.lines[0]["segments"]]
        summaries = [
            f"{stats.seconds:.1f} s, {stats.megabytes:.0f} MB" for stats in (split, analyze)
        ]
        split_seconds, label_seconds = (
            _time_scenedetect(video),
            transformers.time_video(video, shots),
        )
        cells = (
            video_format,
            len(shots),
            summaries[0],
            f"{split_seconds:.1f} s",
            summaries[1],
            f"{label_seconds:.1f} s",
        )
        print("|", *(f"{cell} |" for cell in cells), flush=True)


def benchmark_commands(data_dir: Path, work_dir: Path) -> None:
    (cache := work_dir / "cache").mkdir(parents=True, exist_ok=True)
    for kind in ("graphs", "labels"):
        if not (cache / kind).exists():
            (get_cache_root() / kind).mkdir(parents=True, exist_ok=True)
            (cache / kind).symlink_to(get_cache_root() / kind)
    os.environ["ACTLINE_CACHE"] = str(cache)
    first_clip, scorer, taught = (
        _make_clip(data_dir, work_dir, 240, "h264"),
        work_dir / "scorer",
        work_dir / "taught",
    )
    if not scorer.exists():
        actline.train("scorer", data_dir / "jigsaws/Knot_Tying", out=scorer)
    actline.analyze(first_clip, scorer=scorer)  # These two calls compile the graphs.
    actline.find(first_clip, text="a rabbit")
    table, search = _TimingTable(), {"text": "a rabbit"}

    for height, codec in product((240, 1080, 2160), _CODECS):
        clip = _make_clip(data_dir, work_dir, height, codec)
        extra_commands = {"embed": (1, {}), "find": (0, search), "score": (10, {"model": scorer})}
        table.print_video_rows(
            f"10 s, {height}p, {codec}", clip, extra_commands if codec == "h264" else {}
        )
    table.print_video_rows(
        "1 min, 720p, h264", make_test_video(data_dir, work_dir, 720), {"find": (0, search)}
    )
    table.print_video_rows("10 min, 240p, h264", make_test_video(data_dir, work_dir, 240, 10), {})

    class_dir = work_dir / "classes"
    for source in sorted((data_dir / "ucf101/test").iterdir())[:3]:
        shutil.copytree(
            source, class_dir / source.name, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
    clips, overwrite = find_media(class_dir), {"overwrite": True}
    baseline, name = len(clips) * table.window_seconds, f"{len(clips)} clips"
    two_view_seconds = 2 * len(clips) * table.video_seconds
    table.print_row(
        name,
        "recognize",
        class_dir,
        peer=sum(map(table.transformers.time_video, clips)),
        baseline=baseline,
    )
    table.print_row(name, "teach", class_dir, baseline=two_view_seconds, out=taught, **overwrite)
    table.print_row(
        f"{name}, taught model", "recognize", class_dir, baseline=two_view_seconds, model=taught
    )
    table.print_row(
        name,
        "train",
        "recognizer",
        class_dir,
        baseline=baseline,
        out=work_dir / "probe",
        **overwrite,
    )
    head = actline.load_model(work_dir / "probe").heads["clip"]
    view_seconds = table.video_seconds if len(head.extractor.inputs) == 1 else table.window_seconds
    baseline = len(clips) * len(head.views) * view_seconds
    table.print_row(
        name, "evaluate", "recognizer", class_dir, baseline=baseline, model=work_dir / "probe"
    )

    short = data_dir / "shots/bikes.mp4"
    actual, peer = measure_medians(
        ("actline", "split", short, "--json", "--no-cache"),
        ("scenedetect", "--quiet", "--input", short, "detect-adaptive"),
    )
    check_target(
        f"split on 10 s, {actual.seconds:.2f} s against scenedetect",
        peer.seconds / actual.seconds,
        minimum=1,
    )


if __name__ == "__main__":
    benchmark = benchmark_long_videos if sys.argv[3:4] == ["long"] else benchmark_commands
    benchmark(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[4:])
    exit_with_status()
