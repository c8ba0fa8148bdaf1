from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies as st

import actline
from actline.tasks.splitter.sampling import FrameSampler
from actline.video.inputs import open_video
from actline.video.stream import ReadOptions
from videos import make_shot, make_three_shots, write_video

BLACK = np.zeros((1, 120, 160, 3), np.uint8)


def detect_transitions(frames, **options):
    segments = actline.split(np.concatenate(frames).astype(np.uint8), **options).segments
    return [(segment.start_frame, segment.transition) for segment in segments[1:]]


def build_ramp(count):
    return (np.arange(1, count + 1) / (count + 1))[:, None, None, None]


def assert_one_gradual(frames, middle):
    ((frame, transition),) = detect_transitions(frames)
    assert (frame, transition) == (pytest.approx(middle, abs=4), "gradual")


def test_split_reports_dissolve_at_midpoint():
    old, new = make_shot(1, 70), make_shot(2, 70)
    assert_one_gradual(
        [old[:50], old[50:] * (1 - build_ramp(20)) + new[:20] * build_ramp(20), new[20:]], 60
    )


def test_split_reports_wipe_as_gradual():
    old, new = make_shot(1, 70), make_shot(2, 70)
    wiped = np.where(np.linspace(0, 1, 160)[:, None] < build_ramp(20), new[:20], old[50:])
    assert_one_gradual([old[:50], wiped, new[20:]], 60)


@pytest.mark.parametrize("hold", [0, 5, 30])
def test_split_merges_fade_through_black(hold):
    old, new = make_shot(1, 65), make_shot(2, 65)
    frames = [
        old[:50],
        old[50:] * (1 - build_ramp(15)),
        *[BLACK] * hold,
        new[:15] * build_ramp(15),
        new[15:],
    ]
    assert_one_gradual(frames, 65 + hold / 2)


@pytest.mark.parametrize("hold", [0, 20])
def test_split_reports_initial_fade_in_once(hold):
    first = make_shot(1, 90)
    assert_one_gradual([*[BLACK] * hold, first[:24] * build_ramp(24), first[24:]], hold + 12)


def test_split_ignores_flashes_duplicates_and_fast_pans():
    flashed = make_shot(1, 90).astype(int)
    flashed[[30, 60, 61]] += 120
    assert detect_transitions([flashed.clip(0, 255)]) == []
    assert detect_transitions([make_shot(2, 100)[np.arange(100) // 4 * 4]]) == []
    assert detect_transitions([make_shot(3, 600)[::8]]) == []


@pytest.mark.parametrize("length", [2, 3, 6])
def test_split_detects_every_cut_in_fast_montage(length):
    frames = [make_shot(seed, length) for seed in range(40)]
    assert detect_transitions(frames) == [(length * n, "cut") for n in range(1, 40)]


@given(st.integers(1, 150), st.floats(0, 0.9))
def test_segments_tile_any_length_and_range(count, start_fraction):
    start = start_fraction * count / 25
    segments = actline.split(make_three_shots()[:count], start=start).segments
    assert (segments[0].start_frame, segments[0].transition) == (int(start * 25 + 0.0025), None)
    assert segments[-1].end_frame == count
    assert all((a.end, a.end_frame) == (b.start, b.start_frame) for a, b in pairwise(segments))
    assert all(s.end > s.start and 0 <= s.confidence <= 1 for s in segments)


@pytest.mark.parametrize("options", [ReadOptions(), ReadOptions(start=1.1, end=20.3)])
def test_parallel_decoding_yields_each_frame_once(tmp_path, options):
    frames = np.concatenate([make_three_shots()] * 5)
    video = open_video(write_video(tmp_path / "a.mp4", frames, options={"g": "40"}), options)
    times, images = map(np.concatenate, zip(*video.iter_low_res_batches(40, 30), strict=True))
    assert times == pytest.approx(video.edges[video.span])
    expected = frames[video.span].mean((1, 2, 3))
    assert images.mean((1, 2, 3)) == pytest.approx(expected, abs=3)


def test_split_is_identical_across_engines_and_cache(clean_video):
    results = [
        actline.split(clean_video, **o) for o in ({"cache": False}, {}, {}, {"device": "torch-cpu"})
    ]
    assert results[0] == results[1] == results[2]
    assert [s.start_frame for s in results[3].segments] == [0, 50, 100]
    assert [s.confidence for s in results[3].segments] == pytest.approx(
        [s.confidence for s in results[0].segments], abs=1e-3
    )


@pytest.mark.parametrize("level", ["event", "scene"])
@pytest.mark.parametrize("count", [1, 3, 150])
def test_event_and_scene_levels_accept_short_videos(level, count):
    result = actline.split(make_three_shots()[:count], level=level)
    assert (result.level, result.segments[-1].end_frame) == (level, count)


@pytest.mark.parametrize("repeats", [2, 3, 5])
def test_cuts_are_invariant_to_duplicate_frames(repeats):
    assert detect_transitions([make_three_shots()[::repeats].repeat(repeats, 0)]) == [
        (-(-cut // repeats) * repeats, "cut") for cut in (50, 100)
    ]


@pytest.mark.parametrize("fps", [5, 120])
def test_cuts_are_invariant_to_frame_rate(fps):
    frames = make_three_shots()[np.arange(6 * fps) * 25 // fps]
    assert detect_transitions([frames], fps=fps) == [(2 * fps, "cut"), (4 * fps, "cut")]


def test_split_reports_blended_cut_once():
    frames = make_three_shots().astype(int)
    frames[50] = (frames[49] + frames[50]) / 2
    frames[100, ::2] = frames[99, ::2]
    assert [frame for frame, _ in detect_transitions([frames])] == pytest.approx(
        [50.5, 100.5], abs=0.5
    )


def test_sampler_bounds_sample_count_of_sparse_slides():
    slides = [make_shot(seed, 1)[0] for seed in range(6)]
    timestamps = [0, 250, 500, 90_000, 90_100, 180_000, 180_050]
    video = write_video("slides.mkv", [*slides, slides[-1]], pts=timestamps)
    assert [s.start_frame for s in actline.split(video).segments] == list(range(6))
    splitter = actline.load_splitter().splitter
    assert sum(map(len, FrameSampler(open_video(video), splitter.config))) < 120


@pytest.mark.parametrize(
    ("name", "cuts"),
    [
        ("telecine.vob", [62, 125, 187, 250, 312]),
        ("blended.mp4", [62, 125, 187, 250, 312]),
        ("field_cuts.mpg", [25, 50, 75, 100, 125]),
        ("bikes_5in30.mp4", [36, 90, 162, 222, 288]),
        ("bikes_8in24.mp4", [30, 72, 132, 180, 231]),
        ("bikes_5.mp4", [6, 15, 27, 37, 48]),
        ("strobe.mp4", [50, 100, 150, 200, 250]),
        *((name, [1, 2, 3, 4, 5]) for name in ("photos_vfr.mp4", "photos_half_fps.mp4")),
    ],
)
def test_split_finds_cuts_in_converted_video(data_directory, name, cuts):
    segments = actline.split(data_directory / "converted" / name).segments
    assert [segment.start_frame for segment in segments[1:]] == pytest.approx(cuts, abs=1)


def test_split_reads_slides_previews_and_trimmed_files(data_directory):
    def split_file(name):
        return actline.split(data_directory / "converted" / name)

    for name in ("slides_decimated.mp4", "slides_two_frames.mp4"):
        assert [segment.start for segment in split_file(name).segments] == [0, 2, 4, 6, 8]
    assert split_file("preview_first.mkv").width == 320
    assert split_file("hevc_open_cut.mkv").frames == 276


def test_split_f1_on_real_edits(data_directory):
    assert actline.evaluate("splitter", data_directory / "shots").f1 > 0.95


def test_scene_boundaries_are_shot_boundaries(data_directory):
    film = data_directory / "films/sintel_trailer.mp4"
    shots, scenes = (
        {(s.start_frame, s.transition) for s in actline.split(film, level=level).segments}
        for level in ("shot", "scene")
    )
    assert 1 < len(scenes) < len(shots)
    assert scenes < shots
