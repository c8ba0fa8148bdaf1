"""Clips a second through each encoder on a device, with random weights and no downloads.

python -m benchmarks.devices cuda|mps|torch-cpu
"""

import sys
import time

import torch
from transformers import XCLIPConfig, XCLIPModel

from actline import UsageError
from actline.encoders.xclip import XCLIP, build_xclip_graphs
from actline.models.backbone import build_random_backbone
from actline.models.config import MapConfig, MqtsConfig
from actline.models.i3d import I3D
from actline.models.mapformer import WIDTHS, MapEncoder
from actline.models.mqtsformer import MqtsEncoder
from actline.runtime.devices import DeviceConfig
from actline.runtime.graphs import build_video_graph
from actline.runtime.spec import Graph, GraphSpec
from actline.runtime.torch_engine import TorchEngine


def build_random_encoders(small: bool = False) -> dict[str, GraphSpec]:
    torch.manual_seed(0)
    image_size, layer_count = (64, 1) if small else (224, 12)
    vision = {"image_size": image_size, "num_hidden_layers": layer_count}
    text = {"num_hidden_layers": 1}
    xclip = XCLIPModel(XCLIPConfig(vision_config=vision, text_config=text, prompt_layers=1))
    torch.nn.init.normal_(xclip.mit.position_embedding, std=0.02)
    encoders = {
        "X-CLIP B/32": (build_xclip_graphs(XCLIP, xclip)[Graph.VIDEO].module.encoder, 8),
        "MQTSformer B/16": (MqtsEncoder(build_random_backbone(**vision), MqtsConfig()), 8),
        "MAPFormer": (MapEncoder(MapConfig()), 1),
        "I3D": (I3D(WIDTHS), 8 if small else 16),
    }
    return {
        name: build_video_graph(encoder, frames, image_size)
        for name, (encoder, frames) in encoders.items()
    }


def main(device: str) -> None:
    try:
        DeviceConfig.from_options(device)
    except UsageError as error:
        print(f"Skipped: {error}")
        return
    for name, graph in build_random_encoders().items():
        clip = graph.example[0].numpy()
        for precision in ("float32", "bfloat16"):
            config = DeviceConfig.from_options(device, precision)
            engine, count = TorchEngine({Graph.VIDEO: graph}, config), 2 * config.batch_size
            for batch_size in sorted({1, config.batch_size}):
                for _ in range(2):  # The first round warms up.
                    start = time.perf_counter()
                    for _ in range(count // batch_size):
                        engine.run_batch([clip] * batch_size)
                rate = count / (time.perf_counter() - start)
                print(f"{name}, {precision}, batches of {batch_size}: {rate:.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
