"""Train the two matchers that ship, in about ten minutes on two cores.

python -m recipes.matchers DATA WORK
python -m recipes.ship trx WORK/trx
python -m recipes.ship trx-stills WORK/trx-stills
"""

import sys
from pathlib import Path

import actline
from actline.encoders.text import normalize_label
from actline.tasks.labels import load_kinetics_labels


def train_matcher(data: Path, out: Path, method: str = "trx", **options: object) -> actline.Trained:
    """Train on UCF101, with a vocabulary that excludes the classes of the Kinetics test clips."""
    test_labels = {normalize_label(directory.name) for directory in (data / "kinetics").iterdir()}
    vocabulary = [label for label in load_kinetics_labels() if label not in test_labels]
    source, options = data / "ucf101/train", {"validation_share": 0.34, **options}
    return actline.train(
        "matcher", source, out=out, overwrite=True, method=method, vocabulary=vocabulary, **options
    )


if __name__ == "__main__":
    for name in ("trx", "trx-stills"):
        print(train_matcher(Path(sys.argv[1]), Path(sys.argv[2], name), name))
