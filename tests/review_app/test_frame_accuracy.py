"""The pixels that Chromium and Firefox display, against the frame number that the page states."""

from pathlib import Path

import pytest
from pages import browser as browser, expect_frame, page as page, write_delayed

import actline
from actline.video.inputs import open_video
from timelines import build_timeline, save_timeline

_CLICK_CARD = "(index) => document.querySelectorAll('.card')[index].click()"


def save_result(path, starts):
    video = open_video(path)
    frames = *starts, video.frame_count
    save_timeline(
        build_timeline("x" * len(starts), frames, path=str(path), player_offset=video.clock_start),
        "html",
    )
    return 150 - video.frame_count  # the frames that an edit list hides


def expect_cards(page, starts, hidden_count):
    for index in reversed(range(len(starts))):
        page.evaluate(_CLICK_CARD, index)
        expect_frame(page, starts[index] + hidden_count)


@pytest.mark.parametrize(
    ("name", "video_start", "audio_start"),
    [
        ("a.mp4", 0, 0),
        ("a.mp4", 1.4, None),
        ("a.mp4", 1.4, 0.6),
        ("a.mp4", -0.8, None),
        ("a.webm", 1.4, None),
        ("a.webm", 1.4, 0.6),
        ("a.mkv", 0, 0.7),
    ],
)
def test_cards_show_their_first_frame(page, tmp_path, name, video_start, audio_start):
    starts = 0, 9, 47, 98, 128
    hidden_count = save_result(write_delayed(tmp_path / name, video_start, audio_start), starts)
    with actline.review("out", browser=False, wait=False) as server:
        page.goto(f"{server.url}0/")
        expect_cards(page, starts, hidden_count)
    page.goto(Path("out/a/report.html").absolute().as_uri())
    # Without the server, Firefox cannot reach all frames of some files. See the next test.
    expect_cards(page, starts[: 2 if name == "a.mkv" else 4], hidden_count)


def test_report_warns_where_firefox_cannot_seek_exactly(page, tmp_path, request):
    save_result(write_delayed(tmp_path / "a.mkv", 0, 0), (0, 47))
    page.goto(Path("out/a/report.html").absolute().as_uri())
    expect_frame(page, 0)
    page.evaluate(_CLICK_CARD, 1)
    if "chromium" in request.node.callspec.id:
        expect_frame(page, 47)
    has_warning = page.evaluate("() => !document.querySelector('#inexact').hidden")
    assert has_warning == ("firefox" in request.node.callspec.id)
