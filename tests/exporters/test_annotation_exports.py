"""The CSV, WebVTT and ELAN exports, and the captions that they share with the editors' formats."""

import csv
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import av
import pytest

import actline
from actline import Action, RepetitionSet
from actline.exporters.edit_list import EditList
from actline.exporters.elan import to_eaf
from actline.exporters.text import (
    build_captions,
    build_set_rows,
    format_csv,
    format_prediction,
    to_csv,
    to_vtt,
)
from timelines import build_timeline
from videos import make_three_shots, write_video


def parse_eaf(text):
    """Return the start and end in milliseconds and the value of each annotation, by tier."""
    root = ElementTree.fromstring(text)
    times = {s.get("TIME_SLOT_ID"): int(s.get("TIME_VALUE")) for s in root.iter("TIME_SLOT")}
    ids = [annotation.get("ANNOTATION_ID") for annotation in root.iter("ALIGNABLE_ANNOTATION")]
    assert len(set(ids)) == len(ids)
    return {
        tier.get("TIER_ID"): [
            (times[a.get("TIME_SLOT_REF1")], times[a.get("TIME_SLOT_REF2")], a[0].text)
            for a in tier.iter("ALIGNABLE_ANNOTATION")
        ]
        for tier in root.iter("TIER")
    }


@pytest.mark.parametrize(
    ("name", "audio_start", "video_start"),
    [("b.mp4", 0, 2), ("b.mkv", 0, 2), ("b.ts", 600, 602), ("b.ts", 602, 600)],
)
def test_vtt_and_eaf_count_from_earliest_track(name, audio_start, video_start):
    write_video("a.ts", make_three_shots(), tone=lambda times: 0.5, options={"bf": "0"})
    with av.open("a.ts") as source, av.open(name, "w") as target:
        streams = {s: target.add_stream_from_template(s) for s in source.streams}
        for packet in filter(lambda packet: packet.size, source.demux()):
            start = video_start if packet.stream.type == "video" else audio_start
            shift = round(Fraction(start) / packet.time_base) - packet.stream.start_time
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
            packet.stream = streams[packet.stream]
            target.mux(packet)
    result, delay = actline.split(name), max(video_start - audio_start, 0)
    assert result.segments[0].start == 0
    # Format 1 has no `media`, and only an MPEG stream's delay is then unknown.
    for stored in [result] + [replace(result, media=None)] * (name != "b.ts" or not delay):
        assert f"1\n00:00:0{delay}.000 --> 00:00:0{delay + 2}.000\nShot 1" in to_vtt(stored)
        first = parse_eaf(to_eaf(stored, Path()))["actline"][0]
        assert first == (1000 * delay, 1000 * delay + 2000, "Shot 1")


@pytest.mark.parametrize(
    ("name", "directory", "relative_url", "mime_type"),
    [
        ("é 50% #1.MP4", "out/a", "../../é 50% #1.MP4", "video/mp4"),
        ("videos/a.mov", ".", "./videos/a.mov", "video/quicktime"),
        ("a.mkv", "out", "../a.mkv", "video/*"),
    ],
)
def test_eaf_links_media_as_elan_does(name, directory, relative_url, mime_type):
    path = Path(name).resolve()
    root = ElementTree.fromstring(to_eaf(build_timeline(path=str(path)), Path(directory)))
    assert root.find("HEADER/MEDIA_DESCRIPTOR").attrib == {
        "MEDIA_URL": f"file:///{path.as_posix().lstrip('/')}",
        "RELATIVE_MEDIA_URL": relative_url,
        "MIME_TYPE": mime_type,
    }


def test_build_captions_omits_tag_of_reviewed_label():
    result = build_timeline(("run", "dragon", None))
    segments = [
        replace(segment, tags=("robot", "sky"), reviewed=segment.start > 0)
        for segment in result.segments
    ]
    assert build_captions(replace(result, segments=segments)) == ["run: robot", "dragon", "robot"]


def test_guess_is_shown_only_as_unsure():
    result = build_timeline(("run", None, None))
    segments = [
        replace(segment, label_probability=probability, reviewed=probability == 0.2)
        for segment, probability in zip(result.segments, (0.72, 0.12, 0.2), strict=True)
    ]
    result = replace(result, segments=segments)
    assert [*map(format_prediction, segments)] == ["run (72%)", "wild guess? (12%, unsure)", ""]
    assert [row[-4:] for row in csv.reader(to_csv(result).splitlines())] == [
        ["Action", "Probability", "Unsure Guess", "Guess Probability"],
        ["run", "0.72", "", ""],
        ["", "", "wild guess", "0.12"],
        ["", "", "", ""],
    ]
    assert "wild guess" not in to_vtt(result) + to_eaf(result, Path())
    assert replace(segments[1], label_probability=0.09).guess is None


@pytest.fixture
def workout():
    """A named set of two repetitions, a rest, and an unnamed set of one."""
    result = build_timeline([None] * 4, (0, 50, 105, 200, 220), level="repetition", count=3)
    numbers = (1, 1), (2, 1), (None, None), (3, 2)
    segments = tuple(
        replace(segment, actions=None, known=None, repetition=repetition, set=set_number)
        for segment, (repetition, set_number) in zip(result.segments, numbers, strict=True)
    )
    sets = (
        RepetitionSet(0, 4.2, 2, (Action("crunch", 0.9),), known=True),
        RepetitionSet(8, 8.8, 1, (Action("wild guess", 0.1),), known=False, label_probability=0.05),
    )
    return replace(result, segments=segments, sets=sets)


def test_csv_exports_show_sets(workout):
    assert format_csv(build_set_rows(workout)).splitlines() == [
        "set,start,end,label,count,total,mean,spread,unsure_guess,guess_probability",
        "1,0,4.2,crunch,2,4.2,2.1,0.1,,",
        "2,8,8.8,,1,0.8,0.8,0.0,wild guess,0.05",
    ]
    assert [row[-3:] for row in csv.reader(to_csv(workout).splitlines())] == [
        ["Repetition", "Set", "Set Action"],
        ["1", "1", "crunch"],
        ["2", "1", "crunch"],
        ["", "", ""],
        ["3", "2", ""],
    ]


def test_vtt_eaf_and_clip_names_show_sets(workout):
    captions = [
        "crunch: Repetition 1 (1 of 2 in set 1)",
        "crunch: Repetition 2 (2 of 2 in set 1)",
        "Pause",
        "Repetition 3 (1 of 1 in set 2)",
    ]
    first_set, second_set = "crunch, 2 times, 2.1 s each", "Set 2, once, 0.80 s"
    assert to_vtt(workout).splitlines()[4::4] == captions
    tiers = parse_eaf(to_eaf(workout, Path()))
    assert [text for *_, text in tiers["actline"]] == captions
    assert tiers["sets"] == [(0, 4200, first_set), (8000, 8800, second_set)]
    clips = EditList.from_timeline(workout).clips
    assert [clip.title for clip in clips] == captions
    assert [clip.note for clip in clips] == [first_set, first_set, "", second_set]
