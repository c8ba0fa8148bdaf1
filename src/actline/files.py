"""Reading users' text files, and atomic writes."""

import errno
import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from shutil import rmtree

from actline.errors import InputError, UsageError, describe_error

ASSETS = Path(__file__).parent / "assets"
DEFAULT_OUTPUT_DIRECTORY = "actline-results"
MANIFEST_NAME = ".actline.json"  # the manifest of a result directory
# A rename's target is another run's directory, which may already have moved again.
_TARGET_EXISTS_ERRORS = errno.ENOTEMPTY, errno.EEXIST
_RETRY_DELAYS = 0.01, 0.04, 0.15  # seconds

PathLike = str | os.PathLike[str]


def to_path(value: object, option: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{option} is a path, not {type(value).__name__}")
    return Path(value)


@contextmanager
def create_temporary_path(directory: Path, suffix: str = "") -> Iterator[Path]:
    """Yield an unused hidden path in `directory`, and delete it afterwards if it exists."""
    directory.mkdir(parents=True, exist_ok=True)
    temp_path = directory / f".{secrets.token_hex(6)}.partial{suffix[:8]}"
    try:
        yield temp_path
    finally:
        rmtree(temp_path) if temp_path.is_dir() else temp_path.unlink(missing_ok=True)


def replace_path(temp_path: Path, target: Path) -> None:
    """Rename a file or directory, replacing any at `target`."""
    if not temp_path.is_dir():
        # On Windows any open handle prevents this. A reader's or a virus scanner's closes soon.
        for delay in _RETRY_DELAYS:
            with suppress(PermissionError):
                return os.replace(temp_path, target)
            time.sleep(delay)
        return os.replace(temp_path, target)
    # A rename cannot replace a non-empty directory, so `target` is renamed first.
    previous = target.rename(temp_path.with_suffix(".previous")) if target.is_dir() else None
    try:
        temp_path.rename(target)
    except OSError as error:
        if error.errno in _TARGET_EXISTS_ERRORS:
            if previous:
                rmtree(previous, ignore_errors=True)
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
        if previous:
            previous.rename(target)
        raise
    if previous:
        rmtree(previous, ignore_errors=True)


def rename_to_unused_name(temp_path: Path, stem: str) -> Path:
    """Rename a directory to the first unused one of STEM, STEM-2 and so on, safely under races."""
    while True:
        target = find_unused_path(temp_path.parent, stem)
        try:
            return temp_path.rename(target)
        except OSError as error:
            if error.errno not in _TARGET_EXISTS_ERRORS and not os.path.lexists(target):
                raise


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path beside `target`, which is renamed to `target` on success."""
    try:
        with create_temporary_path(target.parent, target.suffix) as temp_path:
            yield temp_path
            replace_path(temp_path, target)
    except OSError as error:
        cause = f"cannot be written: {describe_error(error)}"
        if isinstance(error, PermissionError) and os.path.exists(target):
            cause += "; close it if it is open in another program"
        raise InputError(target, cause) from error


def write_bytes(target: Path, content: bytes) -> None:
    with write_atomically(target) as temp_path:
        temp_path.write_bytes(content)


def compute_fingerprint(path: Path) -> str:
    """Hash the size and three 64 KiB blocks of a file. Copying or moving it changes neither."""
    size = path.stat().st_size
    checksum = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in (0, size // 2, max(size - 2**16, 0)):
            file.seek(offset)
            checksum.update(file.read(2**16))
    return checksum.hexdigest()[:32]


def is_system_file(path: Path) -> bool:
    """Whether it is a file manager's metadata, or the lock file of Office or LibreOffice."""
    name = path.name.lower()
    is_metadata = name in (".ds_store", "thumbs.db", "desktop.ini", "icon\r")
    return is_metadata or name.startswith(("._", "~$", ".~lock."))


def format_numbered_name(stem: str, number: int, suffix: str = "") -> str:
    return f"{stem}-{number}{suffix}" if number > 1 else stem + suffix


def find_unused_path(
    directory: Path,
    stem: str,
    suffix: str = "",
    may_replace: Callable[[Path], bool] = lambda _: False,
) -> Path:
    """The first of STEM, STEM-2 and so on that does not exist, or that `may_replace` accepts."""
    paths = (directory / format_numbered_name(stem, number, suffix) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path) or may_replace(path))


def check_output(path: PathLike, overwrite: bool, *suffixes: str) -> Path:
    """Raise if `path` has none of `suffixes`, exists without `overwrite`, or is not writable."""
    path = to_path(path, "an output")
    if suffixes and path.suffix.lower() not in suffixes:
        raise UsageError(f"{path}: the name must end in {' or '.join(suffixes)}")
    if path.exists() and not overwrite:
        raise InputError(path, "already exists; choose another name or pass --overwrite")
    require_writable(path.parent)
    return path


def require_writable(directory: Path) -> None:
    """Raise if `directory` can be neither created nor written to."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(directory, f"cannot be written: {ancestor} is not a writable directory")


def read_text(path: Path, limit: int) -> str:
    """Read a UTF-8 text file of at most `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise InputError(path, f"is larger than the limit of {limit // 2**20} MB")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(path, "is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(path, "is not UTF-8 text; save it as UTF-8")
    return text
