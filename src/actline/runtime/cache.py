"""The cache directory, and arrays stored in it by key."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import platformdirs
from numpy.typing import NDArray

from actline.errors import InputError
from actline.files import write_bytes

if TYPE_CHECKING:
    from actline.video.stream import FrameStream

Arrays = Mapping[str, NDArray[Any]]


def get_cache_root() -> Path:
    override = os.environ.get("ACTLINE_CACHE")
    return (
        Path(override).expanduser().absolute()
        if override
        else platformdirs.user_cache_path("actline")
    )


def hash_key(key: object) -> str:
    """Hash `key`, made of strings, numbers, tuples, lists and dicts, into a file name."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


ArrayKind = Literal[
    "features",
    "search",
    "motion",
    "boundaries",
    "repetitions",
    "pretrained",
    "detections",
    "labels",
]


class ArrayCache:
    """One kind of cache entry. A missing or corrupt entry is a miss; write errors are ignored."""

    def __init__(self, kind: ArrayKind) -> None:
        self._kind = kind

    def get(self, key: object, names: Iterable[str] = ()) -> Arrays | None:
        """Return the entry's arrays, or only those in `names`. None is a cache miss."""
        try:
            # The zip format's checksums catch corruption, which can surface as almost any error.
            with self._get_path(key).open("rb") as file:
                stored = np.load(file, allow_pickle=False)
                return {name: stored[name] for name in names or stored}
        except Exception:
            return None

    def get_or_compute(
        self,
        key: object,
        compute: Callable[[], Arrays],
        video: FrameStream | None = None,
        enabled: bool = True,
    ) -> Arrays:
        """If the entry is computed from `video`, `key` must include `video.identity`."""
        enabled = enabled and (video is None or video.identity is not None)
        if not (arrays := self.get(key) if enabled else None):
            arrays = compute()
            # An entry would hide the damage from the next run.
            if enabled and (video is None or not video.damage):
                self.put(key, arrays)
        return arrays

    def put(self, key: object, arrays: Arrays) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        with suppress(OSError, InputError):
            # Entries hold thumbnails of the user's videos.
            (get_cache_root() / self._kind).mkdir(mode=0o700, parents=True, exist_ok=True)
            write_bytes(self._get_path(key), buffer.getvalue())

    def _get_path(self, key: object) -> Path:
        name = hash_key(key)
        return get_cache_root() / self._kind / name[:2] / f"{name}.npz"


def get_lock_path(path: Path) -> Path:
    """Return the lock file that guards `path`. It is in the cache, not in the user's directory."""
    return get_cache_root() / "locks" / hash_key(str(path.resolve()))
