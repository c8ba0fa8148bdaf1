from actline.tasks.steps.metrics import compare_timelines, compute_label_metrics
from actline.training.marks.mark import NONE, Mark


def test_compare_timelines_counts_only_marked_time():
    targets = [Mark("", 1, 3, "a"), Mark("", 3, 4, NONE), Mark("", 4, 8, "b"), Mark("", 7, 8, "c")]
    predictions = [
        Mark("", 0, 4, "a"),
        Mark("", 4, 5, "b"),
        Mark("", 7, 9, "c"),
        Mark("", 9, 12, "a"),
    ]
    assert compare_timelines(predictions, targets).get_metrics() == {
        "frame_accuracy": 0.5714,
        "edit": 1,
        "f1": 0.6667,
    }
    assert compare_timelines(predictions[:1], targets).get_metrics()["edit"] == 0.3333


def test_label_metrics_count_events():
    spans = (0, 10, NONE), (10, 12, "fall"), (12, 20, "sit"), (20, 22, "fall"), (22, 36, NONE)
    targets = [Mark("", *span) for span in spans]
    spans = (10.5, 13, "fall"), (30, 31, "fall"), (32, 33, "run"), (40, 41, "fall")
    metrics = compute_label_metrics([([Mark("", *span) for span in spans], targets)])
    assert list(metrics["fall"]) == ["recall", "precision", "false_alarms_per_hour", "onset_delay"]
    assert {label: list(values.values()) for label, values in metrics.items()} == {
        "fall": [0.5, 0.5, 100, 0.5],
        "run": [None, 0, 100, None],
        "sit": [0, None, 0, None],
    }
