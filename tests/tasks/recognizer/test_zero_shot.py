"""The decision rule, its cascade and the threshold."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, strategies as st

import actline
from actline.encoders.extractor import FeatureExtractor
from actline.encoders.prompting import PromptedTexts
from actline.encoders.registry import VIDEO_ENCODER
from actline.encoders.sampling import ClipRequest
from actline.encoders.text import embed_labels
from actline.runtime.devices import DeviceConfig
from actline.runtime.spec import Engine
from actline.tasks.labels import load_kinetics_labels
from actline.tasks.prediction import Prediction
from actline.tasks.recognizer.decision_rule import (
    RuleWeights,
    Vocabulary,
    apply_rule,
    assign_synonyms,
)
from actline.tasks.recognizer.zero_shot import CascadeStep
from actline.video.inputs import open_video
from actline.video.render import Region
from videos import make_fade_in, make_shot, write_video


def decide(video_logits, similarities):
    """For two labels after a background of four texts."""
    vocabulary = Vocabulary(np.array([4, 5]), np.zeros(6), np.zeros(6), np.ones(4), similarities)
    weights = RuleWeights(intercept=0)
    synonyms = assign_synonyms(np, weights, vocabulary)
    return apply_rule(np, weights, vocabulary, synonyms, {"video": np.array(video_logits, float)})


def test_background_text_opposes_labels_unless_it_is_synonym():
    logits, similarities = [9, 0, 0, 0, 1, 2], np.zeros((2, 4))
    scores, presence = decide(logits, similarities)
    assert scores.argmax() == 1 and presence < -5
    similarities[0, 0] = 0.95
    scores, presence = decide(logits, similarities)
    assert scores.argmax() == 0 and presence > 3


@given(st.lists(st.floats(-20, 20), min_size=6, max_size=6), st.floats(0.1, 5))
def test_presence_rises_with_label_logit_and_ignores_offset(logits, step):
    similarities, logits = np.full((2, 4), 0.3), np.array(logits)
    presence = decide(logits, similarities)[1]
    assert decide(logits + step * np.eye(6)[4], similarities)[1] >= presence
    assert decide(logits + step, similarities)[1] == pytest.approx(presence, abs=1e-6)


@pytest.mark.parametrize("model", [None, "xclip-b32", "taught", "probe"])
def test_threshold_decides_known_and_encodes_nothing_again(model, trained_model):
    model, clip = (
        trained_model(model) if model in ("taught", "probe") else model,
        write_video("a.mp4", make_fade_in(8)),
    )
    default = actline.recognize(clip, model=model)
    with patch.object(Engine, "run_batch", None):
        for threshold in (0, default.label_probability, 0.5, 1):
            result = actline.recognize(clip, model=model, threshold=threshold)
            assert result.actions == default.actions
            assert result.known == (default.label_probability >= threshold)


def test_withheld_label_is_printed_as_unsure(cli):
    clip = write_video("black.mp4", np.zeros((10, 48, 64, 3), np.uint8))
    assert "unsure" in cli("recognize", clip).stdout
    assert cli("recognize", clip, "--threshold", 0, "--json").lines[0]["known"]
    assert "threshold" in cli("recognize", clip, "--threshold", 50, status=2).stderr


def test_cascade_stops_early_and_ignores_what_is_cached(data_directory):
    clips, frame_counts = sorted(data_directory.glob("kinetics/chopping_wood/*"))[:5], []

    def count_frames(self, inputs, run_batch=Engine.run_batch):
        frame_counts.extend(map(len, inputs))
        return run_batch(self, inputs)

    with patch.object(Engine, "run_batch", count_frames):
        expected = [actline.recognize(clip, cache=False) for clip in clips]
    assert sum(frame_counts) < 6 * len(clips)
    for clip in clips:  # No frame decides this list, so every group gets cached.
        actline.recognize(clip, labels="talking,standing")
    assert [actline.recognize(clip) for clip in clips] == expected


@pytest.mark.parametrize(
    ("label_count", "presence", "expected"), [(10, 0, True), (10, 3, False), (3, 0, False)]
)
def test_cascade_abandons_only_flat_ranking_with_low_presence(label_count, presence, expected):
    step = CascadeStep({}, "both", min_presence=0.7)
    assert step.is_final(Prediction(np.zeros(label_count), presence), {}) == expected


def test_shortlist_ranks_texts_as_the_whole_head_does(data_directory):
    device = DeviceConfig.from_options("cpu")
    extractor = FeatureExtractor.from_encoders([VIDEO_ENCODER], device)
    texts = embed_labels(VIDEO_ENCODER, device, load_kinetics_labels())
    shortlisted, whole = (PromptedTexts(VIDEO_ENCODER, device, texts, n) for n in (32, len(texts)))
    for clip in sorted(data_directory.glob("kinetics/*/*"))[::22]:
        (features,) = extractor.extract_clip(open_video(clip), True).values()
        actual, expected = (Prediction(e.compute_logits(features), 0) for e in (shortlisted, whole))
        assert actual.logits.argmax() == expected.logits.argmax()
        assert np.abs(actual.probabilities - expected.probabilities).max() < 0.05


def test_request_follows_moving_region():
    subject, frames = make_shot(1, 8, (224, 224)), np.zeros((8, 224, 448, 3), np.uint8)
    for index in range(8):
        frames[index, :, 32 * index : 32 * index + 224] = subject[index]
    regions = [Region(32 * index, 0, 224, 224) for index in range(8)]
    extractor = FeatureExtractor.from_encoders([VIDEO_ENCODER], DeviceConfig.from_options())
    request = ClipRequest((0, 0.32), regions, tuple(range(8)))
    (actual,) = extractor.extract(open_video(frames), [request], False)
    expected = extractor.extract_clip(open_video(subject), False)
    assert actual[VIDEO_ENCODER.name].clip @ expected[VIDEO_ENCODER.name].clip > 0.999
