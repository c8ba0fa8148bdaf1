import json
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import actline
from actline import InputError, UsageError
from actline.encoders.clip import CLIP
from actline.models.feature_groups import l2_normalize
from actline.tasks.recognizer.known_range import KnownRange
from actline.tasks.recognizer.network import DISTILLED_WEIGHTS_PATH
from actline.training.augment import may_name_directions
from actline.training.class_labels import read_classes
from actline.training.plots import Curves
from videos import draw_shape, make_fade_in, write_video


def test_auto_method_keeps_accurate_probe(trained_model, cli):
    metadata = json.loads((trained_model("probe") / "model.json").read_text())
    assert (metadata["method"], list(metadata["validation"])) == ("probe", ["probe"])
    clips = write_video("up.mp4", make_fade_in(20)), write_video("down.mp4", make_fade_in(20)[::-1])
    lines = cli("recognize", *clips, "--model", trained_model("probe"), "--json").lines
    assert [line["actions"][0]["label"] for line in lines] == ["dawn", "dusk"]
    (segment,) = actline.analyze(clips[0], model=trained_model("probe"), level="scene").segments[
        -1:
    ]
    assert {action.label for action in segment.actions} == {"dawn", "dusk"}


@pytest.mark.parametrize(("difference", "names_blend"), [(2.5, False), (0.2, True)])
def test_known_range_rejects_mean_of_dissimilar_classes(difference, names_blend):
    rng = np.random.default_rng(0)
    common, *own = l2_normalize(rng.normal(size=(6, 256)))

    def clips(class_ids):
        noise = l2_normalize(rng.normal(size=(len(class_ids), 256)))
        spread = rng.uniform(0.5, 3, (len(class_ids), 1))
        return 3 * common + difference * np.array(own)[class_ids] + spread * noise

    class_ids = np.arange(200) % 5
    fitted = KnownRange.fit(
        clips(class_ids), class_ids, [str(row // 2) for row in range(200)], None
    )
    known = KnownRange.from_arrays(
        {n.removeprefix("known."): a for n, a in fitted.to_arrays().items()}
    )
    assert np.mean([known.compute_presence(clip) >= 0 for clip in clips(class_ids)]) >= 0.93
    assert (known.compute_presence(common) >= 0) == names_blend
    assert replace(known, min_lead=0).compute_presence(common) >= 0


def test_known_range_accepts_examples_of_single_group():
    clips = 1 + np.random.default_rng(0).random((8, 16))
    known = KnownRange.fit(clips, np.arange(8) % 2, ["me"] * 8, None)
    assert min(map(known.compute_presence, clips)) >= 0


def test_auto_method_skips_network_for_few_clips():
    for seed in range(16):  # The labels mean nothing, so the probe does badly.
        Path("data", str(seed % 2)).mkdir(parents=True, exist_ok=True)
        write_video(f"data/{seed % 2}/{'abcdefghijklmnop'[seed]}.mp4", make_fade_in(seed))
    validation = actline.train("recognizer", "data", out="m", temporal_views=1).validation
    assert list(validation) == ["probe"] and validation["probe"]["top1"] < 0.95


def test_probe_uses_extra_encoder(actions):
    actline.train("recognizer", actions, out="m", extra_encoders="siglip2", temporal_views=1)
    assert "siglip2" in actline.info("m").origin
    assert load_file("m/weights.safetensors")["head.weight"][:, -768:].any()
    clips = write_video("up.mp4", make_fade_in(20)), write_video("down.mp4", make_fade_in(20)[::-1])
    assert [result.actions[0].label for result in actline.recognize(clips, model="m")] == [
        "dawn",
        "dusk",
    ]


@pytest.mark.slow
def test_mqtsformer_saves_trainable_weights_and_supports_explain(trained_model, actions):
    model = trained_model("mqtsformer")
    assert (model / "weights.safetensors").stat().st_size < 40e6
    assert list(actline.info(model).validation) == ["probe", "mqtsformer"]
    for name, chosen in (("kept.png", model), ("attended.jpg", None)):
        actline.recognize(actions / "dawn/a.mp4", model=chosen, explain=name)
        assert Image.open(name).width > 1000
    with pytest.raises(InputError, match="already exists"):
        actline.recognize(actions / "dawn/a.mp4", explain="kept.png")


def test_stills_use_siglip_with_text_and_when_trained(trained_model, cli, stills):
    draw_shape("cross", 50).save("new.png")
    assert actline.recognize("new.png", model=trained_model("stills")).label == "cross"
    assert "siglip" in actline.info(trained_model("stills")).origin
    (line,) = cli("evaluate", "recognizer", stills, "--json", "--out", "each.jsonl").lines
    assert line["count"] == 16 and line["top1"] > 0.6
    each = [json.loads(text) for text in Path("each.jsonl").read_text().splitlines()]
    wrong = [result for result in each if result["actions"][0]["label"] != result["truth"]]
    assert len(wrong) == len(line["mistakes"]) == round(16 * (1 - line["top1"]))
    assert Image.open(line["picture"]).width > 100


def test_top_5_counts_the_first_five_labels(stills):
    labels = ["circle", "cross", "square", "stripes"]
    labels += [
        f"{kind} {shape}" for shape in labels for kind in "a red green blue dark big one".split()
    ]
    result = actline.evaluate("recognizer", stills, labels=labels, out="each.jsonl")
    each = map(json.loads, Path("each.jsonl").read_text().splitlines())
    hits = [result["truth"] in [action["label"] for action in result["actions"]] for result in each]
    assert result.top1 < result.top5 == np.mean(hits) < 1


def test_mapformer_learns_new_classes():
    for part, seeds in (("train", range(24)), ("test", range(24, 44))):
        for label, seed in product(("circle", "stripes"), seeds):
            Path(part, label).mkdir(parents=True, exist_ok=True)
            draw_shape(label, seed).save(f"{part}/{label}/{seed}.png")
    small = {"method": "mapformer", "side": 32, "depths": "1,1,1,1", "batch_size": 16}
    actline.train("recognizer", "train", out="m", epochs=8, **small)
    assert actline.evaluate("recognizer", "test", model="m", device="torch-cpu").top1 >= 0.9


def test_mapformer_pretrained_weights_classify_real_images(data_directory):
    assert DISTILLED_WEIGHTS_PATH.stat().st_size <= 12e6
    for part, label in product(
        ("train", "test"), ("climbing", "cooking", "riding_a_horse", "rowing_a_boat")
    ):
        shutil.copytree(
            data_directory / "stanford40" / part / label,
            Path(part, label),
            copy_function=shutil.copyfile,
        )
    actline.train("recognizer", "train", out="m", method="mapformer", epochs=0)
    assert actline.evaluate("recognizer", "test", model="m", device="torch-cpu").top1 > 0.7
    assert "distilled" in actline.info("m").origin


def test_mqtsformer_trains_without_the_probe(actions):
    brief = {
        "epochs": 1,
        "batch_size": 2,
        "added_layers": 1,
        "stored_views": 1,
        "temporal_views": 1,
    }
    result = actline.train(
        "recognizer", actions, out="m", method="mqtsformer", probe_start=False, **brief
    )
    assert list(result.validation) == ["mqtsformer"] and actline.info("m").labels == (
        "dawn",
        "dusk",
    )


@pytest.mark.parametrize(("score", "winner"), [(1.0, "mqtsformer"), (0.0, "probe")])
def test_auto_method_selects_better_model_with_one_validation_group(
    actions, monkeypatch, score, winner
):
    rows = [f"{clip},{clip.parent.name},{clip.stem}" for clip in actions.glob("*/[ab].mp4")]
    Path("train.csv").write_text("\n".join(["path,label,group", *rows]))
    swapped = [f"{actions}/dawn/c.mp4,dusk,c", f"{actions}/dusk/c.mp4,dawn,c"]  # The probe gets 0.
    Path("val.csv").write_text("\n".join(["path,label,group", *swapped]))
    curves = Curves("MQTSformer", "top-1", False, losses=[1.0], scores=[[0.0] * 2, [score] * 2])
    monkeypatch.setattr("actline.tasks.recognizer.train._MIN_NETWORK_EXAMPLES", 0)
    monkeypatch.setattr("actline.training.loop.fit", lambda *_: curves)
    brief = {"added_layers": 1, "stored_views": 1, "temporal_views": 1, "device": "torch-cpu"}
    actline.train(
        "recognizer", "train.csv", validation="val.csv", out="m", encoder="xclip", **brief
    )
    assert json.loads(Path("m/model.json").read_text())["method"] == winner


def test_mapformer_can_be_distilled(stills):
    small = {"side": 32, "depths": "1,1,1,1", "epochs": 1, "batch_size": 4, "distill": 0.5}
    result = actline.train(
        "recognizer", stills, out="m", method="mapformer-paper", accumulate=1, **small
    )
    assert list(result.validation) == ["probe", "mapformer"]


@pytest.mark.slow
def test_paper_preset_trains_end_to_end(actions):
    brief = {
        "frames": 2,
        "epochs": 1,
        "batch_size": 1,
        "accumulate": 10,
        "added_layers": 1,
        "lfam": 1,
    }
    actline.train(
        "recognizer", actions, out="m", method="mqtsformer-kinetics", temporal_views=1, **brief
    )
    stored = load_file("m/weights.safetensors")["tower.host.layers.0.mlp.fc1.weight"]
    pretrained = CLIP.load_backbone().layers[0].mlp.fc1.weight.detach().numpy()
    assert 0 < np.abs(stored - pretrained).max() < 1e-3  # The backbone took a small step.
    result = actline.recognize(actions / "dawn/a.mp4", model="m", device="torch-cpu")
    assert {action.label for action in result.actions} == {"dawn", "dusk"}


def test_duplicates_across_training_and_validation_are_reported(actions):
    shutil.copytree(actions, "data/train")
    shutil.copytree(actions, "data/val", ignore=shutil.ignore_patterns("[b-e].mp4"))
    result = actline.train("recognizer", "data", out="m", method="probe")
    assert sum("across training and validation" in note for note in result.duplicates) == 2


def test_cross_validation_predicts_each_item_once(stills):
    result = actline.evaluate("recognizer", stills, folds=2, method="probe")
    assert result.count == 16 and result.top1 > 0.7


def test_train_rejects_invalid_options(actions, stills):
    shutil.copytree(actions / "dawn", "one/dawn")
    with pytest.raises(InputError, match="actline teach"):
        actline.train("recognizer", "one", out="m")
    with pytest.raises(UsageError, match="learns from clips"):
        actline.train("recognizer", stills, out="m", method="mqtsformer")
    with pytest.raises(UsageError, match="no option 'mixer'"):
        actline.train("recognizer", actions, out="m", mixer="max")


def test_flip_is_disabled_for_directional_labels():
    assert may_name_directions(["wave", "SwipeLeft"]) and may_name_directions(["0", "1"])
    assert not may_name_directions(["wave", "clap"])


def test_read_classes_accepts_lists_and_frame_directories():
    for name in ("data/jump/one", "data/sit/two"):
        Path(name).mkdir(parents=True)
        for number, frame in enumerate(make_fade_in(1)[:3], 1):
            Image.fromarray(frame).save(f"{name}/img_{number:05}.jpg")
    Path("data/list.txt").write_text("jump/one 3 0\nsit/two 3 1\n")
    Path("data/table.csv").write_text("My clips;\n\nPath;Label\njump/one;jump\nsit\\two;sit\n")
    for source in ("data", "data/list.txt", "data/table.csv"):
        assert [e.open().frame_count for e in read_classes(source).examples] == [3, 3]
    moved = Path("data/table.csv").rename("table.csv")
    assert [e.open().frame_count for e in read_classes(moved, videos="data").examples] == [3, 3]
    with pytest.raises(InputError, match="--videos is for a list"):
        read_classes("data", videos=".")


@pytest.mark.parametrize("header", ["start,end", "Start Time (s),End Time (s)", "begin,stop"])
def test_read_classes_uses_start_and_end_columns(clean_video, header):
    Path("t.csv").write_text(
        f"path,label,{header}\n{clean_video},a,0,2\n{clean_video},b,0:02,4\n{clean_video},c,,"
    )
    spans = [example.open().span for example in read_classes("t.csv").examples]
    assert spans == [range(50), range(50, 100), range(150)]


def test_ranges_of_one_video_teach_and_measure_different_classes(clean_video):
    rows = [
        f"{clean_video},{label},{2 * n + s},{2 * n + s + 1}"
        for n, label in enumerate("abc")
        for s in (0, 1)
    ]
    Path("t.csv").write_text("\n".join(["path,label,start,end", *rows]))
    assert actline.teach("t.csv", out="m").examples == {"a": 2, "b": 2, "c": 2}
    assert actline.evaluate("recognizer", "t.csv", model="m").top1 == 1


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("from,to\na.mp4,x,1,2", "'from' may name a part"),
        ("start,end\na.mp4,x,3,2", "must come after"),
    ],
)
def test_read_classes_rejects_invalid_range(columns, cause):
    Path("t.csv").write_text(f"path,label,{columns}")
    with pytest.raises(InputError, match=cause):
        read_classes("t.csv")


def test_read_classes_follows_symlinks_and_camera_suffixes(actions):
    Path("data/noon").mkdir(parents=True)
    Path("data/noon/camera.m2t").touch()
    Path("data/noon/more").symlink_to(actions / "dawn")
    Path("data/dusk").symlink_to(actions / "dusk")
    assert [e.label for e in read_classes("data").examples] == ["dusk"] * 5 + ["noon"] * 6


def test_read_classes_reports_empty_class_directory(actions, caplog):
    shutil.copytree(actions, "data")
    Path("data/noon").mkdir()
    assert len(read_classes("data").examples) == 10
    assert "noon holds no clips" in caplog.text


@pytest.mark.parametrize(
    ("source", "label"),
    [
        ("kinetics400/kinetics-400_val.csv", "abseiling"),
        (
            "ssv2/something-something-v2-validation.json",
            "Spinning something that quickly stops spinning",
        ),
        ("ssv1_layout/jester-v1-validation.csv", "Swiping Left"),
        ("ucf101", "ApplyLipstick"),
        ("hmdb51", "cartwheel"),
        ("trx/ucf_ARN", "BlowingCandles"),
        ("mmaction2/video_test_list.txt", "0"),
        ("mmaction2/rawframe_test_list.txt", "127"),
    ],
)
def test_read_classes_parses_benchmark_lists(data_directory, source, label):
    assert label in {
        example.label for example in read_classes(data_directory / "formats" / source).examples
    }


@pytest.mark.slow
def test_train_on_real_clips(data_directory):
    rows = [
        f"{file},{file.parent.name}"
        for file in sorted(data_directory.glob("ucf101/train/*/*"))[::6]
    ]
    Path("some.csv").write_text("\n".join(["path,label", *rows]))
    actline.train("recognizer", "some.csv", out="m", method="probe", temporal_views=1)
    clips = sorted(data_directory.glob("ucf101/test/*/*"))[::4]
    result = actline.recognize(clips, model="m")
    assert (
        np.mean([r.actions[0].label == c.parent.name for r, c in zip(result, clips, strict=True)])
        > 0.8
    )
