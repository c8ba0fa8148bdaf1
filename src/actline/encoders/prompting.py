"""Logits from a head that adapts each text to the clip, such as X-CLIP's prompt generator."""

import hashlib
import threading

import numpy as np

from actline.encoders.extractor import Features
from actline.encoders.spec import EncoderSpec
from actline.models.feature_groups import Floats
from actline.runtime.cache import ArrayCache
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_engine
from actline.runtime.spec import Graph

_WEIGHT_CACHE = ArrayCache("labels")


class PromptedTexts:
    """Adapting 500 texts costs as much as encoding most of a frame, so only a shortlist is adapted.

    The other texts are adapted once, to an empty context. That ranks them well enough to choose
    the shortlist.

    Args:
        encoder: Its `HEAD` returns the logits and their weights.
        device: The device and the precision.
        texts: Their embeddings [N, D].
        shortlist_size: How many texts are adapted to each clip.
    """

    def __init__(
        self, encoder: EncoderSpec, device: DeviceConfig, texts: Floats, shortlist_size: int
    ) -> None:
        self._engine, self._model_key = (
            load_engine(encoder.model, device),
            encoder.model.get_cache_key(device),
        )
        self._texts, self._shortlist_size = texts, shortlist_size
        self._generic_weights: Floats | None = None
        self._lock = threading.Lock()

    def compute_logits(self, features: Features) -> Floats:
        clip, _, context, _ = features
        if (size := self._shortlist_size) >= len(self._texts):
            return self._engine.run(Graph.HEAD, clip, context, self._texts)[0]
        estimates = np.einsum("nd,d", self._get_generic_weights(features), clip)
        rows = np.argsort(-estimates, kind="stable")[:size]
        exact = self._engine.run(Graph.HEAD, clip, context, self._texts[rows])[0]
        # A clip's context moves all logits by about the same amount.
        logits = estimates + (exact - estimates[rows]).mean()
        logits[rows] = exact
        return np.asarray(logits)

    def _get_generic_weights(self, example: Features) -> Floats:
        def compute() -> dict[str, Floats]:
            inputs = map(np.zeros_like, (example.clip, example.context))
            return {"weights": self._engine.run(Graph.HEAD, *inputs, self._texts)[1]}

        with self._lock:
            if self._generic_weights is None:
                key = self._model_key, hashlib.sha256(self._texts.tobytes()).hexdigest()
                self._generic_weights = _WEIGHT_CACHE.get_or_compute(key, compute)["weights"]
            return self._generic_weights
