"""Each kind of live source, and what can go wrong with it."""

import base64
import io
import os
import re
import shutil
import signal
import subprocess
import threading
import time
import traceback
from fractions import Fraction
from http import HTTPStatus
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given, strategies as st
from streams import (
    COLORS,
    RATE,
    TIMEOUT,
    QuietHandler,
    color_spans as color_spans,
    find_free_port,
    get_segments,
    get_starts,
    get_statuses,
    make_scene,
    open_os_pipe,
    run_ffmpeg,
    serve_http,
    serve_rtsp,
    wait_until,
    watch_in_background,
    write_stream,
)

import actline
from actline.video.address import redact_address
from actline.video.live import demuxer, reader
from actline.video.live.clock import DeadlineClock, StreamClock
from actline.video.live.sources import find_camera
from actline.video.preview import encode_jpeg
from videos import remux_video, write_video

pytestmark = pytest.mark.usefixtures("color_spans")
PASSWORD = "hunter2-secret"


@pytest.fixture
def two_shots():
    frames = np.concatenate([make_scene(1, ("red", 3)), make_scene(2, ("green", 3))])
    return write_stream("two.ts", frames)


@pytest.fixture
def unlimited_lag(monkeypatch):
    """Keep a busy machine from skipping frames."""
    monkeypatch.setattr(reader, "_MAX_LAG", TIMEOUT)


def describe_segments(events):
    return [(s.start, s.end, "gap" if s.gap else s.label) for s in get_segments(events)]


def watch_bytes(content):
    return list(actline.watch(io.BytesIO(content), labels=COLORS))


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("rtsp://admin:hunter2@cam:554/live", "rtsp://cam:554/live"),
        ("rtsp://admin:hun@ter/2?#@cam/live", "rtsp://cam/live"),
        ("http://cam/video.cgi?user=admin&pwd=hunter2", "http://cam/video.cgi"),
        ("http://cam/video.cgi?user=admin&pwd=h@hunter2", "http://cam/video.cgi"),
        ("http://admin:a/b=hunter2@cam/live", "http://***"),
        ("rtsp://cam/user=admin_password=hunter2_channel=1", "rtsp://cam/user=admin_password=***"),
        ("RTSP://admin:hunter2@[::1]/live", "RTSP://[::1]/live"),
        ("videos/me@home?.ts", "videos/me@home?.ts"),
    ],
)
def test_redact_address_removes_credentials(address, expected):
    assert redact_address(address) == expected


@given(st.text(":/@?#=&%ab", max_size=6), st.text(":/@?#=&%ab", max_size=6))
def test_redact_address_removes_any_password(prefix, suffix):
    assert PASSWORD not in redact_address(f"rtsp://admin:{prefix}{PASSWORD}{suffix}@cam/live")
    query = f"{prefix}{PASSWORD}{suffix}"
    assert PASSWORD not in redact_address(f"http://cam:80/live?password={query}")


@given(st.lists(st.one_of(st.just(1), st.integers(-(10**6), -20), st.integers(200, 10**6))))
def test_stream_clock_continues_across_jumps(steps):
    clock, times = StreamClock(), []
    clock.connect(0.1, may_jump=True)
    for pts in np.cumsum([10**8, *steps]).tolist():
        packet = av.Packet(b"frame")
        packet.pts, packet.time_base, packet.is_keyframe = pts, Fraction(1, 10), True
        times.append(clock.assign_time(packet, arrival_time=5.0))
    assert times == pytest.approx(np.arange(len(times)) / 10)


def test_deadline_clock_spreads_burst_but_not_long_backlog():
    clock = DeadlineClock()
    deadlines = [clock.assign_deadline(time, arrival_time=100) for time in range(7)]
    assert deadlines[0] == 100 and 105 < deadlines[-1] < 106
    assert [clock.assign_deadline(time, arrival_time=200) for time in range(7, 20)] == [200] * 13


def test_find_camera_selects_device_of_each_system(monkeypatch):
    devices = [
        SimpleNamespace(name=name, media_types=[kind])
        for name, kind in (("Microphone", "audio"), ("Front", "video"), ("Back", "video"))
    ]
    monkeypatch.setattr(av, "enumerate_input_devices", lambda _: devices)
    assert find_camera(1, "linux")[:2] == ("/dev/video1", "v4l2")
    assert find_camera(1, "darwin")[:2] == ("1:none", "avfoundation")
    assert find_camera(1, "win32")[:2] == ("video=Back", "dshow")
    with pytest.raises(FileNotFoundError, match="2 cameras"):
        find_camera(2, "win32")


def test_camera_is_read_through_capture_device(monkeypatch):
    """A file of raw frames stands in for the device."""
    path = write_video("raw.y4m", make_scene(1, ("blue", 2)), codec="rawvideo", rate=RATE)
    device = path, "yuv4mpegpipe", {}
    monkeypatch.setattr("actline.video.live.sources.find_camera", lambda *_: device)
    with watch_in_background("camera:0") as events:
        wait_until(lambda: get_segments(events))
    assert (events[0].source, get_segments(events)[0].label) == ("camera:0", "blue")


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("missing.ts", actline.InputError, "missing.ts: cannot be read"),
        (f"rtsp:/me:{PASSWORD}@127.0.0.1/a", actline.InputError, r"^\*+@127.0.0.1/a: cannot"),
        (".", actline.InputError, "not a regular file"),
        ("camera:front", actline.UsageError, "camera:N"),
        (f"ftp://me:{PASSWORD}@127.0.0.1/a", actline.UsageError, "^ftp://127.0.0.1/a: the scheme"),
        ([], actline.UsageError, "`source` is required"),
        (["-", "-"], actline.UsageError, "standard input"),
        (7, actline.UsageError, "not int"),
        (io.BytesIO(b"text" * 100), actline.InputError, "not a video"),
    ],
)
def test_bad_source_is_reported(source, error, message):
    with pytest.raises(error, match=message):
        list(actline.watch(source))


@pytest.mark.parametrize("muxer", ["mpegts", "matroska", "h264", "flv", "mp4", "yuv4mpegpipe"])
def test_pipe_formats_give_same_segments(two_shots, muxer):
    options = ["-movflags", "frag_keyframe+empty_moov"] if muxer == "mp4" else []
    options += ["-c", "copy"] * (muxer != "yuv4mpegpipe")
    command = ["ffmpeg", "-v", "error", "-i", two_shots, *options, "-f", muxer, "-"]
    events = watch_bytes(subprocess.check_output(command))
    assert describe_segments(events) == [(0, 3, "red"), (3, 6, "green")]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no FIFOs")
def test_fifo_in_real_time_survives_stall(two_shots, unlimited_lag, monkeypatch):
    monkeypatch.setattr(reader, "_STALL_SECONDS", 1.0)
    os.mkfifo("fifo")
    with (
        watch_in_background("fifo") as events,
        run_ffmpeg(
            remux_video(str(two_shots), "a.mp4"), "-flush_packets", 1, "-f", "mpegts", "-y", "fifo"
        ) as ffmpeg,
    ):
        wait_until(lambda: get_starts(events))  # The stream never ends.
        ffmpeg.send_signal(signal.SIGSTOP)
        wait_until(lambda: get_statuses(events)[-1] == "stalled")
        ffmpeg.send_signal(signal.SIGCONT)
        wait_until(lambda: len(get_segments(events)) >= 2)
    assert describe_segments(events)[:2] == [(0, 3, "red"), (3, 6, "green")]
    assert "resumed" in get_statuses(events)


def test_growing_file_is_followed_until_timeout(two_shots, unlimited_lag):
    content = two_shots.read_bytes()
    with open("growing.ts", "wb", 0) as file:
        file.write(content)
        with watch_in_background("growing.ts", timeout=TIMEOUT) as events:
            wait_until(lambda: get_segments(events))
            file.write(content)
            wait_until(lambda: len(get_segments(events)) == 3)
    assert [label for *_, label in describe_segments(events)] == ["red", "green"] * 2
    events = list(actline.watch("growing.ts", labels=COLORS, timeout=1))
    assert get_segments(events)[-1].end == 12 and get_statuses(events)[-1] == "ended"


def test_complete_mp4_with_index_at_end_is_read(two_shots):
    events = list(actline.watch(remux_video(str(two_shots), "a.mp4"), labels=COLORS))
    assert [label for *_, label in describe_segments(events)] == ["red", "green"]


@pytest.mark.parametrize("shift", [0, 5000])
def test_timestamp_jump_does_not_move_stream_time(two_shots, shift):
    later = remux_video(str(two_shots), "later.ts", shift=shift)
    events = watch_bytes(two_shots.read_bytes() + Path(later).read_bytes())
    assert [(s.start_frame, s.gap) for s in get_segments(events)] == [
        (n, None) for n in (0, 30, 60, 90)
    ]
    assert get_segments(events)[-1].end == pytest.approx(12, abs=0.11)


def test_missing_frames_become_unlabelled_gap():
    pts = [*range(30), *range(70, 100)]
    events = watch_bytes(write_stream("a.mkv", make_scene(1, ("red", 6)), pts=pts).read_bytes())
    assert describe_segments(events) == [(0, 3, "red"), (3, 7, "gap"), (7, 10, "red")]
    assert get_segments(events)[1].to_dict()["actions"] == []


def test_size_change_continues_segment():
    frames = make_scene(1, ("red", 6))
    large = frames[30:].repeat(2, 1).repeat(2, 2)
    parts = write_stream("a.ts", frames[:30]), write_stream("b.ts", large)
    events = watch_bytes(b"".join(path.read_bytes() for path in parts))
    assert describe_segments(events) == [(0, pytest.approx(6, abs=0.11), "red")]
    assert get_statuses(events).count("resized") == 1


@pytest.mark.parametrize("seed", range(4))
def test_damaged_packets_are_reported_once_and_skipped(seed):
    frames = np.concatenate([make_scene(1, ("red", 8)), make_scene(2, ("green", 8))])
    content = bytearray(write_stream("a.ts", frames).read_bytes())
    random = np.random.default_rng(seed)
    for offset in random.integers(len(content) // 5, len(content) * 2 // 5, 6):
        content[offset : offset + 300] = random.bytes(300)
    events = watch_bytes(content)
    assert get_statuses(events) == ["connected", "damaged", "ended"]
    last = get_segments(events)[-1]
    assert (last.label, last.duration) == ("green", pytest.approx(8))


def test_blocked_analysis_skips_frames_and_marks_gap(color_spans, monkeypatch):
    """The stream is live, because it is never ahead of the wall clock."""
    monkeypatch.setattr(reader, "_QUEUE_SIZE", 2)
    monkeypatch.setattr(demuxer, "_MAX_QUEUE_SECONDS", 1.0)
    path, is_released, times = (
        write_stream("a.ts", make_scene(1, ("red", 60))),
        threading.Event(),
        [],
    )

    class Blocker(actline.Consumer):
        def on_packet(self, source, time, packet):
            times.append(time)

        def on_event(self, event):
            if event.event == "start":
                is_released.wait(TIMEOUT)

    monkeypatch.setattr(demuxer, "_RECORDING_LEAD_FRACTION", TIMEOUT)
    with (
        run_ffmpeg(
            path, "-flush_packets", 1, "-f", "mpegts", "-", stdout=subprocess.PIPE
        ) as ffmpeg,
        watch_in_background(ffmpeg.stdout, consumers=[Blocker()]) as events,
    ):
        wait_until(lambda: color_spans and times[-1] > color_spans[0][1] + 4)
        is_released.set()
        wait_until(lambda: any(segment.gap for segment in get_segments(events)))
        ffmpeg.kill()
    assert "slow" in get_statuses(events)
    gaps = [segment for segment in get_segments(events) if segment.gap]
    assert gaps and not any(gap.label for gap in gaps)
    assert np.diff(sorted(times)[:-4]) == pytest.approx(1 / RATE)  # A recorder gets every packet.


def test_slow_recognizer_lowers_rate_and_leaves_no_time_unread(
    color_spans, unlimited_lag, monkeypatch
):
    describe_spans = actline.Recognizer.describe_spans

    def describe_slowly(*arguments, **options):
        if len(color_spans) < 2:
            time.sleep(2.2)
        return describe_spans(*arguments, **options)

    monkeypatch.setattr(actline.Recognizer, "describe_spans", describe_slowly)
    path = write_stream("a.ts", make_scene(1, ("red", 60)))
    with (
        run_ffmpeg(
            path, "-flush_packets", 1, "-f", "mpegts", "-", stdout=subprocess.PIPE
        ) as ffmpeg,
        watch_in_background(ffmpeg.stdout) as events,
    ):
        wait_until(lambda: "slow" in get_statuses(events))
        wait_until(lambda: any(end - start > 2 for start, end in color_spans))
        spans = color_spans.copy()
        ffmpeg.kill()
    assert all(after[0] <= before[1] for before, after in pairwise(spans))
    assert [segment.label for segment in get_segments(events)] == ["red"]


def test_recording_on_pipe_is_not_skipped_however_slowly_it_is_read(monkeypatch):
    monkeypatch.setattr(reader, "_MAX_LAG", 0.0)
    monkeypatch.setattr(demuxer, "_MAX_QUEUE_SECONDS", 5.0)
    monkeypatch.setattr(demuxer, "_RECORDING_LEAD", -TIMEOUT)
    events = watch_bytes(write_stream("a.ts", make_scene(1, ("red", 30))).read_bytes())
    assert describe_segments(events) == [(0, 30, "red")]
    assert get_statuses(events) == ["connected", "ended"]


def test_late_frames_are_analysed_although_pipe_then_stalls(two_shots, unlimited_lag, monkeypatch):
    monkeypatch.setattr("actline.pipeline.live.models.LiveModels.warm_up", lambda *_: time.sleep(6))
    with open_os_pipe() as (pipe, writer), watch_in_background(pipe) as events:
        writer.write(two_shots.read_bytes())
        wait_until(lambda: get_starts(events) == ["red", "green"])
    assert describe_segments(events)[0] == (0, 3, "red")


def test_stop_does_not_wait_for_silent_pipe():
    with open_os_pipe() as (pipe, _), watch_in_background(pipe) as events:
        pass
    assert get_statuses(events) == ["ended"]


def test_http_file_is_read_once(two_shots):
    with serve_http() as address:
        events = list(actline.watch(f"{address}/{two_shots}", labels=COLORS))
    assert describe_segments(events) == [(0, 3, "red"), (3, 6, "green")]


def test_http_jpeg_stream_is_timed_by_arrival(unlimited_lag):
    """FFmpeg assumes 25 frames a second, and this server sends at most 5."""
    jpeg, is_done = encode_jpeg(make_scene(1, ("blue", 1))[0]), threading.Event()

    class Handler(QuietHandler):
        def do_GET(self):
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            while not is_done.wait(0.2):
                self.wfile.write(header.encode() + jpeg + b"\r\n")

    with serve_http(handler=Handler) as address, watch_in_background(f"{address}/v") as events:
        wait_until(lambda: get_starts(events))
        is_done.set()
        wait_until(lambda: get_segments(events))
    segment = get_segments(events)[0]
    assert segment.label == "blue" and segment.duration > 0.08 * segment.end_frame


def write_playlist(first, stop, is_complete=False):
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", f"#EXT-X-MEDIA-SEQUENCE:{first}"]
    lines += [f"#EXTINF:1,\n{number}.ts" for number in range(first, stop)]
    Path("next").write_text("\n".join([*lines, "#EXT-X-ENDLIST" * is_complete, ""]))
    Path("next").replace("live.m3u8")


def test_hls_resumes_after_outage_without_repeats_and_marks_expired_segments(unlimited_lag):
    parts = (("red", 6), ("green", 6), ("blue", 3))
    path = write_stream("a.ts", np.concatenate([make_scene(n, p) for n, p in enumerate(parts)]))
    command = "-c copy -f hls -hls_time 1 -hls_segment_filename %d.ts all.m3u8".split()
    subprocess.run(["ffmpeg", "-v", "error", "-i", path, *command], check=True)
    port = find_free_port()
    write_playlist(0, 3)
    with watch_in_background(f"http://127.0.0.1:{port}/live.m3u8", timeout=TIMEOUT) as events:
        wait_until(lambda: "disconnected" in get_statuses(events))  # The server starts late.
        with serve_http(port=port):
            wait_until(lambda: get_starts(events))
        wait_until(lambda: get_segments(events))
        write_playlist(1, 4)
        with serve_http(port=port):
            wait_until(lambda: get_statuses(events).count("connected") == 2)
            write_playlist(1, 9)
            wait_until(lambda: "green" in get_starts(events))
        wait_until(lambda: get_segments(events)[-1].label == "green")
        write_playlist(12, 15, is_complete=True)
        with serve_http(port=port):
            wait_until(lambda: "ended" in get_statuses(events))
    segments = describe_segments(events)
    assert segments[-2][2] == "gap" and segments[-1] == (12, 15, "blue")
    assert sum(end - start for start, end, label in segments if label == "red") <= 6


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
@pytest.mark.parametrize("name", ["two.ts", "files.m3u8", "ranges.m3u8"])
def test_https_requires_trusted_certificate_and_sends_password(two_shots, name, monkeypatch):
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout a.pem -out a.pem"
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"openssl req -x509 {key} {subject}".split(), check=True, capture_output=True)
    flags = ["-hls_flags", "single_file"] * name.startswith("ranges")
    output = "-c", "copy", "-hls_time", "2", *flags, Path(name).with_suffix(".m3u8")
    subprocess.run(["ffmpeg", "-v", "error", "-i", two_shots, *output], check=True)
    expected = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()

    class Handler(QuietHandler):
        def do_GET(self):
            content = Path(self.path[1:]).read_bytes()
            if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                content = content[int(match[1]) : int(match[2]) + 1]
            self.send_response(200 if self.headers["Authorization"] == expected else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    with serve_http(handler=Handler, certificate="a.pem") as root:
        address = f"{root.replace('//', f'//me:{PASSWORD}@')}/{name}"
        with pytest.raises(actline.InputError, match="cannot be read"):
            list(actline.watch(address, timeout=1))
        monkeypatch.setenv("SSL_CERT_FILE", "a.pem")
        events = list(actline.watch(address, labels=COLORS))
        with pytest.raises(actline.InputError, match="401") as raised:
            list(actline.watch(address.replace("@", "-wrong@")))
    assert describe_segments(events) == [(0, 3, "red"), (3, 6, "green")]
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_playlist_cannot_open_local_file(two_shots):
    entry = f"#EXTINF:6,\n{two_shots.resolve().as_uri()}"
    Path("a.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n{entry}\n#EXT-X-ENDLIST\n")
    with serve_http() as address, pytest.raises(actline.InputError, match="cannot be read"):
        list(actline.watch(f"{address}/a.m3u8", timeout=1))


def test_unreachable_address_fails_without_its_password():
    address = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{find_free_port()}/camera"
    events = []
    with pytest.raises(actline.InputError, match="refused") as raised:
        events.extend(actline.watch(address, timeout=1))
    error = raised.value
    assert get_statuses(events)[-1] == "failed"
    assert (error.__cause__, error.__context__) == (None, None)
    assert PASSWORD not in repr(events) + "".join(traceback.format_exception(error))


@pytest.mark.skipif(not shutil.which("mediamtx"), reason="install MediaMTX to test RTSP")
def test_rtsp_reconnects_and_keeps_password_secret(unlimited_lag, capfd, caplog):
    port = find_free_port()
    address = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{port}/camera"
    red, blue = (write_stream(f"{c}.mp4", make_scene(1, (c, 30))) for c in ("red", "blue"))
    with watch_in_background(address, out="out", timeout=TIMEOUT) as events:
        with serve_rtsp(port, PASSWORD, red):
            wait_until(lambda: "red" in get_starts(events))
            with pytest.raises(actline.InputError, match="401 Unauthorized") as raised:
                list(actline.watch(address.replace("@", "-wrong@"), timeout=TIMEOUT))
        wait_until(lambda: get_statuses(events)[-2:] == ["disconnected"] * 2)
        with serve_rtsp(port, PASSWORD, blue):
            wait_until(lambda: "blue" in get_starts(events))
    labels = [label for *_, label in describe_segments(events)]
    assert labels[0] == "red" and labels[-1] == "blue" and "gap" in labels
    assert {event.source for event in events} == {f"rtsp://127.0.0.1:{port}/camera"}
    paths = list(Path("out").rglob("*"))
    stored = [path.read_bytes() for path in paths if path.is_file()]
    assert len(stored) > 3
    assert PASSWORD not in repr([events, paths, stored, capfd.readouterr(), caplog.text, raised])
