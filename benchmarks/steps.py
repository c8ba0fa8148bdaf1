"""The accuracy, robustness and speed of taught steps, beside an optical flow baseline.

python -m benchmarks.steps accuracy|robustness|foreign|surgeons|baseline|speed DATA WORK
"""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge

from actline.encoders.dense_motion import SAMPLE_RATE, get_sample_times
from actline.exporters.text import format_csv
from actline.pipeline.steps import detect_step_segments
from actline.runtime.devices import DeviceConfig
from actline.tasks.steps.metrics import (
    TimelineCounts,
    compare_timelines,
    compute_label_metrics,
    flatten_marks,
)
from actline.tasks.steps.predict import StepModel
from actline.tasks.steps.teach import read_recording
from actline.tasks.steps.validation import train_step_model
from actline.tasks.viterbi import decode_states
from actline.training.context import TrainingContext
from actline.training.marks.mark import Mark, MarkOptions
from actline.training.marks.read import Recording, read_marks
from actline.video.inputs import open_video
from benchmarks.common import check_target, exit_with_status, loop_video, run_process

Fold = tuple[list[Recording], list[Recording]]  # for training, and for testing
Predictor = Callable[[Path], list[Mark]]

_JIGSAWS_TASKS = "Suturing", "Knot_Tying"
_PERTURBATIONS = {
    "dark noise": "hue=s=0,lutyuv=y=val*0.35+8,noise=alls=14:allf=t",
    "shake": "crop=iw-8:ih-8:8*random(1):8*random(2)",
    "flicker": "eq=brightness=0.06*sin(t*2*PI*3.3):eval=frame",
}


def read_recordings(path: Path) -> list[Recording]:
    return read_marks(path, MarkOptions()).recordings


def split_by_person(path: Path, trial_count: int | None = None) -> list[Fold]:
    """Train on each person's first `trial_count` recordings, or else on all other people's."""
    recordings, folds = read_recordings(path), []
    for group in dict.fromkeys(recording.example.group for recording in recordings):
        own = [recording for recording in recordings if recording.example.group == group]
        others = [recording for recording in recordings if recording not in own]
        folds.append((own[:trial_count], own[trial_count:]) if trial_count else (others, own))
    return folds


def load_datasets(data: Path) -> dict[str, list[Fold]]:
    first, second = read_recordings(data / "shopping/marks.csv")
    dives = read_marks(data / "diving/stages.csv", MarkOptions())
    return {
        "shopping": [([first], [second]), ([second], [first])],
        "diving": [(dives.select_subsets("train")[:10], dives.select_subsets("test"))],
        "falls": split_by_person(data / "falls/marks.csv"),
        **{task: split_by_person(data / "jigsaws" / task, 2) for task in _JIGSAWS_TASKS},
    }


def train_model(recordings: Sequence[Recording]) -> StepModel:
    """The step model that `teach` trains, without its clip classifier."""
    labels = sorted({mark.label for recording in recordings for mark in recording.steps})
    with TrainingContext.open("cpu", True) as context:
        samples = [read_recording(context, recording, labels, None) for recording in recordings]
    return train_step_model(samples, labels, None)[0]


def train_actline(recordings: Sequence[Recording]) -> Predictor:
    model, device = train_model(recordings), DeviceConfig.from_options("cpu")
    return lambda path: [
        Mark("", segment.start, segment.end, segment.label)
        for segment in detect_step_segments(open_video(path), model, device, True)
        if segment.label
    ]


@cache
def _extract_baseline_features(path: Path) -> np.ndarray:
    import cv2

    video, flow = open_video(path), cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    grey = np.concatenate(
        [b for _, b in video.iter_low_res_batches(80, 60, get_sample_times(video))]
    ).mean(3)
    frames = grey.astype(np.uint8)
    pairs = zip([frames[0], *frames], frames, strict=False)
    fields = np.stack([flow.calc(a, b, None) for a, b in pairs])
    signed = np.concatenate([fields, -fields], 3).clip(0).reshape(-1, 4, 15, 5, 16, 4).mean((2, 4))
    indices = (np.arange(len(grey))[:, None] + [-20, -10, -5, 0, 5, 10, 20]).clip(0, len(grey) - 1)
    parts = np.sqrt(signed)[indices], grey.reshape(-1, 12, 5, 16, 5).mean((2, 4))
    return np.hstack([part.reshape(len(grey), -1) for part in parts]).astype(np.float32)


def train_baseline(recordings: Sequence[Recording]) -> Predictor:
    """DIS optical flow, ridge regression and Viterbi."""
    labels, rows, targets = sorted({mark.label for r in recordings for mark in r.marks}), [], []
    for recording in recordings:
        features = _extract_baseline_features(recording.example.media)
        for mark, start, stop, _ in flatten_marks(recording.marks, len(features)):
            rows.append(features[start:stop])
            targets += [labels.index(mark.label)] * (stop - start)
    mean, std = (rows := np.concatenate(rows)).mean(0), rows.std(0) + 1e-3
    ridge = Ridge(1000).fit((rows - mean) / std, np.eye(len(labels))[targets])
    counts = np.full((len(labels),) * 2, 0.01)
    np.add.at(counts, (targets[:-1], targets[1:]), 1)
    transitions = np.log(counts / counts.sum(1, keepdims=True))

    def predict(path: Path) -> list[Mark]:
        scores = 4 * ridge.predict((_extract_baseline_features(path) - mean) / std)
        runs = decode_states(scores, transitions, np.zeros((1, len(labels))))
        groups = ([*group] for _, group in groupby(runs, lambda run: run[2]))
        return [
            Mark("", g[0][0] / SAMPLE_RATE, g[-1][1] / SAMPLE_RATE, labels[g[0][2]]) for g in groups
        ]

    return predict


def evaluate_folds(name: str, folds: Sequence[Fold], train=train_actline) -> float:
    """Print the pooled metrics and each fold's frame accuracy, and return the pooled one."""
    counts = []
    for training, testing in folds:
        predict = train(training)
        timelines = (compare_timelines(predict(r.example.media), r.marks) for r in testing)
        counts.append(TimelineCounts.sum_counts(timelines))
    total, by_fold = TimelineCounts.sum_counts(counts), [round(c.frame_accuracy, 2) for c in counts]
    print(name, total.get_metrics(), by_fold, flush=True)
    return total.frame_accuracy


def run_ffmpeg(output: Path, *arguments: object) -> Path:
    if not output.exists():
        command = ["ffmpeg", "-v", "error", *map(str, arguments), "-preset", "ultrafast", output]
        subprocess.run(command, check=True)
    return output


def join_recordings(recordings: Sequence[Recording], output: Path) -> Recording:
    """One video with a cut between each two `recordings`, and their marks."""
    marks, offset, inputs = [], 0.0, []
    for recording in recordings:
        marks += [m._replace(start=m.start + offset, end=m.end + offset) for m in recording.marks]
        offset += recording.example.open().duration
        inputs += ["-i", recording.example.media]
    scaled = "".join(f"[{n}:v]scale=480:270,setsar=1,fps=30[v{n}];" for n in range(len(recordings)))
    streams = "".join(f"[v{n}]" for n in range(len(recordings)))
    run_ffmpeg(output, *inputs, "-filter_complex", f"{scaled}{streams}concat=n={len(recordings)}")
    return replace(recordings[0], example=replace(recordings[0].example, media=output), marks=marks)


def measure_accuracy(data: Path, work: Path) -> None:
    datasets = load_datasets(data)
    accuracies = {name: evaluate_folds(name, folds) for name, folds in datasets.items()}
    joined = [
        (training, [join_recordings(testing, work / f"falls-{index}.mp4")])
        for index, (training, testing) in enumerate(datasets["falls"])
    ]
    accuracies["falls, joined"] = evaluate_folds("falls, joined", joined)
    accuracies["JIGSAWS"] = np.mean([accuracies[task] for task in _JIGSAWS_TASKS])
    targets = {
        "shopping": 0.5,
        "diving": 0.9,
        "falls": 0.72,
        "falls, joined": 0.72,
        "JIGSAWS": 0.82,
    }
    for name, target in targets.items():
        check_target(f"{name}, frame accuracy", accuracies[name], minimum=target)
    predict = train_actline(datasets["falls"][0][1] + datasets["falls"][1][1])
    timelines = [(predict(r.example.media), r.marks) for _, (r,) in joined[2:]]
    print("falls of s3 and s4, joined", compute_label_metrics(timelines)["falling"])


def measure_robustness(data: Path, work: Path) -> None:
    datasets, losses = load_datasets(data), []
    surgeons = [fold for task in _JIGSAWS_TASKS for fold in datasets[task][2::3]]
    for training, testing in [*surgeons, *datasets["shopping"]]:
        recording = testing[len(testing) // 2]
        predict, source = train_actline(training), recording.example.media
        copies = [
            run_ffmpeg(work / f"{name}-{source.name}", "-i", source, "-vf", video_filter)
            for name, video_filter in _PERTURBATIONS.items()
        ]
        clean, *others = (
            compare_timelines(predict(path), recording.marks).frame_accuracy
            for path in (source, *copies)
        )
        print(source.name, np.round([clean, *others], 2), flush=True)
        losses.append(clean - np.array(others))
    for name, loss in zip(_PERTURBATIONS, np.mean(losses, 0), strict=True):
        check_target(f"mean accuracy lost to {name}", loss, maximum=0.08)


def measure_foreign(data: Path, work: Path) -> None:
    """The fraction of films, Kinetics clips and a noisy training frame that gets a step."""
    paths = [*sorted(data.glob("films/*")), *sorted(data.glob("kinetics/*/*"))[3::4]]
    for name, folds in load_datasets(data).items():
        predict, source = train_actline(folds[0][0]), folds[0][0][0].example.media
        still_filter = "trim=start=2,loop=-1:1,setpts=N/10/TB,fps=10,noise=alls=20:allf=t"
        still = run_ffmpeg(work / f"still-{name}.mp4", "-i", source, "-vf", still_filter, "-t", 20)
        for kind, videos in (("foreign footage", paths), ("noisy still", [still])):
            labelled = sum(mark.end - mark.start for path in videos for mark in predict(path))
            total = sum(open_video(path).duration for path in videos)
            check_target(f"{name} model, {kind} labelled", labelled / total, maximum=0.05)


def measure_surgeons(data: Path, work: Path) -> None:
    for task in _JIGSAWS_TASKS:
        evaluate_folds(f"{task}, one trial", split_by_person(data / "jigsaws" / task, 1))
        evaluate_folds(f"{task}, other surgeons", split_by_person(data / "jigsaws" / task))


def measure_baseline(data: Path, work: Path) -> None:
    for name, folds in load_datasets(data).items():
        evaluate_folds(name, folds, train_baseline)


def measure_speed(data: Path, work: Path) -> None:
    recordings = read_recordings(data / "jigsaws/Suturing")
    minutes = np.cumsum([r.marks[-1].end - r.marks[0].start for r in recordings]) / 60
    training = recordings[: np.searchsorted(minutes, 10) + 1]
    rows = [(r.example.media.resolve(), *mark[1:4]) for r in training for mark in r.steps]
    (work / "marks.csv").write_text(format_csv([("path", "start", "end", "label"), *rows]))
    model = work / "steps"
    teach = run_process(
        "actline", "teach", work / "marks.csv", "--out", model, "--overwrite", "--no-cache"
    )
    check_target(
        f"seconds to teach {minutes[len(training) - 1]:.1f} minutes", teach.seconds, maximum=60
    )
    for loop_count in (4, 40):
        video = loop_video(recordings[-1].example.media, work / "long.mp4", loop_count)
        process = run_process("actline", "analyze", video, "--model", model, "--json", "--no-cache")
        seconds = open_video(video).duration
        title = f"{seconds / 60:.0f} min in {process.megabytes:.0f} MB, times real time"
        check_target(title, seconds / process.seconds, minimum=100)


if __name__ == "__main__":
    benchmark, data_directory, work_directory = sys.argv[1:]
    Path(work_directory).mkdir(parents=True, exist_ok=True)
    globals()[f"measure_{benchmark}"](Path(data_directory), Path(work_directory))
    exit_with_status()
