"""Write the default recogniser: its texts, its cascades and the weights of its decision rule.

python -m recipes.default_model DATA SCENERY WORK

It fits on random lists of labels, for the training directories and `kinetics`. On one core,
encoding takes about ten minutes and fitting three.
WORK keeps the logits; `recipes/scenery.sh` fills SCENERY.
"""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import logsigmoid

from actline.encoders.extractor import Clip
from actline.encoders.registry import get_encoder
from actline.encoders.text import embed_labels, embed_texts, normalize_label
from actline.files import ASSETS
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import save_model
from actline.tasks.labels import load_default_labels
from actline.tasks.recognizer.decision_rule import (
    RuleWeights,
    Vocabulary,
    apply_rule,
    assign_synonyms,
)
from actline.tasks.recognizer.zero_shot import ZeroShotHead, build_vocabulary, open_default_model
from actline.video.inputs import find_media, open_video
from recipes.graphics import draw_title, simulate_pan

TEXTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
ENCODERS = {
    "video": {"name": "xclip", "framing": "subject", "groups": [[2, 5], [0, 7], [1, 3, 4, 6]]},
    "image": {"name": "siglip2", "framing": "key_frame"},
}
SCENE_PROMPTS = {"video": "{}", "image": "a photo of {}."}
STRIDES = {"kinetics": 1, "jhmdb/train": 1, "ucf101/train": 2, "kth/train": 3}
# Labels that may be true of any clip with a person, which therefore is no negative example.
GENERIC_LABELS = set("standing sitting walking talking looking smiling stand sit walk".split())
NEGATIVE_WEIGHT = 0.6  # of the clips that show none of a list's labels, against those that do


def build_step(weights: str, video: int = 0, image: int = 0, **stops: float) -> dict:
    counts = {role: count for role, count in (("video", video), ("image", image)) if count}
    return {"group_counts": counts, "weights": weights, **stops}


_CLEAR = {"stop_below": 0.01, "stop_above": 0.5, "min_confidence": 0.45}
CASCADES = {
    # The image encoder costs as much as the last four frames, and settles more everyday actions.
    "clip": [
        *(build_step("video", n, **_CLEAR) for n in (1, 2)),
        build_step("both", 2, 1, stop_below=0.01, stop_above=0.45),
        build_step("both", 3, 1),
    ],
    # `analyze` needs the image encoder for tags anyway, and most shots show no action.
    "shot": [
        build_step("image", 0, 1, stop_below=0.05, stop_above=0.8, min_presence=0.65),
        build_step("both", 1, 1, stop_below=0.05, stop_above=0.7, min_presence=0.7),
        build_step("both", 2, 1, stop_below=0.08, stop_above=0.6, min_presence=0.8),
        build_step("both", 3, 1),
    ],
    "video": [
        *(build_step("video alone", n, **_CLEAR | {"stop_above": 0.4}) for n in (1, 2)),
        build_step("video alone", 3),
    ],
    "image": [build_step("image alone", 0, 1)],
}


class LabelList(NamedTuple):
    labels: list[str]
    clip_rows: np.ndarray
    weights: np.ndarray  # [clips]
    targets: np.ndarray  # [clips, labels]


def embed_model_texts(device: DeviceConfig) -> tuple[dict, dict[str, np.ndarray]]:
    """The model's metadata without its weights, and the embeddings of its texts."""
    scenes, arrays = re.split(r",\s+", TEXTS["scenes"].strip()), {}
    for role, entry in ENCODERS.items():
        encoder = get_encoder(entry["name"])
        rows = list(embed_texts(encoder, device, list(map(SCENE_PROMPTS[role].format, scenes))))
        for label, paraphrases in TEXTS["paraphrases"].items():
            vectors = embed_labels(encoder, device, [label, *paraphrases.split(", ")])
            mean, width = vectors.mean(0), encoder.width
            mean[:width] *= np.linalg.norm(vectors[0, :width]) / np.linalg.norm(mean[:width])
            rows.append(mean)
        arrays[f"texts.{role}"] = np.array(rows, np.float16)
    weights = {step["weights"]: {} for steps in CASCADES.values() for step in steps}
    metadata = {"task": "recognizer", "method": "zero-shot", "encoders": ENCODERS}
    metadata |= {"cascades": CASCADES, "weights": weights, "scenes": scenes}
    return metadata | {"paraphrased": list(TEXTS["paraphrases"])}, arrays


def iter_clips(data: Path, scenery: Path) -> Iterator[tuple[str, str, object]]:
    """Each clip's data set, class and source."""
    for name, stride in STRIDES.items():
        yield from (
            (name, normalize_label(f.parent.name), f) for f in find_media(data / name)[::stride]
        )
    random, size = np.random.default_rng(0), (480, 270)
    for extent in (0, 0.2) * 12:
        yield (
            "empty",
            "card",
            np.stack(simulate_pan(draw_title(random).convert("RGB"), 8, size, random, extent)),
        )
    for path in find_media(scenery):
        image = Image.open(path).convert("RGB").reduce(3)
        yield "empty", "scenery", np.stack(simulate_pan(image, 8, size, random, 0.4))


def compute_logits(head: ZeroShotHead, data: Path, scenery: Path) -> dict[str, np.ndarray]:
    """For each clip, its logits from each number of the video encoder's groups and the image's."""

    def encode_steps(clips: list[Clip]) -> list[dict]:
        (clip,), row = clips, {}
        for role, count in (("video", 1), ("video", 2), ("video", 3), ("image", 1)):
            head.extractor.encode(clips, head.encoders[role].name, count)
            row[f"{role}{count}"] = head.compute_logits(role, clip.features)
        return [row]

    rows = []
    for name, label, source in iter_clips(data, scenery):
        request = head.extractor.build_request(video := open_video(source), (0, video.end))
        (row,) = head.extractor.map_clips(encode_steps, video, [request], True)
        rows.append(row | {"sources": name, "classes": label})
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def draw_label_lists(table: dict, labels: list[str], ucf_labels: list[str]) -> list[LabelList]:
    """Short and long random lists, and the whole lists of the data sets."""
    sources, classes, random = table["sources"], table["classes"], np.random.default_rng(0)
    synonyms = {c: [c, *filter(None, TEXTS["true_labels"].get(c, "").split(", "))] for c in classes}
    empty, lists = np.flatnonzero(sources == "empty"), []

    def match_labels(chosen: list[str], rows: np.ndarray, exact: bool = False) -> np.ndarray:
        by_class = {
            c: np.isin(chosen, true[: 1 if exact else None]) for c, true in synonyms.items()
        }
        return np.array([by_class[label] for label in classes[rows]])

    def add_list(chosen, positives, negatives, weight=1.0, exact=False) -> None:
        rows = np.concatenate([positives, negatives])
        parts = (positives, weight), (negatives, weight * NEGATIVE_WEIGHT)
        weights = np.concatenate([np.full(len(part), w / max(len(part), 1)) for part, w in parts])
        lists.append(LabelList(chosen, rows, weights, match_labels(chosen, rows, exact)))

    for index in range(98):
        source = list(STRIDES)[index % len(STRIDES) if index % 3 else 1]
        names, count = np.unique(classes[sources == source]), random.integers(1, 9)
        count = count if index < 90 else random.integers(9, 150)
        max_count = min(count, len(names))
        chosen = random.choice(
            names, max_count if random.random() < 0.6 else random.integers(max_count) + 1, False
        )
        if index % 7 == 0:  # as a user might name them
            chosen = [random.choice([s for s in synonyms[c] if s in labels]) for c in chosen]
        chosen = list(
            dict.fromkeys(map(str, [*chosen, *random.choice(labels, count - len(chosen))]))
        )
        has_label = match_labels(chosen, np.arange(len(classes))).any(1)
        others = (sources != "empty") & GENERIC_LABELS.isdisjoint(chosen)
        masks = (
            has_label & (sources == source),
            ~has_label & others,
            ~has_label & (sources == "empty"),
        )
        positives, foreign, blank = (random.permutation(np.flatnonzero(mask)) for mask in masks)
        add_list(chosen, positives[:30], np.concatenate([foreign[:24], blank[:6]]))
    built_in = list(map(normalize_label, load_default_labels()))
    for source, chosen, weight, exact in (
        ("kinetics", built_in, 30, True),  # A broader label must not displace the exact one.
        ("ucf101/train", ucf_labels, 8, True),
        ("jhmdb/train", sorted(set(classes[sources == "jhmdb/train"])), 8, True),
        ("jhmdb/train", built_in, 4, False),
        ("ucf101/train", built_in, 2, False),
    ):
        add_list(chosen, np.flatnonzero(sources == source), empty, weight, exact)
    return lists


def fit_weights(name: str, head: ZeroShotHead, table: dict, lists: list[LabelList]) -> dict:
    """Maximise the likelihood of the true labels, in the steps that use the weights `name`."""
    steps = [s["group_counts"] for c in CASCADES.values() for s in c if s["weights"] == name]
    is_alone, batches = name.endswith("alone"), []
    embeddings = {role: head.embeddings[role] for role in (steps[0] if is_alone else ENCODERS)}
    for index, (labels, rows, weights, targets) in enumerate(lists):
        label_rows, *arrays = build_vocabulary(head.texts, embeddings, labels)
        vocabulary = Vocabulary(
            torch.tensor(label_rows), *(torch.tensor(a).float() for a in arrays)
        )
        chosen = steps if len(labels) > 8 else [steps[index % len(steps)]]
        for counts in chosen:
            logits = {role: torch.tensor(table[f"{role}{n}"][rows]) for role, n in counts.items()}
            scaled = torch.tensor(weights / len(chosen))
            batches.append((vocabulary, logits, scaled, torch.tensor(targets)))
    start = torch.tensor(RuleWeights())
    scale, offsets = 0.3 + 0.2 * start.abs(), torch.zeros(len(start), requires_grad=True)
    optimizer = torch.optim.LBFGS([offsets], max_iter=30, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        values = RuleWeights(*(start + scale * offsets))
        values = values._replace(synonym_weight=values.synonym_weight.abs())
        loss = 1e-3 * offsets.square().sum()
        for vocabulary, logits, weights, targets in batches:
            synonyms = assign_synonyms(torch, values, vocabulary)
            scores, presence = apply_rule(torch, values, vocabulary, synonyms, logits)
            ranking = scores.log_softmax(1).masked_fill(~targets, -60).logsumexp(1)
            positive = logsigmoid(presence) + (0 if is_alone else ranking)
            likelihood = torch.where(targets.any(1), positive, logsigmoid(-presence))
            loss = loss - (weights * likelihood).sum() / len(lists)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    values = RuleWeights(*(round(value, 3) for value in (start + scale * offsets).tolist()))
    return values._replace(synonym_weight=abs(values.synonym_weight))._asdict()


def main(data: Path, scenery: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    device = DeviceConfig.from_options("cpu")
    metadata, arrays = embed_model_texts(device)
    save_model(ASSETS / "default", metadata, arrays)
    open_default_model.cache_clear()
    ucf = list(
        map(normalize_label, (data / "formats/ucf101/classInd.txt").read_text().split()[1::2])
    )
    jhmdb = sorted(path.name for path in (data / "jhmdb/train").iterdir())
    labels = [*load_default_labels(), *ucf, *jhmdb, *TEXTS["broad_labels"], *TEXTS["object_labels"]]
    head = ZeroShotHead("clip", labels := list(dict.fromkeys(map(normalize_label, labels))), device)
    if not (path := work / "logits.npz").exists():
        np.savez(path, **compute_logits(head, data, scenery))
    lists = draw_label_lists(table := dict(np.load(path)), labels, ucf)
    metadata["weights"] = {n: fit_weights(n, head, table, lists) for n in metadata["weights"]}
    save_model(ASSETS / "default", metadata, arrays)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
