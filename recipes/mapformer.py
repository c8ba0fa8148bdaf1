"""Distil the initial weights of `--method mapformer` into the package, resuming from WORK.

python -m recipes.mapformer DATA WORK [UPDATES]

The pooled output learns SigLIP2's embedding of the image. A few thousand images are too few to
train the early layers that way, so each stage also learns ResNet-18's feature maps of the same
crop. No class label is trained on.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import batch_norm, conv2d, cosine_similarity, max_pool2d

from actline.encoders.siglip2 import SIGLIP2
from actline.files import write_atomically
from actline.models.config import MapConfig
from actline.models.mapformer import WIDTHS, MapEncoder
from actline.parallel import get_core_count, map_concurrently
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_engine
from actline.runtime.pretrained import PretrainedWeights
from actline.runtime.spec import Graph
from actline.runtime.state_dicts import pack_int8
from actline.tasks.recognizer.network import DISTILLED_WEIGHTS_PATH
from actline.training.augment import sample_region
from actline.video.inputs import find_media, open_video
from actline.video.render import Region

RESNET18 = PretrainedWeights(
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "Apache-2.0",
    47,
    ("model.safetensors",),
)
BATCH_SIZE, VALIDATION_COUNT = 96, 240
_RESNET_WIDTHS = 64, 128, 256, 512
_MAP_WEIGHTS = 0.25, 0.5, 1.0, 1.0


def read_images(data: Path) -> tuple[list[Image.Image], list[str]]:
    """Stanford 40's training stills, shuffled, and their classes; then frames of training clips."""
    stills = [
        f for split in ("train", "train_rest") for f in find_media(data / "stanford40" / split)
    ]
    stills = [stills[n] for n in np.random.default_rng(0).permutation(len(stills))]
    images = [Image.open(file).convert("RGB") for file in stills]
    for file in (f for name in ("jhmdb", "ucf101") for f in find_media(data / name / "train")):
        video = open_video(file)
        frames = video.get_frames_at([video.frame_count // 5, video.frame_count * 4 // 5])
        images += [frame.to_image() for frame in frames]
    return images, [file.parent.name for file in stills]


def compute_teacher_embeddings(images: list[Image.Image], path: Path) -> Tensor:
    if not path.exists():
        engine = load_engine(SIGLIP2.model, DeviceConfig.from_options("cpu"), 1)
        squares = (np.array(p.resize((224, 224), Image.Resampling.BICUBIC))[None] for p in images)
        embeddings = map_concurrently(
            lambda p: engine.run(Graph.VIDEO, p)[0], squares, get_core_count()
        )
        np.save(path, list(embeddings))
    embeddings = torch.from_numpy(np.load(path))
    return embeddings - embeddings.mean(0)


def compute_resnet_maps(weights: dict[str, Tensor], maps: Tensor) -> list[Tensor]:
    def apply_layer(maps: Tensor, conv: str, norm: str, stride: int) -> Tensor:
        kernel = weights[f"{conv}.weight"]
        names = "running_mean", "running_var", "weight", "bias"
        maps = conv2d(maps, kernel, None, stride, kernel.shape[2] // 2)
        return batch_norm(maps, *(weights[f"{norm}.{name}"] for name in names))

    maps, stages = max_pool2d(apply_layer(maps, "conv1", "bn1", 2).relu(), 3, 2, 1), []
    for name in (f"layer{stage}.{block}." for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}downsample.0.weight" in weights else 1
        branch = apply_layer(maps, f"{name}conv1", f"{name}bn1", stride).relu()
        if stride == 2:
            maps = apply_layer(maps, f"{name}downsample.0", f"{name}downsample.1", 2)
        maps = (maps + apply_layer(branch, f"{name}conv2", f"{name}bn2", 1)).relu()
        stages.append(maps)
    return stages[1::2]


class Student(nn.Module):
    """MAPFormer with the layers that only distillation needs."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = MapEncoder(MapConfig(layer_scale=0.3))
        self.to_maps = nn.ModuleList(
            nn.Conv2d(in_dim, out_dim, 1)
            for in_dim, out_dim in zip(WIDTHS, _RESNET_WIDTHS, strict=True)
        )
        self.to_embedding = nn.Linear(WIDTHS[-1], SIGLIP2.width)
        self.resnet = {
            name: t.to(torch.bfloat16, memory_format=torch.channels_last) if t.dim() == 4 else t
            for name, t in load_file(RESNET18.fetch() / RESNET18.files[0]).items()
        }

    def forward(self, pixels: Tensor, embeddings: Tensor) -> Tensor:
        """Each stage's loss, and then the embedding's."""
        maps, losses = self.encoder.standardize(pixels), []
        with torch.no_grad():
            targets = [t.float() for t in compute_resnet_maps(self.resnet, maps)]
        for stage, project, target in zip(self.encoder.stages, self.to_maps, targets, strict=True):
            maps = stage(maps)
            maps = self.encoder.norm(maps) if stage is self.encoder.stages[-1] else maps
            target = (target - target.mean((0, 2, 3), keepdim=True)).permute(0, 2, 3, 1)
            output = project(maps).permute(0, 2, 3, 1).float()
            norms = vector_norm(output, dim=3) * vector_norm(target, dim=3)
            losses.append(1 - ((output * target).sum(3) / norms).mean())
        embedded = self.to_embedding(maps.mean((2, 3))).float()
        return torch.stack([*losses, 1 - cosine_similarity(embedded, embeddings).mean()])


def sample_crop(image: Image.Image, image_size: int, rng: np.random.Generator) -> np.ndarray:
    x, y, width, height = sample_region(Region(0, 0, *image.size), 0.25, rng)
    crop = image.resize(
        (image_size, image_size), Image.Resampling.BILINEAR, (x, y, x + width, y + height)
    )
    for enhancer in (ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness):
        crop = enhancer(crop).enhance(rng.uniform(0.7, 1.3))
    return np.array(crop)[:, :: rng.choice([-1, 1])]


@torch.no_grad()
def measure_validation_top1(
    student: Student, images: list[Image.Image], classes: list[str], embeddings: Tensor
) -> float:
    """Classify the validation stills by the nearest class mean of the teacher's embeddings."""
    targets = torch.from_numpy(np.unique(classes, return_inverse=True)[1])
    means = torch.zeros(40, SIGLIP2.width).index_add(
        0, targets[VALIDATION_COUNT:], embeddings[VALIDATION_COUNT : len(targets)]
    )
    pixels = torch.from_numpy(np.array([p.resize((128, 128)) for p in images[:VALIDATION_COUNT]]))
    with torch.autocast("cpu", torch.bfloat16):
        output = torch.cat([student.encoder(batch[:, None])[0] for batch in pixels.split(16)])
    similarities = student.to_embedding(output.float()) @ nn.functional.normalize(means).T
    return float((similarities.argmax(1) == targets[:VALIDATION_COUNT]).float().mean())


def distil_encoder(data: Path, work_dir: Path, update_count: int) -> MapEncoder:
    images, classes = read_images(data)
    embeddings = compute_teacher_embeddings(images, work_dir / "teacher.npy")
    torch.manual_seed(0)
    student = Student().to(memory_format=torch.channels_last)
    # Muon needs far fewer updates than Adam, and takes only matrices.
    kernels = [p for p in student.encoder.parameters() if p.shape[2:] == (1, 1)]
    matrices = [kernel.detach().flatten(1) for kernel in kernels]
    other_parameters = [
        p for p in student.parameters() if not any(p is kernel for kernel in kernels)
    ]
    optimizers = (
        torch.optim.Muon(matrices, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    )
    last_update, components, checkpoint = 0, (student, *optimizers), work_dir / "checkpoint.pt"
    if checkpoint.exists():
        last_update, *states = torch.load(checkpoint)
        for component, state in zip(components, states, strict=True):
            component.load_state_dict(state)
    start = time.monotonic()
    for update in range(last_update + 1, update_count + 1):
        rng = np.random.default_rng(update)
        rows = rng.integers(VALIDATION_COUNT, len(images), size=BATCH_SIZE)
        image_size = 96 if update < 0.8 * update_count else 128
        pixels = torch.from_numpy(
            np.stack([sample_crop(images[row], image_size, rng) for row in rows])
        )
        for half in (slice(0, BATCH_SIZE // 2), slice(BATCH_SIZE // 2, BATCH_SIZE)):
            with torch.autocast("cpu", torch.bfloat16):
                losses = student(pixels[half], embeddings[rows[half]])
            (losses @ torch.tensor([*_MAP_WEIGHTS, 1.0])).backward()
        nn.utils.clip_grad_norm_(student.parameters(), 2)
        for matrix, kernel in zip(matrices, kernels, strict=True):
            matrix.grad = kernel.grad.flatten(1)
        # Constant until the last third, so that a run can be lengthened until then.
        rate_factor = min(update / 40, 1, 3 * (update_count + 1 - update) / update_count)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 3e-3 * rate_factor
            optimizer.step()
        student.zero_grad()
        if update % 20 == 0:
            print(
                update,
                f"{time.monotonic() - start:.0f} s",
                losses.detach().numpy().round(3),
                flush=True,
            )
        if update % 200 == 0 or update == update_count:
            print(
                "held-out top-1",
                measure_validation_top1(student, images, classes, embeddings),
                flush=True,
            )
            with write_atomically(checkpoint) as temp_path:
                torch.save(
                    (update, *(component.state_dict() for component in components)), temp_path
                )
    return student.encoder


if __name__ == "__main__":
    (work_dir := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    encoder = distil_encoder(
        Path(sys.argv[1]), work_dir, int(sys.argv[3]) if sys.argv[3:] else 1400
    )
    save_file(pack_int8(encoder.state_dict()), DISTILLED_WEIGHTS_PATH)
