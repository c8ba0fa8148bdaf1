"""Input features of a linear head. The functions accept NumPy arrays and torch tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Array = Any  # a NumPy array or a torch tensor; `xp` is the matching module


def l2_normalize(vectors: Array, eps: float = 1e-6) -> Array:
    """Normalize the last axis. Vectors with a norm near or below `eps` keep a norm below 1."""
    return vectors / ((vectors * vectors).sum(axis=-1, keepdims=True) + eps**2) ** 0.5


def compute_feature_groups(
    xp: Any, clip: Array, frames: Array, motion: bool = True
) -> dict[str, Array]:
    """Map `clip` [B, D] and `frames` [B, T, D] to feature groups [B, width], by name.

    Only `look` encodes appearance, so the other groups generalize to new environments.
    """
    if not motion:
        return {"look": clip}
    frames, count = l2_normalize(frames), frames.shape[1]
    mean = frames.mean(axis=1, keepdims=True)
    centered = frames - mean
    times = np.linspace(-1, 1, count, dtype=np.float32)
    basis = xp.asarray(np.stack([times, times**2]).tolist(), dtype=clip.dtype, device=clip.device)
    gram = centered @ centered.mT
    energy = (centered * centered).sum(axis=(1, 2))[:, None] + 1e-3
    deltas = frames[:, 1:] - frames[:, :-1]
    speed = (deltas * deltas).sum(axis=(1, 2))[:, None] + 1e-3
    rhythm = [gram.reshape(len(clip), -1) / energy, xp.log(energy) / 8, xp.log(speed) / 8]
    return {
        "look": xp.concatenate([l2_normalize(clip), mean[:, 0]], axis=1),
        "trend": l2_normalize(basis @ centered, 0.02).reshape(len(clip), -1),
        "rhythm": xp.concatenate(rhythm, axis=1),
    }


def build_head_input(xp: Any, clip: Array, frames: Array, motion: bool) -> Array:
    """Concatenate the feature groups into [B, total width]."""
    return xp.concatenate(list(compute_feature_groups(xp, clip, frames, motion).values()), axis=1)


def log_softmax(logits: Array) -> Array:
    """Compute log-softmax over the last axis. Importing SciPy's would take 0.3 s."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
