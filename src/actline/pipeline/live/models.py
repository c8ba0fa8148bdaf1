"""The models that all the sources of one `watch` share."""

import threading
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from actline.files import PathLike
from actline.pipeline.live.actions import ActionStage
from actline.pipeline.live.repetitions import RepetitionStage, RepetitionTotals
from actline.pipeline.live.stage import StageFactory, UnlabelledStage
from actline.pipeline.live.steps import StepStage
from actline.pipeline.people_options import reads_crops
from actline.results import SplitLevel
from actline.tasks.recognizer.predict import Recognizer
from actline.tasks.repetitions.predict import RepetitionCounter
from actline.tasks.splitter.predict import Splitter
from actline.tasks.steps.predict import StepModel
from actline.video.inputs import open_video
from actline.video.render import Renderer
from actline.video.stream import FrameStream, ReadOptions

if TYPE_CHECKING:
    from actline.tasks.people.classify import PersonClassifier
    from actline.tasks.tracker.predict import PersonTracker

_MAX_PERSON_PIXELS = 1280 * 720  # of the buffered region from which people are cropped
# Between the scene's windows: when people are classified too, and otherwise.
_SCENE_HOP_SECONDS, _MIN_HOP_SECONDS = 1.9, 0.4


@dataclass(frozen=True)
class LiveModels:
    """`segmenter` divides each shot. With None, shots are divided where the action changes."""

    recognizer: Recognizer
    splitter: Splitter
    segmenter: StepModel | RepetitionCounter | None
    top: int
    tracker: PersonTracker | None = None
    classifier: PersonClassifier | None = None  # set with `tracker`
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def level(self) -> SplitLevel:
        if isinstance(self.segmenter, RepetitionCounter):
            return "repetition"
        return "event" if self.segmenter else "shot"

    def add_people(self, detector: PathLike | None, max_people: int | None) -> Self:
        """Return a copy that also has a tracker and a classifier of people."""
        from actline.tasks.people.classify import DEFAULT_MAX_PEOPLE, PersonClassifier
        from actline.tasks.tracker.predict import PersonTracker

        limit = DEFAULT_MAX_PEOPLE if max_people is None else max_people
        tracker = PersonTracker(detector, self.recognizer.device)
        return replace(self, tracker=tracker, classifier=PersonClassifier(self.recognizer, limit))

    def warm_up(self, template: FrameStream) -> None:
        """Load the networks, so that the first results are not delayed."""
        with self._lock:
            self.splitter.engine.compile()
            if self.tracker:
                size = self.tracker.detector.get_input_size(*template.region[2:])
                self.tracker.detector.detect_people(np.zeros((*size[::-1], 3), np.uint8))
            if not isinstance(self.segmenter, StepModel):
                head = self.recognizer.heads["clip" if self.segmenter else "shot"]
                for engine in head.extractor.engines.values():
                    engine.preload()
                video = open_video(np.zeros((8, 32, 32, 3), np.uint8), ReadOptions(fps=8))
                for _, key_frame in self.recognizer.describe_spans(head, video, [(0, 1)], False):
                    self.recognizer.get_tags(key_frame)

    def create_renderer(self, video: FrameStream) -> Renderer:
        """Return the renderer at whose size the frames of `video` are buffered."""
        if self.tracker:
            width, height = video.region[2:]
            scale = min(1.0, (_MAX_PERSON_PIXELS / (width * height)) ** 0.5)
            return video.create_renderer(round(scale * width), round(scale * height))
        extractor = self.recognizer.heads["shot"].extractor
        region = extractor.build_request(video, (0, 0)).region
        assert not isinstance(region, list)
        return video.create_renderer(*extractor.get_image_size(region), region)

    def create_scene_stage_factory(self) -> StageFactory:
        is_unlabelled = reads_crops(self.recognizer.source)
        return UnlabelledStage if is_unlabelled else self.create_stage_factory()

    def create_stage_factory(self) -> StageFactory:
        """Return a factory for the successive shots of one source, or for one person."""
        segmenter, recognizer, top = self.segmenter, self.recognizer, self.top
        if isinstance(segmenter, RepetitionCounter):
            totals = RepetitionTotals()
            return lambda builder: RepetitionStage(builder, segmenter, totals, recognizer, top)
        if segmenter:
            return lambda builder: StepStage(builder, segmenter, recognizer, top)
        min_hop = _SCENE_HOP_SECONDS if self.tracker else _MIN_HOP_SECONDS
        return partial(ActionStage, recognizer=recognizer, top=top, min_hop=min_hop)
