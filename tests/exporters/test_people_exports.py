"""People in the tables, the ELAN file and the index."""

import csv
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pyarrow.parquet

import actline
from actline.exporters.people import get_person_timeline
from actline.exporters.result_directory import ResultWriter
from actline.tasks.repetitions.numbering import renumber_repetitions
from actline.video.stream import ReadOptions
from timelines import build_person, build_timeline, save_timeline

NAME = '=Zoë, "<b>"'
PEOPLE = build_person(1), build_person(2, (None, "-wave, é"), (50, 52, 70), y=-5, name=NAME)


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_boxes_csv_has_row_for_each_person_and_frame():
    save_timeline(build_timeline(people=PEOPLE))
    header, *rows = read_rows("out/match/boxes.csv")
    assert header == ["frame", "track", "x", "y", "width", "height", "label"]
    expected = sorted([(n, 1) for n in range(20, 100)] + [(n, 2) for n in range(50, 70)])
    assert [(int(row[0]), int(row[1])) for row in rows] == expected
    assert [row[2:] for row in rows if row[0] in ("51", "60")] == [
        ["51.0", "10.0", "20.0", "40.0", "walk"],
        ["51.0", "-5.0", "20.0", "40.0", ""],
        ["60.0", "10.0", "20.0", "40.0", "fall"],
        ["60.0", "-5.0", "20.0", "40.0", "'-wave, é"],
    ]


def test_boxes_csv_omits_frames_without_box():
    keyframes = (20, 0, 0, 9, 9), (21, 0, 0, 0, 0), (99, 5, 5, 9, 9)
    save_timeline(build_timeline(people=(build_person(1, keyframes=keyframes),)))
    assert [row[0] for row in read_rows("out/match/boxes.csv")[1:]] == ["20", "99"]


def test_people_tables_list_segments_and_totals():
    save_timeline(build_timeline(people=PEOPLE))
    assert [row[:9] for row in read_rows("out/match/people.csv")] == [
        "track name segment start end start_frame end_frame label probability".split(),
        ["1", "", "1", "0.8", "2.4", "20", "60", "walk", "0.75"],
        ["1", "", "2", "2.4", "4.0", "60", "100", "fall", "0.75"],
        ["2", f"'{NAME}", "1", "2.0", "2.08", "50", "52", "", ""],
        ["2", f"'{NAME}", "2", "2.08", "2.8", "52", "70", "'-wave, é", "0.75"],
    ]
    header, first, *_ = read_rows("out/match/people-labels.csv")
    assert header == ["track", "name", "label", "count", "total", "mean", "spread"]
    assert first[2:5] in (["walk", "1", "1.6"], ["fall", "1", "1.6"])


def test_tables_have_header_when_nobody_is_found():
    save_timeline(build_timeline(people=()), "csv,html")
    save_timeline(build_timeline(path="/videos/other.mp4"), "csv")
    for name in ("boxes", "people", "people-labels"):
        assert len(read_rows(f"out/match/{name}.csv")) == 1
        assert not Path(f"out/other/{name}.csv").exists()


def test_repetitions_of_each_person_are_exported():
    timeline = build_timeline(level="repetition", model=None)
    segments = tuple(replace(s, repetition=1, actions=None, known=None) for s in PEOPLE[0].segments)
    view = renumber_repetitions(
        get_person_timeline(timeline, replace(PEOPLE[0], segments=segments))
    )
    person = replace(PEOPLE[0], segments=view.segments, sets=view.sets, count=view.count)
    save_timeline(replace(timeline, people=(person,)))
    header, row = read_rows("out/match/people-sets.csv")
    assert dict(zip(header, row, strict=True)).items() >= {("track", "1"), ("count", "2")}
    header, *rows = read_rows("out/match/people.csv")
    assert [row[header.index("repetition")] for row in rows] == ["1", "2"]


def test_convert_writes_tables_and_elan_tiers():
    people = *PEOPLE, build_person(3, (None,), (0, 9), name=NAME)
    build_timeline(people=people).save("final.json")
    names = {path.name for path in actline.convert("final.json", export="eaf")}
    assert names >= {"final-boxes.csv", "final-people.csv", "final-people-labels.csv"}
    tiers = [
        (
            tier.get("TIER_ID"),
            tier.get("PARTICIPANT"),
            [v.text for v in tier.iter("ANNOTATION_VALUE")],
        )
        for tier in ElementTree.parse("final.eaf").iter("TIER")
    ]
    assert tiers == [
        ("actline", None, ["run", "jump"]),
        ("Person 1", "Person 1", ["walk", "fall"]),
        (f"Person 2 ({NAME})", NAME, ["-wave, é"]),
        (f"Person 3 ({NAME})", NAME, []),
    ]


def test_batch_summary_and_index_list_people():
    writer = ResultWriter("out", ["parquet"], False, ReadOptions(), None, True)
    writer.save(build_timeline(people=PEOPLE))
    writer.save(build_timeline(source="other.mp4", path="/videos/other.mp4"))
    writer.finish([])
    table = pyarrow.parquet.read_table("out/summary.parquet").to_pydict()
    assert table["track"] == [None] * 3 + [1, 1, 2, 2] + [None] * 3
    assert (table["name"][6], table["action"][6]) == (NAME, "-wave, é")
    index = Path("out/index.html").read_text(encoding="utf-8")
    assert index.count("2 people") == 1 and "&lt;b&gt;" in index and "<b>" not in index
