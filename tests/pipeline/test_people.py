"""Each person's segments, repetitions, steps and scores, on synthetic tracks."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from moves import render_moves
from PIL import Image

import actline
from actline.cli.printing import _print_result
from actline.pipeline import person_actions
from actline.pipeline.people import build_person, build_track_segment
from actline.pipeline.person_actions import plan_shared_windows
from actline.pipeline.person_repetitions import measure_periodicity
from actline.tasks.people.classify import plan_person_windows
from actline.tasks.people.crops import build_context_path, open_motion_crop
from actline.tasks.tracker.predict import PersonTracker
from actline.tasks.tracker.tracks import Track
from actline.video.inputs import open_video
from actline.video.stream import ReadOptions
from videos import make_shot, read_all_frames, write_video

RATE, SIZE = 10, (320, 180)
SCRIPT = ["right", "down", None, "left", "left", "down", "right", "right", "left", "down"]


def build_track(track_id, boxes, start_frame=0):
    return Track(track_id, start_frame, np.array(boxes, np.float32), np.ones(len(boxes), bool))


def build_blank_video(frame_count, **options):
    frames = np.broadcast_to(np.uint8(0), (frame_count, *SIZE[::-1], 3))
    return open_video(frames, ReadOptions(fps=RATE, **options))


def paste_clips(path, clips_by_box):
    """Write each clip, resized, into its box of a still picture. Returns a track for each."""
    frame_count = max(map(len, clips_by_box.values()))
    frames = make_shot(5, 1, SIZE).repeat(frame_count, 0)
    for (x, y, width, height), clip in clips_by_box.items():
        for index, frame in enumerate(frames):
            image = Image.fromarray(clip[min(index, len(clip) - 1)])
            frame[y : y + height, x : x + width] = image.resize((width, height))
    write_video(path, frames, rate=RATE)
    return [build_track(n, [box] * frame_count) for n, box in enumerate(clips_by_box, 1)]


@pytest.fixture
def tracks_by_name(monkeypatch):
    """Replaces detection: the tracker returns the tracks that a test stores under a file's name."""
    tracks = {}
    monkeypatch.setattr(PersonTracker, "track", lambda _, video, *__: tracks[Path(video.name).name])
    return tracks


def assert_tiles_track(person):
    assert (person.start, person.end) == (person.segments[0].start, person.segments[-1].end)
    assert all(a.end_frame == b.start_frame for a, b in pairwise(person.segments))


@st.composite
def random_tracks(draw):
    generator, tracks = np.random.default_rng(draw(st.integers(0, 2**32 - 1))), []
    for track_id in range(1, draw(st.integers(1, 6)) + 1):
        start = draw(st.integers(0, 99))
        steps = generator.normal(0, 3, (draw(st.integers(1, 100 - start)), 4))
        boxes = generator.uniform([-20, -20, 5, 5], [300, 160, 200, 200]) + steps.cumsum(0)
        tracks.append(build_track(track_id, boxes.clip([-99, -99, 1, 1]), start))
    return tracks


@given(random_tracks(), st.integers(1, 3))
def test_plan_person_windows_tiles_each_track_within_limit(tracks, max_people):
    video = build_blank_video(100)
    windows = plan_person_windows(video, tracks, plan_shared_windows(video, tracks), max_people)
    for track in tracks:
        spans = [window.span for window in windows if window.track is track]
        assert (spans[0][0], spans[-1][1]) == tuple(
            video.edges[[track.start_frame, track.end_frame]]
        )
        assert all(a[1] == b[0] for a, b in pairwise(spans))
    assert all(window.is_classified for window in windows) or len(tracks) > max_people


@given(random_tracks())
def test_context_path_stays_within_crop(tracks):
    video = build_blank_video(100, crop=(30, 20, 200, 120))
    path = build_context_path(video, tracks[0], tracks)
    for x, y, width, height in map(path.get_region, path.frame_range):
        assert 30 <= x < x + width <= 230 and 20 <= y < y + height <= 140


@pytest.mark.parametrize(
    ("other_boxes", "is_included"),
    [
        ([(135, 60, 60, 60)] * 60, True),
        ([(135, 20, 60, 60)] * 60, False),  # further back
        ([(10 * n - 150, 60, 60, 60) for n in range(60)], False),  # passing
    ],
)
def test_context_path_includes_only_people_in_contact(other_boxes, is_included):
    tracks = [build_track(1, [(120, 60, 20, 60)] * 60), build_track(2, other_boxes)]
    x, _, width, _ = build_context_path(build_blank_video(60), tracks[0], tracks).get_region(30)
    assert x <= 120 and (x + width >= 195) == is_included


def test_motion_crop_follows_walker_and_ignores_box_jitter():
    frames = np.zeros((100, *SIZE[::-1], 3), np.uint8)
    boxes = np.array([(20 + 2 * n, 100, 30, 80) for n in range(100)])
    for frame, (x, y, width, height) in zip(frames, boxes, strict=True):
        frame[y + 10 : y + height - 10, x : x + width] = 255
    track = build_track(1, boxes + np.random.default_rng(0).uniform(-2, 2, boxes.shape))
    crop = open_motion_crop(open_video(frames, ReadOptions(fps=RATE)), track)
    columns = read_all_frames(crop, (100, 100))[1][30:70, :, :, 0].sum(axis=1)
    centroids = columns @ np.arange(100) / columns.sum(axis=1)
    assert np.abs(centroids - 49.5).max() < 2 and np.abs(np.diff(centroids)).max() < 0.3


def test_analyze_labels_states_from_boxes_and_limits_crowd(tracks_by_name, capsys, monkeypatch):
    frames = make_shot(5, 1, SIZE).repeat(60, 0)
    walker_boxes = [(10 + 5 * min(n, 30), 40, 28, 80) for n in range(60)]
    for frame, (x, y, width, height) in zip(frames, walker_boxes, strict=True):
        frame[y : y + height, x + 8 : x + width - 8] = 0
    write_video("a.mp4", frames, rate=RATE)
    upright, fallen = (240, 60, 36, 100), (200, 125, 100, 35)
    tracks_by_name["a.mp4"] = [
        build_track(1, walker_boxes),
        build_track(2, [upright] * 20 + [*np.linspace(upright, fallen, 6)] + [fallen] * 34),
        build_track(3, [(5, 5, 8, 20)] * 20, 20),
    ]
    labels = "Walk,stands still,a person falling down,lying on the floor"
    timeline = actline.analyze("a.mp4", people=True, labels=labels, max_people=2, out="o")
    walker, faller, distant = timeline.people
    assert [s.label for s in walker.segments] == ["Walk", "stands still"]
    assert walker.segments[0].end == pytest.approx(3, abs=0.6)
    assert [s.label for s in faller.segments] == labels.split(",")[1:]
    assert faller.segments[1].start == pytest.approx(2.3, abs=0.5)
    assert [(s.start, s.end, s.actions) for s in distant.segments] == [(2, 4, ())]
    assert timeline.max_people == 2
    for person, track in zip(timeline.people, tracks_by_name["a.mp4"], strict=True):
        assert_tiles_track(person)
        assert np.abs(person.get_boxes() - track.boxes).max() <= 1
    assert actline.Timeline.load("o/a").people == timeline.people
    monkeypatch.setattr(person_actions, "_MAX_PENDING_WINDOWS", 1)
    blockwise = actline.analyze("a.mp4", people=True, labels=labels, max_people=2).people
    assert [[(s.start, s.label) for s in p.segments] for p in blockwise] == [
        [(s.start, s.label) for s in p.segments] for p in timeline.people
    ]
    _print_result(timeline)
    output = capsys.readouterr().out
    assert "Person 3, 0:02.00 - 0:04.00" in output and "Only the 2 largest" in output


def test_split_counts_each_persons_repetitions_and_keeps_stored_gaps(tracks_by_name):
    fast, slow = render_moves(["down"] * 9, 0)[0], render_moves(["right"] * 5, 1)[0]
    tracks_by_name["a.mp4"] = paste_clips(
        "a.mp4", {(20, 20, 120, 90): fast, (180, 70, 120, 90): slow}
    )
    timeline = actline.split("a.mp4", level="repetition", people=True)
    assert [person.count for person in timeline.people] == [9, 5]
    assert [s.count for s in timeline.people[1].sets] == [5]
    box, last = (20, 20, 120, 90), timeline.frames - 1
    keyframes = (0, *box), (89, *box), (90, 0, 0, 0, 0), (110, *box), (last, *box)
    stored = replace(timeline.people[0], id=7, name="Anna", keyframes=keyframes)
    (person,) = actline.split("a.mp4", level="repetition", people=[stored]).people
    assert (person.id, person.name, person.keyframes) == (7, "Anna", keyframes)
    assert len(person.sets) == 2 and (90, 110) in [
        (s.start_frame, s.end_frame) for s in person.segments
    ]
    assert_tiles_track(person)


def test_measure_periodicity_tells_repetition_from_drift():
    repetitions = [actline.Segment(n, n + 1, 10 * n, 10 * n + 10, None, 1) for n in range(4)]
    pan, options = make_shot(0, 41), ReadOptions(fps=RATE)
    assert measure_periodicity(open_video(pan[np.arange(41) % 10], options), repetitions) > 0.9
    assert measure_periodicity(open_video(pan, options), repetitions) < 0.025


def test_steps_taught_from_crops_survive_another_position_and_size(tracks_by_name):
    (first, first_marks), (second, second_marks) = (
        render_moves(SCRIPT[::n], n + 1) for n in (1, -1)
    )
    tracks_by_name["a.mp4"] = paste_clips(
        "a.mp4", {(10, 10, 120, 90): first, (160, 40, 140, 105): second}
    )
    rows = [f"a.mp4,{start},{end},{label},1" for start, end, label in first_marks]
    rows += [f"a.mp4,{start},{end},{label},Person 2" for start, end, label in second_marks]
    Path("marks.csv").write_text("\n".join(["path,start,end,label,track", *rows]))
    result = actline.teach("marks.csv", out="m", people=True)
    assert result.examples == {"down": 6, "left": 6, "right": 6}
    scripts = ["left", "right", "down"], ["down", "down", "left"]
    clips = [render_moves(script, 7) for script in scripts]
    boxes = (230, 110, 80, 60), (20, 30, 180, 135)
    tracks_by_name["b.mp4"] = paste_clips(
        "b.mp4", {box: clip for box, (clip, _) in zip(boxes, clips, strict=True)}
    )
    timeline = actline.analyze("b.mp4", model="m")  # The model implies `people`.
    assert [[s.label for s in p.segments if s.known] for p in timeline.people] == list(scripts)
    assert [s.label for s in timeline.segments] == [None]
    rows = [f"b.mp4,{start},{end},{label},2" for start, end, label in clips[1][1]]
    Path("test.csv").write_text("\n".join(["path,start,end,label,track", *rows]))
    assert actline.evaluate("timeline", "test.csv", model="m").frame_accuracy > 0.8


def test_score_grades_each_crop(tracks_by_name, trained_model):
    clips = {(10, 10, 60, 60): make_shot(1, 12), (120, 10, 160, 160): make_shot(2, 60)[::5]}
    tracks_by_name["a.mp4"] = paste_clips("a.mp4", clips)
    result = actline.score("a.mp4", model=trained_model("scorer"), people=True)
    small, large = json.loads(json.dumps(result.to_dict()))["people"]
    assert (small["id"], large["id"], result.id, result.score) == (1, 2, 2, large["score"])
    assert small["score"] != large["score"]
    tracks_by_name["a.mp4"] = []
    with pytest.raises(actline.InputError, match="shows no person"):
        actline.score("a.mp4", model=trained_model("scorer"), people=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detector": "a/b"}, "requires `people`"),
        ({"max_people": 3}, "requires `people`"),
        ({"people": True, "max_people": 0}, "1 or more"),
        ({"people": "yes"}, "must be True"),
    ],
)
def test_analyze_rejects_invalid_people_options(clean_video, options, message):
    with pytest.raises(actline.UsageError, match=message):
        actline.analyze(clean_video, **options)


def test_analyze_rejects_people_of_longer_video(clean_video):
    video, track = build_blank_video(200), build_track(1, [(0, 0, 9, 9)] * 200)
    person = build_person(video, track, [build_track_segment(video, track)])
    with pytest.raises(actline.InputError, match="has 150 frames"):
        actline.split(clean_video, people=[person])
