"""Choosing a probe's encoders and views on held-out groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actline.encoders.extractor import FeatureExtractor
from actline.encoders.registry import IMAGE_ENCODER, get_encoder
from actline.encoders.sampling import build_view_grid
from actline.models.feature_groups import Floats, compute_feature_groups
from actline.tasks.recognizer.config import RecognizerTrainConfig
from actline.tasks.recognizer.probe import Linear, Probe, ProbeData
from actline.training.context import TrainingContext
from actline.training.examples import ExampleFeatures, ExampleSet, read_features
from actline.training.splits import Rows, Split

_MULTI_VIEW_COUNT, _MAX_MULTI_VIEW_EXAMPLES = 3, 2000
_MIN_TOP1_GAIN = 0.01  # the gain in top-1 for which a slower model is kept


class ViewFeatures(NamedTuple):
    clips: Floats  # [N, views, D]
    frames: Floats  # [N, views, T, D]
    extra: Mapping[str, Floats]  # [N, views, E] for each extra encoder


class FittedProbe(NamedTuple):
    config: RecognizerTrainConfig
    features: ViewFeatures
    data: ProbeData
    probe: Probe
    top1: float

    def fit_head(self, rows: Rows) -> Linear:
        return self.probe.fit_head(self.data, rows)


def build_probe_extractor(
    context: TrainingContext, config: RecognizerTrainConfig
) -> FeatureExtractor | None:
    if not (encoder := config.probe_encoder):
        return None
    return FeatureExtractor.from_encoders([encoder, *config.extras], context.device)


@dataclass(frozen=True)
class ProbeSearch:
    """`fold_mask` splits the items, so that each fold is scored with the other's settings."""

    class_ids: Rows
    splits: Sequence[Split]
    fold_mask: NDArray[np.bool_]
    label_embeddings: Floats | None  # from the main encoder's text tower

    def build_data(self, config: RecognizerTrainConfig, features: ViewFeatures) -> ProbeData:
        """The head is linear, so the views' mean features give their mean logits."""
        views = zip(features.clips.swapaxes(0, 1), features.frames.swapaxes(0, 1), strict=True)
        per_view = [
            compute_feature_groups(np, clips, frames, config.motion_cues) for clips, frames in views
        ]
        groups = {name: np.mean([view[name] for view in per_view], 0) for name in per_view[0]}
        groups |= {name: features.extra[name].mean(1) for name in config.extra_encoders}
        return ProbeData(groups, self.class_ids, self.label_embeddings)

    def fit(self, config: RecognizerTrainConfig, features: ViewFeatures) -> FittedProbe:
        data = self.build_data(config, features)
        return FittedProbe(config, features, data, *Probe.select(data, self.splits, self.fold_mask))

    def select_encoders(self, config: RecognizerTrainConfig, features: ViewFeatures) -> FittedProbe:
        """The image encoder may be dropped. A requested one is kept, and is also tried alone."""
        candidates = [self.fit(config, features)]
        requested = tuple(name for name in config.extra_encoders if name != IMAGE_ENCODER.name)
        if requested != config.extra_encoders:
            candidates.append(self.fit(replace(config, extra_encoders=requested), features))
        for name, encoder in zip(config.extra_encoders, config.extras, strict=True):
            if name in requested:
                overrides = {"host": name, "extra_encoders": (), "frames": encoder.sampler.frames}
                clips = features.extra[name]
                candidates.append(
                    replace(self, label_embeddings=None).fit(
                        config.override(overrides | {"motion_cues": False}),
                        ViewFeatures(clips, clips[:, :, None], {}),
                    )
                )
        min_top1 = max(fitted.top1 for fitted in candidates) - _MIN_TOP1_GAIN
        return next(fitted for fitted in reversed(candidates) if fitted.top1 > min_top1)

    def select_views(
        self, context: TrainingContext, data: ExampleSet, fitted: FittedProbe
    ) -> FittedProbe:
        if fitted.top1 >= 1 - _MIN_TOP1_GAIN or len(self.class_ids) > _MAX_MULTI_VIEW_EXAMPLES:
            return fitted
        config = replace(fitted.config, temporal_views=_MULTI_VIEW_COUNT)
        clips, frames = (array.repeat(_MULTI_VIEW_COUNT, 1) for array in fitted.features[:2])
        extra = {
            name: fitted.features.extra[name].repeat(_MULTI_VIEW_COUNT, 1)
            for name in config.extra_encoders
        }
        extractor = build_probe_extractor(context, config)
        row_of = {example: row for row, example in enumerate(data.examples)}
        for column, view in enumerate(build_view_grid(_MULTI_VIEW_COUNT, 1)):
            if column != _MULTI_VIEW_COUNT // 2:  # An unreadable view keeps the centre's features.
                features = read_features(context, data, extractor, [view])
                rows = [row_of[example] for example in features.examples]
                single = build_single_view(config, features)
                clips[rows, column], frames[rows, column] = features.clips, features.frames
                for name, values in extra.items():
                    values[rows, column] = single.extra[name][:, 0]
        multi_view = self.fit(config, ViewFeatures(clips, frames, extra))
        return multi_view if multi_view.top1 >= fitted.top1 + _MIN_TOP1_GAIN else fitted


def build_single_view(config: RecognizerTrainConfig, features: ExampleFeatures) -> ViewFeatures:
    extra = {e: features.by_encoder[get_encoder(e).name][:, None] for e in config.extra_encoders}
    return ViewFeatures(features.clips[:, None], features.frames[:, None], extra)
