"""Downloads from the Hugging Face Hub. huggingface_hub is imported only when it is needed."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from actline.errors import ActlineError, UsageError
from actline.progress import suspend_watchdog
from actline.runtime.cache import ArrayCache

log = logging.getLogger("actline")

METADATA_NAME, CONFIG_NAME = "model.json", "config.json"  # of actline and of transformers
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_FILE_SUFFIXES = ".bin", ".ckpt", ".json", ".onnx", ".pt", ".pth", ".safetensors"
_MAX_TIMEOUT = 24 * 3600  # seconds
# Mirrors omit the header from which huggingface_hub would cache that a file does not exist.
_ABSENT_FILES = ArrayCache("pretrained")


class DownloadError(ActlineError):
    """`status` is the HTTP status, or None if there was no response."""

    status: int | None = None


def is_hub_id(name: object) -> bool:
    """Whether `name` is OWNER/NAME[@REVISION] and cannot be a mistyped path."""
    if not (isinstance(name, str) and (match := _HUB_ID.fullmatch(name))):
        return False
    owner, revision = match.groups()
    is_path = os.path.lexists(name if revision else owner) or name.lower().endswith(_FILE_SUFFIXES)
    return not is_path


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _configure_hub() -> None:
    from huggingface_hub import constants

    # The hub reads its environment on import, which transformers may have done already.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # Users of slow mirrors set very large timeouts, which overflow in the HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)


def find_cached_file(repository: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    _configure_hub()  # transformers may make requests of its own after this.
    path = try_to_load_from_cache(repository, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


@suspend_watchdog()
def download_file(repository: str, file: str, revision: str | None, use_token: bool = True) -> Path:
    from huggingface_hub import hf_hub_download

    _configure_hub()
    try:
        token = None if use_token else False
        return Path(hf_hub_download(repository, file, revision=revision, token=token))
    except Exception as error:  # The hub, its HTTP client and file I/O share no base class.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        failure = DownloadError(summarize_error(error))
        failure.status = next((r.status_code for r in responses if r is not None), None)
        raise failure from error


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, as a directory in the Hugging Face cache."""

    repository: str
    directory: Path

    @classmethod
    def open(cls, hub_id: str) -> Self:
        """Resolve `hub_id` to a commit. A cached commit is used without any request."""
        repository, _, revision = hub_id.partition("@")
        names = METADATA_NAME, CONFIG_NAME
        for name in names:
            if path := find_cached_file(repository, name, revision or None):
                return cls(repository, path.parent)
        for name in names:
            try:
                return cls(repository, download_file(repository, name, revision or None).parent)
            except DownloadError as error:
                if error.status != 404:
                    raise _explain_failure(hub_id, error) from error
        raise UsageError(
            f"{hub_id} is neither a local directory nor a Hugging Face repository "
            f"with a {METADATA_NAME} or a {CONFIG_NAME}"
        )

    @property
    def commit(self) -> str:
        return self.directory.name

    @property
    def is_actline_model(self) -> bool:
        return (self.directory / METADATA_NAME).is_file()

    def download(self, files: Sequence[str]) -> None:
        """Download those of `files` that the repository has and `directory` lacks."""
        from huggingface_hub import constants

        for file in () if constants.HF_HUB_OFFLINE else files:
            key = "absent", self.repository, self.commit, file
            if (self.directory / file).exists() or _ABSENT_FILES.get(key):
                continue
            if file.endswith(".safetensors"):
                log.info(f"Downloading {file} of {self.repository} from Hugging Face, once.")
            try:
                download_file(self.repository, file, self.commit)
            except DownloadError as error:
                if error.status != 404:
                    raise _explain_failure(self.repository, error) from error
                _ABSENT_FILES.put(key, {"status": np.array(error.status)})


def _explain_failure(hub_id: str, error: DownloadError) -> ActlineError:
    if error.status in (401, 403):
        return UsageError(
            f"{hub_id} is not a local directory, and Hugging Face answered {error.status}: "
            "check the id, or run `hf auth login` if the repository is private or gated"
        )
    cause = f"the server answered {error.status}" if error.status else str(error)
    return ActlineError(f"{hub_id} is not a local directory, and cannot be downloaded: {cause}")
