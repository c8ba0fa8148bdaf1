"""Browser fixtures, and a video whose pixels encode the frame number."""

import io
import shutil
import time
from contextlib import ExitStack, contextmanager

import av
import numpy as np
import pytest
from firefox import launch_firefox
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import actline
from timelines import save_timeline
from videos import HEIGHT, WIDTH, write_video

expect.set_options(timeout=20_000)

# Returns the player's rectangle, or null while it is loading or seeking.
_GET_PLAYER_BOX = """() => {
  const video = document.querySelector("video"), still = document.querySelector("#still");
  const isReady = video.readyState > 1 && !video.seeking && !video.hidden && still.complete;
  const { x, y, width, height } = video.getBoundingClientRect();
  return isReady ? { x, y, width, height } : null;
}"""
_GET_STATE = """() => {
  const { readyState, seeking, hidden, currentTime, error, src } = document.querySelector("video");
  return { readyState, seeking, hidden, currentTime, error: error?.message, src };
}"""


def write_numbered(path, **options):
    """Write 150 frames, each with its number in binary as eight vertical bars."""
    bits = (np.arange(150)[:, None] >> np.arange(WIDTH) // 20) & 1
    frames = np.broadcast_to(255 * bits[:, None, :, None], (150, HEIGHT, WIDTH, 3))
    return write_video(path, frames.astype(np.uint8), **options)


def write_delayed(path, video_start, audio_start):
    """Write the numbered video with tracks that start at these times in seconds.

    An `audio_start` of None omits the audio. In an MP4, an edit list hides negative times.
    """
    codec = "libvpx-vp9" if path.suffix == ".webm" else "libx264"
    source_path = write_numbered(path.with_stem("source"), codec=codec)
    options = {"movie_timescale": "1000"} if path.suffix == ".mp4" else {}  # as most writers use
    with av.open(source_path) as source, av.open(path, "w", container_options=options) as target:
        video = target.add_stream_from_template(source.streams.video[0])
        if audio_start is not None:
            audio = target.add_stream("libopus", 48000, layout="mono")
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 288_000), np.float32), "flt", "mono")
            samples.sample_rate, samples.pts = 48000, round(48000 * audio_start)
            target.mux(audio.encode(samples) + audio.encode())
        for packet in filter(lambda packet: packet.size, source.demux()):
            shift = round(video_start / packet.time_base)
            packet.pts += shift
            packet.dts = (
                packet.pts - 4 * packet.duration if packet.dts is None else packet.dts + shift
            )
            packet.stream = video
            target.mux(packet)
    return path


def expect_frame(page, expected):
    """Wait until the player's pixels show frame `expected`. `page` may be a `FirefoxPage`."""
    deadline, actual = time.monotonic() + 30, None
    while time.monotonic() < deadline:
        if box := page.evaluate(_GET_PLAYER_BOX):
            image = np.asarray(Image.open(io.BytesIO(page.screenshot(clip=box))))
            height, width = image.shape[:2]
            bar_width = min(width, height * WIDTH / HEIGHT) / 8  # The video may be pillarboxed.
            centres = (width / 2 + (np.arange(8) - 3.5) * bar_width).astype(int)
            actual = (image[height // 2, centres, 1] > 128) @ 2 ** np.arange(8)
            if actual == expected:
                return
        time.sleep(0.05)
    pytest.fail(f"the player shows frame {actual}, not {expected}: {page.evaluate(_GET_STATE)}")


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("a #1 100%") / "match.mp4")


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("requires chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])


@contextmanager
def open_checked_page(browser):
    """Yield a page, and fail on any script error or any request to another machine."""
    page, errors = browser.new_page(), []
    local_prefixes = "file:", "data:", "blob:", "http://127.0.0.1:"
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda r: r.url.startswith(local_prefixes) or errors.append(r.url))
    yield page
    page.close()
    assert not errors


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def page(request, tmp_path_factory):
    if request.param == "chromium":
        manager = open_checked_page(request.getfixturevalue("browser"))
    elif executable := shutil.which("firefox-esr") or shutil.which("firefox"):
        manager = launch_firefox(executable, tmp_path_factory.mktemp("profile"))
    else:
        pytest.skip("requires firefox-esr or firefox on the PATH")
    with manager as page:
        yield page


@pytest.fixture
def open_review(browser):
    """Return a function that serves some timelines and opens the first."""

    def open_page(*timelines):
        for result in timelines:
            save_timeline(result, "csv,html")
        server = stack.enter_context(actline.review("out", browser=False, wait=False))
        page = stack.enter_context(open_checked_page(browser))
        page.goto(f"{server.url}0/")
        return page

    with ExitStack() as stack:
        yield open_page


def press_keys(page, keys):
    """Press the space-separated `keys`. One that starts with a quote is typed as text."""
    for key in keys.split():
        page.keyboard.type(key[1:]) if key.startswith("'") else page.keyboard.press(key)
