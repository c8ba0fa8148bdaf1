import os
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import actline
from actline.encoders.siglip2 import SIGLIP2
from actline.encoders.text import normalize_label
from actline.encoders.xclip import XCLIP
from actline.runtime.sessions import get_int8_weight_limit
from actline.video.file import VideoFile
from actline.video.inputs import open_video
from videos import draw_shape, make_fade_in, make_shot, make_three_shots, write_video

LABELS = ["Playing_Guitar", "swimming", "ApplyLipstick"]


def get_probabilities(result):
    return {action.label: action.probability for action in result.actions}


@pytest.fixture(scope="module")
def reference():
    """What transformers itself answers for eight frames."""
    import torch
    from transformers import XCLIPModel, XCLIPProcessor

    clip = make_shot(5, 8, (224, 224))
    # First, because fetching also sets up the hub for the processor's download.
    model = XCLIPModel.from_pretrained(XCLIP.weights.fetch())
    processor = XCLIPProcessor.from_pretrained(
        XCLIP.weights.repository, revision=XCLIP.weights.revision
    )
    words = ["playing guitar", "swimming", "apply lipstick"]
    pixels = processor.image_processor(list(clip), return_tensors="pt").pixel_values
    with torch.no_grad():
        output = model(
            pixel_values=pixels, **processor.tokenizer(words, padding=True, return_tensors="pt")
        )
    expected = dict(zip(LABELS, output.logits_per_video.softmax(1)[0].tolist(), strict=True))
    return clip, expected, output.video_embeds[0].numpy()


@pytest.fixture(scope="module")
def image_reference():
    """The output of SigLIP2 in transformers for one image."""
    import torch
    from transformers import AutoModel, AutoProcessor

    image, weights = np.asarray(draw_shape("circle", 1).resize((224, 224))), SIGLIP2.weights
    model = AutoModel.from_pretrained(weights.fetch())
    processor = AutoProcessor.from_pretrained(weights.repository, revision=weights.revision)
    texts = [f"a photo of a person {normalize_label(label)}." for label in LABELS]
    inputs = processor(
        images=image, text=texts, padding="max_length", max_length=64, return_tensors="pt"
    )
    with torch.no_grad():
        output = model(**inputs)
    expected = dict(zip(LABELS, output.logits_per_image.softmax(1)[0].tolist(), strict=True))
    return image, expected, output.image_embeds[0].numpy()


@pytest.mark.parametrize(
    ("options", "tolerance", "min_cosine"),
    [
        ({"device": "cpu", "views": "1"}, 0.05 if get_int8_weight_limit() == 127 else 0.1, 0.99),
        pytest.param(
            {"device": "cpu", "precision": "float32"}, 1e-3, 0.9999, marks=pytest.mark.slow
        ),
        ({"device": "torch-cpu"}, 1e-3, 0.9999),
    ],
)
def test_every_engine_agrees_with_transformers(reference, options, tolerance, min_cosine):
    clip, expected, embedding = reference
    model = actline.load_model("xclip-b32", labels=LABELS, **options)
    assert get_probabilities(actline.recognize(clip, model=model)) == pytest.approx(
        expected, abs=tolerance
    )
    actual = actline.embed(clip, model=model).embedding
    assert np.linalg.norm(actual) == pytest.approx(1, abs=1e-5)
    assert actual @ embedding > min_cosine


@pytest.mark.parametrize(
    ("options", "tolerance", "min_cosine"),
    [
        ({"device": "cpu"}, 0.1, 0.98),
        pytest.param({"device": "torch-cpu"}, 1e-3, 0.9999, marks=pytest.mark.slow),
    ],
)
def test_image_encoder_agrees_with_transformers(image_reference, options, tolerance, min_cosine):
    image, expected, embedding = image_reference
    model = actline.load_model("siglip2-b16", labels=LABELS, **options)
    actual = get_probabilities(actline.recognize(image, model=model))
    assert actual == pytest.approx(expected, abs=tolerance)
    assert actline.embed(image, model=model).embedding @ embedding > min_cosine


def test_cuda_agrees_with_transformers(reference):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    clip, expected, _ = reference
    result = actline.recognize(clip, model="xclip-b32", labels=LABELS, views="1", device="cuda")
    assert get_probabilities(result) == pytest.approx(expected, abs=5e-3)


def test_one_clip_gets_one_answer_everywhere(tmp_path, cli, clean_video):
    clip = write_video(tmp_path / "clip.mp4", make_shot(7, 60))
    alone = actline.recognize(clip, cache=False)
    assert actline.recognize([clean_video, clip, make_three_shots()], cache=False)[1] == alone
    assert actline.recognize(clip) == actline.recognize(clip) == alone
    (segment,) = actline.analyze(clip, cache=False).segments
    assert (segment.actions, segment.known) == (alone.actions, alone.known)
    assert cli("recognize", clean_video, clip, "--json", "--no-cache").lines[1] == alone.to_dict()


def test_cache_spares_decoding_and_notices_a_changed_file(tmp_path, monkeypatch):
    clip = write_video(tmp_path / "clip.mp4", make_shot(1, 20))
    first, mtime = actline.embed(clip).embedding, clip.stat().st_mtime_ns
    with monkeypatch.context() as patch:
        patch.setattr(VideoFile, "_find_packet_ranges", None)
        assert np.array_equal(actline.embed(clip).embedding, first)
        with pytest.raises(TypeError):
            actline.embed(clip, cache=False)
    write_video(clip, make_shot(2, 20))
    os.utime(clip, ns=(mtime, mtime))
    assert actline.embed(clip).embedding @ first < 0.999


def test_no_cache_writes_no_features_and_corrupt_ones_are_rebuilt(tmp_path, cache_directory):
    clip = write_video(tmp_path / "clip.mp4", make_shot(1, 20))
    shutil.rmtree(cache_directory / "features", ignore_errors=True)
    expected = actline.recognize(clip, cache=False)
    assert not (cache_directory / "features").exists()
    actline.recognize(clip)
    entry = max((cache_directory / "features").rglob("*.npz"), key=lambda path: path.stat().st_size)
    sound = entry.read_bytes()
    entry.write_bytes(sound[:500] + b"\x7f" * 500 + sound[1000:])
    assert actline.recognize(clip) == expected
    assert entry.read_bytes()[500:1000] == sound[500:1000]


def test_start_end_and_crop_choose_what_is_seen(clean_video):
    middle = actline.embed(make_three_shots()[50:100, 20:100, 40:120]).embedding
    options = {"start": 2, "end": 4, "crop": (40, 20, 80, 80)}
    assert actline.embed(make_three_shots(), **options).embedding @ middle > 0.999
    assert actline.embed(make_three_shots()).embedding @ middle < 0.99
    with pytest.raises(actline.InputError, match="leaves the 160x120 picture"):
        actline.embed(clean_video, crop=(100, 0, 100, 100))
    with pytest.raises(actline.InputError, match="before the start"):
        actline.embed(clean_video, start=7)


@pytest.mark.parametrize("labels", [None, "running,writing,reading"])
def test_pictures_without_an_action_are_unknown(labels):
    title, logo = Image.new("RGB", (320, 180), "navy"), Image.new("RGB", (320, 180), "white")
    ImageDraw.Draw(title).text((160, 90), "Annual Meeting", "white", anchor="mm", font_size=30)
    ImageDraw.Draw(logo).pieslice((110, 40, 210, 140), 30, 330, "red")
    black = np.zeros((180, 320, 3), np.uint8)
    for result in actline.recognize(
        [np.asarray(p)[None] for p in (black, title, logo)], labels=labels
    ):
        assert (result.known, result.label) == (False, None)
        assert result.actions


@pytest.mark.parametrize("clip", [np.zeros((4, 8, 8, 3)), np.zeros((4, 3, 8, 8), np.uint8)])
def test_wrong_array_says_what_is_expected(clip):
    with pytest.raises(actline.InputError, match="uint8 RGB"):
        actline.recognize(clip)


def test_long_video_is_read_throughout():
    blank = np.zeros((1000, 120, 160, 3), np.uint8)
    sparse = blank.copy()
    sparse[np.arange(1000) % 125 // 25 != 2] = make_shot(1, 1)  # All but what 8 frames would show.
    assert actline.embed(sparse, fps=10).embedding @ actline.embed(blank, fps=10).embedding < 0.9


def test_files_tensors_and_lists_of_frames_are_one_input(clean_video):
    import torch

    frames = make_three_shots()[::20]
    expected = actline.embed(frames).embedding
    for source in (
        list(frames),
        map(Image.fromarray, frames),
        torch.from_numpy(frames.copy()).permute(0, 3, 1, 2),
    ):
        assert np.array_equal(actline.embed(source).embedding, expected)
    with clean_video.open("rb") as file:
        assert actline.split(file).segments == actline.split(clean_video).segments


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda _: actline.analyze(0), "not int"),
        (lambda _: actline.analyze(b"video"), "not bytes"),
        (lambda clip: actline.recognize(clip, labels=[0, 1]), "labels must be strings"),
        (lambda _: actline.split("https://example.invalid/a.mp4"), "opens no URL"),
        (lambda clip: actline.teach(clip, out="m"), "one video"),
    ],
)
def test_other_inputs_are_refused_by_name(clean_video, request_, message):
    with pytest.raises(actline.ActlineError, match=message):
        request_(clean_video)


@pytest.mark.slow
def test_v_jepa_2_gives_features_that_can_be_probed(actions):
    # Any change to the rounding moves one clip's cosine by up to 0.03 either way.
    clips = [make_fade_in(seed) for seed in range(1, 7)]
    rounded, exact = (
        np.stack([actline.embed(clip, model="vjepa2", device=d).embedding for clip in clips])
        for d in ("cpu", "torch-cpu")
    )
    assert rounded.shape == (6, 1024) and (rounded * exact).sum(1).mean() > 0.97
    actline.train("recognizer", actions, out="m", encoder="vjepa2")
    # They are compressed like the examples, since the probe does not know raw frames.
    queries = [write_video(f"{step}.mp4", make_fade_in(30)[::step]) for step in (1, -1)]
    assert [actline.recognize(query, model="m").actions[0].label for query in queries] == [
        "dawn",
        "dusk",
    ]


@pytest.mark.slow
def test_model_taught_with_v_jepa_2_refuses_other_actions(data_directory):
    for name in ("golf", "pullup"):
        shutil.copytree(
            data_directory / "jhmdb/train" / name, f"examples/{name}", copy_function=shutil.copy
        )
    actline.teach("examples", out="m", encoder="vjepa2")

    def known(*names):
        clips = [
            clip
            for name in names
            for clip in sorted(data_directory.glob(f"jhmdb/test/{name}/*"))[::2]
        ]
        return np.mean([result.known for result in actline.recognize(clips, model="m")])

    assert known("golf", "pullup") > 0.6 and known("pour", "brush_hair") < 0.3


@pytest.mark.slow
def test_real_clips_are_named_and_other_actions_refused(data_directory):
    clips = sorted(data_directory.glob("kinetics/*/*.mp4"))[::3]
    targets = [clip.parent.name.replace("_", " ") for clip in clips]
    results = actline.recognize(clips)
    assert np.mean([r.actions[0].label == t for r, t in zip(results, targets, strict=True)]) > 0.65
    assert np.mean([result.known for result in results]) >= 0.7
    others = actline.recognize(clips, labels="playing piano,swimming,cooking,knitting")
    assert np.mean([result.known for result in others]) < 0.1


@pytest.mark.slow
@pytest.mark.xfail(raises=AssertionError, reason="0.73 get a label at the default threshold")
def test_four_in_five_real_clips_get_label(data_directory):
    clips = sorted(data_directory.glob("kinetics/*/*.mp4"))[::3]
    assert np.mean([result.known for result in actline.recognize(clips)]) >= 0.8


@pytest.mark.slow
def test_long_take_is_divided_where_its_action_changes(data_directory):
    names = ["chopping_wood", "juggling_soccer_ball", "eating_carrots"]
    clips = []
    for name in names:
        matches = [
            r
            for r in actline.recognize(data_directory / "kinetics" / name, labels=names)
            if r.label == name
        ]
        steady = next(r.source for r in matches if len(actline.split(r.source).segments) == 1)
        video = open_video(steady)
        draw = video.create_renderer(160, 160, video.region.get_square())
        clips.append(
            [
                draw(frame)
                for frame in video.get_frames_at(video.get_frame_indices_at(np.arange(80) / 10))
            ]
        )
    # One picture slides slowly into the next, as a camera would turn, so that there is no cut.
    take = [
        np.hstack([clip[i % 80] for clip in clips])[:, offset : offset + 160]
        for i, offset in enumerate(
            np.interp(range(240), [65, 95, 145, 175], [0, 160, 160, 320]).astype(int)
        )
    ]
    segments = actline.analyze(np.stack(take), fps=10, labels=names).segments
    assert [segment.label for segment in segments] == names
    assert [segment.start for segment in segments] == pytest.approx([0, 8, 16], abs=2)
