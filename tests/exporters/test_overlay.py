"""The `mp4` export: its pixels, its timing, and the files that it may replace."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import actline
from actline import InputError, Person, RepetitionSet, Timeline
from actline.exporters import fonts, overlay
from actline.exporters.fonts import rasterize_text
from actline.exporters.overlay import Overlay
from actline.exporters.stored_result import StoredResult
from actline.video.audio import AudioTrack
from actline.video.canvas import Canvas, Sprite
from actline.video.h264 import H264Converter, convert_to_yuv
from actline.video.inputs import open_video
from actline.video.render import Display, get_plane_arrays
from actline.video.stream import ReadOptions
from actline.video.tone import tone_map
from timelines import build_timeline, save_timeline
from videos import (
    compute_mean_error,
    make_tag_setter,
    make_three_shots,
    read_all_frames,
    write_video,
)

_UNDRAWN_ROWS = np.s_[..., 48:104, :, :]  # between the caption and the strip


def create_grey_frame(width, height):
    return av.VideoFrame.from_ndarray(np.full((height * 3 // 2, width), 128, np.uint8), "yuv420p")


def draw_frame(timeline, frame_index, size=(640, 360)):
    """Return the luma of a grey frame after drawing."""
    video = open_video(np.zeros((150, 2, 2, 3), np.uint8), ReadOptions(fps=25))
    video.display, frame = Display(*size), create_grey_frame(*size)
    Overlay(timeline, video).draw(frame_index / 25, frame)
    return get_plane_arrays(frame)[0]


@pytest.fixture
def drawn_texts(monkeypatch):
    texts, render_panel = [], overlay.render_panel

    def record_texts(lines, *arguments):
        texts.append([run.text for line in lines for run in line if run.text])
        return render_panel(lines, *arguments)

    monkeypatch.setattr(overlay, "render_panel", record_texts)
    return texts


def build_person(person_id, keyframes, **fields):
    segments = build_timeline(("walk", "fall"), (25, 75, 125)).segments
    return Person(person_id, 1, 5, segments, keyframes=keyframes, **fields)


def rename_first_segment(directory, label):
    path = Path(directory, "timeline.json")
    stored = json.loads(path.read_text())
    stored["segments"][0] |= {"actions": [{"label": label, "probability": 1}], "known": True}
    path.write_text(json.dumps(stored))


def test_export_keeps_frame_times_pixels_and_audio_sync():
    pts = [*range(50), *range(50, 150, 4)]
    source = write_video("a.mkv", make_three_shots()[pts], pts=pts, tone=lambda t: 0.5 * (t >= 2))
    actline.split(source, export="mp4", out="out", start=1)
    exported = open_video("out/a/timeline.mp4")
    times, images = read_all_frames(exported)
    assert times == pytest.approx(np.array(pts[25:]) / 25 - 1, abs=1e-3)
    assert (
        compute_mean_error(images[_UNDRAWN_ROWS], make_three_shots()[pts[25:]][_UNDRAWN_ROWS]) < 4
    )
    (track,) = AudioTrack.open_all(exported.path, exported.clock_start)
    onset = np.argmax(np.abs(track.read_samples(0, 2 * track.rate)[0]) > 0.2) / track.rate
    track.close()
    assert onset == pytest.approx(1, abs=0.025)
    playhead_columns = images[:, -3].astype(int).sum(axis=-1).argmax(axis=-1)
    assert playhead_columns == pytest.approx(160 * times / exported.duration, abs=3)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_converter_orients_frames_as_they_are_displayed(quarter_turns, is_mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    video = open_video(write_video("a.mp4", make_three_shots()[:1], configure=set_rotation))
    converter = H264Converter(video.display)
    frame = converter(video.first_frame)
    frame.make_writable()
    expected = convert_to_yuv(video.create_renderer(*converter.size)(video.first_frame))
    luma, u, v = get_plane_arrays(frame)
    assert compute_mean_error(luma, expected[..., 0]) < 1
    expected_chroma = expected[..., 1:].reshape(len(u), 2, -1, 2, 2).mean(axis=(1, 3))
    assert compute_mean_error(np.stack([u, v], axis=-1), expected_chroma) < 1


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_converter_tone_mapping_matches_reference(transfer):
    tags = make_tag_setter(color_trc=transfer, color_primaries=9, colorspace=9)
    images = make_three_shots()[::60] // 3 + 70
    path = write_video("a.mp4", images, pixel_format="yuv420p10le", configure=tags)
    video = open_video(path)
    converter = H264Converter(video.display)
    for _, frame in [*video.iter_frames()] * 2:  # The second pass reads the memoised values.
        y, u, v = get_plane_arrays(frame)
        codes = np.stack([y[::2, ::2], u, v], axis=-1) * 64.0
        expected = convert_to_yuv(tone_map(codes, transfer, True))
        y, u, v = get_plane_arrays(converter(frame))
        assert compute_mean_error(np.stack([y[::2, ::2], u, v], axis=-1), expected) < 1


@settings(derandomize=True, max_examples=60, deadline=None)
@given(*[st.integers(-12, 20)] * 2, *[st.integers(1, 9)] * 2, st.integers(0, 255))
def test_blend_matches_alpha_compositing_and_clips_to_frame(x, y, width, height, alpha):
    frame = create_grey_frame(16, 16)
    rgba = np.full((2 * height, 2 * width, 4), (255, 255, 255, alpha), np.uint8)
    Canvas(frame).blend(Sprite(rgba), x, y)
    expected = np.full((64, 64), 128.0)
    expected[16 + y :, 16 + x :][: 2 * height, : 2 * width] = 128 + (235 - 128) * alpha / 255
    luma, u, v = get_plane_arrays(frame)
    assert np.abs(luma - expected[16:32, 16:32]).max() <= 1
    assert (u == 128).all() and (v == 128).all()


def test_caption_shows_label_tag_count_and_score_but_no_guess(drawn_texts):
    timeline = build_timeline()
    first, unknown, last = timeline.segments
    first = replace(first, tags=("beach", "sun"), score=7.52, interval=(6, 9), score_known=True)
    last = replace(last, tags=("rejected",), reviewed=True, score=1, interval=(0, 2))
    for frame_index in (49, 50, 149):
        draw_frame(replace(timeline, segments=(first, unknown, last)), frame_index)
    assert drawn_texts == [["run", "beach · Score 7.5 (90%: 6.0 to 9.0)"], ["Shot 2"], ["jump"]]
    tagged = replace(unknown, tags=("beach", "sun"))
    draw_frame(replace(timeline, segments=(first, tagged, last)), 50)
    assert drawn_texts[-1] == ["beach", "sun"]


def test_caption_counts_repetitions_within_their_set(drawn_texts):
    timeline = build_timeline(["squat", "squat", None, "lunge"], (0, 30, 60, 90, 150))
    numbers = (1, 1), (2, 1), (None, None), (3, 2)
    segments = tuple(
        replace(segment, repetition=repetition, set=set_number)
        for segment, (repetition, set_number) in zip(timeline.segments, numbers, strict=True)
    )
    sets = RepetitionSet(0, 2.4, 2), RepetitionSet(3.6, 6, 1)
    for frame_index in (30, 60, 90):
        draw_frame(replace(timeline, level="repetition", segments=segments, sets=sets), frame_index)
    assert drawn_texts == [
        ["squat", "2 / 2", "Set 1 of 2"],
        ["Pause", "2 repetitions so far"],
        ["lunge", "1 / 1", "Set 2 of 2"],
    ]


def test_box_is_interpolated_and_tagged_only_while_person_is_present(drawn_texts):
    person = build_person(1, ((25, 100, 150, 80, 120), (124, 298, 150, 80, 120)), name="Zoë")
    timeline = build_timeline(people=(person,))
    for frame_index, left in [(24, None), (25, 100), (75, 200), (125, None)]:
        columns = np.flatnonzero(draw_frame(timeline, frame_index)[210] != 128).tolist()
        assert columns == ([] if left is None else [left, left + 1, left + 78, left + 79])
    assert [texts for texts in drawn_texts if "Zoë" in texts] == [["Zoë", "walk"], ["Zoë", "fall"]]


def test_tags_of_overlapping_people_do_not_overlap():
    keyframes = (25, 200, 150, 120, 120), (124, 200, 150, 120, 120)
    tag_row_counts = [
        (draw_frame(build_timeline(people=people), 50)[100:300, 205] != 128).sum()
        for people in (tuple(build_person(i + 1, keyframes) for i in range(n)) for n in (1, 3))
    ]
    assert tag_row_counts[1] >= 2.3 * tag_row_counts[0]


@pytest.mark.parametrize("size", [(2, 2), (320, 240), (360, 640), (3840, 2160)])
def test_long_label_stays_in_frame_at_a_legible_size(size):
    outside = build_person(1, ((25, -50, -50, 10**5, 10**5), (124, -900, 0, 80, 120)))
    luma = draw_frame(build_timeline(["H" * 500] * 3, people=(outside,)), 124, size)
    width, height = size
    if width > 2:
        is_text = luma[: height // 4] > 200
        assert is_text.any(axis=1).sum() >= max(9, min(size) / 40)
        assert is_text[:, 3 * width // 4 :].any() and (luma[: height // 4, -2:] == 128).all()


def test_text_is_shaped_and_ordered_right_to_left():
    def rasterize(text):
        return rasterize_text(text, 40, False, 1000).coverage

    joined, isolated = rasterize("سسس"), rasterize("س\u200cس\u200cس")
    assert joined.shape[1] < 0.85 * isolated.shape[1]
    # Lamed is the only Hebrew letter with an ascender, and as the first letter it is on the right.
    word = rasterize("לםםם")
    assert np.flatnonzero(word[3]).min() > word.shape[1] / 2


def test_missing_glyphs_fall_back_to_an_installed_font(monkeypatch, caplog):
    # This font is bundled with Matplotlib, and has a character that the default one lacks.
    installed = Path(fonts.get_data_path(), "fonts/ttf/STIXGeneral.ttf")
    Path("broken.ttf").write_text("not a font")
    last_resort = installed.with_name("LastResortHE-Regular.ttf")
    paths = ["broken.ttf", str(last_resort), str(installed)]
    monkeypatch.setattr(fonts, "_list_system_fonts", lambda: paths)
    monkeypatch.setattr(fonts, "_used_faces", {False: {}, True: {}})
    assert fonts._select_fonts("\U0001d49c", False)[0] == str(installed)
    assert not caplog.text
    assert rasterize_text("a\U00013000", 20, False, 500).coverage.any()
    assert "No installed font has U+13000" in caplog.text


def test_corrections_reach_video_through_convert_and_not_through_review(clean_video, caplog):
    save_timeline(build_timeline(path=str(clean_video)), "csv,mp4")
    path = Path(f"out/{clean_video.stem}/timeline.mp4")
    original, modified_time = path.read_bytes(), path.stat().st_mtime_ns
    assert path in actline.convert("out") and path.stat().st_mtime_ns == modified_time

    rename_first_segment(f"out/{clean_video.stem}", "a far longer label")
    actline.review("out", browser=False, wait=False).close()
    assert "a far longer label" in Path(f"out/{clean_video.stem}/timeline.csv").read_text()
    assert path.read_bytes() == original and "does not show the corrections" in caplog.text

    actline.convert("out")
    caption = read_all_frames(open_video(path))[1][0, 10:24, 80:130]
    assert caption.max() > 200 and np.median(caption) < 90
    assert sorted(path.parent.glob("*.mp4")) == [path]


def test_rerun_with_mp4_draws_the_corrected_result(clean_video, drawn_texts):
    shutil.copy(clean_video, "a.mp4")
    actline.split("a.mp4", out="out")
    rename_first_segment("out/a", "corrected")
    actline.split("a.mp4", export="mp4", out="out")
    assert [path.name for path in Path("out").iterdir()] == ["a"]
    assert drawn_texts[0] == ["corrected"] and Path("out/a/timeline.mp4").exists()


def test_export_does_not_replace_a_result_that_has_clips(clean_video):
    actline.split(clean_video, clips=True, out="out", cache=False, end=3)
    actline.split(clean_video, export="mp4", out="out", cache=False, end=3)
    actline.split(clean_video, export="mp4", out="out", cache=False, end=3)
    assert len(list(Path("out").glob("*/clips/*.mp4"))) == 2
    assert len(list(Path("out").glob("*/timeline.mp4"))) == 1


@pytest.mark.parametrize(("stem", "expected"), [("a", "a-timeline"), ("timeline", "timeline-2")])
def test_export_never_replaces_a_users_file(clean_video, stem, expected):
    source = Path(shutil.copy(clean_video, f"{stem}.mp4")).absolute()
    build_timeline(["run"], (0, 10), path=str(source), error="partial").save(f"{stem}.json")
    path = actline.convert(f"{stem}.json", export="mp4")[-1]
    assert path.stem == expected and source.read_bytes() == clean_video.read_bytes()
    path.write_text("edited by the user")
    assert actline.convert(f"{stem}.json", export="mp4")[-1] != path
    assert path.read_text() == "edited by the user"


def test_failed_export_keeps_previous_video_and_leaves_no_temporary_file(clean_video, monkeypatch):
    save_timeline(build_timeline(["run"], (0, 10), path=str(clean_video), error="partial"), "mp4")
    directory = Path(f"out/{clean_video.stem}")
    rename_first_segment(directory, "jump")
    StoredResult(directory / "timeline.json").refresh_exports()
    expected = (directory / "timeline.mp4").read_bytes()

    def fail_to_draw(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Overlay, "draw", fail_to_draw)
    with pytest.raises(InputError, match=r"timeline\.mp4: cannot be written: No space left"):
        actline.convert(directory)
    assert (directory / "timeline.mp4").read_bytes() == expected
    assert not list(directory.glob(".*partial*"))


def test_export_without_video_is_an_error():
    build_timeline().save("a.json")
    with pytest.raises(InputError, match="its video was not found"):
        actline.convert("a.json", export="mp4")
    with pytest.raises(InputError, match="was not made from a file"):
        actline.split(make_three_shots(), fps=25, export="mp4", out="out")
    assert len(Timeline.load(next(Path("out").iterdir())).segments) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "anamorphic.mp4 odd_size.webm interlaced.mpg resolution_change.ts hdr_hlg.mp4 full_range.mp4"
    " bt709.mp4 grayscale.mp4 edit_list.mp4 animated.gif one_frame.mp4".split(),
)
def test_awkward_files_are_exported_as_displayed(data_directory, name):
    source = open_video(data_directory / "awkward" / name)
    actline.split(source.path, export="mp4", out="out", end=3.2)
    exported = open_video(next(Path("out").glob("*/timeline.mp4")))
    (times, expected), (actual_times, actual) = map(read_all_frames, (source, exported))
    assert exported.display == Display(*H264Converter(source.display).size)
    assert actual_times == pytest.approx(times[times < 3.199], abs=1e-3)
    assert compute_mean_error(actual[_UNDRAWN_ROWS], expected[: len(actual)][_UNDRAWN_ROWS]) < 6
