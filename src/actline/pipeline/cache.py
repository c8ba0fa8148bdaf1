"""Measuring and clearing the cache."""

from contextlib import suppress
from pathlib import Path
from shutil import rmtree
from typing import get_args

from actline.model_results import CacheInfo
from actline.runtime.cache import ArrayKind, get_cache_root

# Entries are matched by pattern, since ACTLINE_CACHE may also contain a user's files.
_KEY_PATTERN = "[0-9a-f]" * 32
_ENTRY_PATTERNS = {
    **dict.fromkeys(get_args(ArrayKind), f"??/{_KEY_PATTERN}.npz"),
    "previews": f"{_KEY_PATTERN}.mp4",
    "checkpoints": f"{_KEY_PATTERN}.pt",
    "graphs": f"*-{_KEY_PATTERN}",
}
_EXPENSIVE_KINDS = ("checkpoints", "graphs")


def cache(*, clear: bool = False, everything: bool = False) -> CacheInfo:
    """Measure the cache, or clear it.

    Args:
        clear: Whether to delete cached features and results.
        everything: Whether to delete compiled graphs and checkpoints too.

    Returns:
        The cache directory, its size after clearing, and the size that was freed.
    """
    root, sizes, freed_size = get_cache_root(), dict.fromkeys(_ENTRY_PATTERNS, 0.0), 0.0
    for kind, pattern in _ENTRY_PATTERNS.items():
        for entry in (root / kind).glob(pattern):
            size = _get_size_megabytes(entry)
            if everything or (clear and kind not in _EXPENSIVE_KINDS):
                rmtree(entry) if entry.is_dir() else entry.unlink(missing_ok=True)
                freed_size += size
            else:
                sizes[kind] += size
    return CacheInfo(
        str(root),
        round(sum(sizes.values()), 2),
        {kind: round(size, 2) for kind, size in sizes.items()},
        round(freed_size, 2) if clear or everything else None,
    )


def _get_size_megabytes(entry: Path) -> float:
    with suppress(FileNotFoundError):  # Another process deleted it.
        return sum(f.stat().st_size for f in (entry.iterdir() if entry.is_dir() else [entry])) / 1e6
    return 0.0
