import base64
import json
import re
import shutil
from pathlib import Path

import pytest

import actline
from actline.strip import to_data_url
from oracle import ROOT
from timelines import build_timeline, save_timeline


def edit_segments(file, change):
    stored = json.loads(Path(file).read_text())
    change(stored["segments"])
    Path(file).write_text(json.dumps(stored))


def rename_first(segments):
    segments[0]["actions"][0]["label"] = "sprint"


def read_thumbnails(report):
    urls = re.findall(
        r"data:image/jpeg;base64,([\w+/=]+)", Path(report).read_text(encoding="utf-8")
    )
    return list(map(base64.b64decode, urls))


def test_convert_applies_edited_label_to_every_export_of_copied_directory(cli):
    save_timeline(build_timeline(), "csv,html")
    shutil.copytree("out/match", "copy", copy_function=shutil.copy)
    edit_segments("copy/timeline.json", rename_first)
    process = cli("convert", "copy/timeline.json", "--export", "otio")
    names = {"labels.csv", "report.html", "timeline.csv", "timeline.json", "timeline.otio"}
    assert {path.name for path in Path("copy").glob("[!.]*")} == names
    assert all("sprint" in Path("copy", name).read_text(encoding="utf-8") for name in names)
    assert "match.mp4: cannot be read" in process.stderr
    assert read_thumbnails("copy/report.html") == [s.thumbnail for s in build_timeline().segments]


def test_convert_keeps_modified_export_and_rerun_keeps_directory():
    save_timeline(build_timeline(), "csv,html")
    Path("out/match/timeline.csv").write_text("my notes")
    edit_segments("out/match/timeline.json", rename_first)
    actline.convert("out")
    save_timeline(build_timeline(), "csv,html")
    assert Path("out/match/timeline.kept.csv").read_text() == "my notes"
    assert "sprint" in Path("out/match/timeline.csv").read_text()


def test_convert_keeps_thumbnails_of_report_without_manifest():
    segments = build_timeline().segments
    cards = (
        f'<button class="card" data-group="0" data-start="{s.start}" style="--colour: red">\n'
        f'<img alt="Segment 1" loading="lazy" src="{to_data_url(s.thumbnail)}">'
        for s in segments
    )
    Path("report.html").write_text("\n".join(cards))
    shutil.copy(ROOT / "tests/stored/timeline-1.json", "timeline.json")
    actline.convert("timeline.json")
    assert read_thumbnails("report.html") == [s.thumbnail for s in segments]


def test_convert_names_exports_after_standalone_timeline(clean_video):
    build_timeline(path=str(clean_video)).save("final.json")
    for _ in range(2):
        written = actline.convert("final.json", export="csv")
    assert {path.name for path in written} == {"final.csv", "final-labels.csv", "final.html"}
    assert {path.name for path in Path().glob("[!.]*")} == {"final.json", *map(str, written)}
    assert len(set(read_thumbnails("final.html"))) == 3
    assert not Path(".actline.json").exists()  # It would hide the videos here from a search.


def test_convert_writes_index_for_several_results():
    for name in ("a", "b"):
        save_timeline(build_timeline(path=f"/videos/{name}.mp4"))
    assert actline.convert("out")[-1] == Path("out/index.html")
    assert 'href="b/report.html"' in Path("out/index.html").read_text(encoding="utf-8")


def test_convert_finds_video_that_moved_with_its_results(clean_video, tmp_path):
    shutil.copy(clean_video, "match.mp4")
    save_timeline(build_timeline(path=str(tmp_path / "match.mp4")), "html")
    Path("new").mkdir()
    for name in ("match.mp4", "out"):
        shutil.move(name, "new")
    actline.convert("new/out", export="otio")
    assert (
        json.dumps(str(tmp_path / "new/match.mp4"))
        in Path("new/out/match/timeline.otio").read_text()
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (list.clear, "has no segments"),
        (list.reverse, "segment 2 starts at 2.0 s"),
        (
            lambda segments: segments[2].update(end_frame="end"),
            "segment 3, end_frame: Expected `int`",
        ),
        (
            lambda segments: segments[0]["actions"][0].update(label=7),
            "segment 1, action 1, label: Expected `str`",
        ),
    ],
)
def test_convert_reports_invalid_edit(change, cause):
    build_timeline().save("t.json")
    edit_segments("t.json", change)
    with pytest.raises(actline.InputError, match=f"t.json: {cause}"):
        actline.convert("t.json")
