import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import actline
from actline import Match, Matches, Timeline
from actline.exporters.result_directory import ResultWriter
from actline.review_app.search import search
from actline.review_app.workspace import Workspace
from actline.video.stream import ReadOptions
from timelines import build_person, build_timeline, save_timeline


def send_request(url, body=None, **headers):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc)
    connection.request("POST" if body else "GET", parts.path, body and json.dumps(body), headers)
    response = connection.getresponse()
    content = response.read()
    connection.close()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(content) if is_json else content


def send_edit(url, **body):
    return send_request(
        f"{url}0/edit", {"revision": send_request(f"{url}0/data")[1]["revision"]} | body
    )


def start_server(path="out", **options):
    return actline.review(path, browser=False, wait=False, **options)


def test_guard_requires_token_local_host_and_same_origin(clean_video):
    save_timeline(build_timeline(path=str(clean_video)))
    with start_server() as server:
        url, origin = server.url, server.url.rsplit("/", 2)[0]
        assert origin.startswith("http://127.0.0.1:")
        assert send_request(f"{url}0/video", Origin=origin, Range="bytes=4-7") == (206, b"ftyp")
        assert (
            send_request(f"{origin}/0/data")[0]
            == send_request(f"{origin}/{'x' * 32}/0/data")[0]
            == 403
        )
        assert send_request(f"{url}0/data", Host="example.invalid")[0] == 403
        assert (
            send_request(f"{url}0/edit", {"kind": "undo"}, Origin="http://example.invalid")[0]
            == 403
        )
        assert (
            send_request(f"{url}1/data")[0]
            == send_request(f"{url}0/../match/timeline.json")[0]
            == 404
        )
        assert (
            send_edit(url, kind="split", frame="7")[0]
            == send_edit(url, kind="burn", frame=7)[0]
            == 400
        )


def test_video_endpoint_refuses_non_video_file(tmp_path):
    Path("notes.mp4").write_text("private")
    save_timeline(build_timeline(path=str(tmp_path / "notes.mp4")))
    with start_server() as server:
        status, response = send_request(f"{server.url}0/video")
    assert status == 422 and "notes.mp4: is not a video" in response["error"]


def test_two_servers_cannot_overwrite_each_other():
    save_timeline(build_timeline())
    with start_server() as first, start_server() as second:
        revision = send_request(f"{second.url}0/data")[1]["revision"]
        assert send_edit(first.url, kind="rename", frame=0, label="first")[0] == 200
        stale = {"kind": "rename", "frame": 0, "label": "second", "revision": revision}
        assert send_request(f"{second.url}0/edit", stale)[0] == 409
        assert send_edit(second.url, kind="confirm", frame=100)[0] == 200
        assert (
            send_edit(first.url, kind="undo")[0] == 400
        )  # That would revert the other server's edit.
    saved = Timeline.load("out/match").segments
    assert (saved[0].label, saved[2].reviewed) == ("first", True)


def test_edit_updates_batch_files_and_survives_rerun(clean_video):
    Path("in").mkdir()
    for name in "ab":
        shutil.copy(clean_video, f"in/{name}.mp4")
    Path("in/broken.mp4").write_text("no video")
    actline.split("in", out="out", export="csv,edl,html")
    with start_server() as server:
        assert b"broken.mp4: is not a video" in send_request(server.url)[1]
        send_edit(server.url, kind="mark", frame=10, stop=20, label="=wave")
    for name in "a/timeline.csv a/timeline.edl a/report.html index.html summary.csv".split():
        assert "=wave" in Path("out", name).read_text(encoding="utf-8"), name
    assert "broken.mp4" in Path("out/summary.csv").read_text()
    corrected = Timeline.load("out/a")
    assert actline.split("in/a.mp4", out="out", export="csv,edl,html") == corrected
    actline.split("in/a.mp4", out="out", export="csv,edl,html", cache=False)
    assert Timeline.load("out/a") == corrected != Timeline.load("out/a-2")


def test_moved_video_is_reported_and_relocated(clean_video, tmp_path):
    save_timeline(build_timeline(path="/gone/clean.mp4"))
    with start_server() as server:
        assert "clean.mp4: cannot be read" in send_request(f"{server.url}0/times")[1]["error"]
    with start_server(videos=clean_video.parent) as server:
        send_edit(server.url, kind="split", frame=10)
    assert Timeline.load("out/clean").path == str(clean_video)


def test_video_is_analysed_once(clean_video, monkeypatch):
    calls = []

    def analyze(video, out):
        calls.append(video)
        save_timeline(build_timeline(path=str(video)))

    monkeypatch.setitem(vars(actline), "analyze", analyze)
    for _ in range(2):
        with start_server(clean_video, out="out") as server:
            assert len(send_request(f"{server.url}0/data")[1]["segments"]) == 3
    assert calls == [clean_video]


def test_invalid_input_raises_with_path():
    Path("empty").mkdir()
    Path("t.json").write_text("[]")
    for path, cause in (("none", "not exist"), ("empty", "neither"), ("t.json", "not an actline")):
        with pytest.raises(actline.InputError, match=f"{path}: .*{cause}"):
            start_server(path)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_cli_starts_empty_and_writes_exports_on_interrupt(clean_video):
    command = [sys.executable, "-m", "actline", "review", clean_video, "--empty", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            send_edit(
                process.stdout.readline().strip(), kind="mark", frame=25, stop=50, label="wave"
            )
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert [s.label for s in Timeline.load("actline-results/clean").segments] == [
        None,
        "wave",
        None,
    ]
    assert "wave" in Path("actline-results/clean/timeline.vtt").read_text()


def test_undo_reverts_only_edits_of_same_client():
    save_timeline(build_timeline())
    with start_server() as server:
        for client, frame in (("a", 100), ("a", 0), ("b", 0)):
            send_edit(server.url, kind="rename", frame=frame, label=client, client=client)
        statuses = [send_edit(server.url, kind="undo", client="a")[0] for _ in range(3)]
    assert statuses == [409, 200, 400]
    assert [s.label for s in Timeline.load("out/match").segments] == ["b", None, "jump"]


def test_search_lists_label_and_tag_matches_first(clean_video, monkeypatch):
    tags = ("sky", "person"), ("building",), ("woman",)
    result = build_timeline(("run", None, "tall buildings"), path=str(clean_video))
    segments = (replace(s, tags=t) for s, t in zip(result.segments, tags, strict=True))
    save_timeline(replace(result, segments=tuple(segments)))
    matches = Matches(str(clean_video), (Match(2.5, 3.5, 0.7), Match(0.5, 1.5, 0.4)))
    monkeypatch.setitem(vars(actline), "find", lambda *_, **__: [matches])
    for text, expected in (
        ("Buildings", [(4, "label"), (2, "tag"), (0.5, "0.40")]),
        ("the people", [(0, "tag"), (2.5, "0.70")]),
        ("man", [(2.5, "0.70"), (0.5, "0.40")]),
    ):
        hits = search(Workspace(Path("out")), text)["hits"]
        assert [(hit["start"], hit["reason"]) for hit in hits] == expected


def test_corrections_of_people_reach_exports_and_survive_rerun(clean_video):
    people = build_person(1), build_person(2, ("sit",), (110, 140))
    timeline = build_timeline(source=str(clean_video), path=str(clean_video), people=people)

    def run(models):
        writer = ResultWriter("out", ["csv", "html", "eaf"], False, ReadOptions(), models, True)
        writer.save(result := writer.lookup(clean_video) or timeline)
        return result

    run("a")
    with start_server() as server:
        assert send_edit(server.url, kind="renamePerson", person=2, name="=Ann")[0] == 200
        assert send_edit(server.url, kind="mergeTracks", person=1, other=2)[0] == 200
        assert send_edit(server.url, kind="deletePerson", person=2)[0] == 409
        assert send_request(f"{server.url}0/crop/30,150,-9,40,40")[1].startswith(b"\xff\xd8")
        for key in ("30,1", "x", "999,0,0,9,9"):
            assert send_request(f"{server.url}0/crop/{key}")[0] == 404
    directory = Path("out", clean_video.stem)
    assert (directory / "boxes.csv").read_text().endswith("139,1,139.0,10.0,20.0,40.0,sit\n")
    assert "1,'=Ann,4," in (directory / "people.csv").read_text()
    assert "Person 1 (=Ann)" in (directory / "timeline.eaf").read_text()
    assert [person.name for person in run("a").people] == ["=Ann"]
    assert run("b") == timeline  # Other options write a second directory.
    with start_server(clean_video, out="out") as server:
        assert send_request(f"{server.url}0/data")[1]["people"][0]["name"] == "=Ann"


def test_result_of_stream_is_titled_by_its_source():
    save_timeline(build_timeline(source="rtsp://camera.invalid/live", path=None))
    with start_server() as server:
        assert send_request(f"{server.url}0/data")[1]["name"] == "rtsp://camera.invalid/live"


def test_search_finds_people_by_label_and_name():
    people = build_person(1), build_person(2, name="Ann")
    save_timeline(build_timeline(people=people))
    workspace = Workspace(Path("out"))
    for text, expected in (("fall", [1, 2]), ("ann falls", [2])):
        hits = search(workspace, text)["hits"]
        assert [(hit["person"], hit["start"]) for hit in hits] == [(n, 2.4) for n in expected]
    workspace.close()
