"""The cache of compiled graphs, under concurrent, killed and offline first runs."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnx_ir
import pytest
import torch

import actline
from actline.runtime.compile import prepare_graphs
from actline.runtime.devices import DeviceConfig
from actline.runtime.graphs import to_onnx
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.pretrained import RESNET
from actline.runtime.sessions import get_int8_weight_limit, open_session
from actline.runtime.templates import fill_template, get_template_path
from recipes.templates import MODELS


def start_embed_process(cache, video):
    return subprocess.Popen(
        [sys.executable, "-m", "actline", "embed", video, "--json", "--device", "cpu"],
        env=os.environ | {"ACTLINE_CACHE": str(cache)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.slow
def test_concurrent_runs_compile_once_after_killed_first_run(tmp_path, clean_video):
    process = start_embed_process(tmp_path, clean_video)
    while not any(tmp_path.glob("graphs/.*.partial")):
        assert process.poll() is None
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()

    outputs = [
        run.communicate()
        for run in [
            start_embed_process(tmp_path, clean_video),
            start_embed_process(tmp_path, clean_video),
        ]
    ]
    expected = actline.embed(clean_video, device="cpu").embedding.tolist()
    assert [json.loads(stdout)["embedding"] for stdout, _ in outputs] == [expected] * 2
    assert sum("Compiling X-CLIP" in stderr for _, stderr in outputs) == 1
    assert len([path for path in (tmp_path / "graphs").iterdir() if path.is_dir()]) == 1


def test_offline_first_run_reports_missing_network(tmp_path, cli, clean_video):
    env = {
        "ACTLINE_CACHE": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    stderr = cli("recognize", clean_video, status=1, env=env).stderr
    assert "Downloading microsoft/xclip-base-patch32" in stderr
    assert "needs the network" in stderr


def test_mirror_with_long_timeout_receives_only_weight_requests(tmp_path, cli, clean_video):
    requests = []

    class EmptyMirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.path, self.headers["User-Agent"]))
            self.send_error(404)

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), EmptyMirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        env = {
            "ACTLINE_CACHE": str(tmp_path),
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
        }
        stderr = cli("embed", clean_video, status=1, env=env).stderr
        mirror.shutdown()
    assert "the server answered 404" in stderr
    assert all("/resolve/" in path and "torch" not in agent for path, agent in requests)


def test_public_download_sends_no_token(monkeypatch):
    calls = []
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **kwargs: calls.append(kwargs) or "a/b"
    )
    RESNET.fetch()
    assert [call["token"] for call in calls] == [False, False]


def test_default_run_needs_no_text_tower(clean_video, monkeypatch):
    monkeypatch.setattr("actline.encoders.text._EMBEDDING_CACHE", None)
    assert all(segment.tags is not None for segment in actline.analyze(clean_video).segments)


def test_warm_run_imports_neither_torch_nor_hub(clean_video):
    actline.analyze(clean_video, labels="another label", device="cpu")
    script = (
        "import sys, actline\n"
        f"actline.analyze({str(clean_video)!r}, labels='a label', device='cpu',"
        " cache=False, out='o')\n"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def compare_with_export(spec, graphs):
    """The largest difference between a filled template and a fresh export of the same module."""
    differences = []
    for name, graph in prepare_graphs(graphs, get_int8_weight_limit()).items():
        template = fill_template(get_template_path(spec, name, graph.module), graph.module)
        generator, outputs = np.random.default_rng(0), []
        inputs = [
            tensor.numpy() if tensor.dtype == torch.bool else generator.uniform(0, 9, tensor.shape)
            for tensor in graph.example
        ]
        for model in template, to_onnx(graph).model:
            onnx_ir.save(model, "graph.onnx")
            session = open_session(Path("graph.onnx"), 1)
            feeds = zip(session.get_inputs(), inputs, graph.example, strict=True)
            outputs.append(
                session.run(
                    None, {n.name: x.astype(example.numpy().dtype) for n, x, example in feeds}
                )
            )
        differences += [
            np.abs(a - b).max() / np.abs(b).max() for a, b in zip(*outputs, strict=True)
        ]
    return max(differences)


@pytest.mark.slow
@pytest.mark.parametrize("spec", MODELS, ids=lambda spec: spec.title)
def test_templates_compute_current_forward(spec):
    """If this fails after a change to a model, run `python -m recipes.templates`."""
    assert compare_with_export(spec, spec.build()) < 1e-4


@pytest.mark.slow
def test_changed_forward_is_detected():
    name, graph = next(iter((spec := MODELS[-1]).build().items()))
    graph.module.register_forward_hook(lambda _, __, outputs: tuple(1.01 * x for x in outputs))
    assert compare_with_export(spec, {name: graph}) > 1e-3


def test_newly_trained_model_runs_without_compiling(
    trained_model, attempts, compile_model, monkeypatch
):
    compile_model(ModelDirectory.open(trained_model("scorer")), DeviceConfig.from_options("cpu"))
    monkeypatch.setattr("actline.runtime.onnx_engine.OnnxEngine._compile_in_child", None)
    assert (
        actline.score(attempts.parent / "0.mp4", model=trained_model("scorer"), device="cpu").score
        > 5
    )
