"""Synthetic videos of coloured rectangles, and a detector that finds them as people."""

import numpy as np

from actline.tasks.tracker.detector import PersonDetector
from videos import make_shot

SIZE = WIDTH, HEIGHT = 320, 240
RATE = 10
RED, GREEN, BLUE = (250, 0, 0), (0, 250, 0), (0, 0, 250)


def draw_frames(frame_count, *people, pan=lambda _: 0):
    """Each person is a colour, and a function from a frame's index to a box or None."""
    scene = make_shot(0, 1, (WIDTH + 200, HEIGHT))[0].mean(-1, keepdims=True).repeat(3, -1)
    frames = []
    for index in range(frame_count):
        canvas = scene.astype(np.uint8)
        for colour, get_box in people:
            if box := get_box(index):
                x, y, width, height = map(round, box)
                canvas[y : y + height, max(x, 0) : max(x + width, 0)] = colour
        frames.append(canvas[:, pan(index) : pan(index) + WIDTH])
    return np.stack(frames)


def patch_detector(monkeypatch):
    """Detect only upright rectangles. Return a list that gets the shape of each call's image."""
    calls = []

    def detect_people(_, image):
        calls.append(image.shape)
        boxes = []
        for channel in range(3):
            mask = image[..., channel].astype(int) - image[..., channel - 1] > 150
            rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            if len(columns) > 5 and np.ptp(rows) > np.ptp(columns):
                boxes.append([columns[0], rows[0], np.ptp(columns) + 1, np.ptp(rows) + 1])
        fractions = np.reshape(boxes, (-1, 4)) / np.tile(image.shape[1::-1], 2)
        return fractions.astype(np.float32), np.full(len(boxes), 0.99, np.float32)

    monkeypatch.setattr(PersonDetector, "detect_people", detect_people)
    monkeypatch.setattr(PersonDetector, "get_input_size", lambda _, width, height: (width, height))
    return calls
