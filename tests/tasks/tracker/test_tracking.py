"""Tracks of files and streams, with a detector of coloured rectangles."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies as st

from actline.runtime.devices import DeviceConfig
from actline.tasks.tracker.association import MAX_LOST_SECONDS
from actline.tasks.tracker.joining import build_tracks
from actline.tasks.tracker.linking import link_detections
from actline.tasks.tracker.predict import PersonTracker
from actline.tasks.tracker.sampling import Detections
from actline.tasks.tracker.tracks import compute_ious
from actline.video.inputs import open_video
from actline.video.stream import ReadOptions
from blobs import BLUE, GREEN, RATE, RED, draw_frames, patch_detector
from videos import write_video


@pytest.fixture(autouse=True)
def detector_calls(monkeypatch):
    return patch_detector(monkeypatch)


@pytest.fixture
def tracker():
    return PersonTracker(None, DeviceConfig.from_options("cpu"))


def open_frames(frames, **options):
    return open_video(frames, ReadOptions(**{"fps": RATE, **options}))


def walk_right(index):
    return 20 + 4 * index, 80, 30, 90


def walk_left(index):
    return 260 - 4 * index, 85, 30, 90


def compute_mean_iou(track, get_box):
    expected = np.array([get_box(i) for i in range(track.start_frame, track.end_frame)], float)
    return compute_ious(track.boxes, expected).diagonal().mean()


def get_ranges(tracks):
    return [(track.id, track.start_frame, track.end_frame) for track in tracks]


def build_sample(time, boxes, score=0.99):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    scores, descriptors = np.full(len(boxes), score), np.ones((len(boxes), 8), np.uint8)
    return Detections(time, boxes, scores, descriptors, np.zeros(4, np.float32))


def test_crossing_people_keep_their_ids(tracker):
    tracks = tracker.track(open_frames(draw_frames(60, (RED, walk_right), (BLUE, walk_left))))
    assert get_ranges(tracks) == [(1, 0, 60), (2, 0, 60)]
    assert compute_mean_iou(tracks[0], walk_right) > 0.8
    assert compute_mean_iou(tracks[1], walk_left) > 0.8


def test_track_is_joined_across_long_occlusion(tracker):
    pillar = (90, 90, 90), lambda _: (100, 0, 120, 240)
    (track,) = tracker.track(open_frames(draw_frames(60, (RED, walk_right), pillar)))
    assert (track.start_frame, track.end_frame) == (0, 60)
    assert (~track.is_visible).sum() > RATE * MAX_LOST_SECONDS
    assert compute_mean_iou(track, walk_right) > 0.6


def test_appearance_decides_between_people_who_turn_back_while_hidden(tracker):
    def turn_back(walk):
        return lambda i: None if 22 <= i < 38 else walk(min(i, 60 - i))

    people = (RED, turn_back(walk_right)), (BLUE, turn_back(walk_left))
    tracks = tracker.track(open_frames(draw_frames(60, *people)))
    assert all(abs(t.boxes[-1, 0] - t.boxes[0, 0]) < 120 for t in tracks)


def test_tracks_end_at_cuts(tracker):
    tracks = tracker.track(open_frames(draw_frames(40, (RED, walk_right))), cuts=[1.3, 1.4, 3.0])
    assert get_ranges(tracks) == [(1, 0, 13), (2, 13, 14), (3, 14, 30), (4, 30, 40)]


def test_person_is_followed_after_fall_that_detector_misses(tracker):
    def fall(index):
        return walk_right(index) if index < 20 else (100, 150, 90, 30)

    (track,) = tracker.track(open_frames(draw_frames(80, (RED, fall))))
    assert track.end_frame == 80
    assert track.boxes[-1] == pytest.approx(fall(79), abs=6)


def test_track_ends_when_person_leaves(tracker):
    (track,) = tracker.track(
        open_frames(draw_frames(60, (RED, lambda i: (90 - 5 * i, 80, 30, 90))))
    )
    assert 20 <= track.end_frame <= 26


def test_camera_shake_breaks_no_track(tracker):
    def pan(index):
        return round(40 + 40 * np.sin(index / 2.5))

    people = [
        (c, lambda _, x=x: (x, 80, 16, 70)) for c, x in ((RED, 150), (GREEN, 175), (BLUE, 200))
    ]
    video = open_frames(draw_frames(50, *people, pan=pan))
    assert get_ranges(tracker.track(video)) == [(number, 0, 50) for number in (1, 2, 3)]
    session = tracker.start(video)
    for index, (time, frame) in enumerate(video.iter_frames()):
        session.update(index, time, frame)
    assert list(session.get_latest_boxes()) == [1, 2, 3]


def test_sparse_frames_give_one_track(tracker):
    video = open_frames(draw_frames(8, (RED, walk_right)), fps=0.1)
    assert get_ranges(tracker.track(video)) == [(1, 0, 8)]


def test_boxes_and_frames_refer_to_whole_video(tracker):
    frames = draw_frames(40, (RED, walk_right))
    (track,) = tracker.track(
        open_frames(frames, start=1.1, end=3.0, crop=(40, 60, 200, 160)), [0.5]
    )
    assert (track.start_frame, track.end_frame) == (11, 30)
    assert compute_mean_iou(track, walk_right) > 0.8


def test_video_without_people_has_no_tracks(tracker):
    assert tracker.track(open_frames(draw_frames(12))) == []


@pytest.mark.parametrize(("step", "low", "high"), [(0, 5, 6), (1, 25, 27), (14, 30, 39)])
def test_detection_rate_follows_motion(tracker, detector_calls, step, low, high):
    person = RED, lambda i: (20 + abs(step * i % 400 - 200), 80, 30, 90)
    assert get_ranges(tracker.track(open_frames(draw_frames(100, person))))[0][1] == 0
    assert low <= len(detector_calls) <= high


def test_detections_are_cached(tracker, detector_calls, tmp_path):
    path = write_video(tmp_path / "walk.mp4", draw_frames(20, (RED, walk_right)), rate=RATE)
    (first,) = tracker.track(open_video(path))
    detector_calls.clear()
    (second,) = tracker.track(open_video(path))
    assert not detector_calls
    assert np.array_equal(first.boxes, second.boxes)
    tracker.track(open_video(path), cache=False)
    assert detector_calls


@pytest.mark.parametrize(("score", "speed", "count"), [(0.9, 0, 0), (0.9, 5, 1), (0.99, 0, 1)])
def test_small_static_figure_requires_higher_score(score, speed, count):
    times = np.arange(20) / 2.5
    samples = [build_sample(time, [10 + speed * time, 10, 15, 40], score) for time in times]
    assert len(build_tracks(samples, np.ones(20, np.int64), times, 0, 400)) == count


def test_short_shot_keeps_small_static_figure():
    samples = [build_sample(time, [10, 10, 15, 40], 0.7) for time in (0, 0.4, 0.8)]
    assert len(build_tracks(samples, np.ones(3, np.int64), np.arange(10) / 10, 0, 400)) == 1


@given(st.lists(st.lists(st.tuples(*[st.integers(1, 99)] * 4), max_size=4), min_size=1, max_size=9))
def test_chains_partition_detections_in_time_order(boxes):
    samples = [build_sample(0.7 * index, each) for index, each in enumerate(boxes)]
    times = np.repeat([sample.time for sample in samples], list(map(len, boxes)))
    chains = link_detections(samples, np.zeros(len(times), np.int64))
    assert sorted(index for chain in chains for index in chain) == list(range(len(times)))
    assert all((np.diff(times[chain]) > 0).all() for chain in chains)


def test_stream_returns_every_frame_with_bounded_delay(tracker):
    def disappear(index):
        return None if 14 <= index < 19 or index >= 30 else walk_left(index)

    video = open_frames(draw_frames(70, (RED, walk_right), (BLUE, disappear)))
    session, frames = tracker.start(video), []
    session.add_cut(5.5)
    for index, (time, frame) in enumerate(video.iter_frames()):
        frames += session.update(index, time, frame)
        assert index - len(frames) < RATE * (MAX_LOST_SECONDS + 0.5)
    frames += session.flush()
    assert [frame.frame for frame in frames] == list(range(70))
    indices = {key: [f.frame for f in frames if key in f.ids] for key in (1, 2, 3)}
    assert (indices[1], indices[3]) == (list(range(55)), list(range(55, 70)))
    assert indices[2][-1] > 24 and all(b == a + 1 for a, b in pairwise(indices[2]))
    assert frames[10].boxes[0] == pytest.approx(walk_right(10), abs=2)


def test_stream_memory_is_flat(tracker):
    video = open_frames(
        draw_frames(12, (RED, lambda i: walk_right(i) if i < 5 else None))[:, ::2, ::2]
    )
    session, frames, sizes = tracker.start(video), [f for _, f in video.iter_frames()], []
    tracemalloc.start()
    try:
        for index in range(180):
            session.update(index, index * 0.4, frames[index % 12])
            if index in (59, 179):
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000
