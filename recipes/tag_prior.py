"""Average the image encoder's embeddings of varied frames, which gives every tag's prior logit.

python -m recipes.tag_prior DATA SCENERY
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from actline.encoders.extractor import encode_spans
from actline.models.feature_groups import Floats
from actline.runtime.devices import DeviceConfig
from actline.tasks.recognizer.tags import PRIOR_PATH
from actline.tasks.recognizer.zero_shot import get_default_encoder
from actline.video.inputs import Source, find_media, open_video
from recipes.graphics import draw_title

_SAMPLE_COUNT = 48  # from each kind of footage


def compute_mean_embedding(sources: Iterable[Source]) -> Floats:
    encoder, device = get_default_encoder("image"), DeviceConfig.from_options("cpu")
    embeddings = [
        features.clip
        for video in map(open_video, sources)
        for features in encode_spans(encoder, device, video, [(video.start, video.end)], True)
    ]
    return np.mean(embeddings, 0)


def main(data: Path, scenery: Path) -> None:
    """Web video, film clips, scenery and drawn titles each have a quarter of the weight."""
    rng = np.random.default_rng(0)
    kinds = [
        rng.permutation(find_media(directory))[:_SAMPLE_COUNT]
        for directory in (data / "kinetics", data / "jhmdb/train", scenery)
    ]
    titles = [np.asarray(draw_title(rng)) for _ in range(_SAMPLE_COUNT)]
    means = list(map(compute_mean_embedding, [*kinds, titles]))
    save_file({"mean_frame": np.mean(means, 0, np.float32)}, PRIOR_PATH)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
