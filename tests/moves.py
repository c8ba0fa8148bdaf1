"""Recordings of a square that performs steps, with their marks."""

from pathlib import Path

import numpy as np

from videos import make_shot, write_video

MOVES = {"right": (2, 0), "down": (0, 2), "left": (-2, 0), "up": (0, -2), None: (0, 0)}


def render_moves(script, seed):
    """The square makes each move and returns quickly. Returns frames at 10 fps, and marks."""
    random, scene, frames, marks = np.random.default_rng(seed), make_shot(0, 1, (80, 60))[0], [], []
    square = 255 * (np.indices((16, 16)).sum(0)[..., None] // 8 % 2)
    for label in script:
        length, start = int(random.integers(18, 28)), len(frames) / 10
        for distance in np.interp(range(length), [0, 0.75 * length, length], [0, 9, 0]):
            x, y = np.add((32, 22), np.multiply(MOVES[label], distance)).round().astype(int)
            frames.append(scene.copy())
            frames[-1][y : y + 16, x : x + 16] = square
        marks += [(start, len(frames) / 10, label)] * bool(label)
    return np.stack(frames), marks


def write_moves(path, script, seed):
    """Returns the rows for `write_marks`."""
    frames, marks = render_moves(script, seed)
    write_video(path, frames, rate=10)
    return [(path, *mark) for mark in marks]


def write_marks(path, rows):
    lines = ["path,start,end,label", *(",".join(map(str, row)) for row in rows)]
    Path(path).write_text("\n".join(lines))
    return path
