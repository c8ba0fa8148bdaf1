"""Embeddings of labels and queries, each list computed once and cached."""

import json
import math
import re
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
from safetensors import safe_open

from actline.encoders.spec import EncoderSpec
from actline.errors import UsageError
from actline.files import ASSETS
from actline.models.feature_groups import Array, Floats, l2_normalize
from actline.runtime.cache import ArrayCache
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_engine
from actline.runtime.spec import Graph

_BATCH_SIZE = 64
_EMBEDDING_CACHE = ArrayCache("labels")
_lock = threading.Lock()  # Concurrent requests for the same texts compute them once.


def normalize_label(label: str) -> str:
    """Convert `ApplyEyeMakeup` or `apply_eye_makeup` to `apply eye makeup`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", unicodedata.normalize("NFC", label))
    return " ".join(spaced.lower().split())


def embed_texts(encoder: EncoderSpec, device: DeviceConfig, texts: Sequence[str]) -> Floats:
    """[N, D], or for a linear model [N, D + 1]: the weights and the bias of an image's logit."""
    embeddings = load_shipped_embeddings(encoder) if encoder.is_built_in else {}
    if missing := [text for text in texts if text not in embeddings]:
        key = encoder.text_model.get_cache_key(device), missing
        with _lock:
            entry = _EMBEDDING_CACHE.get_or_compute(
                key, lambda: {"embeddings": run_text_graph(encoder, device, missing)}
            )
        embeddings = embeddings | dict(zip(missing, entry["embeddings"], strict=True))
    return np.array([embeddings[text] for text in texts], np.float32)


@cache
def load_shipped_embeddings(encoder: EncoderSpec) -> dict[str, Floats]:
    """Load the built-in labels' and tags' embeddings, so that a default run needs no text tower."""
    with safe_open(ASSETS / f"{encoder.name}-texts.safetensors", "np") as file:
        texts = json.loads(file.metadata()["texts"])
        return dict(zip(texts, file.get_tensor("embeddings"), strict=True))


def run_text_graph(encoder: EncoderSpec, device: DeviceConfig, texts: Sequence[str]) -> Floats:
    from tokenizers import Tokenizer

    assert encoder.text
    engine = load_engine(encoder.text_model, device)
    tokenizer = Tokenizer.from_file(str(engine.get_tokenizer_path()))
    tokenizer.encode_special_tokens = True  # A special token in a label is treated as plain text.
    tokenizer.no_truncation()  # tokenizer.json holds the settings of its last use.
    tokenizer.no_padding()
    if encoder.text.pad_id is not None:
        tokenizer.enable_padding(length=encoder.text.max_tokens, pad_id=encoder.text.pad_id)
    tokens = [tokenizer.encode(text).ids for text in texts]
    rows_by_length = defaultdict(list)
    for row, ids in enumerate(tokens):
        if len(ids) > encoder.text.max_tokens:
            raise UsageError(
                f"the text {texts[row][:40]!r}... is too long: it has {len(ids)} tokens, "
                f"and {encoder.title} reads {encoder.text.max_tokens}"
            )
        rows_by_length[len(ids)].append(row)
    embeddings: dict[int, Floats] = {}
    for rows in rows_by_length.values():
        for batch in np.array_split(rows, math.ceil(len(rows) / _BATCH_SIZE)):
            (batch_embeddings,) = engine.run(Graph.TEXT, np.array([tokens[row] for row in batch]))
            embeddings.update(zip(batch, batch_embeddings, strict=True))
    engine.release(Graph.TEXT)
    return np.stack([embeddings[row] for row in range(len(texts))])


def embed_labels(encoder: EncoderSpec, device: DeviceConfig, labels: Sequence[str]) -> Floats:
    """As `embed_texts`, with each label inserted into the encoder's prompt."""
    assert encoder.text
    texts = [encoder.text.label_prompt.format(normalize_label(label)) for label in labels]
    return embed_texts(encoder, device, texts)


def compute_label_directions(
    encoder: EncoderSpec, device: DeviceConfig, labels: Sequence[str]
) -> Floats:
    """[N, D]: the dot product of a row and a clip's embedding approximates the label's logit."""
    assert encoder.text
    if encoder.text.is_linear:
        return embed_labels(encoder, device, labels)[:, :-1]
    words = [normalize_label(label)[:100] for label in labels]
    prompted = ([p.format(w) for w in words] for p in encoder.text.direction_prompts)
    embeddings = [l2_normalize(embed_texts(encoder, device, texts)) for texts in prompted]
    return np.asarray(100 * l2_normalize(np.sum(embeddings, axis=0)))


def compute_sigmoid_logits(image: Array, texts: Array) -> Array:
    """A linear model's logit for each of the embedded `texts`, from arrays or from tensors."""
    return texts[:, :-1] @ image + texts[:, -1]
