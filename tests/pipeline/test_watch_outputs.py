"""The clips, the webhook and the page of `watch`."""

import json
import logging
import shutil
import socket
import threading
import time
from base64 import b64encode
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import httpx2
import numpy as np
import pytest
from firefox import launch_firefox
from pages import browser as browser, open_checked_page, write_numbered

import actline
from actline import Action, Segment, UsageError
from actline.events import Event
from actline.exporters.clip_store import ClipStore
from actline.pipeline.live import recorder, webhook
from actline.pipeline.live.page import LivePage
from actline.pipeline.live.recorder import Recorder
from actline.pipeline.live.webhook import Webhook
from actline.video.inputs import open_video
from actline.video.live.monitor import Monitor
from actline.video.render import Display, Region
from videos import make_three_shots, read_all_frames

_RATE = 5  # frames a second, so that the 150 numbered frames last 30 s
_WALL_TIME = "2027-01-09T12:00:00.000+00:00"
_SECRET = "s3cr3t"


def build_start(start, label="falling", time=None, source="camera:0", **fields):
    time = start + 2 if time is None else time
    return Event("start", source, time, _WALL_TIME, start=start, label=label, **fields)


def build_end(start, end, label="falling", person=None, source="camera:0", **fields):
    segment = Segment(start, end, 0, 1, None, 1, (Action(label, 0.9),), True, **fields)
    return Event("end", source, end + 1, _WALL_TIME, person, start, label, segment=segment)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def feed_video(consumer, path, events, offset=0):
    """Call `consumer` as a session does for one connection, with each event at its `time`."""
    events = sorted(events, key=lambda event: event.time)
    with av.open(path) as container:
        stream, origin, frame_count = container.streams.video[0], None, 0
        consumer.on_connect("camera:0", stream)
        for packet in container.demux(stream):
            if packet.size:
                origin = packet.pts if origin is None else origin
                ticks = 0 if packet.pts is None else packet.pts - origin
                consumer.on_packet("camera:0", offset + float(ticks * packet.time_base), packet)
            for frame in packet.decode():
                frame_time, frame_count = offset + frame_count / _RATE, frame_count + 1
                consumer.on_frame("camera:0", frame_time, frame, Display.from_frame(frame, 1))
                while events and events[0].time <= frame_time:
                    consumer.on_event(events.pop(0))
        consumer.on_disconnect("camera:0")


def record_clips(path, events, limit=1.0):
    with closing(Recorder("Falling", ["falling", "walking"], Path("clips"), limit)) as consumer:
        feed_video(consumer, path, events)
    return read_clips()


def read_clips(directory="clips"):
    """Return the numbers of each clip's frames by its file name, in order."""
    clips = {}
    for path in sorted(Path(directory).glob("*.mp4")):
        video = open_video(path)
        images = read_all_frames(video)[1]
        clips[path.name] = ((images[:, 60, 10::20, 1] > 128) @ 2 ** np.arange(8)).tolist()
        assert not video.damage and video.duration == pytest.approx(len(images) / _RATE, abs=0.01)
    return clips


def assert_frame_ranges(clips, expected):
    """A clip that ends on a B-frame also has the few frames up to its reference."""
    for frames, (first, stop) in zip(sorted(clips.values()), expected, strict=True):
        assert frames == list(range(first, frames[-1] + 1))
        assert stop <= frames[-1] + 1 <= stop + 4


@pytest.fixture(scope="module")
def numbered_video(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("live") / "a.ts", rate=_RATE, options={"g": "20"})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ts", {}),
        ("a.mkv", {"options": {"g": "20", "x264-params": "open-gop=1:scenecut=0"}}),
        ("hevc.ts", {"codec": "libx265", "options": {"g": "20", "preset": "ultrafast"}}),
        ("a.webm", {"codec": "libvpx-vp9", "options": {"g": "20", "deadline": "realtime"}}),
        ("a.h264", {}),
        ("raw.nut", {"codec": "rawvideo", "pixel_format": "yuyv422"}),
        ("mjpeg.avi", {"codec": "mjpeg", "pixel_format": "yuvj420p", "full_range": True}),
    ],
)
def test_clip_runs_from_before_event_until_after_it(name, options):
    path = write_numbered(Path(name), rate=_RATE, **options)
    events = build_start(1, "walking"), build_end(1, 8, "walking")
    clips = record_clips(path, [*events, build_start(12, person=2), build_end(12, 16, person=2)])
    assert list(clips) == ["20270109-115953_falling_person-2_camera-0.mp4"]
    assert_frame_ranges(clips, [(35, 90)])


def test_clip_keeps_rotation_of_source():
    path = write_numbered(Path("a.mp4"), rate=_RATE, configure=lambda s: s.set_display_rotation(90))
    with closing(Recorder("falling", ["falling"], Path("clips"), 1)) as consumer:
        feed_video(consumer, path, [build_start(1)])
    assert open_video(next(Path("clips").glob("*.mp4"))).display == open_video(path).display


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([build_start(2), build_end(2, 6), build_start(6), build_end(6, 10)], [(0, 60)]),
        ([build_start(2), build_end(2, 4), build_start(20)], [(0, 30), (75, 150)]),
        ([build_start(6), build_start(6, "walking", time=10, replaces="falling")], [(5, 60)]),
        (
            [build_start(6), *(build_end(t, t + 4, set=1) for t in (6, 10)), build_end(14, 22, "")],
            [(5, 80)],
        ),
        ([build_start(6, person=1), build_end(0, 8, person=2)], [(5, 150)]),
    ],
    ids=["continued", "separate", "replaced", "repetitions", "other person"],
)
def test_events_determine_clip_ranges(numbered_video, events, expected):
    clips = record_clips(numbered_video, events)
    assert_frame_ranges(clips, expected)


def test_long_event_is_saved_in_parts_with_bounded_memory(numbered_video, monkeypatch):
    monkeypatch.setattr(recorder, "_MAX_CLIP_SECONDS", 10)
    monkeypatch.setattr(recorder, "_BUFFER_SECONDS", 3)
    with closing(Recorder("falling", ["falling"], Path("clips"), 1)) as consumer:
        feed_video(consumer, numbered_video, [build_start(0)])
        wait_until(lambda: len(list(Path("clips").glob("[!.]*.mp4"))) == 2)
        (buffered,) = consumer._sources["camera:0"].buffer.select(0, 30)
        assert len(buffered) <= 70
    assert_frame_ranges(read_clips(), [(0, 50), (50, 100), (100, 150)])


def test_event_across_reconnection_gets_a_clip_for_each_connection(numbered_video):
    other_codec = write_numbered(Path("b.avi"), rate=_RATE, codec="mpeg4")
    with closing(Recorder("falling", ["falling"], Path("clips"), 1)) as consumer:
        feed_video(consumer, numbered_video, [build_start(25)])
        feed_video(consumer, other_codec, [build_end(25, 44)], offset=40)
    assert_frame_ranges(read_clips(), [(0, 30), (100, 150)])


def test_limit_deletes_only_oldest_unmodified_clips():
    def add_clip(name):
        store = ClipStore(Path("clips"), 300)  # Each run has its own.
        return store.add_clip(name, 100, lambda path: path.write_bytes(bytes(100)))

    modified, renamed, _ = map(add_clip, "abc")
    modified.write_bytes(b"x" * 100)
    renamed.rename("clips/kept.mp4")
    Path("clips/d.mp4").write_bytes(bytes(1000))
    for name in "def":
        add_clip(name)
    names = sorted(path.stem for path in Path("clips").glob("*.mp4"))
    assert names == ["a", "d", "d-2", "e", "f", "kept"]


def test_clip_over_limit_is_reported_and_not_saved(numbered_video, caplog):
    assert record_clips(numbered_video, [build_start(6)], limit=1e-6) == {}
    assert "more than `record_limit`" in caplog.text


def test_clip_name_is_safe_for_any_label_and_source():
    trigger = build_start(0, "../गिरना: " + "動" * 100, time=0, source="rtsp://cam:554/a/../b")
    stem = recorder._build_stem(trigger, 0)
    assert stem == f"20270109-120000_गिरना-{'動' * 21}_cam-554-a-b"


@contextmanager
def serve_webhook(statuses=(), port=0, gate=None):
    """Yield a loopback address and its requests. It answers with `statuses`, and then with 204."""
    requests, pending = [], list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers, body))
            if gate:
                gate.wait()
            self.send_response(pending.pop(0) if pending else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://user:{_SECRET}@127.0.0.1:{server.server_port}/{_SECRET}", requests
        finally:
            server.shutdown()


@pytest.fixture
def webhook_log(monkeypatch, caplog):
    """Shorten the retry delay, and fail if any logger shows the secret."""
    monkeypatch.setattr(webhook, "_MIN_RETRY_DELAY", 0.01)
    caplog.set_level(logging.DEBUG)
    yield caplog
    assert _SECRET not in "".join(record.getMessage() for record in caplog.get_records("call"))


@pytest.mark.parametrize(
    ("statuses", "expected", "is_dropped"),
    [
        ([503] * 6, [0] * 7 + [1], False),
        ([500] * 5, [0] * 5 + [1], True),
        ([404], [0, 1], True),
        ([307], [0, 1], True),
    ],
)
def test_webhook_retries_in_order_only_what_may_succeed(
    webhook_log, statuses, expected, is_dropped
):
    with serve_webhook(statuses) as (url, requests), closing(Webhook(url)) as consumer:
        for start in range(2):
            consumer.on_event(build_start(start))
    assert [body["start"] for *_, body in requests] == expected
    assert len({headers["Idempotency-Key"] for _, headers, _ in requests}) == 2
    assert {path for path, *_ in requests} == {f"/{_SECRET}"}
    credentials = b64encode(f"user:{_SECRET}".encode()).decode()
    assert requests[0][1]["Authorization"] == f"Basic {credentials}"
    assert webhook_log.text.count(f"HTTP {statuses[0]}") == 1
    assert ("1 event was not sent" in webhook_log.text) == is_dropped


def test_webhook_delivers_queued_events_once_receiver_starts(webhook_log):
    with socket.socket() as reserved:  # It is bound and not listening, so connections are refused.
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        consumer = Webhook(f"http://user:{_SECRET}@127.0.0.1:{port}/?key={_SECRET}")
        consumer.on_event(build_start(0))
        wait_until(lambda: "retrying" in webhook_log.text)
    with serve_webhook(port=port) as (_, requests):
        consumer.close()
    assert [body for *_, body in requests] == [build_start(0).to_dict()]


def test_hung_webhook_blocks_neither_events_nor_exit(webhook_log, monkeypatch):
    monkeypatch.setattr(webhook, "_CLOSE_TIMEOUT", 0.1)
    gate = threading.Event()
    with serve_webhook(gate=gate) as (url, requests):
        consumer = Webhook(url)
        for start in range(1500):
            consumer.on_event(build_start(start))
        wait_until(lambda: requests)
        assert [json.loads(d.body)["start"] for d in consumer._queue] == list(range(500, 1500))
        consumer.close()
        assert len(requests) == 1 and "1500 events were not sent" in webhook_log.text
        gate.set()


@pytest.mark.parametrize(
    "url", ["", f"ftp://u:{_SECRET}@127.0.0.1/", f"http://u:{_SECRET}#x@127.0.0.1/", "http:///"]
)
def test_invalid_webhook_is_refused_without_quoting_it(url):
    with pytest.raises(UsageError, match="`webhook` must be") as error:
        Webhook(url)
    assert _SECRET not in str(error.value) and error.value.__context__ is None


def test_monitor_delays_picture_to_match_interpolated_boxes():
    monitor = Monitor(Display(160, 120))
    for index in range(61):
        frame = av.VideoFrame.from_ndarray(make_three_shots()[index], "rgb24")
        monitor.add_frame(index / 10, frame, is_viewed=True)
        if index >= 10 and index % 5 == 0:  # Boxes move 10 pixels a second, and are 1 s late.
            monitor.add_boxes(index / 10 - 1, {1: Region(index - 10, 0, 16, 60)})
        if index > 40:
            view = monitor.get_view()
            assert view.time == pytest.approx(index / 10 - 1.5, abs=0.11)
            assert view.boxes[1] == pytest.approx([view.time / 16, 0, 0.1, 0.5], abs=1e-3)


def test_page_requires_token_local_host_and_same_origin():
    with closing(LivePage()) as live, httpx2.Client(trust_env=False) as client:
        url, origin = f"{live.url}state/0", live.url.rsplit("/", 2)[0]
        assert client.get(url).json() == {"events": [], "sources": []}
        assert client.get(f"{origin}/state/0").status_code == 403
        assert client.get(url, headers={"Host": "example.invalid"}).status_code == 403
        assert client.get(url, headers={"Origin": "http://example.invalid"}).status_code == 403


@pytest.mark.parametrize("name", ["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def test_page_shows_picture_boxes_and_events_as_text(name, request, tmp_path):
    if name == "chromium":
        manager = open_checked_page(request.getfixturevalue("browser"))
    elif executable := shutil.which("firefox-esr") or shutil.which("firefox"):
        manager = launch_firefox(executable, tmp_path)
    else:
        pytest.skip("requires firefox-esr or firefox on the PATH")
    get_state = """() => {
      const [image, box] = ["img", ".live-boxes div"].map((s) => document.querySelector(s));
      if (!box) return null;
      const [outer, inner] = [image, box].map((element) => element.getBoundingClientRect());
      const offsets = [inner.x - outer.x, inner.y - outer.y, inner.width, inner.height];
      const rows = [...document.querySelectorAll("#live-events b")].map((b) => b.textContent);
      return { box: offsets.map((n) => n * 160 / outer.width), tag: box.textContent, rows };
    }"""
    label = "<img src=x>"
    with manager as page:
        with closing(LivePage()) as live:
            frame = av.VideoFrame.from_ndarray(make_three_shots()[0], "rgb24")
            live.on_frame("camera:0", 1, frame, Display(160, 120))
            live.on_event(build_end(0, 1, "walking", person=3))
            live.on_event(build_start(1, label, person=3))
            live.on_boxes("camera:0", 1, {3: Region(40, 30, 20, 60)})
            page.goto(live.url)
            state = wait_until(lambda: page.evaluate(get_state))
        assert state["box"] == pytest.approx([40, 30, 20, 60], abs=0.5)
        assert label in state["tag"] and state["rows"] == [label, "walking"]
        wait_until(lambda: page.evaluate("() => !document.querySelector('#stopped').hidden"))


def test_watch_posts_its_events_and_records_clips(cli, clean_video):
    with serve_webhook() as (url, requests):
        options = "--labels", "run", "--threshold", 0, "--timeout", 1, "--json", "--record", "run"
        process = cli("watch", clean_video, *options, "--webhook", url, "--show", "--no-browser")
    assert [body for *_, body in requests] == process.lines
    assert _SECRET not in process.stdout + process.stderr and "http://127.0.0.1:" in process.stderr
    (clip,) = Path("actline-results/clips").glob("*_run_*.mp4")
    assert open_video(clip).frame_count == 150


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record": "fall"}, "never predicts; did you mean 'falling'"),
        ({"record": "falling", "record_limit": 0}, "must be a positive number"),
        ({"record_limit": 1}, "requires `record`"),
        ({"port": 8000}, "requires `show`"),
    ],
)
def test_invalid_output_options_are_refused(clean_video, options, message):
    with pytest.raises(UsageError, match=message):
        actline.watch(clean_video, labels="falling,walking", **options)
