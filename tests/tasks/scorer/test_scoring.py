import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import actline
from actline import InputError, UsageError
from actline.models.i3d import I3D
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.scorer.data import read_scores
from actline.tasks.scorer.export import build_scorer_export
from actline.tasks.scorer.fit_scale import fit_scale
from actline.tasks.scorer.predict import Scorer
from actline.tasks.scorer.scale import Calibration, ScoreRule, ScoreScale
from actline.video.inputs import open_video
from videos import draw_shape, make_pan, write_video

FAST_OPTIONS = {"clips": 2, "epochs": 2}


def write_table(attempts, header, row):
    lines = [f"{attempts.parent / f'{n}.mp4'},{row(n)}" for n in range(12)]
    Path("scores.csv").write_text("\n".join([f"path,{header}", *lines]))
    return "scores.csv"


def test_score_reports_interval_parts_and_moments(trained_model, cli):
    clips = [write_video(f"{speed}.mp4", make_pan(50, speed), rate=10) for speed in (1, 5)]
    slow, fast = cli("score", *clips, "--model", trained_model("scorer"), "--json").lines
    assert slow["score"] > fast["score"] + 2 and slow["known"]
    assert slow["interval"][0] < slow["score"] < slow["interval"][1]
    assert list(slow["parts"]) == ["item_pace", "item_calm"]
    assert sum(slow["parts"].values()) == pytest.approx(slow["score"], abs=1e-3)
    assert [(m["start"], m["end"]) for m in slow["moments"]] == [(0, 0.6), (0.6, 1.2)]
    assert "weighed most" in cli("score", clips[0], "--model", trained_model("scorer")).stdout
    assert Image.open("actline-results/score.png").width > 500


def test_interval_width_scales_with_distribution_spread():
    scale = ScoreScale(["score"], [0], [10], 11, ScoreRule())
    distributions = np.zeros((2, 1, 11))
    distributions[0, 0, [4, 6]] = distributions[1, 0, [1, 9]] = 0.5
    spreads = scale.compute_spread(distributions, 0)
    assert spreads == pytest.approx([1, 4], abs=0.05)
    calibration = Calibration("expectation", [0], [0], 1, half_width=3, spread=2)
    assert calibration.compute_half_widths(spreads) == pytest.approx([1.5, 6], abs=0.1)
    assert replace(calibration, spread=None).compute_half_widths(spreads).tolist() == [3, 3]


@pytest.mark.slow
def test_training_supports_flow_and_extra_encoder(attempts):
    actline.train("scorer", attempts, out="m", flow=True, encoder="siglip2", **FAST_OPTIONS)
    clips = [write_video(f"{speed}.mp4", make_pan(50, speed), rate=10) for speed in (1, 5)]
    slow, fast = actline.score(clips, model="m")
    assert slow.score > fast.score + 2 and "siglip2" in actline.info("m").origin


def test_score_ignores_blank_padding(trained_model):
    frames, options = make_pan(50, 2), {"model": trained_model("scorer"), "fps": 10}
    padded = np.concatenate([0 * frames, 0 * frames[:3], frames, 0 * frames[:2] + 255])
    expected, actual = (actline.score(clip, **options) for clip in (frames, padded))
    assert actual.score == pytest.approx(expected.score, abs=1e-3) and actual.known
    assert (actual.moments[0].start, actual.moments[-1].end) == (1.5, 2.7)


@pytest.mark.slow
def test_export_matches_prediction_with_frame_stride_and_branch_attention(attempts):
    options = {"frame_stride": 2, "branch_attention": True, "keep_epoch": "last"} | FAST_OPTIONS
    result = actline.train("scorer", attempts, out="m", validation_folds=2, **options)
    assert result.validation["chosen"]["attention"] in ("none", "pnta")
    scorer = Scorer(ModelDirectory.open("m"), DeviceConfig.from_options("torch-cpu"))
    assert scorer.directory.read_arrays("head.branch_attention.")["write.weight"].any()
    pixels = np.random.default_rng(0).integers(0, 256, (16, 224, 224, 3), np.uint8)
    stages = scorer.extract_features(video := open_video(pixels), cache=False)
    inputs = pixels.reshape(2, 8, 224, 224, 3), stages.cues, stages.alignment
    with torch.no_grad():
        (actual,) = build_scorer_export(scorer.directory).module(*map(torch.from_numpy, inputs))
    assert actual.numpy() == pytest.approx(scorer.score(video, None, False).distributions, abs=2e-3)


def test_out_of_distribution_video_is_not_known(trained_model):
    other, long = np.stack([draw_shape("cross", 1)] * 12), make_pan(1, 2).repeat(5, 0)
    assert not any(
        r.known for r in actline.score([other, long], model=trained_model("scorer"), fps=10)
    )


def test_analyze_scores_each_segment(trained_model):
    write_video("two.mp4", np.concatenate([make_pan(60, 1), make_pan(61, 3)]), rate=10)
    timeline = actline.analyze("two.mp4", scorer=trained_model("scorer"), out="o")
    first, second = timeline.segments
    assert (
        first.score == actline.score("two.mp4", model=trained_model("scorer"), end=first.end).score
    )
    assert first.score > second.score and actline.Timeline.load("o/two") == timeline
    assert Path("o/two/report.html").read_text().count("(90%:") == 2
    assert str(first.score) in Path("o/two/timeline.csv").read_text()


def test_cross_validation_uses_fold_column_without_leakage(attempts, cli):
    def cross_validate(perturb):
        source = write_table(
            attempts, "score,fold", lambda n: f"{10 - n % 5 + perturb * (n % 3 == 0) * n},{n % 3}"
        )
        result = actline.evaluate(
            "scorer", source, out="each.jsonl", overwrite=True, **FAST_OPTIONS
        )
        records = map(json.loads, Path("each.jsonl").read_text().splitlines())
        return result, [record["score"] for record in records if record["fold"] == "0"]

    result, predictions = cross_validate(0)
    assert list(result.spearman_by_fold) == ["0", "1", "2"] and result.spearman > 0.7
    assert result.baselines["duration"]["spearman"] is None and Path(result.picture).exists()
    assert cross_validate(1)[1] == predictions


def test_training_warns_if_no_better_than_baseline(attempts, caplog):
    source = write_table(attempts, "score,group", lambda n: f"{[1, 9, 9, 1][n // 3]},{n // 3}")
    assert "unseen groups" in actline.train("scorer", source, out="m", **FAST_OPTIONS).validation
    assert "no better than" in caplog.text


@pytest.mark.slow
def test_score_requires_difficulty_if_trained_with_it(attempts):
    def format_dive(n):
        judges, difficulty = 9 - n % 5 + np.array([-1, 0, 0.5, 0, 1]), 2 + n % 3 / 2
        return ",".join(map(str, [difficulty * np.sort(judges)[1:4].sum(), difficulty, *judges]))

    header = "score,difficulty," + ",".join(f"judge_{n}" for n in range(5))
    actline.train("scorer", write_table(attempts, header, format_dive), out="m", **FAST_OPTIONS)
    clip, options = attempts.parent / "0.mp4", {"model": "m", "device": "torch-cpu"}
    result = actline.score(clip, difficulty=3, **options)
    assert result.score == pytest.approx(3 * sum(sorted(result.parts.values())[1:4]), abs=0.01)
    with pytest.raises(UsageError, match="--difficulty"):
        actline.score(clip, **options)
    assert set(actline.evaluate("scorer", "scores.csv", **options).baselines) == {
        "duration",
        "difficulty",
    }


@pytest.mark.parametrize(
    ("header", "row", "names", "rule"),
    [
        ("score", lambda n: -1e4 * n**2, ["score"], ScoreRule()),
        (
            "score,item_a,item_b",
            lambda n: f"{(n + n % 3) / 2},{n},{n % 3}",
            ["item_a", "item_b"],
            ScoreRule(gain=0.5),
        ),
        ("score,item_a", lambda n: f"{n},{n % 2}", ["item_a", "score"], ScoreRule()),
        (
            "score,difficulty",
            lambda n: f"{n + 8 + n % 2 / 5},{n + 1}",
            ["score"],
            ScoreRule(difficulty="adds"),
        ),
    ],
)
def test_fit_scale_infers_parts_and_rule(attempts, header, row, names, rule):
    data = read_scores(write_table(attempts, header, row))
    scale, parts = fit_scale(data, None)
    assert (scale.names, scale.rule.difficulty) == (names, rule.difficulty)
    assert scale.rule.gain == pytest.approx(rule.gain)
    assert scale.compute_score(
        scale.to_bins(parts), data.get_column("difficulty")
    ) == pytest.approx(data.get_column("score"))


def test_small_data_set_reports_no_validation_metrics(attempts):
    Path("few.csv").write_text("\n".join(attempts.read_text().splitlines()[:9]))
    result = actline.train("scorer", "few.csv", videos=attempts.parent, out="m", **FAST_OPTIONS)
    assert list(result.validation) == ["chosen"]


def test_read_scores_normalizes_groups_and_parses_ranges():
    rows = "a.mp4,1,Jos\u00e9,0,2\na.mp4,2,JOSE\u0301,2,4"
    Path("s.csv").write_bytes(f"path,score,group,start,end\n{rows}".encode())
    first, second = read_scores("s.csv").attempts
    assert first.group == second.group and (first.part[:2], second.part[:2]) == ((0, 2), (2, 4))


def test_read_scores_parses_spreadsheet_dialect():
    text = "\ufeffSpring;;\r\n\r\nPath;Score;Judge 1\r\na.mp4;7,5;-1,25\r\n;;\r\nb.mp4; 8 ;2\r\n"
    Path("s.csv").write_text(text, newline="")
    assert [(a.score, a.parts) for a in read_scores("s.csv").attempts] == [
        (7.5, (-1.25,)),
        (8, (2,)),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a.mp4,1", "b.mp4,2"], "too few"),
        ([f"{n}.mp4,5" for n in range(9)], "constant score"),
        (["a.mp4,nan"], "line 2: the score 'nan' is not a number"),
        (["a.mp4,"], "line 2: the score is missing"),
        (["a.mp4,1", "a.mp4,2"], "listed again"),
    ],
)
def test_training_rejects_invalid_tables(rows, message):
    Path("s.csv").write_text("\n".join(["path,score", *rows]))
    with pytest.raises(InputError, match=message):
        actline.train("scorer", "s.csv", out="m")


@pytest.mark.slow
def test_i3d_trains_end_to_end_from_weights_file():
    for index in range(16):
        write_video(f"{index}.mp4", (make_pan(index, 1) * (0.2 + index % 4 / 4)).astype(np.uint8))
    Path("s.csv").write_text("path,score\n" + "\n".join(f"{n}.mp4,{n % 4}" for n in range(16)))
    torch.manual_seed(0)
    i3d = I3D()  # random weights with calibrated batch norm statistics
    for module in i3d.modules():
        module.momentum = 1.0
    i3d(
        torch.from_numpy(
            np.stack([make_pan(n, 1)[:4, :96:3, :96:3] // (1 + n % 4) for n in range(16)])
        )
    )
    torch.save({f"module.{name}": t for name, t in i3d.state_dict().items()}, "i3d.pt")
    options = {"method": "saldl-jigsaws", "clips": 2, "frames": 8, "clip_frames": 4, "side": 32}
    options |= {"epochs": 3, "min_steps": 15, "frozen_batch_norm": True, "decoding": "expectation"}
    actline.train("scorer", "s.csv", out="m", init="i3d.pt", mixed_precision=False, **options)
    assert actline.evaluate("scorer", "s.csv", model="m", device="torch-cpu").spearman > 0.8
    assert actline.export("m", out="m.onnx").inputs == {"pixels": "uint8 [2, 4, 32, 32, 3]"}
    torch.save({"fc.weight": torch.ones(1)}, "other.pt")
    with pytest.raises(InputError, match="not Inception-v1 I3D"):
        actline.train("scorer", "s.csv", out="n", init="other.pt", **options)


def test_read_scores_parses_real_benchmark_files(data_directory):
    dives = read_scores(data_directory / "formats/mtl_aqa")
    assert [a.subset for a in dives.attempts].count("test") == 353
    scale, _ = fit_scale(dives, None)
    assert (scale.rule, scale.bins) == (ScoreRule(2, "multiplies"), 21)
    assert [a.subset for a in read_scores(data_directory / "formats/aqa7").attempts].count(
        "test"
    ) == 303
    trials = read_scores(data_directory / "jigsaws/Suturing")
    assert all(a.media and a.score == sum(a.parts) for a in trials.attempts)
    assert np.bincount([int(a.fold) for a in trials.attempts]).tolist() == [9, 10, 10, 10]
