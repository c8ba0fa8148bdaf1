"""Thread-based concurrency. Decoders and models both release the GIL."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat


def get_core_count() -> int:
    """Return the number of cores that this process may use. ACTLINE_CORES overrides it."""
    if (override := os.environ.get("ACTLINE_CORES", "")).isdecimal() and int(override):
        return int(override)
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_input_worker_count() -> int:
    """Return the number of inputs to process concurrently."""
    return min(get_core_count(), 8)


def map_concurrently[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], workers: int, prefetch_count: int = 1
) -> Iterator[Output]:
    """Ordered `map` on `workers` threads, buffering at most `prefetch_count` further items."""
    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(function, items, buffersize=max(1, workers + prefetch_count - 1))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Produce each item on a thread while the previous one is in use. No item may be None."""
    for item in map_concurrently(lambda _: next(items, None), repeat(None), 1):
        if item is None:
            return
        yield item
