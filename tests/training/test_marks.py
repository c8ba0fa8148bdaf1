import json
import shutil
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

import videos
from actline import InputError
from actline.exporters.elan import to_eaf
from actline.pipeline.segments import build_segment, build_timeline
from actline.results import Action
from actline.training.marks.mark import IGNORED, NONE, MarkOptions
from actline.training.marks.read import read_marks
from actline.video.inputs import open_video
from actline.video.stream import ReadOptions

STEPS = [(1.0, 2.5, "cut"), (62.0, 70.0, "fold")]
EXPECTED = [STEPS[0], (2.5, 62.0, NONE), STEPS[1]]
EAF = """<ANNOTATION_DOCUMENT><HEADER TIME_UNITS="milliseconds">
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/a.wav" MIME_TYPE="audio/x-wav"/>
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/old%20home/a.mp4" MIME_TYPE="video/mp4" TIME_ORIGIN="500"/>
</HEADER><TIME_ORDER>{}</TIME_ORDER>{}</ANNOTATION_DOCUMENT>"""
EPOCH = 1_767_607_200


def write_video(path, seconds=75, rate=2, delay=0, brightness=0):
    """Write a video whose first frame is `delay` seconds after the start of its audio."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frames = [np.full((16, 32, 3), brightness, np.uint8)] * round(seconds * rate)
    stamps = range(round(delay * rate), round(delay * rate) + len(frames))
    return videos.write_video(path, frames, rate=rate, pts=stamps, tone=np.sin if delay else None)


@pytest.fixture(scope="module")
def sample_videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("marks")
    write_video(directory / "plain.mp4")
    write_video(directory / "delayed.mp4", delay=1)
    return directory


@pytest.fixture(autouse=True)
def video(sample_videos, tmp_path):
    shutil.copy(sample_videos / "plain.mp4", tmp_path / "a.mp4")


def read_recordings(name, text, **options):
    Path(name).write_bytes(text.encode())
    return read_marks(Path(name), MarkOptions(**options)).recordings


def get_ranges(marks):
    return [mark[1:4] for mark in marks]


def read_ranges(name, text, **options):
    (recording,) = read_recordings(name, text, **options)
    assert recording.example.media == Path("a.mp4")
    return get_ranges(recording.marks)


def read_ranges_by_video(name, text, **options):
    recordings = read_recordings(name, text, **options)
    return {Path(r.example.name).as_posix(): get_ranges(r.steps) for r in recordings}


def build_eaf(**tiers):
    slots = (
        f'<TIME_SLOT TIME_SLOT_ID="t{index}" TIME_VALUE="{milliseconds}"/>'
        for index, milliseconds in enumerate((500, 2000, 61500, 69500))
    )
    entry = '<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{0}" TIME_SLOT_REF1="t{0}" '
    entry += 'TIME_SLOT_REF2="t{1}"><ANNOTATION_VALUE>{2}</ANNOTATION_VALUE>'
    entry += "</ALIGNABLE_ANNOTATION></ANNOTATION>"
    elements = (
        f'<TIER TIER_ID="{name}">'
        + "".join(entry.format(2 * i, 2 * i + 1, v) for i, v in enumerate(values) if v is not None)
        + "</TIER>"
        for name, values in tiers.items()
    )
    return EAF.format("".join(slots), "".join(elements))


def build_studio_task(kind, values, video="/data/upload/1/0d93a737-a.mp4"):
    results = [{"type": kind, "from_name": "steps", "value": value} for value in values]
    return {"id": 1, "data": {"clip": video}, "annotations": [{"result": results}]}


def build_boris_export(events, source="a.mp4", offset=0, observation="one", variables=""):
    """Build a tabular export from `(behavior, status, time)`, each with an optional subject."""
    header = "Observation id,Observation type,Source,Time offset (s),Media duration (s),FPS,"
    header += f"{variables}Subject,Behavior,Behavioral category,Behavior type,Time,Media file name"
    prefix = f"{observation},Media file(s),player #1:{source},{offset},75.000,2.000,"
    if source is None:
        prefix = f"{observation},Live observation,NA,{offset},NA,NA,"
    prefix += "9," * variables.count(",")
    rows = (
        f"{prefix}{''.join(subject)},{behavior},,{status},{time + offset:.3f},NA"
        for behavior, status, time, *subject in events
    )
    return "\n".join([header, *rows]) + "\n"


def build_boris_project(events, files=("a.mp4",), dates=None, **fields):
    info = {"length": dict.fromkeys(files, 75), "media_creation_time": dates}
    observation = {
        "type": "MEDIA",
        "file": {"1": files},
        "media_info": info,
        "media_creation_date_as_offset": bool(dates),
        "events": [[time, "", behavior, "", ""] for behavior, _, time in events],
    }
    ethogram = {code: {"code": code, "type": "State event"} for code, _, _ in events}
    return json.dumps({"behaviors_conf": ethogram, "observations": {"one": observation | fields}})


def build_events(steps, offset=0):
    return [
        (label, status, time + offset)
        for start, end, label in steps
        for status, time in (("START", start), ("STOP", end))
    ]


def build_via_project(files, options=None):
    """Build a project from `(fname, src, steps)` for each file."""
    return json.dumps(
        {
            "attribute": {"1": {"aname": "step", "options": options or {}}},
            "file": {i: {"fname": name, "src": src} for i, (name, src, _) in enumerate(files)},
            "view": {i: {"fid_list": [i]} for i in range(len(files))},
            "metadata": {
                f"{i}_{start}": {"vid": i, "z": [start, end], "av": {"1": label}}
                for i, (_, _, steps) in enumerate(files)
                for start, end, label in steps
            },
        }
    )


FRAME_REGIONS = [
    {"ranges": [{"start": 11, "end": 25}], "timelinelabels": ["cut"]},
    {"ranges": [{"start": 621, "end": 700}], "timelinelabels": ["fold"]},
]
BOX = {"framesCount": 9, "sequence": [{"frame": 5, "x": 1, "y": 1}], "labels": ["hand"]}
SECOND_REGIONS = [{"start": start, "end": end, "labels": [label]} for start, end, label in STEPS]
STUDIO_FRAMES = json.dumps([build_studio_task("timelinelabels", FRAME_REGIONS)])
STUDIO_MINIMAL = {"id": 1, "annotator": "a@b.org", "video": "/data/upload/1/0d93a737-a.mp4"}
EVENTS = build_events(STEPS)
BORIS_AGGREGATED = (
    "Observation id,Source,Time offset (s),FPS (frame/s),Time,Start,Subject,Behavior,"
    "Behavior type,Start (s),Stop (s)\n"
    "x,player #1:a.mp4,0,2,12:00,9,,cut,STATE,1,2.5\n"
    "x,player #1:a.mp4,0,2,12:00,9,,fold,STATE,62,70"
)
ELAN_MEDIA = '"#file:///C:/x y/a.mp4 -- offset: 500, duration: 00:01:15.000 / 75.000 / 75000"\n\n'

# These count from the first frame.
FRAME_CLOCK_FILES = {
    "table": ("m.csv", "path,start,end,label\na.mp4,1,2.5,cut\na.mp4,62,70,fold", {}),
    "spreadsheet": (
        "m.csv",
        "Mon;;\r\n\r\nLabel;Start (s);End (s);Path\r\nfold;1:02;1:10;a.mp4\r\ncut;1;2,5;a.mp4",
        {},
    ),
    "table-no-path": ("m.csv", "start,end,label\n1,2.5,cut\n62,70,fold", {"videos": "a.mp4"}),
    "table-clip": ("m.csv", "Clip,start,end,label\na.mp4,1,2.5,cut\na.mp4,62,70,fold", {}),
    "table-frames": (
        "m.csv",
        "path,start_frame,end_frame,label\na.mp4,10,25,cut\na.mp4,620,700,fold",
        {"fps": 10},
    ),
    "activitynet": (
        "m.json",
        json.dumps({"v_a": [{"segment": [str(s), e], "label": label} for s, e, label in STEPS]}),
        {},
    ),
}
# These count from the container's start.
PLAYER_CLOCK_FILES = {
    "eaf": ("m.eaf", build_eaf(steps=["cut", "fold"]), {}),
    "eaf-tier-names": ("m.eaf", build_eaf(cut=[""], fold=[None, ""]), {}),
    "eaf-tier": ("m.eaf", build_eaf(speech=["hello"], steps=["cut", "fold"]), {"tier": "Steps"}),
    "elan": ("a.txt", "steps\t\t1000\t2500\t1500\tcut\nsteps\t\t62000\t70000\t8000\tfold\n", {}),
    "elan-file-columns": (
        "m.txt",
        "s\t1\t1000\t2500\tcut\tby hand\ta.eaf\tC:\\x\\a.eaf\n"
        "s\t1\t62000\t70000\tfold\ta.eaf\tC:\\x\\a.eaf\n",
        {},
    ),
    "elan-file-row": ("m.txt", '"#a.eaf"\ns\t1.0\t2.5\tcut [a1]\ns\t62.0\t70.0\tfold [a2]\n', {}),
    "elan-formats": (
        "a.txt",
        "s\t\t00:00:01.000\t1000\t00:00:01:00\t00:00:02.500\t2500\t00:00:02:12\tcut\n"
        "s\t\t00:01:02.000\t62000\t00:01:02:00\t00:01:10.000\t70000\t00:01:10:00\tfold\n",
        {},
    ),
    "elan-offset": ("m.txt", ELAN_MEDIA + "s\t500\t2000\tcut\ns\t61500\t69500\tfold\n", {}),
    "elan-csv": ("a.csv", '"s","",1.0,2.5,1.5,"cut"\n"s","",62.0,70.0,8.0,"fold"\n', {}),
    "elan-spreadsheet": ("a.csv", "s;;1;2,5;1,5;cut\ns;;62;70;8;fold\n", {}),
    "elan-tier-columns": (
        "m.txt",
        "Begin Time - msec\tEnd Time - msec\tspeech\tlabel\tFile\tFile Path\n"
        "1000\t2500\t\tcut\ta.eaf\n3000\t4000\thello\t\ta.eaf\n62000\t70000\thi\tfold\ta.eaf\n",
        {"tier": "label"},
    ),
    "elan-tier-columns-french": (
        "m.csv",
        ELAN_MEDIA + '"Temps de départ - ss.msec","temps de fin - ss.msec","s"\n'
        '0.5,2.0,"cut"\n61.5,69.5,"fold"\n',
        {},
    ),
    "losslesscut": (
        "a.mp4.csv",
        "Start,End,Name\n00:00:01.000,00:00:02.500,cut\n00:01:02.000,00:01:10.000,fold",
        {},
    ),
    "losslesscut-no-header": ("a.csv", "1,2.5,cut\n62,70,fold\n", {}),
    "losslesscut-frames": ("a.tsv", "10\t25\tcut\n620\t700\tfold\n", {"fps": 10}),
    "studio": ("m.json", STUDIO_FRAMES, {"fps": 10}),
    "studio-seconds": ("m.json", json.dumps([build_studio_task("labels", SECOND_REGIONS)]), {}),
    "studio-box": (
        "m.json",
        json.dumps([build_studio_task("timelinelabels", [BOX, *FRAME_REGIONS])]),
        {"fps": 10},
    ),
    "studio-minimal": (
        "m.json",
        json.dumps(
            [
                {"id": 2, "video": "unannotated.mp4"},
                STUDIO_MINIMAL | {"annotation_id": 1, "steps": [{**SECOND_REGIONS[0], "end": 9}]},
                STUDIO_MINIMAL | {"annotation_id": 2, "steps": FRAME_REGIONS, "box": [BOX]},
            ]
        ),
        {"fps": 10},
    ),
    "via": ("m.json", build_via_project([("a.mp4", "", STEPS)]), {}),
    "boris-7": (
        "m.csv",
        "Observation id;x\nTime offset (s);-10,5\nTime;Media file path;Subject;Behavior;Status\n"
        "-9,5;a.mp4;;cut;START\n-8;a.mp4;;cut;STOP\n51,5;a.mp4;;fold;START\n59,5;a.mp4;;fold;STOP",
        {},
    ),
    "boris-offset": ("m.csv", build_boris_export(EVENTS, offset=10), {}),
    "boris-negative-offset": ("m.csv", build_boris_export(EVENTS, offset=-30), {}),
    "boris-date-offset": ("m.csv", build_boris_export(EVENTS, offset=EPOCH), {}),
    "boris-letter-case": ("m.csv", build_boris_export(EVENTS).lower(), {}),
    "boris-variables": ("m.csv", build_boris_export(EVENTS, variables="Time,Start,End,"), {}),
    "boris-variable-replaces-header": (
        "m.csv",
        build_boris_export(EVENTS, variables="Time,").replace("type,Time,", "type,", 1),
        {},
    ),
    "boris-aggregated-variables": ("m.csv", BORIS_AGGREGATED, {}),
    "boris-live": ("m.csv", build_boris_export(EVENTS, source=None), {"videos": "a.mp4"}),
    "boris-subject": (
        "m.csv",
        build_boris_export([*((*e, "ann") for e in EVENTS), ("run", "POINT", 9, "bo")]),
        {"tier": "ann"},
    ),
    "boris-project": (
        "m.boris",
        build_boris_project(build_events(STEPS, -30), **{"time offset": -30}),
        {},
    ),
    "boris-creation-date": (
        "m.boris",
        build_boris_project(build_events(STEPS, EPOCH), dates={"a.mp4": EPOCH}),
        {},
    ),
}
FILES = FRAME_CLOCK_FILES | PLAYER_CLOCK_FILES


@pytest.mark.parametrize("key", FILES)
def test_formats_give_identical_marks(key):
    name, text, options = FILES[key]
    assert read_ranges(name, text, **options) == EXPECTED


@pytest.mark.parametrize("key", FILES)
def test_tool_times_count_from_container_start(sample_videos, key):
    name, text, options = FILES[key]
    shutil.copy(sample_videos / "delayed.mp4", "a.mp4")
    delay = 1 if key in PLAYER_CLOCK_FILES else 0
    expected = [(start - delay, end - delay, label) for start, end, label in EXPECTED]
    assert read_ranges(name, text, **options) == expected


@pytest.mark.parametrize("key", FILES)
def test_mark_after_video_end_is_rejected(key):
    name, text, options = FILES[key]
    write_video("a.mp4", seconds=65)
    location = r"(line|task|tier|event|annotation|metadata) .*"
    with pytest.raises(InputError, match=f"{name}: {location} 62 to 70 s .* ends at 65.00 s"):
        read_ranges(name, text, **options)


def test_end_rounded_up_is_clipped():
    text = "path,start,end,label\na.mp4,1,70,cut\na.mp4,70,75.9,fold"
    assert read_ranges("m.csv", text)[-1] == (70, 75, "fold")


def test_mark_before_first_frame_is_skipped(sample_videos, caplog):
    shutil.copy(sample_videos / "delayed.mp4", "a.mp4")
    assert read_ranges("a.csv", "0,0.4,cut\n0.4,3,fold") == [(0, 2, "fold")]
    assert "line 1: skipping" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.eaf", build_eaf(a=["hello"], b=["cut"]), "--tier all, or one of 'a', 'b'"),
        ("m.json", STUDIO_FRAMES, "--fps"),
        ("m.csv", "start,end,label\n1,2,cut", "--videos"),
        ("m.csv", FILES["boris-subject"][1], "--tier all, or one of 'ann', 'bo'"),
        ("m.csv", build_boris_export(EVENTS, source=None), "only live observations"),
        ("m.csv", build_boris_export(build_events(STEPS, EPOCH)), "creation date.*project"),
        ("m.csv", build_boris_export([("cut", "BEGIN", 1)]), "line 2: .*not 'BEGIN'"),
        ("m.csv", "path,start,end,label\na.mp4,1,5,cut\na.mp4,,9,x", "line 3: the start is"),
        ("m.csv", "path,start,end,label\na.mp4,1,5,cut\na.mp4,5,,x", "line 3: the end is"),
        ("m.csv", "path,start,end,label\na.mp4,1,5,cut\na.mp4,,,x", "line 3: the start is"),
        ("m.csv", "video,start,end,label\na.mp4,1,5,cut\n,5,6,x", "line 3: the video is"),
        ("a.csv", "1,2,cut\n4,3,fold", "line 2: the end must come after the start"),
        ("a.txt", "s\t1\t2\t1\tx\ns\t2\t4\t2\ty\ns\t5\t9\t1\tz\n", "line 3: .* is invalid"),
        ("a.txt", "Begin Time - PAL\tEnd Time - PAL\ts\n0:0:1:0\t0:0:2:0\tx", "begin and end"),
        ("a.txt", "Duration - msec\tEnd - msec\tBegin - msec\ts\n1\t3\t2\tx", "in that order"),
        ("m.json", build_via_project([("a.mp4", "", STEPS)] * 2), "several files named a.mp4"),
    ],
)
def test_ambiguous_or_invalid_file_names_cause(name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_ranges(name, text)


def test_points_are_widened_without_overlap():
    text = "path,time,label\na.mp4,1,tap\na.mp4,1.5,tap\na.mp4,4,tap"
    expected = [(0.75, 1.25, "tap"), (1.25, 1.75, "tap"), (1.75, 3.5, NONE), (3.5, 4.5, "tap")]
    assert read_ranges("m.csv", text) == expected


def test_other_tables_hold_no_marks():
    for name, text in (
        ("m.csv", "path,label\na.mp4,cut"),
        ("m.csv", "path,name,start,end,action\na.mp4,Ann,1,2,cut"),
        ("m.csv", "a,1,2,cut\na,3,4,fold"),
        ("list.txt", "cut/one 3 7"),
        ("list.csv", "1;cut\n2;fold"),
        ("list.json", '[{"id": "1", "template": "cut"}]'),
    ):
        Path(name).write_text(text)
        assert read_marks(Path(name), MarkOptions()) is None


def test_losslesscut_marker_is_point_and_unnamed_segment_is_ignored():
    ranges = read_ranges("a.csv", "Start,End,Name\n1,,tap\n1.5,4,\n")
    assert ranges == [(0.5, 1.5, "tap"), (1.5, 4, IGNORED)]


def test_via_checkbox_gives_each_label():
    project = build_via_project([("a.mp4", "", [(1, 2, "0,1")])], {"0": "cut", "1": "fold"})
    assert read_ranges("m.json", project) == [(1, 2, "cut"), (1, 2, "fold")]


def test_elan_numeric_values_and_quotes_are_labels():
    text = 's\t7\t1000\t2000\t1000\t3\ns\t7\t2000\t3000\t1000\t"open\ns\t7\t3000\t4000\t1000\t9\n'
    assert read_ranges("a.txt", text) == [(1, 2, "3"), (2, 3, '"open'), (3, 4, "9")]


def test_eaf_symbolic_subdivision_divides_parent():
    entry = '<ANNOTATION><REF_ANNOTATION ANNOTATION_REF="a2"><ANNOTATION_VALUE>{}'
    entry += "</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION>"
    tier = f'<TIER TIER_ID="parts">{entry.format("lift")}{entry.format("drop")}</TIER>'
    text = build_eaf(steps=["cut", "fold"]).replace("</TIER>", "</TIER>" + tier)
    assert read_ranges("m.eaf", text, tier="parts") == [(62, 66, "lift"), (66, 70, "drop")]


def test_elan_media_lines_apply_to_following_rows():
    write_video("b.mp4")
    text = f"{ELAN_MEDIA}s\t500\t2000\tcut\n\n"
    text += '"#file:///b.mp4 -- offset: 0"\n"#file:///b.wav -- offset: 7"\ns\t500\t2000\tcut\n'
    expected = {"a.mp4": [(1, 2.5, "cut")], "b.mp4": [(0.5, 2, "cut")]}
    assert read_ranges_by_video("m.txt", text) == expected


SEQUENCE = [(1, 3, "cut"), (3, 6, "fold"), (6, 9, "cut"), (9, 12, "lift"), (12, 15, "cut")]


@pytest.mark.parametrize("index", range(2 * len(SEQUENCE)))
def test_boris_unpaired_event_is_neither_step_nor_background(index, caplog):
    events = build_events(SEQUENCE)
    behavior, status, time = events[index ^ 1]
    del events[index]
    expected = [step for step in SEQUENCE if step != SEQUENCE[index // 2]]
    assert read_ranges("m.csv", build_boris_export(events)) == expected
    assert f"line {index // 2 * 2 + 2} ({behavior!r} {status} at {time} s)." in caplog.text


@pytest.mark.parametrize("index", range(2 * len(SEQUENCE)))
def test_boris_project_with_missing_event_invents_no_range(index, caplog):
    events = build_events(SEQUENCE)
    behavior, _, _ = events.pop(index)
    ranges = read_ranges("m.boris", build_boris_project(events))
    assert {step for step in SEQUENCE if step[2] != behavior} <= set(ranges) < set(SEQUENCE)
    assert len(ranges) == 4 or (behavior == "cut" and index < 8)
    assert "unpaired" in caplog.text


def test_boris_creation_dates_apply_to_each_playlist_file():
    write_video("b.mp4")
    events = [("cut", "START", EPOCH + 70), ("cut", "STOP", EPOCH + 3600 + 75 + 5)]
    dates = {"a.mp4": EPOCH, "b.mp4": EPOCH + 3600}
    project = build_boris_project(events, ("a.mp4", "b.mp4"), dates)
    expected = {"a.mp4": [(70, 75, "cut")], "b.mp4": [(0, 5, "cut")]}
    assert read_ranges_by_video("m.boris", project) == expected


def test_boris_live_observation_is_skipped_beside_media(caplog):
    live = build_boris_export([("run", "POINT", 9)], source=None, observation="field")
    assert read_ranges("m.csv", build_boris_export(EVENTS) + live, videos="a.mp4") == EXPECTED
    assert "skipping live observations, which name no video: 'field'" in caplog.text


def build_two_video_file(tool, first, second):
    """Build a file that marks the first of `STEPS` in video `first`, and the other in `second`."""
    pairs = list(zip((first, second), STEPS, strict=True))
    match tool:
        case "table":
            rows = (f"{video},{start},{end},{label}" for video, (start, end, label) in pairs)
            return "m.csv", "\n".join(["path,start,end,label", *rows])
        case "boris":
            exports = (build_boris_export(build_events([s]), v, observation=v) for v, s in pairs)
            return "m.csv", "".join(exports)
        case "elan":
            blocks = (f'"#file:///{v} -- offset: 0"\ns\t{s}\t{e}\t{x}\n' for v, (s, e, x) in pairs)
            return "m.txt", "".join(blocks)
        case "via":
            return "m.json", build_via_project([("cam.mp4", v, [step]) for v, step in pairs])
    tasks = [
        build_studio_task("labels", [region], f"/data/local-files/?d={video}")
        for video, region in zip((first, second), SECOND_REGIONS, strict=True)
    ]
    return "m.json", json.dumps(tasks)


@pytest.mark.parametrize("tool", ["table", "boris", "elan", "via", "studio"])
def test_videos_match_by_longest_path_suffix(tool):
    names = "E:/study/Rat1/day1/cam.mp4", "E:/study/rat2/day1/cam.mp4"
    file = build_two_video_file(tool, *names)
    write_video("rat1/day1/cam.mp4")
    assert read_ranges_by_video(*file) == {"rat1/day1/cam.mp4": STEPS[:1], names[1]: STEPS[1:]}
    write_video("rat2/day1/cam.mp4", brightness=99)
    expected = {"rat1/day1/cam.mp4": STEPS[:1], "rat2/day1/cam.mp4": STEPS[1:]}
    assert read_ranges_by_video(*file) == expected
    with pytest.raises(InputError, match=r"matches both rat1.*rat2"):
        read_recordings(*build_two_video_file(tool, "E:/day1/cam.mp4", names[1]))
    write_video("flat/cam.mp4")
    with pytest.raises(InputError, match=r"Rat1.* and .*rat2.* both match flat"):
        read_recordings(*file, videos="flat")


def test_identical_copies_are_not_ambiguous():
    for directory in ("backup", "clips"):
        write_video(f"{directory}/my cam.mp4")
    task = build_studio_task("labels", SECOND_REGIONS, "/data/upload/1/0d93a737-my_cam.mp4")
    assert read_ranges_by_video("m.json", json.dumps([task])) == {"backup/my cam.mp4": STEPS}


@given(
    st.lists(
        st.tuples(
            st.integers(0, 60), st.integers(1, 12), st.sampled_from(["train", "", "val", "test"])
        ),
        min_size=2,
        max_size=8,
    )
)
def test_subsets_of_one_video_share_no_time(rows):
    lines = (f"a.mp4,{start},{start + length},cut,{split}" for start, length, split in rows)
    recordings = read_recordings("m.csv", "\n".join(["path,start,end,label,split", *lines]))

    def get_seconds(marks):
        return {second for mark in marks for second in range(int(mark[0]), int(mark[1]))}

    assert len(recordings) == len({split or "train" for _, _, split in rows})
    for recording in recordings:
        subset, ranges = recording.example.subset or "train", get_ranges(recording.marks)
        own = {(s, s + n, "cut") for s, n, split in rows if (split or "train") == subset}
        others = [(s, s + n) for s, n, split in rows if (split or "train") != subset]
        used = get_seconds(ranges) - get_seconds(r for r in ranges if r[2] == IGNORED)
        assert set(get_ranges(recording.steps)) == own
        assert not used & get_seconds(others)


def open_with_timeline(path, boundaries, **options):
    source = open_video(path, ReadOptions(**options))
    segments = [
        replace(
            build_segment(source, start, stop, None, 1),
            actions=(Action(f"step {start}", 1.0),),
            known=True,
            reviewed=True,
        )
        for start, stop in pairwise([0, *boundaries, source.frame_count])
    ]
    return source, build_timeline(source, "shot", segments)


@pytest.mark.parametrize(("name", "delay"), [("b.mp4", 0), ("50%20 é.mp4", 1), ("b.ts", 1)])
def test_exported_eaf_reads_back_to_same_frames(name, delay):
    path = write_video(name, seconds=1, rate=Fraction(30000, 1001), delay=delay)
    source, timeline = open_with_timeline(path, range(1, 30))
    (recording,) = read_recordings("m.eaf", to_eaf(timeline, Path()))
    frames = [source.get_frame_range(mark.start, mark.end) for mark in recording.marks]
    assert frames == [range(index, index + 1) for index in range(30)]


@pytest.mark.parametrize(
    ("has_fingerprint", "change"), [(True, {"brightness": 99}), (False, {"seconds": 76})]
)
def test_reviewed_video_must_be_unchanged(has_fingerprint, change):
    _, timeline = open_with_timeline("a.mp4", [10])
    text = (timeline if has_fingerprint else replace(timeline, fingerprint=None)).to_json()
    Path("a.mp4").touch()
    assert len(read_recordings("timeline.json", text)[0].steps) == 2
    write_video("a.mp4", **change)
    with pytest.raises(InputError, match=r"a\.mp4: has changed since timeline\.json"):
        read_recordings("timeline.json", text)


def test_reviewed_results_keep_their_crops():
    crops = [(0, 0, 16, 16), (16, 0, 16, 16)]
    for index, crop in enumerate(crops):
        open_with_timeline("a.mp4", [10], crop=crop)[1].save(f"results/{index}/timeline.json")
    recordings = read_marks(Path("results"), MarkOptions()).recordings
    assert [recording.example.open().region for recording in recordings] == crops


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        ("elan/time_origin_video.eaf", 2, (0.5, 1.32, "yeah . yeah")),
        ("elan/tab_export_ms.txt", 121, (1.12, 1.75, "0.")),  # 5 repeat on another tier
        ("elan/tab_export_no_participant.txt", 179, (326.71, 327.32, "Parent Utterances")),
        ("boris/tabular_v7.csv", 4, (3.3, 7.75, "s")),
        ("boris/tabular_v8.csv", 6, (5.355, 9.626, "behavior1")),
        ("boris/project_v7.boris", None, (47.805, 73.53, "s")),
        ("label_studio/timelinelabels_webhook.json", 2, (0, 0.4, "Car")),
        ("label_studio/labels_seconds_export.json", 87, (0, 30.426, "no_first_crack")),
        ("via/via3_export.csv", 43, (1.124, 5.315, "main title")),
        ("via/via3_project.json", 2, (286.991, 292.829, "4CV")),
        ("activitynet/thumos_gt_3videos.json", 56, (18.6, 24.8, "HighJump")),
        ("thumos", 24, (72.8, 76.4, "BaseballPitch")),
        ("thumos/Ambiguous_test.txt", 12, (0, 1.4, IGNORED)),
    ],
)
def test_real_exports(data_directory, name, count, expected):
    Path("empty.mp4").touch()
    tier = "all" if name.startswith("boris") or name.endswith("ms.txt") else None
    options = MarkOptions("empty.mp4" if "tab_export" in name else None, tier)
    recordings = read_marks(data_directory / "annotations" / name, options).recordings
    marks = [mark for recording in recordings for mark in recording.marks if mark.label]
    actual = [(round(mark.start, 3), round(mark.end, 3), mark.label) for mark in marks]
    assert expected in actual and len(actual) == (count or len(actual))
