"""Scene boundaries on held-out BBC episodes, compared with a cosine dissimilarity baseline.

python -m benchmarks.scenes DATA
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import actline
from actline.tasks.splitter.metrics import compute_ap
from benchmarks.common import check_target, exit_with_status


def compute_dissimilarity(features: np.ndarray, radius: int = 4) -> list[float]:
    """Return, per cut, the negative cosine between the mean features before and after it."""
    shots = features / np.linalg.norm(features, axis=1, keepdims=True)
    pairs = [
        (shots[max(0, i - radius) : i].mean(0), shots[i : i + radius].mean(0))
        for i in range(1, len(shots))
    ]
    return [-a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]


def main(data: Path) -> None:
    for name in ("bbc", "ovsd"):
        files = sorted((data / "scenes").glob(f"{name}_*"))
        films = [load_file(file) for file in files]
        labels = np.concatenate([film["scene_ends"][:-1] for film in films])
        scores = np.concatenate(
            [compute_dissimilarity(film["features"].astype(float)) for film in films]
        )
        print(f"{name}, plain dissimilarity: AP {compute_ap(labels, scores):.3f}")
        with tempfile.TemporaryDirectory() as directory:
            for file in files:
                shutil.copyfile(file, Path(directory, file.name))
            result = actline.evaluate("splitter", directory, folds=4 if name == "bbc" else None)
        print(f"{name}, actline: AP {result.ap:.3f}, F1 {result.f1:.3f}, Miou {result.miou:.3f}")
        if name == "bbc":
            check_target("AP on left-out BBC episodes", result.ap, minimum=0.4)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    exit_with_status()
