"""The events and stored results of `watch`, for recordings that are read at full speed."""

import gc
import io
import json
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from moves import render_moves, write_marks, write_moves
from streams import (
    COLORS,
    RATE,
    TIMEOUT,
    color_spans as color_spans,
    get_segments,
    get_starts,
    get_statuses,
    make_scene,
    run_ffmpeg,
    wait_until,
    write_stream,
)

import actline
from actline import Timeline
from actline.cli.live_view import format_event
from actline.exporters import live_result
from actline.pipeline.live import history
from actline.pipeline.live.actions import ActionSegmenter, LiveWindow
from actline.pipeline.live.stage import SegmentBuilder
from actline.review_app.document import Document
from actline.tasks.people.classify import PersonClassifier, PersonWindow, plan_person_windows
from actline.tasks.prediction import Prediction
from actline.tasks.recognizer.predict import open_model
from actline.tasks.tracker.detector import PersonDetector
from actline.video.live.recent import Position
from videos import make_shot, remux_video


def watch_frames(frames, **options):
    return list(actline.watch(write_stream("video.mp4", frames), **{"labels": COLORS} | options))


def load_timelines(directory="out"):
    timelines = map(Timeline.load, Path(directory).glob("*/timeline.json"))
    return sorted(timelines, key=lambda timeline: timeline.segments[0].start)


def test_short_shots_end_as_in_analyze(clean_video):
    options = {"labels": "red,blue,a landscape", "threshold": 0}
    content = Path(remux_video(str(clean_video), "a.ts")).read_bytes()
    actual = get_segments(actline.watch(io.BytesIO(content), **options))
    expected = actline.analyze(clean_video, **options).segments
    assert [(s.start_frame, s.end_frame, s.transition) for s in actual] == [
        (s.start_frame, s.end_frame, s.transition) for s in expected
    ]
    assert all(segment.label and segment.thumbnail for segment in actual)
    assert actual[0].to_dict().keys() == expected[0].to_dict().keys()


def test_events_follow_actions_and_cuts_promptly(color_spans):
    first = make_scene(1, (None, 4), ("red", 6), ("blue", 6), (None, 4))
    events = watch_frames(np.concatenate([first, make_scene(2, ("green", 5))]))
    segments = get_segments(events)
    assert [segment.label for segment in segments] == [None, "red", "blue", None, "green"]
    assert [segment.start for segment in segments] == pytest.approx([0, 4, 10, 16, 20], abs=0.6)
    assert (segments[-1].start, segments[-1].transition, segments[-1].end) == (20, "cut", 25)
    starts = [event for event in events if event.event == "start"]
    assert [event.label for event in starts] == ["red", "blue", "green"]
    assert all(0 < e.time - onset <= 2.2 for e, onset in zip(starts, (4, 10, 20), strict=True))
    assert all(event.time - event.segment.end <= 3 for event in events if event.segment)
    assert datetime.fromisoformat(starts[0].wall_time).tzinfo
    line = json.loads(json.dumps(events[-2].to_dict()))
    assert line.items() >= (segments[-1].to_dict() | {"event": "end", "label": "green"}).items()


def test_brief_outlier_does_not_flicker(color_spans):
    parts = [("red", 3.3), ("blue", 0.6), ("red", 2.9), (None, 0.6)] * 3
    events = watch_frames(make_scene(1, *parts))
    assert get_starts(events) == ["red"] and len(get_segments(events)) == 1


def test_label_of_whole_shot_replaces_that_of_its_windows(color_spans, monkeypatch):
    def predict_by_length(images):
        return Prediction(8 * np.eye(3)[0 if len(images) > 3 * RATE else 2], 4)

    monkeypatch.setattr("streams.predict_color", predict_by_length)
    events = watch_frames(make_scene(1, (None, 5)))
    starts = [(e.start, e.label, e.replaces) for e in events if e.event == "start"]
    assert starts == [(0, "blue", None), (0, "red", "blue")]
    assert [segment.label for segment in get_segments(events)] == ["red"]
    assert "red" in (line := format_event(events[2], True)) and "instead of blue" in line


def test_unsure_whole_shot_does_not_withdraw_label(color_spans, monkeypatch):
    def predict_by_length(images):
        return Prediction(8 * np.eye(3)[0], -4 if len(images) > 3 * RATE else 4)

    monkeypatch.setattr("streams.predict_color", predict_by_length)
    assert [s.label for s in get_segments(watch_frames(make_scene(1, (None, 5))))] == ["red"]


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(-6, 6)), min_size=1, max_size=150))
def test_action_segmenter_tiles_time_whatever_the_predictions(windows):
    recognizer = open_model(None, COLORS, None, "cpu", None)
    segmenter, segments = ActionSegmenter(SegmentBuilder(Position(0, 0)), recognizer, 1), []
    for index, (label, presence) in enumerate(windows):
        prediction = Prediction(6 * np.eye(3)[label], presence)
        segments += segmenter.add_window(LiveWindow(Position(index, index), prediction, None))
    segments.append(segmenter.close(Position(len(windows), len(windows))))
    assert [0, *(s.end_frame for s in segments)] == [
        *(s.start_frame for s in segments),
        len(windows),
    ]
    assert all(segment.duration >= 1 for segment in segments)


def test_label_ends_when_windows_stay_just_below_threshold():
    recognizer = open_model(None, COLORS, None, "cpu", None)
    segmenter, segments = ActionSegmenter(SegmentBuilder(Position(0, 0)), recognizer, 1), []
    for index, presence in enumerate([3] * 10 + [-0.21] * 20):
        prediction = Prediction(20 * np.eye(3)[0], presence)
        segments += segmenter.add_window(LiveWindow(Position(index, index), prediction))
    assert [(segment.label, segment.end) for segment in segments] == [("red", 10)]
    assert not segmenter.build_open_segment(Position(30, 30)).known


def test_still_scene_is_classified_once(color_spans):
    events = watch_frames(make_scene(1, ("red", 0.1)).repeat(200, 0))
    assert len(color_spans) == 1 and get_segments(events)[0].duration == 20


def test_single_frame_gives_one_segment(color_spans):
    (segment,) = get_segments(watch_frames(make_scene(1, ("red", 0.1))))
    assert (segment.end_frame, segment.label) == (1, "red")


def test_failed_source_does_not_stop_others(color_spans):
    Path("bad.ts").write_text("text" * 100)
    path, events = write_stream("a.mp4", make_scene(1, ("red", 3))), []
    with pytest.raises(actline.InputError, match=r"bad\.ts"):
        events.extend(actline.watch([path, "bad.ts", path], labels=COLORS, timeout=1, out="out"))
    for name in ("a.mp4", "a.mp4 (2)"):
        assert get_starts([event for event in events if event.source == name]) == ["red"]
    assert get_statuses([event for event in events if event.source == "bad.ts"]) == ["failed"]
    assert len(load_timelines()) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "scene"}, "require `analyze`"),
        ({"timeout": 0}, "`timeout`"),
        ({"export": "mp4"}, "`export`"),
        ({"max_people": 2}, "require `people`"),
        ({"threshold": 2}, "threshold"),
    ],
)
def test_bad_option_is_reported_before_any_source_is_opened(options, message):
    with pytest.raises(actline.UsageError, match=message):
        actline.watch("-", **options)


def test_crop_outside_picture_is_reported(color_spans):
    with pytest.raises(actline.InputError, match="leaves the 80x60 picture"):
        watch_frames(make_scene(1, ("red", 1)), crop=(0, 0, 81, 60))


def test_leaving_loop_saves_result_and_closes_consumers(color_spans):
    closed = []

    class Closer(actline.Consumer):
        def close(self):
            closed.append(True)

    path = write_stream("a.ts", make_scene(1, ("red", 5)))
    for event in actline.watch(
        path, labels=COLORS, out="out", consumers=[Closer()], timeout=TIMEOUT
    ):
        if event.event == "start":
            break
    assert closed == [True] and load_timelines()[0].segments[0].label == "red"


def test_results_roll_over_and_open_in_review(color_spans, monkeypatch):
    monkeypatch.setattr(history, "ROLLOVER_SECONDS", 10)
    scenes = make_scene(1, ("red", 14)), make_scene(2, ("green", 11))
    watch_frames(np.concatenate(scenes), out="out", export="eaf")
    timelines = load_timelines()
    labels = [[segment.label for segment in timeline.segments] for timeline in timelines]
    assert labels == [["red"], ["red", "green"], ["green"]]
    segments = [segment for timeline in timelines for segment in timeline.segments]
    assert [0, *(s.end_frame for s in segments)] == [*(s.start_frame for s in segments), 250]
    for path in Path("out").glob("*/timeline.json"):
        document = Document(path)
        segment = document.get_current_version().timeline.segments[0]
        assert document.get_thumbnail(segment.start, segment.end)
        assert set(document.result.list_formats()) == {"csv", "vtt", "eaf", "html"}
        assert not document.result.has_stale_exports()


def test_correction_of_current_result_is_kept(color_spans, monkeypatch):
    monkeypatch.setattr(live_result, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(live_result, "_MAX_SAVING_FRACTION", np.inf)

    class Reviewer(actline.Consumer):
        def on_event(self, event):
            if event.event == "start" and event.label == "green":
                Document(next(Path("out").glob("*/timeline.json"))).apply_edit(
                    lambda t: replace(
                        t, segments=tuple(replace(s, reviewed=True) for s in t.segments)
                    )
                )

    scenes = make_scene(1, ("red", 4)), make_scene(2, ("green", 4))
    watch_frames(np.concatenate(scenes), out="out", consumers=[Reviewer()])
    corrected, rest = load_timelines()
    assert all(segment.reviewed for segment in corrected.segments)
    assert rest.segments[0].start == corrected.segments[-1].end and rest.segments[-1].end == 8


def test_memory_does_not_grow_with_stream(color_spans, monkeypatch):
    monkeypatch.setattr("actline.video.live.recent._TIMESTAMP_SECONDS", 20)
    monkeypatch.setattr("actline.video.live.reader._QUEUE_SIZE", 2)
    scenes = [make_scene(n, ("red", 0.5), ("blue", 0.5)) for n in range(16)]
    path, sizes = write_stream("a.mp4", np.concatenate(scenes), pts=range(0, 160 * 9, 9)), {}

    class Meter(actline.Consumer):
        def on_event(self, event):
            if event.event == "end" and (phase := event.time // 45) not in sizes:
                gc.collect()
                sizes[phase] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert sum(1 for _ in actline.watch(path, labels=COLORS, consumers=[Meter()])) > 16
    finally:
        tracemalloc.stop()
    assert sizes[3] - sizes[1] < 150_000


def test_taught_steps_are_found_live():
    script = ["right", "down", None, "left", "left"] * 2
    marks = [mark for n in range(2) for mark in write_moves(f"{n}.mp4", script, n)]
    actline.teach(write_marks("marks.csv", marks), out="model")
    frames, expected = render_moves([None, "left", "down", "down", None, None, "right", None], 7)
    events = watch_frames(frames, model="model", labels=None)
    steps = [segment for segment in get_segments(events) if segment.label]
    assert [step.label for step in steps] == [label for *_, label in expected]
    assert [step.start for step in steps] == pytest.approx([m[0] for m in expected], abs=0.6)
    starts = [event for event in events if event.event == "start"]
    assert all(e.time - m[0] < 2.5 for e, m in zip(starts, expected, strict=True))


def test_repetitions_are_counted_live(color_spans, monkeypatch):
    answer = actline.Recognition("", (actline.Action("red", 0.9),), True, 0.9)
    monkeypatch.setattr(actline.Recognizer, "recognize", lambda *_, **__: answer)
    frames, _ = render_moves([None, *["right"] * 7, *[None] * 6, *["down"] * 5, None], 0)
    events = watch_frames(frames, level="repetition", out="out")
    repetitions = [segment for segment in get_segments(events) if segment.repetition]
    assert [each.repetition for each in repetitions] == list(range(1, len(repetitions) + 1))
    (timeline,) = load_timelines()
    assert [each.count for each in timeline.sets] == pytest.approx([7, 5], abs=1)
    assert timeline.count == len(repetitions) and timeline.sets[0].label == "red"
    assert get_starts(events) == ["red", "red"]


@pytest.fixture
def box_detector(monkeypatch):
    """Detect pure red and blue rectangles as people, and label each by that colour."""

    def find_box(image, channel):
        rows, columns = np.nonzero((image[..., channel] > 200) & (image[..., 1] < 40))
        if len(rows) < 10:
            return []
        box = columns.min(), rows.min(), np.ptp(columns), np.ptp(rows)
        return [np.divide(box, image.shape[1::-1] * 2)]

    def detect_people(self, image, *_):
        boxes = np.reshape([*find_box(image, 0), *find_box(image, 2)], (-1, 4))
        return boxes.astype(np.float32), np.ones(len(boxes), np.float32)

    def classify(self, video, tracks, spans):
        for track, span, is_classified in plan_person_windows(
            video, tracks, spans, self.max_people
        ):
            prediction = Prediction(8 * np.eye(3)[0 if track.boxes[-1, 0] < 40 else 2], 4)
            yield PersonWindow(track, span, [(span, prediction)] * is_classified)

    monkeypatch.setattr(PersonDetector, "get_input_size", lambda *_: (80, 60))
    monkeypatch.setattr(PersonDetector, "detect_people", detect_people)
    monkeypatch.setattr(PersonClassifier, "classify", classify)


def make_two_people(seconds=8):
    """A large red person throughout, and a small blue one from 2 s to 5 s."""
    frames = make_shot(1, 1, (80, 60)).repeat(seconds * RATE, 0) // 2 + 60
    frames[:, 10:50, 8:28] = 255, 0, 0
    frames[2 * RATE : 5 * RATE, 20:44, 56:68] = 0, 0, 255
    return frames


def test_each_person_has_own_events_and_stored_boxes(color_spans, box_detector):
    events = watch_frames(make_two_people(), people=True, out="out")
    (first,), (second,) = get_segments(events, 1), get_segments(events, 2)
    assert (first.label, second.label, first.end) == ("red", "blue", 8)
    assert (second.start, second.end) == pytest.approx((2, 5), abs=0.6)
    assert all(e.time - e.start < 3 for e in events if e.person and e.event == "start")
    assert get_segments(events)[-1].end == 8
    (timeline,) = load_timelines()
    assert [person.segments for person in timeline.people] == [(first,), (second,)]
    assert timeline.people[1].get_boxes() == pytest.approx(
        np.tile([56, 20, 12, 24], (second.end_frame - second.start_frame, 1)), abs=3
    )


def test_brief_fall_starts_at_once(color_spans, box_detector, monkeypatch):
    def classify(self, video, tracks, spans):
        is_falling = spans[0][0] <= 4.01 < spans[0][1]
        prediction = Prediction(3 * np.eye(2)[int(is_falling)], 4)
        return (PersonWindow(track, spans[0], [(spans[0], prediction)]) for track in tracks)

    monkeypatch.setattr(PersonClassifier, "classify", classify)
    monkeypatch.setattr("streams.predict_color", lambda _: Prediction(np.zeros(2), -4))
    events = watch_frames(make_two_people(9), people=True, labels="walking,falling")
    assert [s.label for s in get_segments(events, 1)] == ["walking", "falling", "walking"]
    assert next(event.time for event in events if event.label == "falling") < 6.5


def test_crowd_limit_is_reported_and_leaves_smaller_person_unlabelled(color_spans, box_detector):
    events = watch_frames(make_two_people(), people=True, max_people=1, out="out")
    assert get_statuses(events).count("crowded") == 1 and load_timelines()[0].max_people == 1
    assert [[s.label for s in get_segments(events, n)] for n in (1, 2)] == [["red"], [None]]


def test_people_have_repetition_stages(color_spans, box_detector):
    events = watch_frames(make_two_people(6), people=True, level="repetition", out="out")
    assert [[s.repetition for s in get_segments(events, n)] for n in (1, 2)] == [[None], [None]]
    assert [person.count for person in load_timelines()[0].people] == [0, 0]


@pytest.mark.skipif(sys.platform == "win32", reason="It sends POSIX signals.")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_command_keeps_result_when_it_is_stopped(clean_video, signal_name):
    command = sys.executable, "-m", "actline", "watch", "-", "--json", "--out", "out"
    output = "-flush_packets", 1, "-f", "mpegts", "-"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        run_ffmpeg(clean_video, *output, stdout=subprocess.PIPE) as ffmpeg,
        subprocess.Popen(command, stdin=ffmpeg.stdout, **pipes) as process,
    ):
        try:
            lines = [json.loads(process.stdout.readline()) for _ in range(3)]
            wait_until(load_timelines)
            process.send_signal(getattr(signal, signal_name))
            lines += map(json.loads, process.stdout)
            assert "Traceback" not in process.stderr.read()
            process.wait(TIMEOUT)
        finally:
            process.kill()
    (timeline,) = load_timelines()
    assert timeline.segments[0].start == 0 and lines[0]["status"] == "connected"
    if signal_name == "SIGINT":
        ends = [line["end"] for line in lines if line["event"] == "end"]
        assert (process.returncode, lines[-1]["status"]) == (130, "ended")
        assert [segment.end for segment in timeline.segments] == ends
