"""The result of training, which is saved as a model directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actline.runtime.pretrained import PretrainedWeights


@dataclass(frozen=True)
class TrainResult:
    metadata: dict[str, Any]
    arrays: Mapping[str, Any]
    duplicates: tuple[str, ...] | None = None


def build_provenance(
    *data: Path,
    pretrained: PretrainedWeights | None,
    extras: Sequence[PretrainedWeights] = (),
    start: str = "",
) -> dict[str, object]:
    """Return the origin and licence entries. `start` is the origin of the initial weights."""
    origin = f"trained on {', '.join(path.resolve().name for path in data)}"
    licence = "its trainer's to choose"
    if start:
        origin += f", from weights {start}"
    if encoders := [pretrained, *extras] if pretrained else []:
        origin += f", on top of {' and '.join(weights.repository for weights in encoders)}"
        licence += "".join(f"; {weights.repository} is {weights.licence}" for weights in encoders)
    entries: dict[str, object] = {"encoder": pretrained and pretrained.reference}
    if extras:
        entries["extra_encoders"] = [weights.reference for weights in extras]
    return entries | {"origin": origin, "licence": licence}
