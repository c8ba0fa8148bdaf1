"""Input features of the scene model: encoder-independent similarities of neighbouring shots."""

import numpy as np
from numpy.typing import NDArray

from actline.models.config import NEIGHBOURS
from actline.models.feature_groups import Floats, l2_normalize


def _compute_ranks(values: Floats) -> Floats:
    """Return ranks scaled to [-1, 1]. Ties get their average rank."""
    sorted_values = np.sort(values)
    left, right = (np.searchsorted(sorted_values, values, side) for side in ("left", "right"))
    return np.asarray((left + right) / max(len(values), 1) - 1)


def similarity_rows(embeddings: Floats, lengths: Floats) -> NDArray[np.float32]:
    """Return, per shot, its similarity to neighbouring shots, its length rank and log length.

    Values are normalized within the video, since similarity scales differ between encoders and shot
    lengths between films. Out-of-range neighbours get the median rank, 0.
    """
    count = len(embeddings)
    shots = l2_normalize(embeddings.astype(np.float32))
    # Subtract part of the mean embedding, which does not discriminate between scenes.
    shots = l2_normalize(shots - 0.5 * shots.mean(0))
    pairs = [(shots[:-lag] * shots[lag:]).sum(1) for lag in range(1, min(NEIGHBOURS + 1, count))]
    rows = np.zeros((count, 2 * NEIGHBOURS + 2), np.float32)
    if pairs:
        ranked = np.split(_compute_ranks(np.concatenate(pairs)), np.cumsum([*map(len, pairs)])[:-1])
        for lag, similarity in enumerate(ranked, 1):
            rows[lag:, NEIGHBOURS - lag] = rows[:-lag, NEIGHBOURS + lag - 1] = similarity
    log_lengths = np.log(np.maximum(lengths, 1e-3))
    rows[:, -2], rows[:, -1] = _compute_ranks(lengths), log_lengths - np.median(log_lengths)
    return rows
