"""Running a job over many inputs, with failures isolated per input."""

import inspect
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypedDict, cast, overload

import av
import numpy as np

from actline.config import check_names
from actline.errors import DamagedInputError, InputError, UsageError, describe_error
from actline.execution.executor import Executor, JobOutput, JobSpec
from actline.parallel import get_input_worker_count, map_concurrently
from actline.results import Failure, Segment, Timeline
from actline.serialization import Result
from actline.video.inputs import (
    Source,
    expand_directories,
    get_source_name,
    is_collection,
    is_path,
    is_pipe,
    open_pipe,
    open_video,
    to_sources,
)
from actline.video.pipe import PipeStream
from actline.video.render import Pixels
from actline.video.source import VideoSource
from actline.video.stream import ReadOptions

# Only the main process writes output, so these options are not sent to workers.
_MAIN_PROCESS_ONLY = {
    "out",
    "export",
    "clips",
    "overwrite",
    "best_only",
    "picture",
    "ray",
    "timeout",
}
_PLAIN_TYPES = (str, os.PathLike, int, float, list, tuple, np.generic, np.ndarray, type(None))
_SHARED_DOCS = """\
    source: A path, a file open in binary mode, a uint8 RGB array or tensor, or a list of frames.
        A directory or a list of those is a batch.
    start: The start time, in seconds.
    end: The end time, in seconds.
    crop: The region to analyze, as x, y, width and height in pixels.
    fps: The frame rate of arrays. With it, a directory is read as a numbered image sequence.
    device: "auto", "cpu", "cuda", "cuda:N", "mps" or "torch-cpu".
    cache: Whether to read and write the cache of features and results.
    ray: The address of a Ray cluster to distribute a batch over, or "local".
    timeout: The seconds without a decoded frame after which an input fails; 60 in a batch.

Returns:
    For a batch a list, with a `Failure` in place of each bad input. For one input:"""


class RunOptions(TypedDict, total=False):
    """The options common to all jobs."""

    start: float | None
    end: float | None
    crop: tuple[int, int, int, int] | None
    fps: float | None
    device: str
    cache: bool
    ray: str | None
    timeout: float | None


class Job[ResultT: Result](ABC):
    """The per-input logic of one command. The constructor validates the options."""

    spec: JobSpec | None = None  # None if the job cannot be rebuilt in another process
    reads_streams = False  # whether `process` takes any `FrameStream`; if not, a pipe is copied
    on_segment: Callable[[Segment], None] | None = None  # gets a pipe's segments as they are final

    def __init__(self, options: RunOptions) -> None:
        check_names(options, RunOptions.__optional_keys__)
        self.read_options = ReadOptions(
            options.get("start"), options.get("end"), options.get("crop"), options.get("fps")
        )
        self.device, self.cache = options.get("device", "auto"), options.get("cache", True)
        self._ray, self._timeout = options.get("ray"), options.get("timeout")
        if self._timeout is not None and not 1 <= self._timeout < math.inf:
            raise UsageError(f"`timeout` must be finite and at least 1 second, got {self._timeout}")

    @abstractmethod
    def process(self, video: VideoSource) -> ResultT:
        """Compute the result for one input. Runs on any thread or process; must not write files."""

    def lookup(self, source: Source) -> ResultT | None:
        """Return a stored result for `source` without opening it, or None."""
        return None

    def save(self, result: ResultT) -> ResultT:
        """Write `result` and return it, possibly modified. Called in order in the main process."""
        return result

    def finish(self, failures: list[Failure]) -> None:  # noqa: B027
        """Run after the last input."""

    def run_without_input(self) -> ResultT:
        raise UsageError("`source` is required: a video, an image or a directory")

    def run_one(self, source: Source) -> ResultT:
        with self._create_executor([source]) as executor:
            result, error = self._try_save(*self._try_process(executor, source))
        if result is not None:
            self.finish([])
        if isinstance(error, DamagedInputError):
            error.partial = result
        if error:
            raise error
        return cast(ResultT, result)

    def run_all(self, sources: list[Source]) -> Iterator[ResultT | Failure]:
        """Yield a result or a `Failure` for each input, in order."""
        failures = []
        with self._create_executor(sources) as executor:
            outputs = map_concurrently(
                partial(self._try_process, executor), sources, executor.size, 2 * executor.size
            )
            for source, output in zip(sources, outputs, strict=True):
                result, error = self._try_save(*output)
                if error is not None:
                    failures.append(Failure(get_source_name(source), str(error)))
                yield replace(failures[-1], partial=result) if error else result
        self.finish(failures)

    def process_source(self, source: Source) -> JobOutput:
        """Open and process one input in this process."""
        try:
            result = self.process(video := self._open(source))
            video.require_unchanged()
        except (av.FFmpegError, MemoryError) as error:
            return None, InputError(
                get_source_name(source), f"cannot be decoded: {describe_error(error)}"
            )
        except InputError as error:
            return None, error
        damage = DamagedInputError(video.name, video.damage) if video.damage else None
        if damage and isinstance(result, Timeline):
            return replace(result, error=str(damage)), damage
        return result, damage

    def _open(self, source: Source) -> Any:
        options = self.read_options
        if is_pipe(source) and self.reads_streams and options.start is options.end is None:
            return PipeStream(get_source_name(source), open_pipe(source), options)
        return open_video(source, options)

    def _create_executor(self, sources: list[Source]) -> AbstractContextManager[Executor]:
        paths = [source for source in sources if is_path(source) and not is_pipe(source)]
        if self.read_options.fps and 0 < len(sources) == sum(map(os.path.isfile, paths)):
            raise UsageError("`fps` applies to arrays and directories of frames, not to files")
        if not self.spec and (self._ray or self._timeout):
            raise UsageError(
                "`ray` and `timeout` require `model` to be a name or a path, and `explain=None`"
            )
        if self.spec and self._ray:
            from actline.execution.ray_executor import open_ray_executor

            return open_ray_executor(self.spec, self._ray)
        # A single input needs no crash isolation, so skip the worker's start-up time.
        if self.spec and len(paths) > (0 if self._timeout else 1):
            from actline.execution.supervisor import open_supervised_executor

            return open_supervised_executor(self.spec, paths)
        return nullcontext(Executor(self, get_input_worker_count()))

    def _try_process(self, executor: Executor, source: Source) -> JobOutput:
        if not is_path(source) or is_pipe(source):
            return self.process_source(source)
        return (
            (stored, None)
            if (stored := self.lookup(source))
            else executor.processor.process_source(source)
        )

    def _try_save(self, result: Any, error: InputError | None) -> JobOutput:
        try:
            return result and self.save(result), error
        except InputError as save_error:
            return result, save_error


class JobFunction[**Parameters, ResultT: Result]:
    """The public function for a job class, which supplies its signature and docstring."""

    def __init__(self, job_class: Callable[Parameters, Job[ResultT]]) -> None:
        self._job_class, self.__module__ = job_class, job_class.__module__
        self.__name__ = self.__qualname__ = job_class.__name__.removesuffix("Job").lower()
        self.__doc__ = (inspect.getdoc(job_class) or "").replace("\nReturns:", _SHARED_DOCS)
        source = inspect.Parameter("source", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = inspect.Signature(
            [source, *inspect.signature(job_class).parameters.values()]
        )

    def prepare(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Job[ResultT]:
        """Validate the options and create the job without reading any input."""
        options: dict[str, Any] = {
            n: list(v) if isinstance(v, Iterator) else v for n, v in kwargs.items()
        }
        # The labels file may be a pipe or a local path.
        if options.get("labels") is not None:
            from actline.tasks.labels import read_labels

            options["labels"] = read_labels(options["labels"])
        job = self._job_class(*args, **options)
        remote = {name: value for name, value in options.items() if name not in _MAIN_PROCESS_ONLY}
        nested = (value for value in remote.values() if isinstance(value, list | tuple))
        values = chain(remote.values(), *nested)
        if all(isinstance(value, _PLAIN_TYPES) for value in values) and not remote.get("explain"):
            job.spec = JobSpec(self._job_class, remote, options.get("timeout"))
        return job

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        source: Source | Sequence[Pixels] | None = None,
        /,
        *args: Parameters.args,
        **options: Parameters.kwargs,
    ) -> ResultT: ...

    @overload
    def __call__(
        self, source: Iterable[Source], /, *args: Parameters.args, **options: Parameters.kwargs
    ) -> list[ResultT | Failure]: ...

    def __call__(
        self, source: object = None, /, *args: Parameters.args, **options: Parameters.kwargs
    ) -> ResultT | list[ResultT | Failure]:
        if source is None:
            return self.prepare(*args, **options).run_without_input()
        sources, job = to_sources(source), self.prepare(*args, **options)
        if isinstance(sources, list) or is_collection(sources, job.read_options):
            return list(job.run_all(expand_directories(sources, job.read_options)))
        return job.run_one(sources)
