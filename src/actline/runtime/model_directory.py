"""Model directories: metadata in `model.json`, and tensors in `weights.safetensors`."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from actline.errors import InputError, describe_error
from actline.files import (
    ASSETS,
    PathLike,
    is_system_file,
    read_text,
    require_writable,
    to_path,
    write_atomically,
)
from actline.runtime.cache import hash_file
from actline.runtime.checkpoints import MissingCheckpointError
from actline.runtime.hub import METADATA_NAME as METADATA_NAME, Snapshot, is_hub_id
from actline.runtime.pretrained import PretrainedWeights
from actline.runtime.spec import Graphs, ModelSpec
from actline.version import __version__

FORMAT_VERSION = 1
WEIGHTS_NAME = "weights.safetensors"
BUILT_IN = {f"perceiver-{level}": ASSETS / level for level in ("shot", "event", "scene")} | {
    name: ASSETS / name for name in ("trx", "trx-stills")
}
_MAX_METADATA_BYTES = 2**24


@dataclass(frozen=True)
class ModelDirectory:
    path: Path
    metadata: dict[str, Any]
    revision: str  # changes with the weights and with the metadata
    prefix: str = ""  # of its tensor names, if it is nested in another model
    hub_id: str | None = None  # if it was downloaded

    @classmethod
    def open(cls, model: PathLike) -> Self:
        """`model` is a directory, a built-in name or a Hugging Face id."""
        path = BUILT_IN.get(str(model)) or to_path(model, "a model")
        if hub_id := str(model) if is_hub_id(model) else None:
            path = (snapshot := Snapshot.open(hub_id)).directory
            if snapshot.is_actline_model:
                snapshot.download([WEIGHTS_NAME])
        if not (path / METADATA_NAME).is_file():
            raise InputError(
                hub_id or path,
                f"is neither a directory with a {METADATA_NAME} nor a built-in model",
            )
        try:
            text = read_text(path / METADATA_NAME, _MAX_METADATA_BYTES)
            metadata = json.loads(text)
            if metadata["format_version"] > FORMAT_VERSION:
                raise InputError(path, "is in a newer format; upgrade actline to open it")
            if hash_file(path / WEIGHTS_NAME) != metadata["weights_sha256"]:
                raise InputError(
                    path / WEIGHTS_NAME, f"is damaged: it does not match {METADATA_NAME}"
                )
        except OSError as error:
            raise InputError(
                path / WEIGHTS_NAME, f"cannot be read: {describe_error(error)}"
            ) from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(path / METADATA_NAME, f"is damaged: {error!r}") from error
        revision = hashlib.sha256(text.encode()).hexdigest()
        return cls(path, _migrate_metadata(metadata), revision, hub_id=hub_id)

    @property
    def name(self) -> str:
        return self.hub_id or str(self.path)

    @property
    def task(self) -> str:
        return str(self.metadata.get("task"))

    @property
    def is_taught(self) -> bool:
        """Whether it is a recogniser made of a matcher and examples."""
        return self.task == "recognizer" and self.metadata.get("method") == "trx"

    def get_clip_classifier(self) -> Self:
        """The taught recogniser that a step model contains. Any other model returns itself."""
        if self.task != "steps":
            return self
        with self.parse_metadata("steps") as metadata:
            classifier = metadata["clip_classifier"]
            return replace(
                self, metadata=dict(classifier["card"]), prefix=str(classifier["prefix"])
            )

    @contextmanager
    def parse_metadata(self, *tasks: str) -> Iterator[dict[str, Any]]:
        """Yield the metadata if the task is in `tasks`, and raise parse errors as `InputError`."""
        if self.task not in tasks:
            raise InputError(self.path, f"is a {self.task}, not a {' or '.join(tasks)}")
        try:
            yield self.metadata
        except MissingCheckpointError as error:
            raise InputError(
                self.name, f"needs the encoder that it was trained on: {error}"
            ) from error
        except (LookupError, TypeError, ValueError, AttributeError, SafetensorError) as error:
            raise InputError(self.path / METADATA_NAME, f"is damaged: {error!r}") from error

    def read_arrays(self, prefix: str) -> dict[str, NDArray[Any]]:
        """The tensors whose names begin with `prefix`, with that prefix removed."""
        prefix = self.prefix + prefix
        with self.parse_metadata(self.task), safe_open(self.path / WEIGHTS_NAME, "np") as file:
            names = [name for name in file.offset_keys() if name.startswith(prefix)]
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}

    def get_labels(self) -> tuple[str, ...]:
        with self.parse_metadata(self.task) as metadata:
            labels = metadata["labels"]
            if not isinstance(labels, list) or {type(label) for label in labels} != {str}:
                raise ValueError("labels must be a list of strings")
            return tuple(labels)

    def build_spec(self, build: Callable[[Self], Graphs]) -> ModelSpec:
        """The model whose graphs `build` makes from this directory."""
        absolute = replace(self, path=self.path.resolve())
        return ModelSpec(self.task, self.revision, self.name, partial(build, absolute))

    def require_encoder(self, main: PretrainedWeights, *extras: PretrainedWeights) -> None:
        references = [self.metadata.get("encoder"), *(self.metadata.get("extra_encoders") or ())]
        for pretrained in (main, *extras):
            if pretrained.reference not in references:
                version = "the current files of" if pretrained.directory else "this release's"
                raise InputError(self.name, f"was not trained on {version} {pretrained.repository}")


def _migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Versions up to 0.3 stored a step model under the `steps` key of a recogniser."""
    if metadata.get("task") != "recognizer" or "steps" not in metadata:
        return metadata
    classifier = {"card": metadata, "prefix": ""}
    return metadata | {"task": "steps", "method": "kernel-ridge", "clip_classifier": classifier}


def check_destination(path: Path, overwrite: bool) -> None:
    """Raise before training if the model could not be saved at `path`."""
    if os.path.lexists(path) and not (path.is_dir() and all(map(is_system_file, path.iterdir()))):
        if not overwrite:
            raise InputError(path, "already exists; choose another name or pass --overwrite")
        files = (f.name for f in path.iterdir() if not is_system_file(f))
        if not path.is_dir() or set(files) - {METADATA_NAME, WEIGHTS_NAME, "curves.png"}:
            raise InputError(path, "holds more than a model, so it will not be replaced")
    require_writable(path)


def save_model(
    path: Path, metadata: Mapping[str, Any], arrays: Mapping[str, Any], curves: bytes | None = None
) -> None:
    """`arrays` are NumPy arrays or CPU tensors."""
    weights = safetensors.numpy.save({name: np.asarray(a).copy() for name, a in arrays.items()})
    header = {
        "actline": __version__,
        "format_version": FORMAT_VERSION,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
    }
    with write_atomically(path.resolve()) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / WEIGHTS_NAME).write_bytes(weights)
        if curves:
            (temporary_path / "curves.png").write_bytes(curves)
        (temporary_path / METADATA_NAME).write_text(
            json.dumps({**header, **metadata}, indent=1) + "\n"
        )
