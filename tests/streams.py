"""Live sources on the loopback address, and a recogniser of colours, for the tests of `watch`."""

import json
import os
import socket
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import actline
from actline.pipeline.live.models import LiveModels
from actline.tasks.prediction import KeyFrame, Prediction
from actline.tasks.recognizer.predict import Recognizer
from actline.video.preview import encode_jpeg
from videos import make_shot, write_video

COLORS = ["red", "green", "blue"]
RATE, SIZE = 10, (80, 60)
TIMEOUT = 180  # seconds; only a failing test waits this long


def make_scene(seed, *parts):
    """One shot, in which a corner has each (color or None, seconds) in turn."""
    names = [name for name, seconds in parts for _ in range(round(seconds * RATE))]
    frames = make_shot(seed, len(names), SIZE).copy()
    for frame, name in zip(frames, names, strict=True):
        frame[:8, :8] = [255 * (name == color) for color in COLORS]
    return frames


def write_stream(path, frames, **options):
    """Write a transport stream with a key frame every second."""
    codec_options = {"g": str(RATE), "sc_threshold": "0", "preset": "veryfast"}
    return Path(write_video(path, frames, rate=RATE, options=codec_options, **options))


def predict_color(images):
    """Each colour's logit grows with the fraction of the `images` in whose corner it is."""
    fractions = np.mean([image[2, 2] > 128 for image in images], axis=0)
    return Prediction(8 * fractions, float(8 * fractions.sum() - 4))


@pytest.fixture
def color_spans(monkeypatch):
    """Replace the encoders with `predict_color`, and return the spans that are classified."""
    classified = []

    def describe_spans(self, head, video, spans, cache):
        render = video.create_renderer(*SIZE)
        for span in spans:
            classified.append(span)
            images = list(map(render, video.get_frames_at(video.get_frame_range(*span))))
            yield predict_color(images), KeyFrame(encode_jpeg(images[0]), np.ones(2), False)

    monkeypatch.setattr(Recognizer, "describe_spans", describe_spans)
    monkeypatch.setattr(Recognizer, "get_tags", lambda *_: None)
    monkeypatch.setattr(LiveModels, "warm_up", lambda *_: None)
    return classified


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition was never met"
        time.sleep(0.05)
    return value


@contextmanager
def watch_in_background(source, **options):
    """Yield a list that receives the events. On exit, the sources are stopped."""
    watcher, events = actline.watch(source, labels=COLORS, **options), []

    def collect_events():
        for event in watcher:
            events.append(event)

    (thread := threading.Thread(target=collect_events)).start()
    try:
        yield events
    finally:
        watcher.stop()
        thread.join(TIMEOUT)
    assert not thread.is_alive()


def get_statuses(events):
    return [event.status for event in events if event.status]


def get_starts(events):
    return [event.label for event in events if event.event == "start"]


def get_segments(events, person=None):
    """Return the final segments, after checking that they are contiguous and were announced."""
    own = [event for event in events if event.person == person and event.event != "status"]
    segments, label = [], None
    for event in own:
        if event.event == "start":
            label = event.label
            continue
        assert event.label in (None, label)
        assert event.segment.start_frame < event.segment.end_frame
        segments.append(event.segment)
    for before, after in pairwise(segments):
        assert (before.end, before.end_frame) == (after.start, after.start_frame)
    return segments


@contextmanager
def open_os_pipe():
    """Yield the two ends of a pipe, unbuffered."""
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb", 0) as reader, open(write_descriptor, "wb", 0) as writer:
        yield reader, writer


@contextmanager
def run_process(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_ffmpeg(path, *output, loops=-1, **options):
    """Send the packets of `path` in real time."""
    source = "-re", "-stream_loop", loops, "-i", path
    return run_process("ffmpeg", "-v", "fatal", *source, "-c", "copy", *output, **options)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serve_http(directory=".", port=0, handler=QuietHandler, certificate=None):
    """Yield the address of a server of `directory`. `certificate` also holds its key."""
    with ThreadingHTTPServer(("127.0.0.1", port), partial(handler, directory=directory)) as server:
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serve_rtsp(port, password, path):
    """Run MediaMTX, which gives `path` in a loop to the user "viewer" at /camera."""
    services = "api metrics pprof playback rtmp hls webrtc srt".split()
    config = dict.fromkeys(services, False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": "viewer", "pass": password, "permissions": [{"action": "read"}]},
        ],
        "paths": {"camera": {}},
    }
    Path("mediamtx.yml").write_text(json.dumps(config))
    with run_process("mediamtx", "mediamtx.yml", stdout=subprocess.DEVNULL):
        wait_until(lambda: is_listening(port))
        address = f"rtsp://127.0.0.1:{port}/camera"
        with run_ffmpeg(path, "-f", "rtsp", "-rtsp_transport", "tcp", address):
            yield
