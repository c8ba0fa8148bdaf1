"""Process timing, and comparison of measurements with their targets."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

import av

from actline.video.inputs import open_video

BIN_DIRECTORY = Path(sys.executable).parent
_missed_targets = []


@dataclass(frozen=True)
class ProcessStats:
    seconds: float
    megabytes: float
    output: str

    @property
    def lines(self) -> list[dict]:
        return [json.loads(line) for line in self.output.splitlines()]


def run_process(program: str, *arguments: object) -> ProcessStats:
    """Run `program` and measure its wall time and peak memory."""
    # Measure from a small parent process, since a child inherits its parent's peak RSS.
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "status = subprocess.call(sys.argv[2:]); seconds = time.perf_counter() - start;"
        "peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss;"
        "open(sys.argv[1], 'w').write(f'{seconds} {peak / 1024}'); sys.exit(status)"
    )
    with tempfile.NamedTemporaryFile("r") as stats_file:
        command = [
            sys.executable,
            "-c",
            script,
            stats_file.name,
            BIN_DIRECTORY / program,
            *map(str, arguments),
        ]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{program} failed: {process.stderr}")
        seconds, megabytes = map(float, stats_file.read().split())
    return ProcessStats(seconds, megabytes, process.stdout)


def measure_medians(*commands: tuple[object, ...], repeats: int = 5) -> list[ProcessStats]:
    """Return each command's median run. Commands are interleaved, after one warm-up round."""
    rounds = [[run_process(str(c[0]), *c[1:]) for c in commands] for _ in range(repeats + 1)][1:]
    return [
        sorted(runs, key=lambda r: r.seconds)[repeats // 2] for runs in zip(*rounds, strict=True)
    ]


def choose_target(vnni: float, avx2: float) -> float:
    """The speed target for this processor, whose int8 kernels decide the ratio."""
    from actline.runtime.sessions import get_int8_weight_limit

    return vnni if get_int8_weight_limit() == 127 else avx2


def check_target(
    name: str, value: float, *, minimum: float | None = None, maximum: float | None = None
) -> None:
    if minimum is None and maximum is None:
        print(f"{name}: {value:.3f}", flush=True)
        return
    is_met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
    target = f"at least {minimum:.4g}" if minimum is not None else f"at most {maximum:.4g}"
    print(f"{name}: {value:.3f} (target {target}: {'met' if is_met else 'MISSED'})", flush=True)
    if not is_met:
        _missed_targets.append(name)


def print_seed_table(
    rows: dict[str, dict], seeds: Iterable[int], measure: Callable[[dict, int], float]
) -> dict[str, float]:
    """Print each measurement, then each row's mean and range. Return the means."""
    results = {name: [] for name in rows}
    for seed in seeds:
        for name, options in rows.items():
            results[name].append(measure(options, seed))
            print(f"{name}, seed {seed}: {results[name][-1]:.3f}", flush=True)
    for name, values in results.items():
        print(
            f"| {name} | {sum(values) / len(values):.3f} | {min(values):.3f} to {max(values):.3f} |"
        )
    return {name: sum(values) / len(values) for name, values in results.items()}


def exit_with_status() -> None:
    sys.exit(1 if _missed_targets else 0)


def make_test_video(data: Path, work_dir: Path, height: int, minutes: int = 1) -> Path:
    """Return two film excerpts as 16:9 H.264 (x264 defaults, CRF 21), looped to `minutes`."""
    path = work_dir / f"film-{height}p-{minutes}min.mp4"
    if path.exists():
        return path
    work_dir.mkdir(parents=True, exist_ok=True)
    if minutes > 1:
        return loop_video(make_test_video(data, work_dir, height), path, minutes)
    with av.open(temp_path := path.with_suffix(".partial.mp4"), "w") as file:
        stream = file.add_stream("libx264", 24, {"crf": "21"})
        stream.cctx.height, stream.cctx.width, stream.cctx.thread_type = (
            height,
            height * 8 // 9 * 2,
            "AUTO",
        )
        parts = ("tears_of_steel.webm", 1080), ("sintel_trailer.mp4", 360)
        decoders = (
            islice(open_video(data / "films" / name).iter_frames(), count) for name, count in parts
        )
        for index, (_, frame) in enumerate(chain.from_iterable(decoders)):
            frame = frame.reformat(stream.cctx.width, height, interpolation="BICUBIC")
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, 24), 0
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return temp_path.rename(path)


def loop_video(video: Path, path: Path, repeat_count: int) -> Path:
    seconds = open_video(video).duration
    with av.open(temp_path := path.with_suffix(".partial.mp4"), "w") as file:
        for repetition in range(repeat_count):
            with av.open(video) as source:
                if not repetition:
                    stream = file.add_stream_from_template(source.streams.video[0])
                for packet in (p for p in source.demux(video=0) if p.size):
                    shift = round(seconds * repetition / packet.time_base)
                    packet.pts, packet.dts, packet.stream = (
                        packet.pts + shift,
                        packet.dts + shift,
                        stream,
                    )
                    file.mux(packet)
    return temp_path.replace(path)
