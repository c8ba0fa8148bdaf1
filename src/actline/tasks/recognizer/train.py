"""Training a recogniser: a linear probe first, then a network if the method requires one."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from actline.encoders.registry import IMAGE_ENCODER, MOTION_ENCODER
from actline.encoders.sampling import build_view_grid
from actline.encoders.text import compute_label_directions
from actline.errors import InputError, UsageError
from actline.files import PathLike
from actline.models.feature_groups import Floats, log_softmax
from actline.tasks.recognizer.config import (
    RecognizerConfig,
    RecognizerTrainConfig,
    choose_recognizer_config,
)
from actline.tasks.recognizer.known_range import KnownRange
from actline.tasks.recognizer.probe import Linear
from actline.tasks.recognizer.probe_search import (
    FittedProbe,
    ProbeSearch,
    ViewFeatures,
    build_probe_extractor,
    build_single_view,
)
from actline.training.class_labels import read_classes
from actline.training.context import TrainingContext
from actline.training.examples import ExampleFeatures, ExampleSet, list_labels, read_features
from actline.training.grouping import find_duplicates, find_groups, report_duplicates
from actline.training.splits import Rows, Split, assign_group_folds, mask_half_of_groups
from actline.training.train_result import TrainResult, build_provenance

log = logging.getLogger("actline")

_MAX_SEARCH_EXAMPLES = 4000  # examples on which the probe's settings are chosen
_PROBE_FITS = 20
_MIN_NETWORK_EXAMPLES = 400  # clips; with fewer, MQTSformer measured no gain
_DISTILLED_ORIGIN = f"distilled by the actline project from {IMAGE_ENCODER.title} and ResNet-18"
_SUGGESTION_TOP1 = 0.7  # below which the log suggests the motion encoder


def train_recognizer(
    context: TrainingContext,
    path: PathLike,
    *,
    method: str = "auto",
    validation: PathLike | None = None,
    videos: PathLike | None = None,
    init: PathLike | None = None,
    **options: object,
) -> TrainResult:
    """The recogniser's part of `actline.train`, which describes the parameters."""
    data = read_classes(path, videos, context.prepare_examples)
    examples = data.subset(None, "train", "val")
    if validation:
        directory = None if Path(validation).is_dir() else videos
        held_out = read_classes(validation, directory, context.prepare_examples)
        examples = data.subset(None, "train")
        examples += [replace(e, subset="val") for e in held_out.subset("val") or held_out.examples]
    if not examples:
        raise InputError(data.path, "holds only test data")
    return RecognizerTrainer(context, replace(data, examples=examples), method, init, options).run()


def read_grouped(
    context: TrainingContext, data: ExampleSet, config: RecognizerTrainConfig
) -> tuple[ExampleFeatures, list[str], list[list[int]]]:
    """The usable examples with the probe's features if it has any, their groups, and the copies."""
    features = read_features(context, data, build_probe_extractor(context, config))
    copies = find_duplicates(features.frames)
    return features, find_groups(features.examples, features.frames, copies), copies


class RecognizerTrainer:
    def __init__(
        self,
        context: TrainingContext,
        data: ExampleSet,
        method: str,
        init: PathLike | None,
        options: Mapping[str, object],
    ) -> None:
        self._config = config = choose_recognizer_config(
            method, data.are_stills, options, context.device
        )
        if init and config.network != "mapformer":
            raise UsageError("init takes PoolFormer's weights, for the method mapformer")
        self._context, self._method, self._init = context, method, Path(init) if init else None
        self._options = options
        kind = "stills" if data.are_stills else "clips"
        log.info(f"Found {len(data.examples)} {kind} in {len(list_labels(data.examples))} classes.")
        self._features, self._groups, copies = read_grouped(context, data, config)
        self._data = data = replace(data, examples=self._features.examples)
        self._duplicates = report_duplicates(data.examples, copies)
        self._labels = list_labels(data.examples)
        label_indices = {label: row for row, label in enumerate(self._labels)}
        self._class_ids = np.array([label_indices[example.label] for example in data.examples])
        self._is_validation = np.array([example.subset == "val" for example in data.examples])
        self._rows = np.flatnonzero(~self._is_validation)  # the saved model's training rows
        if len(self._labels) < 2:
            raise InputError(data.path, "has only one class; for that use `actline teach`")
        if missing := set(range(len(label_indices))) - set(self._class_ids[self._rows].tolist()):
            raise InputError(
                data.path, f"has {self._labels[min(missing)]!r} only among the validation data"
            )
        self._search = self._build_search()
        self._validation: dict[str, Any] = {}

    def run(self) -> TrainResult:
        """With the default method, the probe is kept unless a network is trained and beats it."""
        fitted = self._fit_probe() if self._config.probe_encoder else None
        config = fitted.config if fitted else self._config
        probe_suffices = fitted and (
            fitted.top1 >= config.good_enough or len(self._rows) < _MIN_NETWORK_EXAMPLES
        )
        needs_network = config.network != "probe" and not (
            self._method == "auto" and probe_suffices
        )
        if needs_network and (result := self._fit_network(config, fitted)):
            return result
        assert fitted
        arrays = _serialize_head(fitted.fit_head(self._rows))
        return self._build_result(replace(config, network="probe"), arrays, fitted.features.clips)

    def _build_search(self) -> ProbeSearch:
        # With few groups a single split has high variance, so it is repeated.
        rng = np.random.default_rng(self._config.seed)
        rows = np.sort(rng.permutation(self._rows)[:_MAX_SEARCH_EXAMPLES])
        splits = self._build_splits(rows, 5, self._config.seed)
        repeats = (
            0 if self._is_validation.any() or len(rows) > 500 else _PROBE_FITS // len(splits) - 1
        )
        for _ in range(repeats):
            splits += self._build_splits(rows, 5, int(rng.integers(2**32)))
        encoder, device = self._config.probe_encoder, self._context.device
        label_embeddings = (
            compute_label_directions(encoder, device, self._labels)
            if encoder and encoder.text
            else None
        )
        return ProbeSearch(
            self._class_ids, splits, mask_half_of_groups(self._groups), label_embeddings
        )

    def _fit_probe(self) -> FittedProbe:
        config, search = self._config, self._search
        select = search.fit if "extra_encoders" in self._options else search.select_encoders
        best = select(config, build_single_view(config, self._features))
        encoders = [e for e in (config.probe_encoder, *config.extras) if e]
        is_slow = any(encoder.weights == MOTION_ENCODER.weights for encoder in encoders)
        reads_clips = encoders[0].sampler.frames > 1
        # Extra views would slow every epoch of a network.
        may_keep_probe = self._method in ("auto", "probe")
        if reads_clips and may_keep_probe and not is_slow and "temporal_views" not in self._options:
            best = search.select_views(self._context, self._data, best)
        count = len(np.unique(np.concatenate([held_out for _, held_out in search.splits])))
        self._validation["probe"] = {
            "top1": round(best.top1, 4),
            "count": count,
            "views": best.features.clips.shape[1],
            "cues": best.probe.contributions,
        }
        log.info(f"The linear probe validates at {best.top1:.1%} on {count} held-out items.")
        if reads_clips and not is_slow and best.top1 < _SUGGESTION_TOP1:
            log.info(
                f"If the classes differ mainly in motion, --encoder {MOTION_ENCODER.name} "
                f"may do better. It downloads {MOTION_ENCODER.weights.megabytes} MB."
            )
        return best

    def _fit_network(
        self, config: RecognizerTrainConfig, fitted: FittedProbe | None
    ) -> TrainResult | None:
        from actline.tasks.recognizer.data import DecodedClips
        from actline.tasks.recognizer.finetune import RecognizerStage
        from actline.training.augment import may_name_directions
        from actline.training.loop import fit

        if config.flip is None:
            config = replace(config, flip=not may_name_directions(self._labels))
        split = self._build_splits(self._rows, round(1 / config.validation_share), config.seed)[0]
        (training, held_out), all_rows = split, np.arange(len(self._class_ids))
        log.info(f"Training on {len(training)} items, validating on {len(held_out)}.")
        metrics: dict[str, float | None] = {"top1": None, "count": len(held_out)}
        main_config = replace(config, extra_encoders=())  # They are added after training.
        main_probe = fitted and self._search.fit(main_config, fitted.features)
        teacher, probe_top1 = None, None
        if main_probe:
            weight, bias = main_probe.fit_head(training)
            logits = np.hstack(list(main_probe.data.features.values())) @ weight.T + bias
            is_correct = logits[held_out].argmax(1) == self._class_ids[held_out]
            probe_top1 = metrics["probe_top1"] = round(float(is_correct.mean()), 4)
            # Temperature 2 preserves the runner-up classes.
            teacher = np.exp(log_softmax(logits / 2)).astype(np.float32) if config.distill else None
        views = build_view_grid(fitted.features.clips.shape[1] if fitted else 1, 1)
        clips = DecodedClips(self._data.examples, config.sampler, main_config, views)
        stage = RecognizerStage(clips, self._class_ids, split, teacher, self._init, self._context)
        if config.starts_distilled and not self._init:
            features = ViewFeatures(*stage.extract_features(all_rows), {})
            search = replace(self._search, label_embeddings=None)
            stage.set_head(search.fit(main_config, features).fit_head(training))
        elif main_probe and config.probe_start:
            stage.set_head(main_probe.fit_head(training))
        curves = fit(stage, config, self._context)
        if config.epochs and not curves.selected_epoch:
            log.warning(f"Every epoch validated worse than the start, which {stage.name} keeps.")
        top1 = curves.compute_unbiased_score(
            mask_half_of_groups([self._groups[row] for row in held_out])
        )
        metrics["top1"] = top1 = top1 and round(top1, 4)
        self._validation[config.network] = metrics
        if top1 is None:  # One group gives no reportable metric, but its halves can select.
            top1 = round(curves.compute_unbiased_score(np.arange(len(held_out)) % 2 == 0) or 0, 4)
        if self._method == "auto" and probe_top1 is not None and top1 <= probe_top1:
            log.info(f"Keeping the probe, which {stage.name} does not beat on the same items.")
            return None
        features = ViewFeatures(
            *stage.extract_features(all_rows), fitted.features.extra if fitted else {}
        )
        arrays = stage.get_weights()
        if fitted and config.probe_start:  # Refit the head, with the held-out groups.
            arrays |= _serialize_head(
                fitted.probe.fit_head(self._search.build_data(config, features), self._rows)
            )
        return self._build_result(config, arrays, features.clips, held_out)

    def _build_splits(self, rows: Rows, max_count: int, seed: int) -> list[Split]:
        """At most `max_count` folds. A group that is a class's only one is never held out."""
        if self._is_validation.any():
            return [(rows, np.flatnonzero(self._is_validation))]
        class_ids, groups = self._class_ids[rows], np.array(self._groups)[rows]
        counts = np.bincount([class_id for class_id, _ in set(zip(class_ids, groups, strict=True))])
        mask = ~np.isin(groups, groups[counts[class_ids] < 2])
        if len(set(groups[mask])) < 2:
            cause = "has no class with two different examples or groups to validate on"
            raise InputError(
                self._data.path, f"{cause}; `actline teach` works from one example of each"
            )
        count = min(max(2, max_count), int(np.median(counts[counts > 1])), len(set(groups[mask])))
        folds = np.full(len(rows), -1)
        folds[mask] = assign_group_folds(groups[mask].tolist(), count, seed, class_ids[mask])
        return [(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds[mask])]

    def _build_result(
        self,
        config: RecognizerTrainConfig,
        arrays: dict[str, Any],
        clips: Floats,
        held_out: Rows | None = None,
    ) -> TrainResult:
        """`held_out` are the rows that did not train the encoder, if any did."""
        distilled = config.starts_distilled and not self._init
        metadata = {
            "method": config.network if self._method == "auto" else self._method,
            "labels": self._labels,
            **config.build_metadata_entries(RecognizerConfig),
            "longest_example": round(max(self._features.seconds), 3),
            "validation": self._validation,
            **build_provenance(
                self._data.path,
                pretrained=config.encoder.weights if config.encoder else None,
                extras=[extra.weights for extra in config.extras],
                start=_DISTILLED_ORIGIN * distilled,
            ),
        }
        known = KnownRange.fit(
            clips[:, clips.shape[1] // 2], self._class_ids, self._groups, held_out
        )
        return TrainResult(metadata, {**arrays, **known.to_arrays()}, tuple(self._duplicates))


def _serialize_head(head: Linear) -> dict[str, Any]:
    return {"head.weight": head[0], "head.bias": head[1]}
