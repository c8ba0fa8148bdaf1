import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from moves import write_marks, write_moves

import actline
from actline import InputError, Person, Timeline
from actline.review_app import edits
from actline.review_app.people_edits import edit_segments
from actline.review_app.teaching import get_analyze_options, merge_prediction, teach_and_relabel
from actline.review_app.workspace import Workspace
from actline.runtime.model_directory import ModelDirectory
from actline.video.inputs import open_video
from timelines import build_timeline
from videos import read_all_frames, write_video

SCRIPT = ["right", "down", "left", "down", "right", "left"]


def build_reviewed_timeline(boundaries, reviewed="", level="shot", **fields):
    """`boundaries` has "|" for each cut and "." for each other one; `reviewed` has indices."""
    segment_count = len(boundaries) + 1
    result = build_timeline(
        ["a"] * segment_count, range(0, 10 * segment_count + 1, 10), level=level
    )
    segments = (
        replace(segment, transition="cut" if kind == "|" else None, reviewed=str(i) in reviewed)
        for i, (segment, kind) in enumerate(zip(result.segments, f".{boundaries}", strict=True))
    )
    return replace(result, segments=tuple(segments), **fields)


@pytest.mark.parametrize(
    ("target", "other", "expected_level"),
    [
        (("||||", "12"), ("....", "12"), "shot"),
        (("||.||", "2"), ("", ""), "shot"),
        (("|.||", ""), ("|||", "12"), "shot"),
        (("..|..", "0123"), ("", ""), None),
        (("..|..", "2"), ("", ""), None),
        (("|...", "0"), ("", ""), None),
        (("||", ""), ("....", "12"), None),
        (("..|..|", "2"), ("", ""), None),
        (("..|..|..|", "012"), ("|||", "12"), None),
        (("....", "1"), ("|||", "12"), None),
        (("||", "1", "event"), ("", ""), None),
        (("||", "1", "scene"), ("", ""), "scene"),
    ],
)
def test_analyze_options_keep_shots_only_if_shots_were_reviewed(target, other, expected_level):
    target, other = build_reviewed_timeline(*target), build_reviewed_timeline(*other)
    options = get_analyze_options(target, [target, other], has_steps=True)
    assert options.get("level") == expected_level


def test_analyze_options_keep_range_crop_and_level():
    whole = build_reviewed_timeline("...", level="event", crop=(8, 4, 64, 48))
    options = get_analyze_options(replace(whole, segments=whole.segments[1:3]), [], has_steps=False)
    assert options == {"start": 0.4, "end": 1.2, "crop": (8, 4, 64, 48), "level": "event"}


def test_merge_prediction_keeps_labels_that_new_model_never_learned():
    frames = 0, 50, 100, 150, 200
    current = edits.confirm(build_timeline(("wave", "juggling", "cooking", "wave"), frames), 0)
    predicted = build_timeline(("wave", None, "wave", None), (0, 50, 100, 150, 200))
    merged = merge_prediction(current, predicted, {"wave"})
    assert [s.label for s in merged.segments] == ["wave", "juggling", "wave", None]
    assert [s.reviewed for s in merged.segments] == [True, None, None, None]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("steps")
    marks = [
        mark for seed in range(2) for mark in write_moves(directory / f"{seed}.mp4", SCRIPT, seed)
    ]
    return Path(
        actline.teach(write_marks(directory / "marks.csv", marks), out=directory / "m").model
    )


def teach(workspace):
    result = teach_and_relabel(workspace, SimpleNamespace())
    workspace.close()
    return result


def get_labels(path):
    return [segment.label for segment in Timeline.load(path).segments if segment.label]


def test_teaching_adds_to_model_that_made_timeline_and_keeps_crop(model, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    shutil.copytree(model, "m")
    halves = []
    for script in SCRIPT[::-1], SCRIPT:  # The crop excludes a distractor on the left.
        write_moves("half.mp4", script, 7)
        halves.append(read_all_frames(open_video("half.mp4"), (80, 60))[1])
    write_video("new.mp4", np.concatenate(halves, axis=2), rate=10)
    frame = (
        actline.analyze("new.mp4", model="m", out="out", crop=(80, 0, 80, 60))
        .segments[1]
        .start_frame
    )
    assert get_labels("out/new") == SCRIPT
    monkeypatch.chdir("..")
    Path("project").rename("moved")
    for offset in range(2):
        workspace = Workspace(Path("moved/out"))
        workspace.documents[0].apply_edit(
            lambda t, start=frame + offset: edits.move_boundary(t, start, start + 1)
        )
        result = teach(workspace)
        assert (result["relabelled"], result["errors"]) == (1, [])
        assert get_labels("moved/out/new") == SCRIPT
    metadata = ModelDirectory.open(result["model"]).metadata
    assert f"{metadata['validation']['timeline']['frame_accuracy']:.0%}" in result["message"]
    shutil.rmtree("moved/m")
    with pytest.raises(InputError, match="m: made these timelines and is missing"):
        teach(Workspace(Path("moved/out")))


def test_teaching_from_people_relabels_stored_tracks_and_keeps_corrections():
    marks = write_moves("a.mp4", SCRIPT * 2, 0)
    with actline.review("a.mp4", out="out", empty=True, browser=False, wait=False):
        scene = Timeline.load("out/a")
    keyframes = (0, 0, 0, 80, 60), (scene.frames - 1, 0, 0, 80, 60)
    person = Person(4, 0, scene.duration, scene.segments, name="Ann", keyframes=keyframes)
    workspace = Workspace(Path("out"))
    (document,) = workspace.documents
    document.apply_edit(lambda t: replace(t, people=(person,)))
    for _, start, end, label in marks[:9]:
        mark = partial(edits.mark, first=round(start * 10), stop=round(end * 10), label=label)
        document.apply_edit(partial(edit_segments, person_id=4, edit=mark))
    (before,) = Timeline.load("out/a").people
    result = teach(workspace)
    assert (Path(result["model"]).name, result["errors"]) == ("review-people-model", [])
    (after,) = (timeline := Timeline.load("out/a")).people
    assert (after.id, after.name, after.keyframes) == (4, "Ann", keyframes)
    assert [s for s in after.segments if s.reviewed] == [s for s in before.segments if s.reviewed]
    assert [s.label for s in after.segments if s.label and not s.reviewed][-3:] == SCRIPT[-3:]
    assert timeline.segments == scene.segments


def test_teaching_from_one_video_includes_other_results_but_no_replaced_video():
    marks = {name: write_moves(f"{name}.mp4", SCRIPT, seed) for seed, name in enumerate("abcd")}
    for name in marks:
        with actline.review(f"{name}.mp4", out="out", empty=True, browser=False, wait=False):
            pass
    workspace = Workspace(Path("out"))
    for document, name in zip(workspace.documents, marks, strict=True):
        for _, start, end, label in marks[name] if name != "c" else ():
            mark = round(start * 10), round(end * 10), label + " (replaced)" * (name == "d")
            document.apply_edit(lambda t, mark=mark: edits.mark(t, *mark))
    workspace.close()
    shutil.copy("a.mp4", "d.mp4")
    with actline.review("c.mp4", out="out", browser=False, wait=False) as server:
        result = teach_and_relabel(server._workspace, SimpleNamespace())
    assert ModelDirectory.open("out/review-model").get_labels() == ("down", "left", "right")
    assert get_labels("out/c") == SCRIPT and result["relabelled"] == 1
    assert len(result["errors"]) == 1 and "d.mp4: has changed" in result["errors"][0]
