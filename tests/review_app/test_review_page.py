import threading
from dataclasses import replace
from pathlib import Path

import pytest
from pages import (
    browser as browser,
    expect_frame,
    open_checked_page,
    open_review as open_review,
    press_keys,
    video as video,
    write_numbered,
)
from playwright.sync_api import expect

import actline
from actline import Match, Matches, Timeline, progress
from actline.review_app import routes as review_routes
from actline.review_app.edits import keep_reviewed
from actline.tasks.repetitions.numbering import renumber_repetitions
from timelines import build_timeline


def read_saved(page, directory="out/match"):
    expect(page.locator("#saved")).to_have_text("Saved")
    segments = Timeline.load(directory).segments
    expect(page.locator("#cards .card")).to_have_count(len(segments))
    return [(s.start_frame, s.label, bool(s.reviewed)) for s in segments]


def test_keyboard_edits_are_saved(open_review, video):
    page = open_review(build_timeline(path=str(video)))
    original = read_saved(page)
    press_keys(page, "z s c r 'ju Tab Enter . . ,")  # The first two are impossible here.
    assert read_saved(page) == [(0, "run", True), (51, "jump", True), (100, "jump", False)]
    expect_frame(page, 51)
    press_keys(page, "m Shift+ArrowRight s x")
    assert read_saved(page) == [(0, "run", True), (51, "jump", True), (76, None, True)]
    press_keys(page, "Home ArrowRight i Shift+ArrowRight o '<b>wave Enter")
    assert read_saved(page)[:3] == [(0, "run", True), (1, "<b>wave", True), (27, "run", True)]
    expect(page.locator("#current-name")).to_have_text("2 · <b>wave ✓")
    press_keys(page, "ArrowRight ArrowRight [")
    assert read_saved(page)[2][0] == 28
    press_keys(page, "Control+z " * 10)
    assert read_saved(page) == original
    press_keys(page, "Control+Shift+z")
    assert read_saved(page)[0] == (0, "run", True)


def test_seek_never_interrupts_previous_seek(open_review, video):
    page = open_review(build_timeline(path=str(video)))
    press_keys(page, "ArrowRight")
    expect_frame(page, 1)
    target = page.evaluate("""() => {
      document.querySelectorAll(".card").forEach((card, index) => index && card.click());
      return document.querySelector("video").currentTime;
    }""")
    assert int(25 * target) == 50
    expect_frame(page, 100)


def test_drag_moves_boundary(open_review, video):
    page = open_review(build_timeline(path=str(video)))
    box = page.locator("#strip").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 100 / 150, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 120 / 150, box["y"] + 60, steps=3)
    expect_frame(page, 120)
    page.mouse.up()
    assert read_saved(page)[2] == (120, "jump", True)


def test_least_certain_cycles_through_unreviewed_segments(open_review):
    first, second, third = (original := build_timeline()).segments
    segments = first, replace(second, confidence=0.1, reviewed=True), replace(third, confidence=0.5)
    page = open_review(replace(original, segments=segments))
    for name in ("3 · jump", "1 · run", "3 · jump"):
        press_keys(page, "u")
        expect(page.locator("#current-name")).to_have_text(name)


def test_unplayable_video_gets_frame_exact_preview(open_review, tmp_path):
    page = open_review(
        build_timeline(path=str(write_numbered(tmp_path / "match.avi", codec="mpeg4")))
    )
    for key, frame in (("ArrowDown", 50), ("ArrowLeft", 49), ("End", 149)):
        press_keys(page, key)
        expect_frame(page, frame)


@pytest.mark.parametrize("start", [10, 0])
def test_variable_frame_rate_with_unstored_offset(open_review, tmp_path, start):
    timestamps = [start + n + 3 * min(n, 5) for n in range(150)]
    path = write_numbered(tmp_path / "match.webm", codec="libvpx-vp9", pts=timestamps)
    segments = actline.split(path).segments
    merged = replace(segments[0], end=segments[-1].end, end_frame=150)
    page = open_review(
        replace(build_timeline(path=str(path)), segments=(merged,), duration=merged.end)
    )
    routes = []
    page.route("**/times", lambda route: routes.append(route))
    page.reload()
    press_keys(page, "ArrowRight ArrowRight")
    page.wait_for_timeout(500)  # The player seeks before the frame times arrive.
    while not routes:
        page.wait_for_timeout(50)
    routes[0].continue_()
    press_keys(page, "s")
    expect_frame(page, 2)
    assert read_saved(page)[1][0] == 2
    assert Timeline.load("out/match").segments[1].start == 0.32


def set_fields(result, **columns):
    """Set each named field of the segments from a sequence with one value for each."""
    segments = (
        replace(segment, **{name: values[index] for name, values in columns.items()})
        for index, segment in enumerate(result.segments)
    )
    return replace(result, segments=tuple(segments))


@pytest.fixture
def stub_find(monkeypatch):
    def find(paths, text, top):
        matches = (Match(2 + n, 2.2 + n, 0.5 + n / 10) for n in range(len(paths)))
        return [Matches(path, (match,)) for path, match in zip(paths, matches, strict=True)]

    monkeypatch.setitem(vars(actline), "find", find)


def test_tabs_keep_each_others_edits(open_review, browser):
    page = open_review(build_timeline())
    with open_checked_page(browser) as other:
        other.goto(page.url)
        press_keys(page, "r 'mine Enter")
        read_saved(page)
        press_keys(other, "End r 'other Enter")
        assert [row[1] for row in read_saved(other)] == ["mine", None, "other"]
        page.reload()
        press_keys(page, "z")
        assert read_saved(page) == [(0, "run", False), (50, None, False), (100, "other", True)]

        press_keys(page, "Home r 'late")
        other.reload()
        press_keys(other, "r 'early Enter")
        read_saved(other)
        page.evaluate("() => dispatchEvent(new Event('focus'))")
        expect(page.locator(".card").first).to_contain_text("early")
        press_keys(page, "Enter")
    expect(page.locator("#toast")).to_contain_text("“late” was not saved")
    assert Timeline.load("out/match").segments[0].label == "early"


def test_label_field_saves_only_typed_text(open_review):
    page = open_review(build_timeline())
    original = read_saved(page)
    page.dblclick("[data-command=rename]")
    expect(page.locator("#label")).to_be_focused()
    assert read_saved(page) == original
    press_keys(page, "'walk")
    page.locator(".card").last.click()
    expect(page.locator("#toast")).to_contain_text("Press Enter to save")
    page.dblclick("[data-command=confirm]")
    assert read_saved(page) == [(0, "walk", True), *original[1:]]

    press_keys(page, "ArrowRight o Escape End r 'hop Enter")
    assert read_saved(page) == [(0, "walk", True), original[1], (100, "hop", True)]


def test_text_typed_in_full_screen_is_label(open_review, video):
    page = open_review(build_timeline(path=str(video)))
    press_keys(page, "f")
    page.wait_for_function("() => document.fullscreenElement")
    press_keys(page, "ArrowRight r 'smash")
    expect(page.locator("#label")).to_be_in_viewport()
    press_keys(page, "Enter")
    assert read_saved(page) == [(0, "smash", True), (50, None, False), (100, "jump", False)]


def test_keys_do_not_edit_during_search_or_behind_filter(open_review, video, stub_find):
    page = open_review(build_timeline(path=str(video)))
    original = read_saved(page)
    press_keys(page, "ArrowRight Alt+ArrowRight Backspace / 'goal Enter")
    expect(page.locator("#hits .card")).to_be_focused()
    press_keys(page, "Backspace 'smxc")
    expect(page.locator("#query")).to_have_value("goasmxc")
    page.locator("#hits .card").click()
    expect(page.locator("#frame")).to_have_text("54")
    press_keys(page, "x Escape Home")
    page.locator("#filters button", has_text="jump").click()
    press_keys(page, "x")
    expect(page.locator("#toast")).to_contain_text("filter hides segment 1")
    assert read_saved(page) == original


def test_tags_are_corrected_and_rejected(open_review):
    page = open_review(set_fields(build_timeline(), tags=[("robot",), ("ship", "sea"), ("sky",)]))
    press_keys(page, "g 'dragon,se Tab Enter ArrowDown")
    page.click("[data-command=reject]")
    assert read_saved(page)[:2] == [(0, "run", False), (50, None, True)]
    assert [s.tags for s in Timeline.load("out/match").segments] == [
        ("dragon", "sea"),
        (),
        ("sky",),
    ]
    page.click("[data-command=undo]")
    expect(page.locator("#current-name")).to_contain_text("ship")
    page.click("[data-command=redo]")
    expect(page.locator("#current-name")).not_to_contain_text("ship")


def test_guess_is_marked_unsure_and_accepted(open_review):
    page = open_review(set_fields(build_timeline(), label_probability=[0.9, 0.3, 0.8]))
    expect(page.locator(".card .guess:visible")).to_have_text("Unsure: wild guess? 30%")
    expect(page.locator(".card").first).to_contain_text("90%")
    expect(page.locator("#filters")).not_to_contain_text("wild guess")
    press_keys(page, "a ArrowDown a")
    assert read_saved(page)[:2] == [(0, "run", False), (50, "wild guess", True)]
    assert Timeline.load("out/match").segments[1].action.probability == 1


def test_repetition_edits_update_sets(open_review):
    result = set_fields(build_timeline(level="repetition", model=None), repetition=[1, 2, 3])
    page = open_review(
        renumber_repetitions(set_fields(result, actions=[None] * 3, known=[None] * 3))
    )
    press_keys(page, "Shift+ArrowRight s Shift+R 'crunch Enter")
    expect(page.locator("#sets")).to_contain_text("crunch, 4 times, 1.5 s each")
    press_keys(page, "x")
    expect(page.locator(".card .name")).to_contain_text(
        ["crunch 1", "Pause", "crunch 2", "crunch 3"]
    )
    assert Timeline.load("out/match").count == 3


def test_click_on_unmarked_time_seeks_there(open_review):
    page = open_review(set_fields(build_timeline(), transition=[None] * 3))
    width = page.locator("#strip").bounding_box()["width"]
    page.locator("#strip").click(position={"x": width * 80.5 / 150, "y": 60})
    expect(page.locator("#frame")).to_have_text("80")


def test_edit_begun_during_teaching_is_saved(open_review, monkeypatch):
    can_finish = threading.Event()

    def teach(workspace, task):
        progress.report_progress("Reading", 0.5)
        can_finish.wait(60)
        predicted = build_timeline(("a", "b"), (0, 120, 150))
        workspace.documents[0].apply_edit(lambda current: keep_reviewed(current, predicted))
        return {"model": "m", "errors": [], "message": "Frame accuracy 0.87."}

    monkeypatch.setattr(review_routes, "teach_and_relabel", teach)
    page = open_review(build_timeline())
    press_keys(page, "c Shift+T ArrowDown r 'mine")
    expect(page.locator("#task progress")).to_have_attribute("value", "0.5")
    can_finish.set()
    expect(page.locator("#taught")).to_contain_text("Frame accuracy 0.87.")
    expect(page.locator("#cards .card").last).to_contain_text("frames 120")
    press_keys(page, "Enter")
    assert read_saved(page) == [(0, "run", True), (50, "a", False), (100, "mine", True)]
    press_keys(page, "z z")
    assert read_saved(page) == [(0, "run", True), (50, None, False), (100, "jump", False)]


def test_hits_play_persist_and_export(open_review, video, tmp_path, stub_find):
    other = write_numbered(tmp_path / "other.mp4")
    page = open_review(
        build_timeline(path=str(video)), build_timeline(path=str(other), source="other.mp4")
    )
    page.route("**/1/video", lambda route: None)  # Stall the request until `unroute`.
    press_keys(page, "/ 'goal Enter")
    expect(page.locator("#hits img").first).to_have_js_property("naturalWidth", 160)
    press_keys(page, "Enter")
    expect(page.locator("#frame")).to_have_text("75")
    page.wait_for_timeout(500)  # The hit is playing before the video's metadata arrives.
    page.unroute("**/1/video")
    expect(page.locator("#frame")).to_have_text("79")
    expect_frame(page, 79)

    page.locator("#hits input").first.check()
    press_keys(page, "Escape")
    page.reload()
    page.click("#show-found")
    page.select_option("#format", "csv")
    page.click("#export")
    expect(page.locator("#found-note")).to_contain_text(str(Path("found-goal/selects.csv")))
    expect(page.locator("#found-note")).to_be_in_viewport()
    rows = Path("out/found-goal/selects.csv").read_text().splitlines()
    assert rows[1:] == ["other.mp4,3.0,3.2,0.6"]
    press_keys(page, "Escape ArrowDown c")
    assert read_saved(page, "out/other")[1][2]
