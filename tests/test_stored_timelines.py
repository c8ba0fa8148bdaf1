"""Loading, validating and saving `timeline.json`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from actline import Action, InputError, RepetitionSet, Timeline
from actline.exporters.formats import TIMELINE_FORMATS, render_exports
from actline.results import MediaInfo, Person
from timelines import build_timeline

STORED_TIMELINES = sorted((Path(__file__).parent / "stored").glob("timeline-*.json"))


def build_document():
    """Return the JSON of a timeline that has every kind of nested object."""
    result = build_timeline(
        source="undecodable \udce9.mp4",
        media=MediaInfo(160, 120, audio_tracks=(2,)),
        sets=(RepetitionSet(0, 2, 1, (Action("run", 0.5),), known=True),),
        people=(Person(7, 0, 6, build_timeline().segments),),
        crop=(0, 0, 80, 60),
    )
    return json.loads(result.to_json())


def get_item(document, path):
    for key in filter(None, path.split(".")):
        document = document[int(key) if key.isdecimal() else key]
    return document


def load_document(document):
    Path("t.json").write_text(json.dumps(document))
    return Timeline.load("t.json")


@pytest.mark.parametrize("file", STORED_TIMELINES, ids=lambda file: file.stem)
def test_released_timeline_loads_completely_and_exports(file):
    stored, loaded = json.loads(file.read_text()), Timeline.load(file)
    saved = json.loads(loaded.to_json())
    assert {key: saved[key] for key in stored} == stored | {"format_version": 2}
    assert not any(result.extra for result in (loaded, *loaded.segments))
    formats = set(TIMELINE_FORMATS) - {"html"}
    files = dict(render_exports(loaded, formats, Path()))
    assert all(files[f"timeline.{name}"] for name in formats)


def test_load_builds_people():
    assert load_document(build_document()).people == (Person(7, 0, 6, build_timeline().segments),)


@given(
    st.sampled_from(["note", "extra", "thumbnail"]),
    st.recursive(
        st.none() | st.integers() | st.text(),
        lambda values: (
            st.lists(values, max_size=2) | st.dictionaries(st.text(), values, max_size=2)
        ),
        max_leaves=4,
    ),
)
def test_unknown_keys_survive_load_edit_and_save(key, value):
    document = build_document()
    paths = "segments.0 segments.0.actions.0 media sets.0 people.0 people.0.segments.1".split()
    for path in ["", *paths]:
        get_item(document, path)[key] = value
    loaded = load_document(document)
    segments = (replace(loaded.segments[0], reviewed=True), *loaded.segments[1:])
    replace(loaded, segments=segments).save("t.json", overwrite=True)
    document["segments"][0]["reviewed"] = True
    assert json.loads(Path("t.json").read_text()) == document


@pytest.mark.parametrize(
    ("path", "key", "value", "message"),
    [
        ("", "frame_rate", "25/0", "frame_rate: Expected a positive fraction"),
        ("", "width", 0, "width: Expected `int` >= 1"),
        ("", "segments", [], "has no segments"),
        ("", "segments", [3], "segment 1: Expected `object`, got `int`"),
        ("", "segments", [{}], "segment 1: Object missing required field `start`"),
        ("segments.2", "end_frame", "end", "segment 3, end_frame: Expected `int`, got `str`"),
        ("segments.2", "end_frame", 100, "segment 3 runs from frame 100 (4.0 s) to frame 100"),
        ("segments.1", "start", 1, "segment 2 starts at 1.0 s (frame 50), before segment 1 ends"),
        ("segments.1", "confidence", float("nan"), "segment 2, confidence: Expected `float`"),
        ("segments.1", "tags", "sky", "segment 2, tags: Expected `array | null`, got `str`"),
        ("segments.0.actions.0", "label", 7, "segment 1, action 1, label: Expected `str`"),
        ("media", "rotation", 45, "media, rotation: Invalid enum value 45"),
    ],
)
def test_load_names_file_location_and_cause(path, key, value, message):
    document = build_document()
    get_item(document, path)[key] = value
    with pytest.raises(InputError, match=re.escape(f"t.json: {message}")):
        load_document(document)
