"""Write synthetic long takes with labelled action changes, for training the event model.

python -m recipes.event_data DATA OUT train|val COUNT

A change is a splice to another action in the same location, a reversal, or a start or stop of
motion. Splices within one action are negatives, so the model cannot rely on splice artefacts.
"""

import json
import sys
from pathlib import Path

import numpy as np

from actline.video.render import Pixels
from recipes.edits import encode_h264
from recipes.footage import SIZE, Take, read_takes

_STRIDE = 5  # subsamples 25 fps clips to 5 fps
_LENGTH = 150
_BLEND_FRAMES = 2  # frames over which a splice is blended


def _downsample(frames: Pixels) -> np.ndarray:
    rows, columns = (size // 12 for size in frames.shape[1:3])
    return frames[:, ::rows, ::columns].reshape(len(frames), -1).astype(np.float32)


class EventSynthesizer:
    def __init__(self, takes: list[Take]) -> None:
        self._takes = [take for take in takes if take.collection != "kinetics"]
        self._mean_frames = np.stack([_downsample(take.frames).mean(0) for take in self._takes])

    def _find_same_location(self, index: int) -> list[Take]:
        take = self._takes[index]
        if take.collection != "arid":
            return [other for other in self._takes if other.group == take.group]
        # ARID has no location labels, so use the visually nearest clips.
        nearest = np.argsort(np.abs(self._mean_frames - self._mean_frames[index]).mean(1))[:8]
        return [self._takes[i] for i in nearest if self._takes[i].collection == "arid"]

    def generate(self, rng: np.random.Generator) -> tuple[Pixels, list[int]]:
        collection = rng.choice(["kth", "arid", "ucf101"], p=[0.35, 0.15, 0.5])
        index = rng.choice([i for i, t in enumerate(self._takes) if t.collection == collection])
        candidates, take = self._find_same_location(index), self._takes[index]
        video: list[np.ndarray] = []
        changes: list[int] = []
        position, direction, operation = 0, 1, "start"
        while len(video) < _LENGTH:
            length = int(rng.integers(8, 45))
            indices = np.arange(
                position, len(take.frames) if direction > 0 else -1, direction * _STRIDE
            )[:length]
            frames = take.frames[indices].astype(np.float32)
            if operation == "join":
                for i in range(min(_BLEND_FRAMES, len(frames))):
                    frames[i] += (video[-1] - frames[i]) * (1 - (i + 1) / (_BLEND_FRAMES + 1))
            video += list(frames)
            position = int(indices[-1])
            operation = rng.choice(["join", "reverse", "rest"], p=[0.7, 0.18, 0.12])
            if operation == "reverse" and len(indices) >= 8:
                changes.append(len(video))
                direction = -direction
                position += direction * _STRIDE
                continue
            is_paused = operation == "rest" and len(indices) >= 8
            if is_paused:
                changes.append(len(video))
                video += [video[-1]] * int(rng.integers(8, 25))
            next_take = candidates[rng.integers(len(candidates))]
            if is_paused or next_take.action != take.action or direction < 0:
                changes.append(len(video))
            take, direction, operation = next_take, 1, "join"
            opening = _downsample(take.frames[: max(1, len(take.frames) // 3)])
            position = int(np.abs(opening - _downsample(video[-1][None])).mean(1).argmin())
        noisy = np.stack(video[:_LENGTH]) + rng.normal(
            0, rng.uniform(0, 3), (_LENGTH, *video[0].shape[:2], 1)
        )
        return noisy.clip(0, 255).astype(np.uint8), [c for c in changes if c < _LENGTH - 2]


def main(data: Path, out: Path, subset: str, count: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    synthesizer = EventSynthesizer(read_takes(data, "train" if subset == "train" else "test", SIZE))
    first_seed = 10**6 * ("train", "val").index(subset)
    for seed in range(first_seed, first_seed + count):
        frames, changes = synthesizer.generate(np.random.default_rng(seed))
        (out / f"{seed}.mp4").write_bytes(encode_h264(frames, 20, 50, rate=5))
        labels = {"transitions": [[change, change] for change in changes], "subset": subset}
        (out / f"{seed}.json").write_text(json.dumps(labels))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
