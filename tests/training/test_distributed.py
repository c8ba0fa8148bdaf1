"""Distributed training in two processes, and resumption after a signal."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import actline
from actline.training.distributed import DistributedEnv
from videos import make_three_shots, write_video

_TRAIN_SCRIPT = """
import json, sys, actline.pipeline.train, torch
from actline.training.loop import _Loop

def validate(self, original=_Loop._validate):
    sums.append(sum(p.double().sum().item() for p in self._stage.model.parameters()))
    original(self)

actline.pipeline.train.compile_model = lambda *_: None
_Loop._validate, sums, results = validate, [], {}
for task, (data, training, evaluation) in json.loads(sys.argv[1]).items():
    actline.train(task, data, out=task, **training)
    torch.distributed.barrier()
    result = actline.evaluate(task, data, model=task, device="torch-cpu", **evaluation)
    results[task] = result.to_dict()
with open(f"rank-{torch.distributed.get_rank()}.json", "w") as file:
    json.dump([sums, results], file)
"""
_SMALL = {"method": "mapformer", "side": 32, "depths": "1,1,1,1", "batch_size": 4}


def get_free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return str(sock.getsockname()[1])


@pytest.mark.slow
def test_two_ranks_stay_synchronized_and_count_each_item_once(stills, attempts):
    for index in range(3):
        write_video(f"{index}.mp4", make_three_shots()[10 * index :])
    Path("cuts.csv").write_text(
        "path,time\n" + "".join(f"{n}.mp4,{2 - 0.4 * n}\n" for n in range(3))
    )
    steps = {"min_steps": 2, "perceiver_min_steps": 2, "perceiver_epochs": 1, "clip_length": 32}
    episodes = {"episodes": 2, "validation_episodes": 3, "shot": 1, "queries": 1, "accumulate": 1}
    resnet = {"method": "trx-paper", "side": 32, "frames": 3, "width": 8}
    tasks = {
        "recognizer": (str(stills), _SMALL | {"epochs": 1}, {}),
        "matcher": (str(stills), resnet | episodes | {"epochs": 1}, {"episodes": 7, "shot": 1}),
        "splitter": ("cuts.csv", steps | {"epochs": 1, "batch_size": 2}, {}),
        "scorer": (str(attempts), {"clips": 1, "epochs": 1}, {}),
    }
    Path("train_all.py").write_text(_TRAIN_SCRIPT)
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={get_free_port()}"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *launch,
        "train_all.py",
        json.dumps(tasks),
    ]
    process = subprocess.run(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    (sums, results), other = (json.loads(Path(f"rank-{n}.json").read_text()) for n in (0, 1))
    assert [sums, results] == other and len(set(sums)) >= 8
    assert [result["count"] for result in results.values()] == [16, 7, 3, 12]
    for task, (data, _, evaluation) in tasks.items():
        expected = actline.evaluate(
            task, data, model=task, device="torch-cpu", **evaluation
        ).to_dict()
        for name in {"top1", "accuracy", "ci95", "f1", "spearman", "mae"} & expected.keys():
            assert results[task][name] == pytest.approx(expected[name], abs=2e-4)


def test_distributed_env_detects_slurm_variables(monkeypatch):
    assert DistributedEnv.detect() == DistributedEnv()
    for name, value in {
        "STEP_NUM_TASKS": 8,
        "STEP_NUM_NODES": 2,
        "PROCID": 6,
        "LOCALID": 2,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert DistributedEnv.detect() == DistributedEnv(rank=6, world_size=8, local_rank=2, per_node=4)


def test_slurm_ntasks_and_loaders_do_not_change_weights(stills, monkeypatch):
    actline.train("recognizer", stills, out="plain", epochs=1, **_SMALL)
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setattr(os, "fork", None)
    actline.train("recognizer", stills, out="loaded", epochs=1, loaders=2, **_SMALL)
    assert len({Path(n, "weights.safetensors").read_bytes() for n in ("plain", "loaded")}) == 1


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_resumed_run_matches_uninterrupted_run(stills, cache_directory, caplog, signum):
    caplog.set_level("INFO", "actline")
    options = _SMALL | {"epochs": 10, "mixed_precision": False}
    script = (
        f"import actline; actline.train('recognizer', {str(stills)!r}, out='resumed', **{options})"
    )
    existing = set(cache_directory.glob("checkpoints/[!.]*"))
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        while set(cache_directory.glob("checkpoints/[!.]*")) == existing:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signum)
    assert process.returncode and not Path("resumed").exists()
    for name in ("resumed", "reference"):
        actline.train("recognizer", stills, out=name, **options)
    assert caplog.text.count("resuming after epoch") == 1
    actual, expected = (
        safetensors.numpy.load_file(f"{n}/weights.safetensors") for n in ("resumed", "reference")
    )
    assert all(np.array_equal(actual[name], expected[name]) for name in expected)
    assert set(cache_directory.glob("checkpoints/[!.]*")) == existing
