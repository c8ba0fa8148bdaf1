"""Embeddings as one file."""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from actline.exporters.text import format_csv, sanitize_text
from actline.files import write_atomically
from actline.results import Embedding

EMBEDDING_SUFFIXES = (".npz", ".npy", ".safetensors", ".jsonl", ".json", ".csv", ".parquet")


def write_embeddings(path: Path, embeddings: Sequence[Embedding]) -> None:
    """Write `embeddings` in the format given by the suffix of `path`."""
    names = ["source", *["start", "end"] * (embeddings[0].start is not None)]
    columns = {name: [getattr(embedding, name) for embedding in embeddings] for name in names}
    matrix = np.stack([embedding.embedding for embedding in embeddings])
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        match path.suffix.lower():
            case ".npz":
                arrays: dict[str, Any] = {f"{name}s": values for name, values in columns.items()}
                np.savez(file, embeddings=matrix, **arrays)
            case ".npy":
                np.save(file, matrix)
            case ".safetensors":
                metadata = {f"{name}s": json.dumps(values) for name, values in columns.items()}
                file.write(safetensors.numpy.save({"embeddings": matrix}, metadata))
            case ".parquet":
                import pyarrow.parquet

                vectors = pyarrow.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
                columns |= {
                    "source": list(map(sanitize_text, columns["source"])),
                    "embedding": vectors,
                }
                pyarrow.parquet.write_table(pyarrow.table(columns), file)
            case ".json":
                file.write(json.dumps([e.to_dict() for e in embeddings]).encode())
            case ".jsonl":
                file.writelines(f"{json.dumps(e.to_dict())}\n".encode() for e in embeddings)
            case _:
                rows = (
                    [*cells, *row] for *cells, row in zip(*columns.values(), matrix, strict=True)
                )
                file.write(format_csv(chain([[*names, *range(matrix.shape[1])]], rows)).encode())
