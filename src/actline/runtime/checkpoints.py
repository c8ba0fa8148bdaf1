"""A user's transformers checkpoint: a directory from `save_pretrained`, or a Hugging Face id."""

import json
import os
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from actline.errors import InputError, UsageError
from actline.files import PathLike, read_text
from actline.runtime.cache import ArrayCache, hash_file, hash_key
from actline.runtime.hub import CONFIG_NAME, METADATA_NAME, Snapshot, is_hub_id
from actline.runtime.pretrained import PretrainedWeights

PROCESSOR_FILES = (
    "video_preprocessor_config.json",
    "processor_config.json",
    "preprocessor_config.json",
)
_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_WEIGHTS_NAME, _INDEX_NAME = "model.safetensors", "model.safetensors.index.json"
_README_NAME = "README.md"
_MAX_TEXT_BYTES = 2**24
_CACHE = ArrayCache("pretrained")


class MissingCheckpointError(UsageError):
    """A path that does not exist."""


def is_checkpoint(name: PathLike) -> bool:
    """Whether `name` is a transformers checkpoint, and not an actline model directory."""
    directory = Snapshot.open(str(name)).directory if is_hub_id(name) else _expand_path(name)
    return os.path.isfile(directory / CONFIG_NAME) and not os.path.exists(directory / METADATA_NAME)


def resolve_checkpoint(name: PathLike, model_types: Collection[str]) -> PretrainedWeights:
    """Validate a checkpoint, and download it if `name` is a Hugging Face id.

    Args:
        name: A directory, or OWNER/NAME[@REVISION].
        model_types: The values of `model_type` in config.json that the caller supports.

    Returns:
        Its weights. `repository` is the id or the absolute path, and `revision` is the commit or
        a hash of the files.
    """
    snapshot = Snapshot.open(str(name)) if is_hub_id(name) else None
    directory = snapshot.directory if snapshot else _expand_path(name)
    download: Callable[[list[str]], None] = snapshot.download if snapshot else lambda _: None
    if not os.path.exists(directory):
        raise MissingCheckpointError(f"{name} does not exist")
    if not (directory / CONFIG_NAME).is_file():
        raise InputError(name, f"is not a transformers checkpoint: it has no {CONFIG_NAME}")
    config = read_json_object(directory / CONFIG_NAME)
    if (model_type := str(config.get("model_type"))) not in model_types:
        remote_code = "; remote code is never run" * ("auto_map" in config)
        raise InputError(
            name, f"has the model_type {model_type!r}, not {' or '.join(model_types)}{remote_code}"
        )
    if unsupported := config.keys() & {"quantization_config", "transformers_weights"}:
        raise InputError(name, f"sets {min(unsupported)} in {CONFIG_NAME}, which is not supported")
    download([_README_NAME, *PROCESSOR_FILES, *_TOKENIZER_FILES, _INDEX_NAME])
    download(weight_files := _list_weight_files(directory))
    if missing := [file for file in weight_files if not (directory / file).is_file()]:
        raise InputError(
            name, f"has no {missing[0]}; pickled weights can run code, and are not loaded"
        )
    candidates = CONFIG_NAME, *PROCESSOR_FILES, *_TOKENIZER_FILES, *weight_files
    stats = {f: (directory / f).stat() for f in candidates if (directory / f).is_file()}
    versions = tuple((f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats.items())
    return PretrainedWeights(
        snapshot.repository if snapshot else str(directory),
        snapshot.commit if snapshot else _hash_checkpoint(directory, versions),
        _read_licence(directory / _README_NAME),
        round(sum(stat.st_size for stat in stats.values()) / 1e6),
        tuple(stats),
        directory,
    )


def get_pinned_name(weights: PretrainedWeights) -> str:
    """Return the name from which `resolve_checkpoint` finds `weights` in any working directory."""
    is_local = weights.repository == str(weights.directory)
    return weights.repository if is_local else f"{weights.repository}@{weights.revision}"


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, _MAX_TEXT_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(path, "is not a JSON object")
    return value


def get_cached_json(key: object, compute: Callable[[], object]) -> Any:
    """Return the JSON value of `compute`, which runs only if `key` is not in the cache."""
    if not (entry := _CACHE.get(key)):
        _CACHE.put(key, entry := {"json": np.array(json.dumps(compute()))})
    return json.loads(str(entry["json"]))


def _expand_path(name: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name)))


def _list_weight_files(directory: Path) -> list[str]:
    if (directory / _WEIGHTS_NAME).is_file() or not (directory / _INDEX_NAME).is_file():
        return [_WEIGHTS_NAME]
    weight_map = read_json_object(directory / _INDEX_NAME).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not shards or not all(re.fullmatch(r"[\w.-]+\.safetensors", shard) for shard in shards):
        raise InputError(directory / _INDEX_NAME, "must list .safetensors files in its directory")
    return shards


@lru_cache(16)
def _hash_checkpoint(directory: Path, versions: tuple[tuple[str, int, int, int], ...]) -> str:
    """Hash the files' contents once for each combination of their sizes and times."""

    def hash_files() -> str:
        return hash_key([(file, hash_file(directory / file)) for file, *_ in versions])

    return str(get_cached_json(("revision", str(directory), versions), hash_files))


def _read_licence(readme: Path) -> str:
    front_matter = readme.read_bytes() if readme.is_file() else b""
    match = re.search(rb"^license: *['\"]?([\w.-]+)", front_matter, re.MULTILINE)
    return match[1].decode() if match else "of unknown licence"
