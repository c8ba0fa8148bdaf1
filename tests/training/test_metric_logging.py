"""`train`'s loggers, and what it says after Ctrl-C."""

import csv
import sys
from pathlib import Path

import pytest
from lightning.fabric.loggers import CSVLogger

import actline
from actline.training import loop

OPTIONS = {"method": "mapformer", "side": 32, "depths": "1,1,1,1", "epochs": 2, "batch_size": 2}


def read_metric(path, name):
    with open(path, newline="") as file:
        return {int(r["step"]): float(r[name]) for r in csv.DictReader(file) if r[name]}


def test_interrupted_run_says_how_to_resume_and_logs_every_epoch(stills, monkeypatch, caplog):
    def save_and_interrupt(self, epoch):
        log_epoch(self, epoch)
        if epoch == 1:
            self._save()
            raise KeyboardInterrupt

    log_epoch = loop._Loop._log_epoch
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._Loop, "_log_epoch", save_and_interrupt)
        actline.train("recognizer", stills, out="runs/m", logger="csv", **OPTIONS)
    assert "Run the same command again to resume from the last saved epoch" in caplog.text
    trained = actline.train("recognizer", stills, out="runs/m", logger="csv", **OPTIONS)
    first, second = (f"runs/actline-logs/m/version_{n}/metrics.csv" for n in (0, 1))
    losses = read_metric(second, "mapformer/loss")
    assert list(losses) == [10, 20] and read_metric(first, "mapformer/loss") == {10: losses[10]}
    assert list(read_metric(second, "mapformer/validation_top_1")) == [0, 10, 20]
    count = trained.validation["mapformer"]["count"]
    assert read_metric(second, "validation/mapformer/count") == {0: count}


def test_tensorboard_reads_logged_losses(stills):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    actline.train("recognizer", stills, out="m", logger="tensorboard", log_dir="logs", **OPTIONS)
    events = EventAccumulator("logs/m/version_0").Reload()
    assert [event.step for event in events.Scalars("mapformer/loss")] == [10, 20]
    assert b"batch_size" in b"".join(events.PluginTagToContent("hparams").values())


def test_probe_logs_final_metrics_to_callers_logger(actions):
    trained = actline.train("recognizer", actions, out="m", logger=CSVLogger("own"))
    logged = read_metric("own/lightning_logs/version_0/metrics.csv", "validation/probe/top1")
    assert logged == {0: trained.validation["probe"]["top1"]}


@pytest.mark.slow
def test_wandb_records_offline_run(cli, stills, tmp_path):
    env = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    switches = [word for item in OPTIONS.items() for word in ("--set", "{}={}".format(*item))]
    arguments = "train", "recognizer", stills, "--out", "m", "--logger", "wandb", "--json"
    process = cli(
        *arguments, *switches, "--device", "torch-cpu", env=env | {"WANDB_MODE": "offline"}
    )
    assert len(process.lines) == 1
    (record,) = Path("actline-logs/wandb").glob("offline-run-*/*.wandb")
    assert b"mapformer/loss" in record.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logger": "mlflow"}, "tensorboard or csv or wandb"),
        ({"logger": 3}, "a name or a Fabric logger"),
        ({"logger": "wandb"}, r"pip install 'actline\[wandb\]'"),
        ({"log_dir": "logs"}, "requires the name"),
        ({"logger": "csv", "log_dir": "."}, "inside `out`"),
    ],
)
def test_invalid_logger_fails_before_reading_data(options, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with pytest.raises(actline.UsageError, match=message):
        actline.train("recognizer", "missing", out="m", **options)
    assert not any(Path().iterdir())
