"""`teach --encoder` with a second encoder, of which leave-one-out keeps either or both."""

import numpy as np
import pytest

import actline
from actline.encoders.registry import IMAGE_ENCODER, VIDEO_ENCODER
from actline.runtime.model_directory import ModelDirectory, save_model
from actline.tasks.matcher.prototypes import compute_held_out_logits, select_scales
from actline.tasks.matcher.teach import teach_classes
from actline.training.class_labels import read_classes
from actline.training.context import TrainingContext
from videos import draw_shape, write_video

CLASSES = np.arange(6).repeat(4)


@pytest.mark.parametrize(
    ("matcher_signal", "extra_signal", "expected"),
    [(1, 0, (True, False)), (0, 1, (False, True)), (1, 1, (True, True))],
)
def test_select_scales_drops_uninformative_encoder(matcher_signal, extra_signal, expected):
    rng, one_hot = np.random.default_rng(0), np.eye(6)[CLASSES]
    matcher_logits = 6 * matcher_signal * one_hot + rng.normal(0, 3, one_hot.shape)
    clips = 3 * extra_signal * one_hot + rng.normal(size=one_hot.shape)
    extra_logits = compute_held_out_logits(clips, CLASSES, np.arange(len(CLASSES)))
    assert tuple(map(bool, select_scales(matcher_logits, extra_logits, CLASSES))) == expected


def test_held_out_logits_are_at_chance_on_noise():
    clips = np.random.default_rng(0).normal(size=(len(CLASSES), 512))
    logits = compute_held_out_logits(clips, CLASSES, np.arange(len(CLASSES)))
    assert np.mean(logits.argmax(1) == CLASSES) < 0.4


def test_union_model_recognizes_finds_and_accepts_examples(tmp_path):
    """The image encoder substitutes for the motion encoder, which is slow to compile."""

    def draw_clip(label, seed):
        return np.stack([np.asarray(draw_shape(label, seed))] * 8)

    for directory, label in (("data", "circle"), ("data", "stripes"), ("more", "cross")):
        (tmp_path / directory / label).mkdir(parents=True)
        for seed in range(2):
            write_video(f"{directory}/{label}/{'ab'[seed]}.mp4", draw_clip(label, seed))
    with TrainingContext.open("cpu", True) as context:
        data = read_classes(tmp_path / "data", None)
        result = teach_classes(context, data, ModelDirectory.open("trx"), IMAGE_ENCODER)
    save_model(tmp_path / "model", result.metadata, result.arrays)
    actline.teach("more", out="model", add=True, encoder=IMAGE_ENCODER.name)
    selected = ModelDirectory.open("model").metadata["validation"]["selected"]["encoders"]
    assert selected == [VIDEO_ENCODER.name, IMAGE_ENCODER.name]
    for label in ("stripes", "cross"):
        assert actline.recognize(draw_clip(label, 9), model="model").actions[0].label == label
    assert actline.find("more/cross/a.mp4", text="cross", model="model").matches
    assert not actline.find("more/cross/a.mp4", text="stripes", model="model").matches
