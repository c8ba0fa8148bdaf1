"""The tracking metrics, and `evaluate people`."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from trackeval.datasets._base_dataset import _BaseDataset
from trackeval.metrics import CLEAR, HOTA, Identity

import actline
from actline.errors import InputError, UsageError
from actline.tasks.tracker.metrics import BoxTable, compare_tracks, pool_metrics
from blobs import RATE, RED, draw_frames, patch_detector
from videos import write_video

FRAME_COUNT = 20


def generate_tables(generator):
    """Targets, and predictions with noise, misses, false boxes and identity switches."""
    targets, predictions = [], []
    for person in range(4):
        start, velocity = generator.uniform(0, 80, 2), generator.normal(0, 3, 2)
        for frame in range(generator.integers(5), generator.integers(10, FRAME_COUNT + 1)):
            box = np.r_[start + frame * velocity, 30, 60]
            targets.append((frame, person, box, ""))
            for offset, probability in ((0, 0.8), (8, 0.1)):
                if generator.random() < probability:
                    track_id = offset + (person + frame // 12) % 5
                    predictions.append((frame, track_id, box + generator.normal(0, 4, 4), ""))
    return BoxTable.from_rows(targets), BoxTable.from_rows(predictions)


def build_trackeval_sequence(targets, predictions):
    data, boxes = {"num_timesteps": FRAME_COUNT}, []
    for name, table in (("gt", targets), ("tracker", predictions)):
        unique_ids, ids = np.unique(table.ids, return_inverse=True)
        data[f"{name}_ids"] = [ids[table.frames == frame] for frame in range(FRAME_COUNT)]
        data |= {f"num_{name}_ids": len(unique_ids), f"num_{name}_dets": len(ids)}
        boxes.append([table.boxes[table.frames == frame] for frame in range(FRAME_COUNT)])
    return data | {
        "similarity_scores": list(map(_BaseDataset._calculate_box_ious, *boxes, strict=True))
    }


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_metrics_equal_trackeval(seed):
    generator = np.random.default_rng(seed)
    videos = [generate_tables(generator) for _ in range(2)]
    actual = pool_metrics([compare_tracks(*tables) for tables in videos])
    sequences = [build_trackeval_sequence(*tables) for tables in videos]
    quiet = {"PRINT_CONFIG": False}
    for name, metric in (("HOTA", HOTA()), ("IDF1", Identity(quiet)), ("MOTA", CLEAR(quiet))):
        pooled = metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, sequences))))
        assert actual[name.lower()] == pytest.approx(np.mean(pooled[name]), abs=1e-4)


def test_frame_accuracy_counts_missed_people_and_skips_unlabelled_boxes():
    box = 0, 0, 10, 10
    targets = BoxTable.from_rows([(i, 1, box, x) for i, x in enumerate(["a", "a", "a", "b", ""])])
    predictions = BoxTable.from_rows([(i, 7, box, "a") for i in (0, 1, 3, 4)])
    assert pool_metrics([compare_tracks(targets, predictions)])["frame_accuracy"] == 0.5


def test_no_predictions_score_zero():
    counts = compare_tracks(BoxTable.from_rows([(0, 1, (0, 0, 9, 9), "")]), BoxTable.from_rows([]))
    assert pool_metrics([counts]) == {"hota": 0, "idf1": 0, "mota": 0, "frame_accuracy": None}


@pytest.fixture
def write_boxes(monkeypatch):
    """Writes a video of one person. The function writes their boxes in the given frames."""
    patch_detector(monkeypatch)
    write_video(Path("walk.mp4"), draw_frames(20, (RED, lambda i: (2 * i, 80, 40, 90))), rate=RATE)

    def write_table(frames, name="boxes.csv", label=""):
        rows = (f"walk.mp4,{i},Ann,{2 * i},80,40,90,{label}\n" for i in frames)
        Path(name).write_text("path,frame,track,x,y,width,height,label\n" + "".join(rows))
        return name

    return write_table


def test_evaluate_people_writes_line_for_each_video(write_boxes):
    result = actline.evaluate("people", write_boxes(range(20)), out="videos.jsonl")
    assert (result.count, result.idf1, result.mota, result.frame_accuracy) == (1, 1, 1, None)
    assert result.hota > 0.8
    assert json.loads(Path("videos.jsonl").read_text())["idf1"] == 1


def test_ignored_boxes_are_not_false(write_boxes):
    assert actline.evaluate("people", write_boxes(range(10))).mota == 0
    write_boxes(range(10, 20), "ignored.csv")
    assert actline.evaluate("people", "boxes.csv").mota == 1


@pytest.mark.slow
def test_labels_give_frame_accuracy(write_boxes):
    table = write_boxes(range(20), label="Juggling")
    assert actline.evaluate("people", table, labels="archery, yoga").frame_accuracy == 0


def test_frames_counted_from_one_are_rejected(write_boxes):
    with pytest.raises(InputError, match=r"line 21: frame 20 is past .* count from 0"):
        actline.evaluate("people", write_boxes(range(1, 21)))


def test_labels_option_requires_labelled_boxes(write_boxes):
    with pytest.raises(UsageError, match="has no labels"):
        actline.evaluate("people", write_boxes(range(20)), labels="walking")
