"""Grouping examples by recording, so that none leaks from training into validation."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from actline.models.feature_groups import Floats, l2_normalize
from actline.training.examples import Example

log = logging.getLogger("actline")

# Cosine similarities of mean frame features. In ARID, only clips of one scene exceed the first.
_SCENE_THRESHOLDS = (0.85, 0.9, 0.95)
_MAX_GROUP_FRACTION = 0.85
_BLOCK_SIZE = 2048
_MAX_COMPARED = 5000  # examples of one class


def _infer_group_from_name(example: Example) -> str | None:
    """`v_Archery_g08_c01` and `v_Archery_g08_c02` give `v__g08`; `IMG_0042` gives None."""
    if example.part:  # Parts of one video
        return str(example.media)
    name = Path(example.name).name if example.media is None else example.media.stem
    if hmdb := re.fullmatch(r"(.+)_[a-z]_(?:cm|nm)_np\d_[a-z]{2}_[a-z]{3}_\d+", name):
        return hmdb[1]
    prefix = re.sub(r"[-_ ]+[a-z]*\d+$", "", name.lower())
    if prefix == name.lower():
        return None
    prefix = prefix.replace(example.label.lower(), "")
    return prefix if re.search(r"\d", prefix) else None


def find_groups(
    examples: Sequence[Example], frames: Floats | None = None, copies: Iterable[Sequence[int]] = ()
) -> list[str]:
    """Return each example's group: the user's, or else one inferred from its name or scene.

    Args:
        examples: Those without a label are grouped only by the user and by `copies`.
        frames: Their features [N, T, D], which distinguish scenes.
        copies: Sets of rows that have the same frames, and so must stay together.

    Returns:
        A name for each example.
    """
    groups = [example.group or f"item {index}" for index, example in enumerate(examples)]
    if any(example.group for example in examples):
        return groups
    rows_by_label = defaultdict(list)
    for index, example in enumerate(examples):
        rows_by_label[example.label].append(index)
    for label, rows in rows_by_label.items():
        inferred = [
            _infer_group_from_name(examples[row]) if label or examples[row].part else None
            for row in rows
        ]
        can_compare = len(rows) <= _MAX_COMPARED and not examples[rows[0]].is_still
        if frames is not None and can_compare and not (all(inferred) and len(set(inferred)) > 1):
            inferred = [
                f"{label} scene {scene}"
                for scene in _cluster_scenes(l2_normalize(l2_normalize(frames[rows]).mean(1)))
            ]
        for row, group in zip(rows, inferred, strict=True):
            groups[row] = group or groups[row]
    renamed: dict[str, str] = {}
    for first, *others in copies:
        merged = renamed.get(groups[first], groups[first])
        renamed |= {groups[other]: merged for other in others}
    return [renamed.get(group, group) for group in groups]


def _cluster_scenes(appearances: Floats) -> NDArray[np.int32]:
    from scipy.sparse.csgraph import connected_components

    for threshold in _SCENE_THRESHOLDS:
        scenes: NDArray[np.int32] = connected_components(appearances @ appearances.T > threshold)[1]
        if np.bincount(scenes).max() <= _MAX_GROUP_FRACTION * len(appearances):
            return scenes
    return np.arange(len(appearances), dtype=np.int32)


def find_duplicates(frames: Floats, threshold: float = 0.99) -> list[list[int]]:
    """Return the sets of examples that have the same frames, even after re-encoding."""
    # Order matters: a clip and its reversal are not copies.
    keys = l2_normalize(l2_normalize(frames).reshape(len(frames), -1)[:, ::3])
    # Duplicates are adjacent along a random projection, which avoids comparing every pair.
    order = np.argsort(keys @ np.random.default_rng(0).normal(size=keys.shape[1]))
    duplicates = defaultdict(list)
    for start in range(0, len(keys), _BLOCK_SIZE):
        block = order[start : start + _BLOCK_SIZE]
        neighbours = order[max(0, start - _BLOCK_SIZE) : start + 2 * _BLOCK_SIZE]
        is_duplicate = keys[block] @ keys[neighbours].T > threshold
        is_duplicate |= block[:, None] == neighbours
        for index, first in zip(
            block.tolist(), np.where(is_duplicate, neighbours, len(keys)).min(1), strict=True
        ):
            duplicates[first].append(index)
    return sorted(sorted(indices) for indices in duplicates.values() if len(indices) > 1)


def report_duplicates(examples: Sequence[Example], copies: Iterable[Sequence[int]]) -> list[str]:
    """Log and return a warning for each duplicate, with its effect on training."""
    warnings = []
    for first, *others in ([examples[n] for n in indices] for indices in copies):
        for other in others:
            warning = f"{other.name} is a duplicate of {first.name}"
            if other.label != first.label:
                warning += ", with another label"
            if other.subset != first.subset:
                warning += ", across training and validation"
            warnings.append(warning)
    for warning in warnings[:20]:
        log.warning(warning)
    return warnings
