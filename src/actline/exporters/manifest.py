"""The record of the files that actline wrote, by which a user's changes to them are detected."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from actline.exporters.legacy import migrate_manifest
from actline.files import find_unused_path, write_atomically, write_bytes
from actline.runtime.cache import get_lock_path, hash_file

log = logging.getLogger("actline.results")

Signature = list[Any]  # [size, mtime_ns, checksum]


class Manifest:
    """A hidden JSON file with `metadata`, and the signatures of files in its directory.

    A file's new signature is saved beside its previous one before the file is replaced. Whether
    the write then succeeds, fails or is killed, the file on disk matches one of the two.
    """

    def __init__(self, path: Path, content: bytes = b"") -> None:
        self.path, self.directory = path, path.parent
        try:
            stored = dict(json.loads(content or b"{}"))
            self.metadata = stored if "signatures" in stored else migrate_manifest(path, stored)
            self.signatures: dict[str, list[Signature]] = {
                name: [[size, mtime, checksum] for size, mtime, checksum in signatures]
                for name, signatures in self.metadata.pop("signatures").items()
            }
        except ValueError, TypeError, AttributeError:  # Every file then counts as modified.
            self.metadata, self.signatures = {}, {}

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a manifest. One that is missing or unreadable lists no files."""
        with suppress(OSError):
            return cls(path, path.read_bytes())
        return cls(path)

    @classmethod
    @contextmanager
    def edit(cls, path: Path) -> Iterator[Self]:
        """Read a manifest under a lock that excludes other processes, and save it on success."""
        from filelock import FileLock

        with ExitStack() as stack:
            with suppress(OSError):  # Results can be written without a writable cache.
                stack.enter_context(FileLock(get_lock_path(path)))
            manifest = cls(path, path.read_bytes() if path.exists() else b"")
            yield manifest
            manifest.save()

    def save(self) -> None:
        content = json.dumps(self.metadata | {"signatures": self.signatures})
        write_bytes(self.path, content.encode())

    def is_unmodified(self, name: str) -> bool:
        """Whether the file `name` exists with the content that actline wrote."""
        return self._find_signature(name) is not None

    def is_current(self, name: str, content: bytes) -> bool:
        """Whether `content` is what actline last wrote to `name`, whoever changed it since."""
        checksums = [checksum for *_, checksum in self.signatures.get(name, ())]
        return checksums == [compute_checksum(content)]

    def write_file(self, name: str, content: bytes) -> None:
        """Replace the file `name`. If a user modified it, it is first renamed to STEM.kept.EXT."""
        path, matching = self.directory / name, self._find_signature(name)
        with suppress(OSError):
            if (existing := matching or compute_signature(path))[2] == compute_checksum(content):
                self.signatures[name] = [existing]
                return
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
            signature = compute_signature(temporary_path)
            self.signatures[name] = [matching or [None, None, None], signature]
            self.save()
            if not matching and path.exists():
                backup = path.rename(
                    find_unused_path(self.directory, f"{path.stem}.kept", path.suffix)
                )
                log.warning(f"{path} may have been changed by hand, so it is kept as {backup.name}")
        self.signatures[name] = [signature]

    def _find_signature(self, name: str) -> Signature | None:
        """Compare size and time first, and checksums only for a copied or modified file."""
        path, signatures = self.directory / name, self.signatures.get(name)
        with suppress(OSError):
            if signatures:
                status = path.stat()
                for signature in signatures:
                    if signature[:2] == [status.st_size, status.st_mtime_ns]:
                        return signature
                checksum = compute_signature(path)[2]
                return next((s for s in signatures if s[2] == checksum), None)
        return None


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def compute_signature(path: Path) -> Signature:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, hash_file(path)[:32]]


def get_manifest_path(path: Path) -> Path:
    """The manifest of a file that belongs to no single result, such as `index.html`."""
    return path.with_name(f".{path.name}.json")


def find_index_path(output_directory: Path) -> Path:
    """The first of index.html, index-2.html and so on that is unmodified or does not exist."""
    return find_unused_path(
        output_directory,
        "index",
        ".html",
        lambda path: Manifest.load(get_manifest_path(path)).is_unmodified(path.name),
    )
