"""`analyze` reads behind its search for cuts, and answers as separate passes would."""

import json
import os
import subprocess
import sys
from itertools import chain, pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, strategies as st

import actline
from actline.encoders.extractor import FeatureExtractor
from actline.pipeline.windows import Window, map_steps, plan_windows
from actline.tasks.splitter.detector import SettledBoundaries, stream_boundaries
from actline.tasks.splitter.predict import Boundary
from actline.tasks.splitter.sampling import FrameSampler
from actline.video.frame_buffer import FrameBuffer, buffer_frames
from actline.video.inputs import open_video
from actline.video.packets import PacketReader
from actline.video.stream import ReadOptions
from videos import compute_mean_error, make_shot, make_tag_setter, write_video

QUICK = {"preset": "ultrafast"}


def enlarge(frames, scale=4):
    return [frame.repeat(scale, 0).repeat(scale, 1) for frame in frames]


def analyze_and_record_spans(video):
    """The timeline, and the spans that were encoded for it."""
    spans, map_clips = [], FeatureExtractor.map_clips

    def record_spans(self, function, source, requests, *arguments):
        spans.extend(request.span for request in requests)
        return map_clips(self, function, source, requests, *arguments)

    with patch.object(FeatureExtractor, "map_clips", record_spans):
        return actline.analyze(video, cache=False), spans


def test_each_packet_is_decoded_once(monkeypatch):
    """A long take across several steps, among short shots, and longer than the ring."""
    lengths = [200, 150, 1000, 100]
    frames = np.concatenate([make_shot(seed, n, (160, 90)) for seed, n in enumerate(lengths)])
    video = write_video("film.mp4", enlarge(frames), rate=50, options=QUICK)
    fetched, read = [], PacketReader.read

    def record_packets(*arguments):
        for number, packet in read(*arguments):
            fetched.append(number)
            yield number, packet

    with patch.object(PacketReader, "read", record_packets):
        timeline = actline.analyze(video)
    assert sorted(fetched[-len(frames) :]) == list(range(len(frames)))
    assert len(fetched) < len(frames) + 5  # Opening a video decodes its first frame.
    assert [s.start_frame for s in timeline.segments if s.transition] == [200, 350, 1350]
    exhaustive = actline.analyze(video, views="1")  # Neither cascade then stops early.
    for segment in exhaustive.segments[1], exhaustive.segments[-1]:
        span = {"start": segment.start, "end": segment.end}
        assert segment.actions == actline.recognize(video, views="1", cache=False, **span).actions
    monkeypatch.setattr("actline.video.file.VideoFile._iter_frames", None)
    assert actline.analyze(video) == timeline
    assert all(segment.known for segment in actline.analyze(video, threshold=0).segments)
    monkeypatch.setattr("actline.video.file.VideoFile.get_frames_at", None)
    assert not any(segment.known for segment in actline.analyze(video, threshold=1).segments)


@pytest.mark.parametrize("command", ["split", "analyze"])
def test_shots_of_pipe_are_printed_while_it_is_written(command):
    frames = np.concatenate([make_shot(seed, 150, (96, 72)) for seed in range(10)])
    content = Path(write_video("film.ts", frames, options=QUICK)).read_bytes()
    arguments = [sys.executable, "-m", "actline", command, "-"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(content[: (half := len(content) * 3 // 4)])
        process.stdin.flush()
        assert process.stdout.readline().startswith(b"0:00.00 - 0:06.00")
        assert process.stdout.readline().startswith(b"0:06.00 - 0:12.00  cut")
        assert b"1350-1500" in process.communicate(content[half:])[0]
    assert process.returncode == 0


@pytest.mark.parametrize(
    "options", [("split",), ("analyze",), ("split", "--level", "event"), ("split", "--start", 3)]
)
def test_fifo_gives_same_segments_as_file(cli, options):
    frames = np.concatenate([make_shot(seed, n, (96, 72)) for seed, n in enumerate([60, 400, 40])])
    write_video("film.mkv", frames, options=QUICK)
    os.mkfifo("fifo")
    with subprocess.Popen("cat film.mkv > fifo", shell=True):
        from_fifo, from_file = cli(*options, "fifo", "film.mkv", "--json").lines
    for timeline in from_fifo, from_file:  # Chunks of another size round differently.
        for segment in timeline["segments"]:
            segment["confidence"] = round(segment["confidence"], 2)
    assert from_fifo["segments"] == from_file["segments"]
    assert from_fifo["frames"] == 500 and "path" not in from_fifo


@pytest.mark.parametrize("content", [b"", b"#EXTM3U\n#EXTINF:6,\nfilm.ts\n", bytes(5000)])
def test_pipe_without_video_is_refused(content):
    write_video("film.ts", make_shot(1, 10))
    arguments = [sys.executable, "-m", "actline", "split", "-", "--json"]
    process = subprocess.run(arguments, input=content, capture_output=True)
    assert process.returncode == 1 and json.loads(process.stdout)["error"].startswith("-: ")


def test_static_windows_reuse_previous_result():
    random = np.random.default_rng(0)
    frames = make_shot(1, 1, (160, 90)).repeat(600, 0)
    frames[300:340, 20:70, 30:60] = make_shot(2, 40, (30, 50))
    noisy = (frames + random.normal(0, 4, frames.shape)).clip(0, 255).astype(np.uint8)
    video = write_video("room.mp4", noisy, rate=10, options=QUICK)
    timeline, spans = analyze_and_record_spans(video)
    assert timeline.segments[-1].end == 60 and len(spans) < 10
    assert all(any(start <= time < end for start, end in spans) for time in (0, 31, 33))


@given(st.lists(st.tuples(st.booleans(), st.sampled_from("nnnnnscb")), min_size=1, max_size=40))
def test_skipping_changes_only_short_runs_between_equal_outputs(rows):
    """A window is normal or static, follows a cut, or begins a step."""
    kinds = ["c", *(kind for _, kind in rows[1:]), "c"]
    steps, expected, requested = [[]], [], []
    for row, (kind, following) in enumerate(pairwise(kinds)):
        steps += [[]] * (kind == "b")
        cut = Boundary(row, "cut", 1) if kind == "c" else None
        steps[-1].append(Window((row, row + 1), cut, following == "c", kind == "s"))
        expected.append(expected[-1] if kind == "s" else rows[row][0])

    def classify(spans):
        requested.extend(start for start, _ in spans)
        return [expected[start] for start, _ in spans]

    def can_skip(before, after, count):
        return not (before or after) and count <= 2

    windows, outputs = zip(*map_steps(classify, steps, can_skip), strict=True)
    assert windows == tuple(chain(*steps)) and len(set(requested)) == len(requested)
    for row, (window, output) in enumerate(zip(windows, outputs, strict=True)):
        if window.cut or window.ends_shot or window.is_static or row in requested:
            assert output == expected[row]
        else:
            assert not any(outputs[row - 1 : row + 2])
    assert not any(all(expected[row : row + 3]) and not outputs[row] for row in range(len(rows)))


def test_long_take_without_actions_is_read_sparsely():
    video = write_video("pan.mp4", make_shot(1, 1000, (96, 72)), options=QUICK)
    timeline, spans = analyze_and_record_spans(video)
    (segment,) = timeline.segments
    assert not segment.known and (min(spans)[0], max(spans)[1]) == (0, 40)
    assert sum(end - start for start, end in spans) < 25


def test_settled_cuts_are_those_of_the_whole_video():
    random = np.random.default_rng(0)
    parts = [make_shot(seed, int(random.integers(15, 90)), (48, 36)) for seed in range(40)]
    fade = np.linspace(1, 0, 12)[:, None, None, None]
    for before, after in zip(parts[::3], parts[1::3], strict=False):
        before[-12:], after[:12] = before[-12:] * fade, after[:12] * fade[::-1]
    video, splitter = open_video(np.concatenate(parts)), actline.load_splitter().splitter
    sampler = FrameSampler(video, splitter.config)
    steps = list(stream_boundaries(video, splitter, False))
    evidence = splitter.compute_evidence(sampler)
    whole = splitter.decode_boundaries(
        evidence, np.array(sampler.times), np.array(sampler.contrast)
    )
    settled = [each for step in steps for each in step.boundaries]
    assert len(steps) > 3 and len(whole) > 30
    assert [each[:2] for each in settled] == [each[:2] for each in whole]
    assert [each.confidence for each in settled] == pytest.approx(
        [b.confidence for b in whole], 1e-4
    )


tenths = st.sets(st.integers(1, 999), max_size=12).map(lambda each: [n / 10 for n in sorted(each)])


@given(tenths, tenths)
def test_windows_tile_the_video_and_break_at_every_cut(cuts, marks):
    video = open_video(np.zeros((1000, 2, 2, 3), np.uint8), ReadOptions(fps=10))
    steps = [
        SettledBoundaries(
            [Boundary(time, "cut", 1) for time in cuts if since <= time < until], until
        )
        for since, until in pairwise([0, *marks, np.inf])
    ]
    windows = [window for step in plan_windows(video, steps) for window in step]
    spans, shots = [window.span for window in windows], list(pairwise([0, *cuts, 100]))
    assert [window.span[0] for window in windows if window.cut] == [0, *cuts]
    assert [window.span[1] for window in windows if window.ends_shot] == [*cuts, 100]
    assert (spans[0][0], spans[-1][1]) == (0, 100)
    assert all(a[0] < a[1] == b[0] for a, b in pairwise(spans))
    assert {(a, b) for a, b in shots if b - a <= 12.5} <= set(spans)
    assert all(1 < b - a <= 3 for a, b in set(spans) - set(shots))


@pytest.mark.parametrize("scale", [4, 8])  # At 8, deblocking and lines are skipped.
@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"matrix": "ITU709", "configure": make_tag_setter(colorspace=1)},
        {"full_range": True, "configure": make_tag_setter(color_range=2)},
        {"pixel_format": "yuv422p10le"},
    ],
)
def test_frame_buffer_gives_pixels_of_file(saved, scale):
    frames, options = make_shot(1, 12, (160, 90)), QUICK | {"bf": "2", "deblock": "0,0"}
    saved = {"matrix": "ITU709" if scale == 8 else "ITU601"} | saved  # as players assume
    video = open_video(write_video("large.mp4", enlarge(frames, scale), options=options, **saved))
    render = video.create_renderer(160, 90)
    buffer = buffer_frames(video, render, 0, 4)
    for number in (5, 3, 11, 0):  # ahead, in the ring, at the end, and long gone
        actual, expected = (render(next(each.get_frames_at([number]))) for each in (buffer, video))
        assert np.array_equal(actual, expected)
        assert compute_mean_error(actual, frames[number]) < 3


def test_frame_buffer_seeks_only_before_its_pass_and_gives_equal_frames():
    frames = enlarge(make_shot(1, 30, (160, 90)))
    video = open_video(write_video("large.mp4", frames, options=QUICK | {"g": "10"}))
    buffer = buffer_frames(video, video.create_renderer(160, 90), 9, 0)
    with patch("actline.video.file.VideoFile._iter_frames", None):
        (sought,) = buffer.get_frames_at([25])
    next(buffer.iter_frames())
    with patch("actline.video.file.VideoFile.get_frames_at", None):
        (buffered,) = buffer.get_frames_at([25])
    assert np.array_equal(sought.to_ndarray(), buffered.to_ndarray())


def test_frame_buffer_is_skipped_above_memory_limit():
    video = open_video(write_video("large.mp4", enlarge(make_shot(1, 3, (160, 90))), options=QUICK))
    with patch("actline.video.frame_buffer._MAX_BYTES", 640 * 360):
        assert isinstance(buffer_frames(video, video.create_renderer(160, 90), 1, 0), FrameBuffer)
        assert buffer_frames(video, video.create_renderer(640, 360), 1, 0) is video
