"""The built-in matcher, and models taught with it, against their targets.

python -m benchmarks.matching targets|cardinalities|speed DATA WORK
"""

import sys
import time
from pathlib import Path

import numpy as np

import actline
from actline.encoders.sampling import View
from actline.encoders.xclip import XCLIP
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.matcher.data import EpisodeSampler
from actline.tasks.matcher.evaluate import classify_episodes, compute_episode_accuracy
from actline.tasks.matcher.network import load_matcher_network
from actline.tasks.matcher.predict import Matcher
from actline.video.inputs import find_media, open_video
from benchmarks.common import check_target, exit_with_status, make_test_video, run_process
from recipes.matchers import train_matcher

_EPISODE_COUNT = 1000


def _write_table(path: Path, files: list[Path]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("path,label\n" + "".join(f"{f.resolve()},{f.parent.name}\n" for f in files))
    return path


def _write_sit_stand_table(data: Path, work_dir: Path) -> Path:
    files = [f for f in find_media(data / "arid") if f.parent.name in ("Sit", "Stand")]
    return _write_table(work_dir / "sit-stand.csv", files)


def _measure_reversal(files: list[Path]) -> float:
    """Return the accuracy of forward against reversed. No clip is both support and query."""
    directory, forwards = ModelDirectory.open("trx"), XCLIP.matcher_views
    extractor = Matcher(directory, DeviceConfig.from_options()).extractor
    backwards = [View(1 - view.phase, view.place, backwards=True) for view in forwards]
    encoded = [
        extractor.extract_clip(open_video(f), True, views)[XCLIP.name]
        for views in (forwards, backwards)
        for f in files
    ]
    features = (
        np.stack([view.clip for view in encoded]),
        np.stack([view.frames for view in encoded]),
    )
    rng, count = np.random.default_rng(0), len(files)
    permutations = [rng.permutation(count) for _ in range(_EPISODE_COUNT // 4)]
    episodes = (
        (np.stack([rows[:5], rows[5:10] + count]), np.stack([rows[10:12], rows[12:14] + count]))
        for rows in permutations
    )
    predictions = classify_episodes(load_matcher_network(directory), features, episodes)
    return float(np.mean(list(map(compute_episode_accuracy, predictions))))


def _measure_open_set(files: list[Path], shot_count: int, work_dir: Path) -> float:
    """Return the accuracy when half the classes are taught, and the others must be unknown."""
    labels, is_correct = sorted({file.parent.name for file in files}), []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        taught_labels = rng.permutation(labels)[: len(labels) // 2].tolist()
        members = [
            np.flatnonzero([f.parent.name == label for f in files]) for label in taught_labels
        ]
        rows = (
            EpisodeSampler(members, np.arange(len(files)), len(taught_labels), shot_count)
            .draw(rng)
            .support.ravel()
        )
        examples = [files[row] for row in rows]
        actline.teach(
            _write_table(work_dir / "examples.csv", examples),
            out=work_dir / "taught",
            overwrite=True,
        )
        queries = [file for file in files if file not in examples]
        for file, result in zip(
            queries, actline.recognize(queries, model=work_dir / "taught"), strict=True
        ):
            is_correct.append(
                result.label == (file.parent.name if file.parent.name in taught_labels else None)
            )
    return float(np.mean(is_correct))


def check_accuracy(data: Path, work_dir: Path) -> None:
    for name, source, shot, minimum in (
        ("kinetics, 1-shot", data / "kinetics", 1, 0.88),
        ("kinetics, 5-shot", data / "kinetics", 5, 0.96),
        ("Sit against Stand", _write_sit_stand_table(data, work_dir), 5, 0.88),
        ("kth", data / "kth", 5, None),
        ("stills, 1-shot", data / "stanford40/test", 1, None),
        ("stills, 5-shot", data / "stanford40/test", 5, None),
    ):
        result = actline.evaluate("matcher", source, shot=shot, episodes=_EPISODE_COUNT)
        mean = result.baselines["class_mean"]["accuracy"]
        check_target(
            f"{name} (ci95 {result.ci95}, class mean {mean})",
            result.accuracy,
            minimum=minimum or mean,
        )
    check_target(
        "Sit against its reversal",
        _measure_reversal(sorted(data.glob("arid/*/Sit/*"))),
        minimum=0.85,
    )
    kinetics, stills = find_media(data / "kinetics"), find_media(data / "stanford40/test")
    check_target(
        "half untaught, 5 examples", _measure_open_set(kinetics, 5, work_dir), minimum=0.88
    )
    for name, files, shot_count in (
        ("kinetics", kinetics, 3),
        ("kinetics", kinetics, 1),
        ("stills", stills, 5),
    ):
        accuracy = _measure_open_set(files, shot_count, work_dir)
        print(f"half untaught, {name}, {shot_count}: {accuracy:.3f}")


def compare_cardinalities(data: Path, work_dir: Path) -> None:
    """Compare tuple sizes in the default recipe, and in one randomly initialized TRX."""
    datasets = data / "kinetics", _write_sit_stand_table(data, work_dir)
    plain_options = {
        "cues": False,
        "width": 128,
        "learning_rate": 1e-3,
        "epochs": 1,
        "episodes": 100,
    }
    for kind, options in (("default", {"epochs": 0}), ("plain", plain_options)):
        for sizes in ("1", "2", "3", "2,3"):
            train_matcher(
                data, work_dir / "matcher", cardinalities=sizes, validation_episodes=30, **options
            )
            results = (
                actline.evaluate("matcher", s, model=work_dir / "matcher", episodes=300)
                for s in datasets
            )
            print(
                f"| {kind} | {sizes} |",
                *(f"{r.accuracy:.3f} ± {r.ci95:.3f} |" for r in results),
                flush=True,
            )


def measure_speed(data: Path, work_dir: Path) -> None:
    import torch

    from actline.models.config import TrxConfig
    from actline.models.cross_transformer import CrossTransformer

    torch.manual_seed(0)
    episode = torch.randn(25, 8, 2048), torch.arange(25) % 5, torch.randn(25, 8, 2048)
    seconds, logits = {True: [], False: []}, {}
    for shortcut in (True, False) * 5:
        torch.manual_seed(0)
        head = CrossTransformer(8, 2048, TrxConfig(shortcut=shortcut)).eval()
        with torch.inference_mode():
            start = time.perf_counter()
            logits[shortcut] = head(*episode)
            seconds[shortcut].append(time.perf_counter() - start)
    optimized, reference = np.median(seconds[True]), np.median(seconds[False])
    check_target(
        f"the head, {optimized:.2f} s against {reference:.2f} s without shortcut",
        reference / optimized,
        minimum=3,
    )
    check_target(
        "its relative difference",
        float((logits[True] / logits[False] - 1).abs().max()),
        maximum=1e-5,
    )
    video = make_test_video(data, work_dir, 240, 60)
    example = next((data / "kinetics/tap_dancing").iterdir())
    first_run = run_process("actline", "find", video, "--text", "a robot", "--json")
    print(f"a first search of an hour: {first_run.seconds:.0f} s, {first_run.megabytes:.0f} MB")
    for query in (("--text", f"a dragon {time.time():.0f}"), ("--like", example)):
        check_target(
            f"a second, with {query[0]}",
            run_process("actline", "find", video, *query, "--json").seconds,
            maximum=2,
        )


if __name__ == "__main__":
    commands = {
        "targets": check_accuracy,
        "cardinalities": compare_cardinalities,
        "speed": measure_speed,
    }
    commands[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
    exit_with_status()
