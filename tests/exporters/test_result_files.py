import csv
import errno
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from actline import InputError, Timeline
from actline.exporters.text import to_csv, to_vtt
from oracle import ROOT
from timelines import build_timeline, save_timeline


@given(st.text(min_size=1))
def test_any_label_round_trips_through_json_csv_and_vtt(label):
    original = build_timeline((label, None, "jump"))
    original.save("t.json", overwrite=True)
    assert Timeline.load("t.json") == original
    rows = list(csv.DictReader(io.StringIO(to_csv(original).lstrip("\ufeff"))))
    assert len(rows) == 3
    assert not rows[0]["Action"].lstrip().startswith(("=", "+", "-", "@"))
    assert to_vtt(original).count("-->") == 3


def test_csv_and_vtt_escape_labels():
    original = build_timeline(("=1+1", None, "<b>jump</b>"))
    assert to_csv(original).splitlines()[1:3] == [
        "1,1,00:00:00.000,0.000,50,00:00:02.000,2.000,50,00:00:02.000,2.000,,1.0,'=1+1,0.75",
        "2,51,00:00:02.000,2.000,100,00:00:04.000,4.000,50,00:00:02.000,2.000,cut,1.0,,",
    ]
    assert to_vtt(original).endswith(
        "2\n00:00:02.000 --> 00:00:04.000\nShot 2\n\n"
        "3\n00:00:04.000 --> 00:00:06.000\n&lt;b&gt;jump&lt;/b&gt;\n"
    )


def test_notebook_html_has_strip_and_thumbnails():
    html = build_timeline(("<b>run", None, "jump"))._repr_html_()
    assert html.count("<rect") == html.count("data:image/jpeg") == 3
    assert "&lt;b&gt;run" in html and "<b>run" not in html and "wild guess" not in html
    assert "<rect" in Timeline.load(ROOT / "tests/stored/timeline-1.json")._repr_html_()


def test_csv_has_byte_order_mark_unless_ascii():
    assert to_csv(build_timeline(("café", None, "jump"))).startswith("\ufeffScene")
    assert to_csv(build_timeline()).startswith("Scene")


def test_concurrent_saves_of_one_result_all_succeed():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save_timeline, [build_timeline()] * 40))
    assert all(Timeline.load(directory) == build_timeline() for directory in Path("out").iterdir())


def test_save_keeps_result_that_another_run_is_replacing(monkeypatch):
    save_timeline(build_timeline())
    is_dir = Path.is_dir  # The directory is absent while another run replaces it.
    monkeypatch.setattr(Path, "is_dir", lambda path: path != Path("out/match") and is_dir(path))
    save_timeline(build_timeline())
    assert sorted(directory.name for directory in Path("out").iterdir()) == ["match", "match-2"]


def test_save_retries_name_that_another_run_uses_briefly(monkeypatch):
    rename, errors = Path.rename, [OSError(errno.ENOTEMPTY, "Directory not empty")]

    def fail_once(source, target):
        if errors:
            raise errors.pop()
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_once)
    save_timeline(build_timeline())
    assert Timeline.load("out/match") == build_timeline() and not errors


def test_load_reads_format_1():
    stored = Timeline.load(ROOT / "tests/stored/timeline-1.json")
    assert stored == build_timeline(
        timecode="01:00:00:00", reel="A001", error="match.mp4: is truncated"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 99}', "newer"),
        ("[1]", "not an actline"),
        ('{"format_version": 1', "not an actline"),
    ],
)
def test_load_rejects_other_json(text, cause):
    Path("t.json").write_text(text)
    with pytest.raises(InputError, match=f"t.json.*{cause}"):
        Timeline.load("t.json")


def test_save_replaces_only_unmodified_result_of_same_input():
    def save_and_list(result, export="csv"):
        save_timeline(result, export)
        return sorted(path.name for path in Path("out").iterdir())

    save_and_list(build_timeline())
    assert save_and_list(build_timeline(("a", "b", "c"))) == ["match"]
    assert Timeline.load("out/match").segments[0].label == "a"
    assert save_and_list(build_timeline(path="/elsewhere/match.mp4")) == ["match", "match-2"]
    assert save_and_list(build_timeline(), export="vtt")[-1] == "match-3"
    Path("out/match/timeline.csv").write_text("my corrections")
    assert save_and_list(build_timeline())[-1] == "match-4"
    assert Path("out/match/timeline.csv").read_text() == "my corrections"


def test_failed_save_keeps_previous_result(monkeypatch):
    save_timeline(build_timeline())

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(InputError, match="No space"):
        save_timeline(build_timeline(("a", "b", "c")))
    assert [path.name for path in Path("out").iterdir()] == ["match"]
    assert Timeline.load("out/match") == build_timeline()
