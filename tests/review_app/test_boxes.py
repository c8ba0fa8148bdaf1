"""The boxes that Chromium and Firefox draw, against a marker in the video's own pixels."""

import io
import time
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from pages import browser as browser, page as page
from PIL import Image

import actline
from actline.pipeline.segments import build_segments, build_timeline
from actline.video.inputs import open_video
from timelines import build_person, save_timeline
from videos import write_video

FRAME_COUNT, WIDTH, HEIGHT = 24, 240, 160
# It jumps in every frame, so a box that is one frame late is far from it.
BOXES = [(16 + 72 * (n % 3), 32 + 4 * n, 40, 24) for n in range(FRAME_COUNT)]
_PRESS_KEY = (
    "(key) => document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}))"
)
_GET_SCREEN = """() => {
  const { x, y, width, height } = document.querySelector("#screen").getBoundingClientRect();
  return { x, y, width, height };
}"""
# Returns the extent of what is drawn on the canvas below the caption, and the frame number.
_GET_OUTLINE = """() => {
  const canvas = document.querySelector("#boxes"), { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height), xs = [], ys = [];
  for (let i = 0; i < width * height; i++) {
    if (data[4 * i + 3] > 200) xs.push(i % width), ys.push(Math.floor(i / width));
  }
  const extent = [Math.min(...xs), Math.max(...xs), Math.max(...ys)];
  const frame = parseInt(document.querySelector("#frame").textContent);
  return [extent.map((n) => n / devicePixelRatio), frame];
}"""


# Plays the video, and returns the time and the outline's left edge of each presented frame.
_PLAY = f"""async () => {{
  const video = document.querySelector("video"), samples = [];
  const record = (_, {{ mediaTime }}) => {{
    if (video.paused) return;
    samples.push([mediaTime, ({_GET_OUTLINE})()[0][0]]);
    video.requestVideoFrameCallback(record);
  }};
  video.onplaying = () => video.requestVideoFrameCallback(record);
  video.muted = true;
  ({_PRESS_KEY})(" ");
  await new Promise((resolve) => video.addEventListener("pause", resolve));
  return samples;
}}"""


def save_result(path, quarter_turns=0, pixel_aspect=1, crop=None, **options):
    """Write a video that displays a white rectangle at each of `BOXES`, and its result."""
    frames = np.zeros((FRAME_COUNT, HEIGHT, WIDTH, 3), np.uint8)
    for frame, (x, y, width, height) in zip(frames, BOXES, strict=True):
        frame[y : y + height, x : x + width] = 255

    def configure(stream):
        stream.cctx.sample_aspect_ratio = Fraction(pixel_aspect)
        stream.set_display_rotation(90 * quarter_turns)

    stored = np.rot90(frames, -quarter_turns, (1, 2))[:, :, ::pixel_aspect]
    video = open_video(write_video(path, stored, configure=configure, **options))
    assert (video.display.width, video.display.height) == (WIDTH, HEIGHT)
    keyframes = tuple((frame, *box) for frame, box in enumerate(BOXES))
    person = build_person(1, (None,), (0, FRAME_COUNT), keyframes=keyframes)
    timeline = build_timeline(video, "shot", build_segments(video, []))
    save_timeline(replace(timeline, people=(person,), crop=crop), "html")


def expect_box_on_marker(page, expected_frame):
    deadline = time.monotonic() + 30
    while True:
        outline, frame = page.evaluate(_GET_OUTLINE)
        image = Image.open(io.BytesIO(page.screenshot(clip=page.evaluate(_GET_SCREEN))))
        rows, columns = np.nonzero(np.asarray(image)[..., :3].min(axis=2) > 230)
        marker = [columns.min(), columns.max(), rows.max()] if len(rows) else None
        is_drawn = marker and None not in outline
        if frame == expected_frame and is_drawn and np.abs(np.subtract(outline, marker)).max() < 6:
            return
        assert time.monotonic() < deadline, f"frame {frame}: box {outline}, marker {marker}"
        time.sleep(0.05)


def expect_boxes(page, url):
    page.goto(url)
    expect_box_on_marker(page, 0)
    for key in ("End", "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowLeft"):
        page.evaluate(_PRESS_KEY, key)
    expect_box_on_marker(page, FRAME_COUNT - 5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"quarter_turns": 1, "pixel_aspect": 2, "crop": (8, 8, 220, 148)}),
        ("a.mp4", {"pts": [n + 3 * min(n, 9) for n in range(FRAME_COUNT)]}),
    ],
)
def test_report_draws_boxes_on_displayed_frame(page, tmp_path, name, options):
    save_result(tmp_path / name, **options)
    expect_boxes(page, Path("out/a/report.html").absolute().as_uri())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.webm", {"codec": "libvpx-vp9", "quarter_turns": 2}),
        ("a.avi", {"codec": "mpeg4", "pixel_aspect": 2}),
    ],
)
def test_review_draws_boxes_on_displayed_frame(page, tmp_path, name, options):
    save_result(tmp_path / name, **options)
    with actline.review("out", browser=False, wait=False) as server:
        expect_boxes(page, f"{server.url}0/")


def test_boxes_follow_presented_frames_during_playback(page, tmp_path):
    save_result(tmp_path / "a.mp4", rate=8)
    page.goto(Path("out/a/report.html").absolute().as_uri())
    expect_box_on_marker(page, 0)
    screen = page.evaluate(_GET_SCREEN)
    zoom = min(screen["width"] / WIDTH, screen["height"] / HEIGHT)
    times, edges = np.transpose(page.evaluate(_PLAY))
    expected = [BOXES[int(8 * time + 0.01)][0] for time in times]
    assert (edges - screen["width"] / 2) / zoom + WIDTH / 2 == pytest.approx(expected, abs=3)
