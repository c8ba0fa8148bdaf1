"""Pretrained weights at a fixed revision."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actline.errors import ActlineError, InputError
from actline.runtime.hub import DownloadError, download_file, find_cached_file, summarize_error

log = logging.getLogger("actline")

FILES_WITH_TOKENIZER = ("config.json", "model.safetensors", "tokenizer.json")


@dataclass(frozen=True)
class PretrainedWeights:
    repository: str
    revision: str
    licence: str
    megabytes: int
    files: tuple[str, ...] = ("config.json", "model.safetensors")
    # Of a user's checkpoint, whose files are already on disk.
    directory: Path | None = None

    @property
    def reference(self) -> dict[str, str]:
        return {"name": self.repository, "revision": self.revision}

    def fetch(self) -> Path:
        """Return the directory that holds `files`, downloading any that are missing."""
        if self.directory:
            return self.directory
        paths = [find_cached_file(self.repository, file, self.revision) for file in self.files]
        if not all(paths):
            log.info(
                f"Downloading {self.repository} ({self.megabytes} MB) from Hugging Face, once."
            )
            try:
                # The weights are public, and a user's expired token would be refused.
                paths = [
                    download_file(self.repository, f, self.revision, False) for f in self.files
                ]
            except DownloadError as error:
                cause = (
                    f"the server answered {error.status}"
                    if error.status
                    else f"the first run needs the network and {self.megabytes} MB of disk"
                )
                raise ActlineError(
                    f"{self.repository} could not be downloaded; {cause} ({error})"
                ) from error
        return Path(str(paths[0])).parent

    def load(self, model_class: Any, **config: object) -> Any:
        """Load the weights into the transformers `model_class`, with overrides from `config`."""
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        directory = self.fetch()
        try:
            model, report = model_class.from_pretrained(
                directory,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                # config.json could otherwise name an attention kernel, which is remote code.
                **{"attn_implementation": None, "dtype": "float32", **config},
            )
        except Exception as error:  # transformers and safetensors share no base class.
            raise InputError(
                self.repository, f"cannot be loaded: {summarize_error(error)}"
            ) from error
        # transformers would initialize these at random.
        if missing := [key for key in report["missing_keys"] if "num_batches_tracked" not in key]:
            raise InputError(
                self.repository, f"lacks {len(missing)} of its tensors, such as {min(missing)}"
            )
        return model


RESNET = PretrainedWeights(
    "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19", "Apache-2.0", 103
)
