import csv
import io
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

import actline
from actline.encoders.text import load_shipped_embeddings, run_text_graph
from actline.files import ASSETS
from actline.pipeline.queries import NON_WORDS, embed_phrases
from actline.runtime.devices import DeviceConfig
from actline.runtime.spec import Engine
from actline.tasks.recognizer.tags import PRIOR_PATH, Tagger, format_prompt, list_phrases
from actline.tasks.recognizer.zero_shot import get_default_encoder
from actline.video.framing import find_subject_offset, measure_bars
from actline.video.inputs import open_video
from actline.video.stills import read_still
from videos import draw_shape, make_shot, write_video


def draw_title():
    image = Image.new("RGB", (160, 120), "black")
    ImageDraw.Draw(image).text((80, 60), "The End", "white", anchor="mm", font_size=24)
    return np.asarray(image)


def draw_shapes(*names):
    return np.repeat([draw_shape(name, 3).resize((160, 120)) for name in names], 25, 0)


def tag_phrase_mixture(*phrases):
    """Tag a synthetic frame that matches each of `phrases` equally."""
    device = DeviceConfig.from_options("cpu")
    tagger = Tagger(device)
    weights = embed_phrases(phrases, device)[:, :-1] - tagger.content_texts[:, :-1].mean(0)
    mean_frame = load_file(PRIOR_PATH)["mean_frame"]
    return tagger.tag_embedding(mean_frame + np.linalg.pinv(weights) @ np.full(len(phrases), 15))


def test_shipped_embeddings_cover_vocabulary_and_match_text_tower():
    phrases = list_phrases()
    assert len(set(phrases)) == len(phrases) > 900
    prompts = list(map(format_prompt, [*phrases, *NON_WORDS]))
    assert set(prompts) <= load_shipped_embeddings(get_default_encoder("image")).keys()
    for role, text in (("image", prompts[70]), ("video", "walking")):
        encoder = get_default_encoder(role)
        (actual,) = run_text_graph(encoder, DeviceConfig.from_options("cpu"), [text])
        assert actual == pytest.approx(load_shipped_embeddings(encoder)[text], rel=2e-3, abs=2e-3)


def test_vocabulary_is_connected_and_no_tag_states_age_or_sex():
    tables = tomllib.loads((ASSETS / "tags.toml").read_text())
    assert {*tables["children"], *tables["synonyms"]} <= {*tables["roots"], *list_phrases()}
    tags = " ".join([*tables["roots"].values(), *tables["children"].values()])
    assert not re.search(r"\b((wo)?m[ae]n|boy|girl|old|young|child|children|baby|bride)\b", tags)


@pytest.mark.parametrize(
    ("phrases", "expected"),
    [
        (["an owl"], "owl"),
        (["an owl", "a swan"], "bird"),
        (["an owl", "a zebra"], "animal"),
        (["an old woman"], "person"),
        (["closing credits"], "text on screen"),
    ],
)
def test_tagger_falls_back_to_common_ancestor(phrases, expected):
    assert tag_phrase_mixture(*phrases)[0] == expected


def test_analyze_tags_logo():
    image = Image.new("RGB", (320, 180), "black")
    draw = ImageDraw.Draw(image)
    draw.circle((160, 75), 40, outline="gold", width=7)
    draw.regular_polygon((160, 75, 28), 3, fill="crimson")
    draw.text((160, 140), "ORBIT", "gold", anchor="mm", font_size=22)
    (segment,) = actline.analyze(np.repeat([image], 10, 0)).segments
    assert segment.tags == ("logo",)


def test_real_overlaid_credits_do_not_hide_subject(data_directory):
    image = Image.fromarray(
        read_still(sorted(data_directory.glob("stanford40/test/riding_a_horse/*"))[0])
    )
    center, size = (image.width / 2, image.height * 0.7), image.height / 12
    ImageDraw.Draw(image).text(center, "Directed by\nANNE RUIZ", anchor="mm", font_size=size)
    (segment,) = actline.analyze(np.repeat([image], 10, 0)).segments
    assert "horse" in segment.tags[0]


def test_real_search_ignores_non_words_and_finds_general_tags(data_directory):
    video = data_directory / "shots/news.mp4"
    assert not actline.find(video, text="asdfghjk").matches
    for text in ("person", "an old man"):
        assert actline.find(video, text=text).matches


def test_analyze_tags_title_and_black_in_every_export_without_action():
    write_video("a.mp4", np.repeat([draw_title(), 0 * draw_title()], 30, 0))
    first, second = actline.analyze("a.mp4", out="o", export="otio,fcpxml").segments
    assert first.tags == ("text on screen",)
    assert (second.tags, first.label, second.label) == (("black",), None, None)
    for name in ("timeline.csv", "timeline.otio", "timeline.fcpxml", "report.html"):
        assert first.tags[0] in Path("o/a", name).read_text()
    assert actline.recognize("a.mp4", end=1, labels="a title,running").label == "a title"


def test_analyze_skips_video_encoder_on_titles_regardless_of_cache(monkeypatch):
    write_video("a.mp4", np.repeat([draw_title(), 255 - draw_title()], 35, 0), rate=5)
    with monkeypatch.context() as patch:
        patch.setattr("actline.encoders.extractor.FeatureExtractor._merge_groups", None)
        timeline = actline.analyze("a.mp4")
        by_text = actline.find("a.mp4", text="writing")
    assert len(timeline.segments[0].actions) == 5 and by_text.matches
    by_example = actline.find("a.mp4", like=draw_title())  # Caches the video encoder's features.
    assert by_example.matches[0].similarity > 0.7
    assert (actline.analyze("a.mp4"), actline.find("a.mp4", text="writing")) == (timeline, by_text)


def test_thumbnail_avoids_black_frames():
    frames = np.concatenate([make_shot(1, 10), np.zeros((30, 120, 160, 3), np.uint8)])
    model = actline.load_model()
    ((_, key_frame),) = model.describe_spans(
        model.heads["clip"], open_video(frames), [(0, 1.6)], False
    )
    assert np.asarray(Image.open(io.BytesIO(key_frame.thumbnail))).mean() > 80


def test_measure_bars_detects_letterbox_and_pillarbox():
    clip = make_shot(1, 8, (224, 224))
    for top, left in ((0, 150), (60, 0)):
        assert measure_bars(np.pad(clip, ((0, 0), (top, top), (left, left), (0, 0)))) == (left, top)
    assert measure_bars(draw_title()[None]) == (0, 0)


@pytest.mark.parametrize("axes", [(1, 2), (2, 1)])
def test_subject_offset_follows_object_motion_and_ignores_camera_motion(axes):
    frames = make_shot(1, 1, (400, 120)).repeat(8, 0)
    frames[:, :, -100:] = make_shot(2, 80, (100, 120))[::10]
    assert find_subject_offset(frames.transpose(0, *axes, 3)) > 0.9
    assert find_subject_offset(make_shot(1, 80, (400, 120))[::10].transpose(0, *axes, 3)) == 0.5


def test_find_reuses_analyze_and_ranks_all_inputs_into_one_timeline(cli, monkeypatch):
    write_video("a.mp4", draw_shapes("circle", "stripes", "circle"))
    write_video("b.mp4", draw_shapes("cross", "circle"))
    actline.analyze("a.mp4")
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "run_batch", None)
        hits = actline.find("a.mp4", text="a circle").matches
        assert sorted((hit.start, hit.end) for hit in hits[:2]) == [(0, 1), (2, 3)]
        assert not actline.find("a.mp4", text="a herd of elephants").matches
    process = cli("find", "a.mp4", "b.mp4", "--text", "a circle", "--top", 3, "--export", "csv,xml")
    assert len(process.stdout.splitlines()) == 3
    rows = csv.DictReader(
        Path("actline-results/found-a-circle/selects.csv").read_text().splitlines()
    )
    assert sorted((r["source"], r["start"]) for r in rows) == [
        ("a.mp4", "0.0"),
        ("a.mp4", "2.0"),
        ("b.mp4", "1.0"),
    ]


def test_embed_maps_shots_and_texts_to_one_space(cli):
    import pyarrow.parquet

    actline.embed(
        write_video("a.mp4", draw_shapes("circle", "stripes", "cross")),
        level="shot",
        out="e.parquet",
    )
    table = pyarrow.parquet.read_table("e.parquet").to_pydict()
    assert (table["start"], table["end"]) == ([0, 1, 2], [1, 2, 3])
    (line,) = cli("embed", "--text", "horizontal stripes", "--json").lines
    assert np.argmax(np.dot(table["embedding"], line["embedding"])) == 1


def test_recognize_real_everyday_actions_and_broad_label(data_directory):
    clips = sorted(data_directory.glob("jhmdb/test/*/*"))[::5]
    results = actline.recognize(clips, labels=sorted({clip.parent.name for clip in clips}))
    assert (
        np.mean([r.label == clip.parent.name for r, clip in zip(results, clips, strict=True)])
        > 0.45
    )
    stills = sorted(data_directory.glob("stanford40/test/playing_guitar/*"))[:5]
    clips = [read_still(file)[None].repeat(2, 0) for file in stills]
    assert [r.label for r in actline.recognize(clips, labels="playing music,cooking")].count(
        "playing music"
    ) >= 4
