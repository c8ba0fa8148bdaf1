"""Tags for a key frame, from the image encoder and a vocabulary of phrases in trees."""

import io
import re
import tomllib
from functools import cache
from itertools import chain

import numpy as np
from safetensors.numpy import load_file

from actline.encoders.text import compute_sigmoid_logits, embed_texts, normalize_label
from actline.files import ASSETS
from actline.models.feature_groups import Floats, log_softmax
from actline.runtime.devices import DeviceConfig
from actline.tasks.prediction import KeyFrame
from actline.tasks.recognizer.zero_shot import get_default_encoder

PROMPT = "a photo of {}."
PRIOR_PATH = ASSETS / "tag-prior.safetensors"
# docs/benchmarks.md says how these were chosen.
_PRIOR_WEIGHT = 0.75
_THRESHOLDS = {"subject": 0.6, "setting": 0.6, "size": 0.75, "style": 0.9}  # within each tree
_MIN_CONTENT_PROBABILITY = 0.05  # within the subject and setting trees together
_BLACK_LEVEL = 30


@cache
def _read_tables() -> dict[str, dict[str, list[str]]]:
    return {
        name: {node: re.split(r",\s+", text.strip()) for node, text in table.items()}
        for name, table in tomllib.loads((ASSETS / "tags.toml").read_text()).items()
    }


def list_phrases(*nodes: str) -> list[str]:
    """The synonyms and descendants of `nodes`; by default every phrase of the vocabulary."""
    tables = _read_tables().values()
    return [
        phrase
        for node in nodes or _THRESHOLDS
        for child in chain(*(table.get(node, ()) for table in tables))
        for phrase in (child, *list_phrases(child))
    ]


def format_prompt(phrase: str) -> str:
    return PROMPT.format(normalize_label(phrase))


def _strip_article(phrase: str) -> str:
    return re.sub(r"^(an?|the) ", "", phrase)


def find_narrower_phrases(text: str) -> list[str]:
    """The phrases under the tag that `text` names, or none if it names no tag."""
    name = _strip_article(normalize_label(text))
    nodes = [phrase for phrase in list_phrases() if _strip_article(normalize_label(phrase)) == name]
    return list_phrases(*nodes) if nodes else []


class Tagger:
    """Descends each tree to the most specific tag whose probability reaches the threshold."""

    def __init__(self, device: DeviceConfig) -> None:
        phrases, tables = list_phrases(), _read_tables()
        prompts = list(map(format_prompt, phrases))
        self._texts = embed_texts(get_default_encoder("image"), device, prompts)
        mean_frame = load_file(PRIOR_PATH)["mean_frame"]
        self._priors = _PRIOR_WEIGHT * compute_sigmoid_logits(mean_frame, self._texts)
        self._children = tables["roots"] | tables["children"]
        rows = {phrase: row for row, phrase in enumerate(phrases)}
        self._subtree_rows = {
            node: [rows[phrase] for phrase in (node, *list_phrases(node)) if phrase in rows]
            for node in (*_THRESHOLDS, *phrases)
        }
        self._graphics = {"graphics", *list_phrases("graphics")}
        self.content_texts = self._texts[: len(list_phrases("subject", "setting"))]

    def tag_key_frame(self, key_frame: KeyFrame) -> tuple[str, ...]:
        if not key_frame.is_blank:
            return self.tag_embedding(key_frame.embedding)
        from PIL import Image

        brightness = np.asarray(Image.open(io.BytesIO(key_frame.thumbnail))).mean()
        return ("black" if brightness < _BLACK_LEVEL else "blank screen",)

    def tag_embedding(self, embedding: Floats) -> tuple[str, ...]:
        """The subject and the setting by descending probability, then the shot size and style."""
        logits = compute_sigmoid_logits(embedding, self._texts) - self._priors
        probabilities = np.exp(log_softmax(logits.astype(float)))

        def sum_subtree(node: str) -> float:
            return float(probabilities[self._subtree_rows[node]].sum())

        def descend_tree(root: str) -> list[str]:
            path, threshold = [root], _THRESHOLDS[root] * sum_subtree(root)
            for node in path:  # `threshold` is over half, so at most one child reaches it.
                path += [c for c in self._children.get(node, ()) if sum_subtree(c) >= threshold]
            return path[1:][-1:]

        minimum = _MIN_CONTENT_PROBABILITY * (sum_subtree("subject") + sum_subtree("setting"))
        tags = sorted(descend_tree("subject") + descend_tree("setting"), key=sum_subtree)[::-1]
        tags = [tag for tag in tags if sum_subtree(tag) >= minimum]
        if tags and tags[0] not in self._graphics:  # A title has no shot size or style.
            tags += descend_tree("size") + descend_tree("style")
        return tuple(map(_strip_article, tags))
