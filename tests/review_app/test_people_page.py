"""Reviewing people in the browser, by keyboard and by mouse."""

from dataclasses import replace
from pathlib import Path

from pages import (
    browser as browser,
    expect_frame,
    open_checked_page,
    open_review as open_review,
    press_keys,
    video as video,
)
from playwright.sync_api import expect

from actline import Timeline
from timelines import build_person, build_timeline, save_timeline

PEOPLE = (
    build_person(1),
    build_person(2, ("wave",), (30, 140), y=70),
    build_person(3, ("sit",), (110, 140)),
)
NAME = "<img src=x onerror=alert(1)>"


def read_people(page):
    expect(page.locator("#saved")).to_have_text("Saved")
    people = Timeline.load("out/match").people
    expect(page.locator("#lane-names button")).to_have_count(len(people))
    return {p.display_name: [(s.start_frame, s.label) for s in p.segments] for p in people}


def get_lane_point(page, person_id, frame):
    name = page.locator(f"#lane-names [data-person='{person_id}']").bounding_box()
    strip = page.locator("#strip").bounding_box()
    return strip["x"] + strip["width"] * frame / 150, name["y"] + name["height"] / 2


def test_keyboard_edits_of_people_are_saved_and_undone(open_review):
    page = open_review(build_timeline(people=PEOPLE))
    original = read_people(page)
    press_keys(page, "x Delete")
    expect(page.locator("#toast")).to_contain_text("Select a person")
    press_keys(page, "Shift+ArrowDown Home x")
    expect(page.locator("#toast")).to_have_text("Person 1 is not in this frame.")
    assert read_people(page) == original

    press_keys(page, "ArrowDown n")
    page.keyboard.insert_text(NAME)
    press_keys(page, "Enter Shift+ArrowRight s r 'hop Enter w ArrowDown")
    expect(page.locator("#people .card").first).to_be_focused()
    press_keys(page, "Enter")
    merged = [(20, "walk"), (45, "hop"), (60, "fall"), (100, None), (110, "sit")]
    assert read_people(page) == {NAME: merged, "Person 2": original["Person 2"]}
    expect(page.locator("#current-name")).to_have_text(f"{NAME} · sit")

    press_keys(page, "ArrowLeft p Shift+S")
    assert read_people(page)["Person 3"] == [(109, "wave")]
    expect(page.locator("#tab-person")).to_have_text("Person 3")
    press_keys(page, "Delete")
    assert list(read_people(page)) == [NAME, "Person 2"]
    press_keys(page, "z " * 6)
    assert read_people(page) == original
    assert Timeline.load("out/match") == build_timeline(people=PEOPLE)


def test_mouse_edits_of_people_are_saved(open_review, video):
    page = open_review(build_timeline(path=str(video), people=PEOPLE))
    page.mouse.move(*get_lane_point(page, 1, 60))
    page.mouse.down()
    page.mouse.move(*get_lane_point(page, 1, 70), steps=2)
    page.mouse.up()
    assert read_people(page)["Person 1"] == [(20, "walk"), (70, "fall")]

    screen = page.locator("#screen").bounding_box()
    zoom = min(screen["width"] / 160, screen["height"] / 120)
    centre = screen["x"] + screen["width"] / 2, screen["y"] + screen["height"] / 2
    press_keys(page, "b")  # The boxes would cover the pixels that encode the frame number.
    expect_frame(page, 70)
    press_keys(page, "b")
    page.evaluate("() => new Promise(requestAnimationFrame)")
    page.mouse.click(centre[0], centre[1] + 30 * zoom)
    expect(page.locator("#current-name")).to_have_text("Person 2 · wave")
    page.click("[data-command=mergeTracks]")
    page.click("#lane-names [data-person='1']")
    expect(page.locator("#toast")).to_contain_text("are at different positions")
    page.click("[data-command=deletePerson]")
    assert list(read_people(page)) == ["Person 1", "Person 3"]

    page.mouse.click(*get_lane_point(page, 3, 120.5))
    page.click("[data-command=mergeTracks]")
    page.click("#people [data-person='1']")
    assert [label for _, label in read_people(page)["Person 3"]] == ["walk", "fall", None, "sit"]


def test_tabs_keep_each_others_edits_of_people(open_review, browser):
    page = open_review(build_timeline(people=PEOPLE))
    with open_checked_page(browser) as other:
        other.goto(page.url)
        press_keys(page, "Shift+ArrowDown n 'Ann Enter Shift+ArrowDown Delete")
        read_people(page)
        press_keys(other, "Shift+ArrowDown r 'hop Enter")
        assert read_people(other) == {
            "Ann": [(20, "hop"), (60, "fall")],
            "Person 3": [(110, "sit")],
        }
        press_keys(page, "Shift+ArrowDown Delete")
        expect(page.locator("#toast")).to_contain_text("that person was changed elsewhere")
        press_keys(page, "z")
        assert list(read_people(page)) == ["Ann", "Person 2", "Person 3"]


def test_report_filters_people_by_label_and_name(browser):
    people = replace(PEOPLE[0], name=f"Ann {NAME}</script>"), *PEOPLE[1:]
    save_timeline(build_timeline(people=people, max_people=2), "html")
    with open_checked_page(browser) as page:
        page.goto(Path("out/match/report.html").absolute().as_uri())
        names = page.locator("#lane-names button")
        expect(names).to_have_text([people[0].name, "Person 2", "Person 3"])
        expect(page.locator("#crowd")).to_contain_text("only the 2 largest")
        page.fill("#query", "ann")
        expect(names).to_have_text([people[0].name])
        page.fill("#query", "")
        page.click("#filters button:has-text('fall')")
        expect(page.locator("#people .card")).to_have_count(1)
        page.click("#people .card")
        expect(page.locator("#frame")).to_have_text("60")
