from dataclasses import replace

import pytest
from pages import browser as browser, expect_frame, open_checked_page, video as video
from playwright.sync_api import expect

from actline import Action
from actline.exporters.report import to_html
from actline.results import RepetitionSet
from actline.tasks.repetitions.numbering import renumber_repetitions
from timelines import build_timeline
from videos import make_three_shots, write_video


@pytest.fixture
def open_report(browser, tmp_path):
    def open_page(result, **options):
        (tmp_path / "out").mkdir()
        (tmp_path / "out/report.html").write_bytes(
            to_html(result, tmp_path / "out", **options).encode()
        )
        page.goto((tmp_path / "out/report.html").as_uri())
        return page

    with open_checked_page(browser) as page:
        yield open_page


def build_single_frame_segments(video):
    return build_timeline(["run", "jump", None] * 50, range(151), path=str(video))


def test_clicks_and_keys_show_the_exact_frame(open_report, video):
    page = open_report(build_timeline(path=str(video)))
    page.locator(".card").nth(2).click()
    expect_frame(page, 100)
    expect(page.locator(".card").nth(2)).to_contain_text("frames 100\u2013150")
    page.locator("#strip").click()
    expect_frame(page, 50)
    expect(page.locator(".card").nth(1)).to_contain_class("current")
    for key, frame in (("ArrowLeft", 49), ("ArrowUp", 0), ("Shift+ArrowRight", 25), ("End", 149)):
        page.keyboard.press(key)
        expect_frame(page, frame)
    expect(page.locator("#fallback")).to_be_hidden()
    expect(page.locator("#tools")).to_have_count(0)


def test_partial_timeline_plays_only_its_range(open_report, video):
    full = build_timeline(frames=(0, 60, 70, 150), labels=("a", "b", "c"), path=str(video))
    page = open_report(replace(full, segments=full.segments[1:2]))
    expect_frame(page, 60)
    page.keyboard.press("l")
    expect(page.locator("#frame")).to_have_text("69")
    expect_frame(page, 69)
    page.keyboard.press("j")
    expect(page.locator("#frame")).to_have_text("60")


def test_list_follows_playback_and_narrow_viewport_keeps_player_visible(open_report, video):
    page = open_report(build_single_frame_segments(video))
    page.set_viewport_size({"width": 390, "height": 780})
    page.locator(".card").nth(130).click()
    expect_frame(page, 130)
    expect(page.locator("video")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Space")
    expect(page.locator("#current-name")).to_have_text("150 · No known action")
    expect(page.locator(".card").last).to_be_in_viewport()
    assert page.evaluate("() => document.documentElement.scrollWidth") == 390


def test_dense_strip_opens_zoomed_in(open_report):
    template = build_timeline()
    segments = tuple(
        replace(
            template.segments[0],
            start=2 * n,
            end=2 * n + 2,
            start_frame=50 * n,
            end_frame=50 * n + 50,
        )
        for n in range(1500)
    )
    page = open_report(replace(template, segments=segments, duration=3000, frames=75_000))
    expect(page.locator("#filters button").last).to_contain_text("50:00")
    for x, name in ((20, "1 · run"), (60, "2 · run")):
        page.locator("#strip").click(position={"x": x, "y": 60})
        expect(page.locator("#current-name")).to_have_text(name)
    page.keyboard.press("0")
    page.locator("#strip").click()
    assert abs(int(page.inner_text("#current-name").split()[0]) - 750) <= 2


def test_thumbnails_replace_unplayable_video(open_report, tmp_path):
    page = open_report(
        build_timeline(
            path=str(write_video(tmp_path / "a.mpg", make_three_shots(), codec="mpeg2video"))
        )
    )
    expect(page.locator("video")).to_be_hidden()
    page.locator(".card").nth(2).click()
    thumbnail = page.locator(".card img").nth(2)
    expect(page.locator("#still")).to_be_visible()
    expect(page.locator("#still")).to_have_attribute("src", thumbnail.get_attribute("src"))
    expect(thumbnail).to_have_js_property("naturalWidth", 160)


def test_missing_video_is_reported_and_can_be_chosen(open_report, video, tmp_path):
    page = open_report(build_timeline(path=str(tmp_path / "my take.mp4")))
    expect(page.locator("#fallback")).to_contain_text(f"{tmp_path.name}/my take.mp4")
    page.locator(".card").nth(1).click()
    page.set_input_files("#file", video)
    expect_frame(page, 50)


def test_filters_preserve_position_and_hide_unknown_rankings(open_report, video):
    page = open_report(build_single_frame_segments(video))
    assert "wild guess" not in page.content()
    page.locator(".card").nth(120).click()
    for name, count in (("No known action", 50), ("run", 50), ("All", 150)):
        page.locator("#filters button", has_text=name).click()
        expect(page.locator(".card:visible")).to_have_count(count)
        expect(page.locator(".card").nth(122 if "No" in name else 120)).to_be_in_viewport()
    page.fill("#query", "JUM")
    expect(page.locator(".card:visible")).to_have_count(50)


def test_labels_and_names_are_escaped(open_report):
    label = '</script><img src=x onerror="document.title=1">{{ 7*7 }}'
    page = open_report(
        build_timeline((label, None, "run"), path="/<i>a.mp4", error="<u>is truncated")
    )
    expect(page.locator(".card").first).to_contain_text(label)
    expect(page.locator("h1")).to_have_text("<i>a.mp4")
    expect(page.locator("#error")).to_have_text("<u>is truncated")


def test_text_filter_matches_whole_words_and_escape_clears_it(open_report):
    tags = ("old man", "buildings"), ("woman",), ("two men",)
    segments = (replace(s, tags=t) for s, t in zip(build_timeline().segments, tags, strict=True))
    page = open_report(replace(build_timeline(), segments=tuple(segments)))
    for query, expected in (("man", "13"), ("women", "2"), ("a building", "1"), ("men jump", "3")):
        page.fill("#query", query)
        expect(page.locator(".card:visible .number")).to_have_text(list(expected))
    page.keyboard.press("Escape")
    expect(page.locator(".card:visible")).to_have_count(3)
    expect(page.locator("#query")).to_have_value("")


def test_report_links_to_index(open_report):
    page = open_report(build_timeline(), index_url="../index-2.html")
    expect(page.get_by_label("All videos")).to_have_attribute("href", "../index-2.html")


def test_report_lists_sets(open_report):
    result = build_timeline([None] * 4, (0, 50, 105, 125, 150), level="repetition")
    segments = tuple(
        replace(segment, repetition=number, set=number)
        for segment, number in zip(result.segments, (1, 1, None, 2), strict=True)
    )
    sets = (RepetitionSet(0, 4.2, 2, (Action("crunch", 0.9),), True),)
    page = open_report(renumber_repetitions(replace(result, segments=segments, sets=sets)))
    rows = page.locator("#sets button")
    expect(rows).to_contain_text(["crunch, 2 times, 2.1 s each", "Set 2, 1 time, 1.0 s each"])
    expect(page.locator("#facts")).to_contain_text("3 repetitions")
    rows.last.click()
    expect(page.locator("#current-name")).to_have_text("Repetition 3")
