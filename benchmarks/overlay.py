"""`convert --export mp4`, compared with FFmpeg re-encoding the file with the same settings.

python -m benchmarks.overlay DATA WORK [REPEATS [CASE...]]

The timeline has a label every 2 s and three moving people. FFmpeg draws nothing.
"""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

from actline import Action, Person, Segment
from actline.pipeline.segments import build_timeline
from actline.video.clips import AAC_OPTIONS, X264_OPTIONS
from actline.video.inputs import open_video
from benchmarks.common import check_target, exit_with_status, run_process

_FRAME_RATE, _SEGMENT_FRAMES, _SECONDS = 30, 60, 60
_LABELS = "walking", "running", "standing", "sitting"
# The size and FFmpeg's options of each input. Only the first has a target.
_CASES = {
    "720p": ("1280:720", ()),
    "1080p-rotated": ("1920:1080", ("-metadata:s:v", "rotate=90")),
    "360p": ("640:360", ()),
}


def make_input(data: Path, path: Path, size: str, options: tuple[str, ...]) -> None:
    film, encoded = data / "films/tears_of_steel.webm", path.with_suffix(".mov")
    filters = f"scale={size},setsar=1,fps={_FRAME_RATE}"
    encode = "-t", str(_SECONDS), "-vf", filters, "-crf", "21", "-preset", "veryfast", encoded
    subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", film, *encode], check=True)
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", encoded, "-c", "copy", *options, path], check=True
    )
    encoded.unlink()


def save_timeline(video_path: Path, directory: Path) -> None:
    video = open_video(video_path)
    frame_count, width, height = video.frame_count, video.display.width, video.display.height

    def build_segments(offset: int) -> tuple[Segment, ...]:
        segments = []
        for index, first in enumerate(range(0, frame_count, _SEGMENT_FRAMES), offset):
            stop = min(first + _SEGMENT_FRAMES, frame_count)
            actions = (Action(_LABELS[index % len(_LABELS)], 0.9),)
            start, end = video.edges[[first, stop]].tolist()
            segments.append(Segment(start, end, first, stop, None, 1.0, actions, True))
        return tuple(segments)

    def build_person(number: int) -> Person:
        keyframes = tuple(
            (frame, width * (2 * number - 2 + step) // 8, height // 4, width // 5, height // 2)
            for step, frame in enumerate((0, frame_count - 1))
        )
        return Person(number, 0, video.duration, build_segments(number), keyframes=keyframes)

    people = tuple(map(build_person, (1, 2, 3)))
    timeline = replace(build_timeline(video, "shot", build_segments(0)), people=people)
    timeline.save(directory / "timeline.json", overwrite=True)


def main(data: Path, work_directory: Path, repeat_count: int, cases: list[str]) -> None:
    settings = [
        argument
        for stream, options in (("v", X264_OPTIONS), ("a", AAC_OPTIONS))
        for name, value in options.items()
        for argument in (f"-{name}:{stream}", value)
    ]
    for name in cases:
        (size, options), directory = _CASES[name], work_directory / f"overlay-{name}"
        directory.mkdir(parents=True, exist_ok=True)
        if not (video := directory / "input.mp4").exists():
            make_input(data, video, size, options)
        save_timeline(video, directory)
        peer = "-y", "-i", video, *settings, "-movflags", "faststart"
        runs = []
        for _ in range(repeat_count):
            (directory / "timeline.mp4").unlink(missing_ok=True)
            export = run_process("actline", "convert", directory, "--export", "mp4")
            plain = run_process(shutil.which("ffmpeg"), *peer, directory / "plain.mp4")
            runs.append((export.seconds, plain.seconds))
        seconds, peer_seconds = map(median, zip(*runs, strict=True))
        print(f"{name}: actline {seconds:.1f} s, FFmpeg {peer_seconds:.1f} s")
        check_target(
            f"{name}, ratio", seconds / peer_seconds, maximum=1.3 if name == "720p" else None
        )


if __name__ == "__main__":
    repeats = int(sys.argv[3]) if sys.argv[3:] else 3
    main(Path(sys.argv[1]), Path(sys.argv[2]), repeats, sys.argv[4:] or list(_CASES))
    exit_with_status()
