"""The features that the built-in encoders compute."""

import numpy as np
import torch
from transformers import VJEPA2Config, VJEPA2Model

from actline.encoders.extractor import encode_spans
from actline.encoders.registry import IMAGE_ENCODER
from actline.encoders.vjepa2 import compute_rotation, encode_tokens
from actline.runtime.devices import DeviceConfig
from actline.video.inputs import open_video


def test_float32_frame_features_are_not_rounded(clean_video):
    video, device = open_video(clean_video), DeviceConfig.from_options("torch-cpu")
    for _ in ("computed", "cached"):
        (features,) = encode_spans(IMAGE_ENCODER, device, video, [(0, 1)], True)
        assert np.allclose(features.frames[0], features.clip, rtol=0, atol=1e-6)


def test_v_jepa_2_layers_match_transformers():
    torch.manual_seed(0)
    sizes = {"hidden_size": 40, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = VJEPA2Config(crop_size=48, pred_num_hidden_layers=1, initializer_range=0.3, **sizes)
    encoder, images = VJEPA2Model(config).eval().encoder, torch.randn(2, 4, 3, 48, 48)
    actual = encode_tokens(encoder, compute_rotation(encoder.layer[0].attention, 18), images)
    torch.testing.assert_close(actual, encoder(images).last_hidden_state, rtol=0, atol=1e-4)
