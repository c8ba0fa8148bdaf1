"""A directory of recorded clips, whose oldest are deleted to stay within a size limit."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from actline.errors import InputError
from actline.exporters.manifest import Manifest, compute_signature
from actline.files import create_temporary_path, find_unused_path

_MANIFEST_NAME = ".recorded-clips.json"  # Its signatures are in order of age.


class ClipStore:
    """The limit covers the clips of every run. A file that a user added, renamed or modified is
    neither counted nor deleted."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory, self.max_bytes = directory, max_bytes

    def add_clip(self, stem: str, max_size: int, write: Callable[[Path], None]) -> Path:
        """Make room for `max_size` bytes, call `write`, and give its file an unused name."""
        if max_size > self.max_bytes:
            cause = f"needs {max_size / 1e9:.2g} GB, more than `record_limit`"
            raise InputError(self.directory / f"{stem}.mp4", cause)
        with (
            create_temporary_path(self.directory, ".mp4") as temp_path,
            Manifest.edit(self.directory / _MANIFEST_NAME) as manifest,
        ):
            self._delete_oldest(manifest, self.max_bytes - max_size)
            write(temp_path)
            path = find_unused_path(self.directory, stem, ".mp4")
            manifest.signatures[path.name] = [compute_signature(temp_path)]
            manifest.save()  # A clip that is not listed would never be deleted.
            return temp_path.rename(path)

    def _delete_oldest(self, manifest: Manifest, max_bytes: int) -> None:
        manifest.signatures = {
            name: signatures
            for name, signatures in manifest.signatures.items()
            if name == Path(name).name and name.endswith(".mp4") and manifest.is_unmodified(name)
        }
        sizes = {name: (self.directory / name).stat().st_size for name in manifest.signatures}
        total = sum(sizes.values())
        for name, size in sizes.items():
            if total <= max_bytes:
                break
            with suppress(PermissionError):  # On Windows, it is open in a player.
                (self.directory / name).unlink(missing_ok=True)
                del manifest.signatures[name]
                total -= size
        if total > max_bytes:
            raise InputError(self.directory, "is at `record_limit`, and no clip can be deleted")
