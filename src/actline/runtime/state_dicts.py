"""Loading weights into PyTorch modules, and extracting the trainable ones."""

import re
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from actline.errors import InputError, describe_error
from actline.runtime.model_directory import METADATA_NAME, WEIGHTS_NAME, ModelDirectory
from actline.runtime.pretrained import RESNET

_MIN_QUANTIZED_SIZE = 10_000  # elements


def load_network[Network: nn.Module](
    directory: ModelDirectory, build: Callable[[], Network]
) -> Network:
    """The network that `build` makes, with its trainable weights loaded from `directory`."""

    def load_weights(network: Network, assign: bool) -> Network:
        frozen = {name: p for name, p in network.named_parameters() if not p.requires_grad}
        network.load_state_dict(frozen | weights, assign=assign)
        return network.eval()

    try:
        stored = safetensors.torch.load_file(directory.path / WEIGHTS_NAME)
        weights = {
            name.removeprefix(directory.prefix): tensor
            for name, tensor in stored.items()
            if name.startswith(directory.prefix)
            and not name.startswith(f"{directory.prefix}known.")
        }
        with torch.device("meta"):  # Check shapes without allocating the sizes in model.json.
            load_weights(build(), assign=True)
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            directory.path, f"is damaged: its weights do not fit its {METADATA_NAME}"
        ) from error
    return load_weights(build(), assign=False)


def get_trainable_state(model: nn.Module) -> dict[str, Tensor]:
    """A copy on the CPU of everything but the frozen parameters."""
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    state = model.state_dict().items()
    return {
        name: t.detach().to("cpu", copy=True).contiguous()
        for name, t in state
        if name not in frozen
    }


def pack_int8(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Quantize large tensors to int8, with one scale per output channel."""
    packed = {}
    for name, tensor in state.items():
        if tensor.numel() > _MIN_QUANTIZED_SIZE:
            scales = tensor.abs().amax(tuple(range(1, tensor.dim())), keepdim=True) / 127
            packed[f"{name}.steps"], tensor = scales, (tensor / scales).round().to(torch.int8)
        packed[name] = tensor
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in packed.items()}


def unpack_int8(packed: dict[str, Tensor]) -> dict[str, Tensor]:
    names = (name for name in packed if not name.endswith(".steps"))
    return {name: packed[name] * packed.get(f"{name}.steps", 1) for name in names}


def load_resnet_weights() -> dict[str, Tensor]:
    stored, prefix = safetensors.torch.load_file(RESNET.fetch() / "model.safetensors"), "resnet."
    return {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a user's safetensors or PyTorch file without executing code from it."""
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # A damaged pickle can raise anything.
        cause = (
            describe_error(error)
            if isinstance(error, OSError)
            else "it holds more than tensors, or is damaged"
        )
        raise InputError(path, f"is not a file of weights: {cause}") from error


def load_i3d_weights(i3d: nn.Module, path: Path) -> None:
    stored = {re.sub(r"^(module\.|backbone\.)+", "", n): t for n, t in read_weights(path).items()}
    expected = {n: t for n, t in i3d.state_dict().items() if not re.search("attention|tracked", n)}
    for name, tensor in expected.items():
        if getattr(stored.get(name), "shape", None) != tensor.shape:
            raise InputError(
                path, f"is not Inception-v1 I3D for RGB: {name} is missing or misshapen"
            )
    i3d.load_state_dict({name: stored[name] for name in expected}, strict=False)
