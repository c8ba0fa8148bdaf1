"""The resources of a training or evaluation run: a device, scratch space and checkpoints."""

import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import av
from filelock import FileLock, Timeout

from actline.errors import InputError, describe_error
from actline.parallel import get_input_worker_count, map_concurrently
from actline.progress import track_progress
from actline.runtime.cache import get_cache_root, hash_key
from actline.runtime.devices import DeviceConfig
from actline.training.distributed import DistributedEnv
from actline.training.plots import Curves

if TYPE_CHECKING:
    from lightning.fabric.loggers.logger import Logger

log = logging.getLogger("actline")


_MAX_CHECKPOINT_AGE_DAYS = 60  # Each can be as large as three copies of a model.


@dataclass
class TrainingContext:
    device: DeviceConfig
    cache: bool
    scratch: Path
    distributed: DistributedEnv
    skipped: list[str] = field(default_factory=list)
    curves: list[Curves] = field(default_factory=list)
    logger: Logger | None = None  # for metrics, in the main process only
    # Applied to a data set's examples before they are read, as to restrict each to one person.
    prepare_examples: Callable[[list[Any]], list[Any]] = list
    _checkpoints: list[Path] = field(default_factory=list)

    @classmethod
    @contextmanager
    def open(cls, device: str, cache: bool, precision: str | None = None) -> Iterator[Self]:
        """A run that ends without an error leaves no checkpoint."""
        distributed = DistributedEnv.detect()
        local_rank = distributed.local_rank if distributed.world_size > 1 else None
        device_config = DeviceConfig.from_options(device, precision, local_rank)
        if device_config.name.startswith("cuda"):
            import torch

            torch.cuda.set_device(device_config.name)
        for path in (get_cache_root() / "checkpoints").glob("[0-9a-f]" * 32 + ".pt"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _MAX_CHECKPOINT_AGE_DAYS * 86_400:
                    path.unlink()
        with _create_scratch_directory() as scratch:
            yield (context := cls(device_config, cache, scratch, distributed))
        for path in context._checkpoints if distributed.is_main else ():
            path.unlink(missing_ok=True)

    @property
    def torch_device(self) -> str:
        return self.device.torch_device or "cpu"

    def describe_resumption(self) -> str:
        """Return the message for a user who has interrupted training."""
        if any(path.exists() for path in self._checkpoints):
            return "Interrupted. Run the same command again to resume from the last saved epoch."
        if self.cache:
            return "Interrupted. Run the same command again to resume with the cached features."
        return "Interrupted before the first checkpoint and without a cache, so nothing can resume."

    def allocate_checkpoint_path(self, fingerprint: object) -> Path:
        """The next stage's checkpoint. Only a stage with the same `fingerprint` resumes from it."""
        key = fingerprint, len(self._checkpoints), self.device.key, self.distributed.world_size
        self._checkpoints.append(get_cache_root() / "checkpoints" / f"{hash_key(key)}.pt")
        return self._checkpoints[-1]

    def read_all[Item, Loaded](
        self,
        source: Path,
        items: Sequence[Item],
        read: Callable[[Item], Loaded],
        shared: bool = True,
    ) -> list[Loaded]:
        """Map `read` over `items`, skipping invalid ones. With `shared`, processes shard them."""

        def try_read(item: Item) -> Loaded | InputError:
            try:
                return read(item)
            except av.FFmpegError as error:
                return InputError(
                    error.filename or source, f"cannot be decoded: {describe_error(error)}"
                )
            except InputError as error:
                return error

        distributed = self.distributed if shared else DistributedEnv()
        shard = distributed.get_shard(items)
        results = distributed.gather(
            track_progress(
                map_concurrently(try_read, shard, get_input_worker_count()),
                len(shard),
                f"Reading {source}",
            )
        )
        errors = [str(result) for result in results if isinstance(result, InputError)]
        if len(errors) == len(items):
            raise InputError(source, f"none of its {len(items)} items can be used: {errors[0]}")
        for message in errors[:20]:
            log.warning(f"Skipping {message}")
        if len(errors) > 20:
            log.warning(f"Skipping {len(errors) - 20} more.")
        self.skipped += errors
        return [result for result in results if not isinstance(result, InputError)]


@contextmanager
def _create_scratch_directory() -> Iterator[Path]:
    # Not the system's temporary directory, which is often in memory.
    parent = get_cache_root() / "scratch"
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(parent / "lock"):
        for directory in (path for path in parent.iterdir() if path.is_dir()):
            try:  # A killed run leaves its directory unlocked.
                FileLock(directory / "lock", blocking=False).acquire().lock.release()
            except Timeout:
                continue
            shutil.rmtree(directory, ignore_errors=True)
        scratch = Path(tempfile.mkdtemp(dir=parent))
        lock = FileLock(scratch / "lock")
        lock.acquire()
    try:
        yield scratch
    finally:
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)
