import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

from actline import InputError
from actline.tasks.splitter.annotations import infer_event_timing, read_boundaries
from actline.training.pickles import load_plain_data
from actline.training.splits import assign_folds, sample_held_out_groups
from videos import write_video


def write_file(name, content=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    "text",
    [
        "path,time,group\nv/a.mp4,1.5,x\nv/a.mp4,62.25,x\nb.mp4,,y\n",
        "\ufeffMy cuts;;\r\n;;\r\nGroup;Time (s);PATH\r\n"
        "X;1,5;v\\a.mp4\r\n;;\r\nx;62,25;./v/a.mp4\r\ny;;b.mp4\r\n",
        "path\ttime\tgroup\tnote\nv/a.mp4\t1:02.25\tx\tlate\nb.mp4\t\ty\nv/a.mp4\t00:00:01.500\t\n",
        '"path", "time", "group"\n"v/a.mp4", "1,5", x \nv/a.mp4, 62.25, x\nb.mp4,,y',
    ],
)
def test_read_boundaries_parses_csv_dialects(text):
    items = read_boundaries(write_file("set/cuts.csv", text)).items
    assert [(item.media, item.group, item.raters) for item in items] == [
        (Path("set/b.mp4"), "y", [[]]),
        (Path("set/v/a.mp4"), "x", [[(1.5, 1.5), (62.25, 62.25)]]),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,when\na.mp4,1", "header row with the columns path, time"),
        ("path,time\n", "no rows"),
        ("path,time\na.mp4,1\na.mp4,soon", "line 3: the time 'soon'"),
        ("path,time\na.mp4,-1", "line 2"),
        ("path,time\na.mp4,nan", "line 2"),
        ("path,time\na.mp4,1,5", "more cells"),
        ("path;time\na.mp4;1,250", "thousands"),
        ("path,time\n,1", "path is missing"),
        ("path,time,time\na.mp4,1,2", "two columns"),
        ("path,time,group\na.mp4,1,x\na.mp4,2,y", "already has the group"),
    ],
)
def test_read_boundaries_reports_invalid_csv(text, cause):
    with pytest.raises(InputError, match=f"cuts.csv.*{cause}"):
        read_boundaries(write_file("cuts.csv", text))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_load_plain_data_converts_numpy_values(protocol):
    content = {"a": np.float64(1.5), "b": np.arange(6).reshape(2, 3).T, "c": [np.int32(2), "d"]}
    path = Path(write_file("a.pkl", pickle.dumps(content, protocol)))
    assert load_plain_data(path) == {"a": 1.5, "b": [[0, 3], [1, 4], [2, 5]], "c": [2, "d"]}


def test_read_boundaries_rejects_executable_pickle():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    for content in (Payload(), np.array([Payload()])):
        with pytest.raises(InputError, match="not a pickle of plain data"):
            read_boundaries(write_file("a.pkl", pickle.dumps({"a": content})))
    assert not Path("executed").exists()


def test_read_boundaries_parses_kinetics_gebd():
    entry = {
        "f1_consis": [0.4, 0.9],
        "f1_consis_avg": 0.65,
        "substages_timestamps": [[1.0], [2.0, 3.0]],
    }
    write_file("gebd/val/run/abc_000010_000020.mp4")
    data = read_boundaries(
        write_file(
            "gebd/k400.pkl",
            pickle.dumps({"abc": entry, "inconsistent": entry | {"f1_consis_avg": 0.2}}),
        )
    )
    (item,) = data.items
    assert (data.level, item.media.name, item.trusted_rater) == (
        "event",
        "abc_000010_000020.mp4",
        1,
    )


def test_read_boundaries_parses_tapos():
    instances = {
        "s00001_10_500_14_0": {"subset": "val", "substages_timestamps": [10.5, 12.0, 14.0]},
        "s00002_20_0_22_0": {"subset": "val", "substages_timestamps": [20.0, 22.0]},
    }
    write_file("videos/abc.mp4")
    (item,) = read_boundaries(write_file("tapos.json", json.dumps({"abc": instances}))).items
    assert (item.media.name, item.span, item.raters) == ("abc.mp4", (10.5, 14.0), [[(1.5, 1.5)]])


def test_read_boundaries_parses_clipshots():
    write_file("videos/test/a.mp4")
    labels = {"a.mp4": {"transitions": [[3, 4], [10, 20]], "frame_num": 50.0}}
    (item,) = read_boundaries(write_file("annotations/test.json", json.dumps(labels))).items
    assert (item.media.name, item.raters) == ("a.mp4", [[(4, 4), (11, 20)]])


def test_read_boundaries_parses_soccernet():
    changes = [
        {"gameTime": "2 - 00:04", "position": "4200", "change_type": change_type}
        for change_type in ("logo", "other")
    ]
    write_file("league/game/2_224p.mkv")
    write_file("league/game/Labels-cameras.json", json.dumps({"annotations": changes}))
    (item,) = read_boundaries("league").items
    assert (item.media.name, item.raters) == ("2_224p.mkv", [[(4.2, 4.2)]])


def test_read_boundaries_parses_real_benchmark_files(data_directory):
    def summarize(path):
        dataset = read_boundaries(data_directory / path)
        return dataset.level, len(dataset.items), sum(len(item.raters[0]) for item in dataset.items)

    assert summarize("shots") == ("shot", 5, 66)
    assert summarize("scenes")[:2] == ("scene", 23)
    assert summarize("formats/gebd")[:2] == ("event", 1755)
    assert summarize("formats/clipshots/test.json")[:2] == ("shot", 500)
    movies = read_boundaries(data_directory / "formats/movienet").items
    assert [len(movie.shots) for movie in movies] == [793, 837]
    assert {movie.subset for movie in movies} == {"train", "val"}
    trial = read_boundaries(data_directory / "jigsaws/Suturing").items[0]
    assert (trial.group, trial.raters[0][1][0]) == ("B", pytest.approx(219 / 30))


GROUPS = st.lists(st.sampled_from("abcdefgh"), max_size=40).filter(lambda g: len(set(g)) >= 3)


@given(GROUPS, st.floats(0.01, 1), st.integers(0, 9))
def test_hold_out_returns_proper_nonempty_subset(groups, fraction, seed):
    assert set() < sample_held_out_groups(groups, fraction, seed) < set(groups)


@given(GROUPS, st.integers(0, 9))
def test_assign_folds_keeps_groups_together(groups, seed):
    folds = assign_folds(groups, [None] * len(groups), 3, seed)
    assert len(set(folds)) == 3
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))


def test_read_boundaries_converts_marks_to_inner_boundaries():
    rows = "a.mp4,1,2,x,test\na.mp4,2.1,3,y,test\na.mp4,5,6,x,test\nb.mp4,0,4,x,train"
    Path("marks.csv").write_text(f"path,start,end,label,split\n{rows}")
    for name in ("a.mp4", "b.mp4"):
        write_video(name, np.zeros((60, 16, 16, 3), np.uint8), rate=10)
    data = read_boundaries("marks.csv")
    first, second = data.items
    assert (data.level, first.span, first.subset, second.raters) == ("event", (1, 6), "test", [[]])
    assert [time for time, _ in first.raters[0]] == pytest.approx([1.1, 2, 4])


@pytest.mark.parametrize(
    ("gap", "expected"),
    [
        (2, {}),
        (0.8, {"tolerance": 0.2, "rate": 10}),
        (0.32, {"tolerance": 0.08, "rate": 30}),
        (0.01, {"tolerance": 0.07, "rate": 30}),
    ],
)
def test_infer_event_timing_resolves_short_events(gap, expected):
    Path("a.csv").write_text("path,time\n" + "".join(f"a.mp4,{n * gap}\n" for n in range(12)))
    assert infer_event_timing(read_boundaries("a.csv")) == expected
