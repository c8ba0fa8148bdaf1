"""Whose mark it is: track and box columns, subjects, tiers and reviewed results."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import actline
from actline.pipeline.people import PersonFinder
from actline.pipeline.person_examples import crop_examples, crop_marks
from actline.tasks.tracker.predict import PersonTracker
from actline.tasks.tracker.tracks import Track
from actline.training.class_labels import read_classes
from actline.training.context import TrainingContext
from actline.training.marks.mark import MarkOptions
from actline.training.marks.read import read_marks
from videos import make_shot, write_video

LEFT, RIGHT = (10, 20, 40, 90), (100, 20, 44, 90)
EXPECTED = {1: [(1, 2, "wave"), (2, 4, ""), (4, 5, "jump")], 2: [(3, 5, "wave")]}


@pytest.fixture(autouse=True)
def video(working_directory, monkeypatch):
    """Six seconds of two people, of whom the second is larger and appears after two."""
    tracks = [
        Track(number, start, np.tile(np.float32(box), (60 - start, 1)), np.ones(60 - start, bool))
        for number, start, box in ((1, 0, LEFT), (2, 20, RIGHT))
    ]
    monkeypatch.setattr(PersonTracker, "track", lambda *_: tracks)
    return write_video("a.mp4", make_shot(0, 60), rate=10)


@pytest.fixture
def context():
    with TrainingContext.open("auto", False) as context:
        yield context


def read_people_marks(context, path, text=None, **options):
    """Each person's marks by their number."""
    if text:
        Path(path).write_text(text)
    data = read_marks(Path(path), MarkOptions(people=True, **options))
    recordings = crop_marks(context, PersonFinder(True, None, context.device, False), data)[1]
    return {r.example.person.id: [mark[1:4] for mark in r.marks] for r in recordings}


def build_table(columns, first, second):
    rows = f"1,2,wave,{first}", f"3,5,wave,{second}", f"4,5,jump,{first}"
    return "\n".join([f"path,start,end,label,{columns}", *(f"a.mp4,{row}" for row in rows)])


def build_boris_project(first, second):
    events = [
        [time, subject, code, "", ""]
        for subject, code, *times in (
            (first, "wave", 1, 2),
            (second, "wave", 3, 5),
            (first, "jump", 4, 5),
        )
        for time in times
    ]
    observation = {"type": "MEDIA", "file": {"1": ["a.mp4"]}, "events": events}
    observation["media_info"] = {"length": {"a.mp4": 6}}
    behaviors = {code: {"code": code, "type": "State event"} for code in ("wave", "jump")}
    return json.dumps({"behaviors_conf": behaviors, "observations": {"o": observation}})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", build_table("track", 1, 2)),
        ("m.csv", build_table("Person", "P1", "2.0")),
        ("m.csv", build_table("x,y,width,height", "12,22,38,85", "95,25,50,80")),
        ("m.csv", build_table("xmin,ymin,xmax,ymax", "10,20,50,110", "100,20,144,110")),
        ("m.csv", build_table("x1,y1,x2,y2", ".06,.17,.31,.9", ".62,.17,.9,.9")),
        ("m.boris", build_boris_project("person 1", "2")),
    ],
)
def test_marks_go_to_the_person_whom_they_name(context, name, text):
    assert read_people_marks(context, name, text) == EXPECTED


def test_marks_without_subject_go_to_one_main_person(context):
    text = "path,start,end,label\na.mp4,0,1,wave\na.mp4,1,4,jump\na.mp4,4,5,wave"
    assert read_people_marks(context, "m.csv", text) == {
        1: [(0, 1, "wave"), (1, 4, "jump"), (4, 5, "wave")]
    }


def test_box_that_matches_no_track_is_its_own_crop(context):
    Path("m.csv").write_text("path,label,x,y,w,h\na.mp4,wave,60,5,20,30\na.mp4,jump,99,20,44,90")
    finder = PersonFinder(True, None, context.device, False)
    unmatched, matched = crop_examples(context, finder, read_classes("m.csv").examples)
    x, y, width, height = unmatched.person.context.get_region(0)
    assert x <= 60 and y <= 5 and 80 <= x + width < 95 and 35 <= y + height < 50
    assert (matched.person.id, matched.open().span) == (2, range(20, 60))


def test_table_of_boxes_by_frame_needs_no_detection(context, monkeypatch):
    monkeypatch.delattr(PersonTracker, "track")
    rows = [f"a.mp4,{n},0,{n},5,20,40,{'walk' if n < 30 else 'run'}" for n in range(10, 50)]
    text = "\n".join(["path,frame,track,x,y,width,height,label", *rows])
    assert read_people_marks(context, "m.csv", text) == {1: [(1, 3, "walk"), (3, 5, "run")]}
    with pytest.raises(actline.InputError, match=r"reaches frame 60, but a\.mp4 has 60 frames"):
        read_people_marks(context, "m.csv", text + "\na.mp4,60,0,5,5,20,40,run")


def test_result_directory_supplies_corrected_tracks_and_names(context, monkeypatch):
    timeline = actline.split("a.mp4", people=True)
    actions = (actline.Action("wave", 1),)
    people = [
        replace(
            person,
            id=person.id + 6,
            name=name,
            segments=(
                replace(person.segments[0], actions=actions, known=True, reviewed=name == "Bo"),
            ),
        )
        for person, name in zip(timeline.people, ("Anna", "Bo"), strict=True)
    ]
    (directory := Path("o")).mkdir()
    replace(timeline, people=tuple(people)).save(directory / "timeline.json")
    actline.convert(directory, export="csv,eaf")
    monkeypatch.delattr(PersonTracker, "track")
    assert read_people_marks(context, directory) == {8: [(2, 6, "wave")]}
    for name in ("people.csv", "timeline.eaf"):
        assert read_people_marks(context, directory / name) == {
            7: [(0, 6, "wave")],
            8: [(2, 6, "wave")],
        }
    assert len(read_people_marks(context, directory / "boxes.csv")) == 2
    marks = read_people_marks(context, "o/m.boris", build_boris_project("anna", "Bo"), videos=".")
    assert marks == {7: EXPECTED[1], 8: EXPECTED[2]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.csv", build_table("track", 1, 3), "has no person 3.*numbers them: 1, 2"),
        ("m.boris", build_boris_project("Anna", "Bo"), "cannot tell which person.*'Anna'"),
        ("m.boris", build_boris_project("Anna", "Anna"), "cannot tell which person.*'Anna'"),
        (
            "m.csv",
            build_table("x,y,w,h", "900,2,30,80", "9,2,30,80"),
            "line 2: the box lies outside",
        ),
        ("m.csv", build_table("x,y,w,h", "9,2,30,80", "9,2,,80"), "line 3: the w is missing"),
    ],
)
def test_unclear_subject_is_rejected(context, name, text, message):
    with pytest.raises(actline.InputError, match=message):
        read_people_marks(context, name, text)


@pytest.mark.parametrize("command", ["teach", "train"])
def test_model_fitted_on_crops_reads_crops_wherever_it_is_used(command):
    """The pictures are alike for both labels, so only the crops tell them apart."""
    rows = ["path,label,track"]
    for seed in range(4):
        frames = np.full((60, 120, 160, 3), 100 + 10 * seed, np.uint8)
        frames[:, 20 + 5 * seed : 110, 10:40] = 255, 0, 0
        frames[:, 20 + 5 * seed : 110 : 6, 120:150] = 0, 0, 255
        write_video(f"{seed}.mp4", frames, rate=10)
        rows += [f"{seed}.mp4,red,1", f"{seed}.mp4,blue,2"] * (seed < 3)
    Path("clips.csv").write_text("\n".join(rows))
    fit = actline.teach if command == "teach" else partial(actline.train, "recognizer")
    fit("clips.csv", out="m", people=True)
    people = actline.analyze("3.mp4", model="m", threshold=0).people
    assert [list(person.summary) for person in people] == [["red"], ["blue"]]
    assert actline.recognize("3.mp4", model="m").actions[0].label == "red"  # the main person
