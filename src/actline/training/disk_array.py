"""Arrays in scratch files."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class DiskArray:
    """An array in a scratch file, for data sets that exceed memory."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def write(cls, directory: Path, batches: Iterable[NDArray[Any]]) -> DiskArray:
        total_rows = 0
        with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
            for batch in batches:
                file.write(np.ascontiguousarray(batch).data)
                total_rows += len(batch)
        return cls(Path(file.name), (total_rows, *batch.shape[1:]), batch.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        row_size, row_count = math.prod(self.shape[1:]), min(stop, self.shape[0]) - start
        flat = np.fromfile(
            self.path,
            self.dtype,
            row_count * row_size,
            offset=start * row_size * self.dtype.itemsize,
        )
        return flat.reshape(row_count, *self.shape[1:])

    def iter_batches(self) -> Iterator[NDArray[Any]]:
        return (self.read(start, start + 256) for start in range(0, self.shape[0], 256))
