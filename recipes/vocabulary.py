"""Embed the built-in labels and tags, so that a default run needs no text tower.

python -m recipes.vocabulary
"""

import json

import numpy as np
from safetensors.numpy import save_file

from actline.encoders.spec import EncoderSpec
from actline.encoders.text import load_shipped_embeddings, normalize_label, run_text_graph
from actline.files import ASSETS
from actline.pipeline.queries import NON_WORDS
from actline.runtime.devices import DeviceConfig
from actline.tasks.labels import load_default_labels, load_kinetics_labels
from actline.tasks.recognizer.tags import format_prompt, list_phrases
from actline.tasks.recognizer.zero_shot import get_default_encoder


def write_embeddings(encoder: EncoderSpec, texts: list[str]) -> None:
    """Replace the asset of `encoder`, and compute only the `texts` that it lacks."""
    texts, path = list(dict.fromkeys(texts)), ASSETS / f"{encoder.name}-texts.safetensors"
    embeddings = load_shipped_embeddings(encoder) if path.exists() else {}
    if missing := [text for text in texts if text not in embeddings]:
        rows = run_text_graph(encoder, DeviceConfig.from_options("torch-cpu"), missing)
        embeddings = embeddings | dict(zip(missing, rows, strict=True))
    matrix = np.array([embeddings[text] for text in texts], np.float16)
    save_file({"embeddings": matrix}, path, {"texts": json.dumps(texts)})


def main() -> None:
    labels, image_encoder = (
        list(map(normalize_label, load_default_labels())),
        get_default_encoder("image"),
    )
    write_embeddings(get_default_encoder("video"), [*load_kinetics_labels(), *labels])
    label_prompts = map(image_encoder.text.label_prompt.format, labels)
    prompts = map(format_prompt, [*list_phrases(), *NON_WORDS])
    write_embeddings(image_encoder, [*label_prompts, *prompts])


if __name__ == "__main__":
    main()
