"""Types shared by the main process and the workers."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from actline.errors import InputError
from actline.video.inputs import Source

JobOutput = tuple[Any, InputError | None]  # A damaged video has both a result and an error.


class Processor(Protocol):
    def process_source(self, source: Source) -> JobOutput: ...


@dataclass(frozen=True)
class JobSpec:
    """A job's class and picklable options, from which a worker process rebuilds the job."""

    job_class: Callable[..., Processor]
    options: dict[str, Any]
    timeout: float | None = None
    # A worker reuses its job instance while this is unchanged.
    run_id: str = field(default_factory=secrets.token_hex)


class Executor(NamedTuple):
    """A thread-safe `processor` and `size`, the number of inputs to process concurrently."""

    processor: Processor
    size: int
