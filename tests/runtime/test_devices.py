"""The PyTorch engine, with random weights. torch-cpu runs the same code as a GPU."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import actline
from actline.models.coherence import make_coherence_encoder
from actline.models.config import COHERENCE_ENCODERS
from actline.runtime import devices
from actline.runtime.devices import DeviceConfig
from actline.runtime.graphs import build_video_graph
from actline.runtime.sessions import INT8_PROBE, get_int8_weight_limit, open_session
from actline.runtime.spec import Graph
from actline.runtime.torch_engine import TorchEngine
from actline.training.context import TrainingContext
from benchmarks.devices import build_random_encoders

AVAILABLE_DEVICES = {
    "torch-cpu": True,
    "cuda": torch.cuda.is_available(),
    "mps": torch.backends.mps.is_available(),
}


@pytest.fixture(params=AVAILABLE_DEVICES)
def device(request):
    if not AVAILABLE_DEVICES[request.param]:
        pytest.skip(f"needs {request.param}")
    return request.param


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("float32", 1e-3), pytest.param("bfloat16", 0.05, marks=pytest.mark.slow)],
)
def test_run_batch_matches_unbatched_outputs(device, precision, tolerance):
    for graph in build_random_encoders(small=True).values():
        clips = np.random.default_rng(0).integers(0, 256, (8, *graph.example[0].shape), np.uint8)
        clips //= np.arange(1, 9, dtype=np.uint8).reshape(8, 1, 1, 1, 1)
        with torch.no_grad():
            expected = np.stack([graph.module.eval()(torch.from_numpy(c))[0] for c in clips])
        engine, batch_sizes = (
            TorchEngine({Graph.VIDEO: graph}, DeviceConfig.from_options(device, precision)),
            [],
        )
        graph.module.encoder.register_forward_pre_hook(
            lambda _, x, batch_sizes=batch_sizes: batch_sizes.append(len(x[0]))
        )
        actual = np.stack([outputs[0] for outputs in engine.run_batch(clips)])
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
        assert batch_sizes == [8]


@pytest.mark.skipif(not AVAILABLE_DEVICES["cuda"], reason="needs cuda")
def test_cuda_graph_replay_matches_eager_outputs():
    graph = build_random_encoders(small=True)["X-CLIP B/32"]
    eager, replayed = (
        TorchEngine({Graph.VIDEO: replace(graph, is_capturable=each)}, DeviceConfig.from_options())
        for each in (False, True)
    )
    generator = np.random.default_rng(0)
    for clip_count, frame_count in ((1, 2), (2, 4), (1, 2), (2, 4)):
        clips = generator.integers(0, 256, (clip_count, frame_count, 64, 64, 3), np.uint8)
        for actual, expected in zip(replayed.run_batch(clips), eager.run_batch(clips), strict=True):
            np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)


def test_splitter_and_training_run_on_device(device, clean_video, stills):
    assert [s.start_frame for s in actline.split(clean_video, device=device).segments] == [
        0,
        50,
        100,
    ]
    options = {"method": "mapformer", "side": 32, "depths": "1,1,1,1", "epochs": 1, "batch_size": 4}
    actline.train("recognizer", stills, out="m", device=device, **options)
    assert actline.evaluate("recognizer", stills, model="m", device=device).count == 16


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(devices.ctypes, "CDLL", lambda name: None)  # Simulate an installed driver.
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(devices, "_can_run_on", lambda device: device.startswith("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


@pytest.mark.parametrize(("option", "index"), [("auto", 0), ("cuda", 0), ("cuda:1", 1)])
def test_training_context_resolves_cuda_index(two_gpus, monkeypatch, option, index):
    indices = []  # `set_device` itself resolves its argument, and raises for a bare "cuda".
    monkeypatch.setattr(torch._C, "_cuda_setDevice", indices.append, raising=False)
    with TrainingContext.open(option, False) as context:
        torch.cuda.set_device(torch.device(context.torch_device))  # as Fabric does
    assert set(indices) == {index}
    assert DeviceConfig.from_options("cuda", local_rank=3).name == "cuda:1"


def test_int8_weight_limit_never_saturates_kernels():
    model, limit = onnx.load(INT8_PROBE), get_int8_weight_limit()

    def is_exact(weight):
        (tensor,) = (t for t in model.graph.initializer if t.name == "weight")
        tensor.raw_data = np.full(tensor.dims, weight, np.int8).tobytes()
        session = open_session(model.SerializeToString(), 1)
        (product,) = session.run(None, {"input": np.ones((16, 64), np.float32)})
        return np.allclose(product, 64 * weight)

    assert is_exact(limit) and is_exact(-limit) and (limit == 127) == is_exact(127)


def test_auto_requires_cuda_kernels_and_never_selects_mps(two_gpus, monkeypatch):
    for usable, expected in (({"cuda", "mps"}, "cuda:0"), ({"mps"}, "cpu")):
        monkeypatch.setattr(devices, "_can_run_on", usable.__contains__)
        assert DeviceConfig.from_options().name == expected
    assert DeviceConfig.from_options("mps").name == "mps"
    with pytest.raises(actline.UsageError, match="cannot run on cuda"):
        DeviceConfig.from_options("cuda")


class MemoryLimitedEncoder(torch.nn.Module):
    def __init__(self, max_batch_size):
        super().__init__()
        self.max_batch_size = max_batch_size

    def forward(self, pixels):
        time.sleep(0.05)  # so that the other threads queue
        if len(pixels) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return (pixels.float().mean((1, 2, 3, 4)),)


def test_out_of_memory_halves_batch_and_fails_for_single_clip():
    def run_clips(max_batch_size):
        graphs = {Graph.VIDEO: build_video_graph(MemoryLimitedEncoder(max_batch_size), 1, 2)}
        engine = TorchEngine(graphs, DeviceConfig.from_options("torch-cpu"))
        clips = [np.full((1, 2, 2, 3), level, np.uint8) for level in range(8)]
        with ThreadPoolExecutor(8) as pool:
            return [outputs[0] for outputs in pool.map(engine.run, [Graph.VIDEO] * 8, clips)]

    assert run_clips(2) == list(range(8))
    with pytest.raises(actline.ActlineError, match="GPU ran out of memory"):
        run_clips(0)


def test_splitter_buffers_are_contiguous():
    for name in COHERENCE_ENCODERS:  # NCCL refuses a tensor that is not contiguous.
        assert all(buffer.is_contiguous() for buffer in make_coherence_encoder(name).buffers())
