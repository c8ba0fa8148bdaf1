"""The whole job: segments, and the action in each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from actline.errors import UsageError
from actline.execution.job import JobFunction, RunOptions
from actline.files import PathLike
from actline.pipeline.action_segmentation import can_skip_windows, segment_windows
from actline.pipeline.people_options import People, open_person_finder, reads_crops
from actline.pipeline.repetitions import build_repetition_timeline
from actline.pipeline.segmenter import load_segmenter
from actline.pipeline.segments import TimelineJob, build_segments, build_timeline
from actline.pipeline.steps import add_thumbnails, detect_step_segments, restrict_labels
from actline.pipeline.windows import map_windows
from actline.results import Segment, SplitLevel, Timeline
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.labels import Labels
from actline.tasks.recognizer.predict import MAX_CLIP_SECONDS, Model, check_top, open_model
from actline.tasks.scorer.predict import Scorer
from actline.tasks.splitter.detector import Detector, SplitterModel, load_splitter
from actline.tasks.steps.predict import StepModel
from actline.video.source import VideoSource
from actline.video.stream import FrameStream

if TYPE_CHECKING:
    from actline.pipeline.people import TrackResult
    from actline.tasks.tracker.tracks import Track

_ANSWER_FIELDS = "actions", "known", "label_probability"


class AnalyzeJob(TimelineJob):
    """Split a video, name the action in each segment, and tag what it shows.

    Args:
        level: "shot", "event", "scene" or "repetition"; by default the splitter's.
        splitter: A model directory or the result of `load_splitter`; by default the built-in one.
        labels: The actions to choose among: a list, a comma-separated text, or a file.
        model: A model directory, a built-in name, or a model from `load_model`.
        scorer: A scorer's directory. Shots are then kept whole, and each is graded as one attempt.
        difficulty: For a scorer whose training data had a difficulty column.
        threshold: The probability from which a label is shown; 0 always shows the best.
        top: How many actions to list.
        views: How many samplings and crops to average, such as "4x3".
        people: Whether to track people and give each their own segments. The `people` of an
            earlier timeline of the video are used as they are, without detection.
        detector: With `people`, a detection checkpoint's Hugging Face id or directory.
        max_people: How many people to classify at a time, largest first; by default 8.
        export: Formats to write: csv, vtt, otio, edl, fcpxml, xml, eaf, html, mp4 or parquet.
        clips: Whether to write each segment as a video file.
        out: The output directory, which gets a subdirectory for each input.
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.

    Returns:
        A `Timeline`.
    """

    def __init__(
        self,
        *,
        level: SplitLevel | None = None,
        splitter: SplitterModel | None = None,
        labels: Labels | None = None,
        model: Model | None = None,
        scorer: PathLike | None = None,
        difficulty: float | None = None,
        threshold: float | None = None,
        top: int = 5,
        views: str | None = None,
        people: People = False,
        detector: PathLike | None = None,
        max_people: int | None = None,
        export: str | Iterable[str] = (),
        clips: bool = False,
        out: PathLike | None = None,
        precision: str | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        super().__init__(options)
        check_top(top)
        self._top, self._difficulty = top, difficulty
        self._recognizer = open_model(model, labels, views, self.device, precision, threshold)
        self._segmenter, segmenter_key = load_segmenter(
            self._recognizer, level, splitter, views, self.device
        )
        self._scorer = None
        if scorer:
            device = DeviceConfig.from_options(self.device, precision)
            self._scorer = Scorer(ModelDirectory.open(scorer), device)
            self._scorer.check_difficulty(difficulty)
        elif difficulty is not None:
            raise UsageError("`difficulty` is for a scorer, and `scorer` is None")
        models = self._recognizer.source, self._scorer and self._scorer.directory
        self._finder = open_person_finder(
            people, detector, self._recognizer.device, self.cache, *models
        )
        is_streaming = isinstance(self._segmenter, Detector) and self._segmenter.is_streaming
        self.reads_streams = is_streaming and not (scorer or self._finder)
        self._finds_cuts = is_streaming and splitter is None
        scorer_key = self._scorer and self._scorer.directory.revision
        key: tuple[object, ...] = segmenter_key, self._recognizer.key, top, scorer_key, difficulty
        if self._finder:
            from actline.tasks.people.classify import DEFAULT_MAX_PEOPLE, PersonClassifier

            limit = DEFAULT_MAX_PEOPLE if max_people is None else max_people
            self._classifier = PersonClassifier(self._recognizer, limit, self.cache)
            key += self._finder.key, limit
        elif max_people is not None:
            raise UsageError("`max_people` requires `people`")
        self.write_results(out, export, clips, key, always=("csv", "vtt", "html"))

    def process(self, video: FrameStream) -> Timeline:
        if not self._finder:
            return self._analyze_scene(video)
        assert isinstance(video, VideoSource)
        if reads_crops(self._recognizer.source):
            timeline = self._split_scene(video)
        else:
            timeline = self._analyze_scene(video)
        cuts = [segment.start for segment in timeline.segments if segment.transition]
        tracks = self._finder.find_tracks(video, cuts if self._finds_cuts else None)
        results = self.analyze_tracks(video, tracks)
        if any(result.is_limited for result in results.values()):
            timeline = replace(timeline, max_people=self._classifier.max_people)
        return self._finder.add_people(video, timeline, results)

    def _split_scene(self, video: VideoSource) -> Timeline:
        """Shots without labels, for a model that knows only people's crops."""
        is_detector = isinstance(self._segmenter, Detector)
        detector = self._segmenter if is_detector else load_splitter(device=self.device)
        assert isinstance(detector, Detector)
        segments = add_thumbnails(video, build_segments(video, detector.detect(video, self.cache)))
        unlabelled = (replace(segment, actions=(), known=False) for segment in segments)
        name = self._recognizer.get_model_name(video)
        if self._segmenter:
            return build_timeline(video, detector.splitter.level, unlabelled, name)
        return replace(build_timeline(video, "repetition", unlabelled, name), count=0, sets=())

    def analyze_tracks(
        self, video: VideoSource, tracks: Sequence[Track]
    ) -> dict[Track, TrackResult]:
        """Do for each person's crop what `_analyze_scene` does for the picture."""
        from actline.pipeline.people import TrackResult
        from actline.pipeline.person_actions import classify_tracks
        from actline.pipeline.person_repetitions import count_repetitions
        from actline.tasks.people.crops import open_context_crop, open_motion_crop

        segmenter, results = self._segmenter, {}
        if isinstance(segmenter, Detector):
            results = classify_tracks(video, tracks, self._classifier, self._top, not self._scorer)
        elif segmenter:
            for track in tracks:
                steps = self._find_steps(open_motion_crop(video, track), segmenter)
                results[track] = TrackResult(steps)
        else:
            for track in tracks:
                context = open_context_crop(video, track, tracks)
                crop = open_motion_crop(video, track)
                counted = count_repetitions(crop, self._recognizer.device, self.cache)
                counted = self._recognize_sets(context, counted)
                results[track] = TrackResult(counted.segments, counted.sets)
        for track, result in results.items() if self._scorer else ():
            context = open_context_crop(video, track, tracks)
            results[track] = result._replace(segments=[*self._add_scores(context, result.segments)])
        return results

    def _analyze_scene(self, video: FrameStream) -> Timeline:
        segmenter, name = self._segmenter, self._recognizer.get_model_name(video)
        if isinstance(segmenter, Detector):
            segments = self.report_segments(video, self._iter_segments(video, segmenter))
            timeline = build_timeline(video, segmenter.splitter.level, segments, name)
        else:
            assert isinstance(video, VideoSource)
            if segmenter:
                steps = add_thumbnails(video, self._find_steps(video, segmenter))
                timeline = build_timeline(video, "event", steps, name)
            else:
                timeline = build_repetition_timeline(video, self._recognizer.device, self.cache)
                timeline = replace(self._recognize_sets(video, timeline), model=name)
        if not self._scorer or reads_crops(self._scorer.directory):
            return timeline
        return replace(timeline, segments=tuple(self._add_scores(video, timeline.segments)))

    def _iter_segments(self, video: FrameStream, detector: Detector) -> Iterator[Segment]:
        """Chain the stages. Each yields its results as they become final."""
        recognizer = self._recognizer
        # A short clip gets the answer that `recognize` gives it.
        is_clip = isinstance(video, VideoSource) and video.duration <= MAX_CLIP_SECONDS
        head = recognizer.get_head(video) if is_clip else recognizer.heads["shot"]
        # Events and scenes are the units that the user asked for, so only shots are divided.
        divides = detector.splitter.level == "shot" and not self._scorer
        classify = partial(recognizer.describe_spans, head, cache=self.cache)
        windows = map_windows(
            classify, video, detector, head.extractor, cache=self.cache, can_skip=can_skip_windows
        )
        for segment, prediction, key_frame in segment_windows(video, windows, divides):
            fields = recognizer.get_result_fields(prediction, self._top)
            fields |= {"thumbnail": key_frame.thumbnail, "tags": recognizer.get_tags(key_frame)}
            yield replace(segment, **fields)

    def _find_steps(self, video: VideoSource, model: StepModel) -> list[Segment]:
        recognizer = self._recognizer
        segments = detect_step_segments(
            video,
            model,
            recognizer.device,
            self.cache,
            len(model.labels),
            recognizer.custom_threshold,
        )
        return [restrict_labels(segment, recognizer.labels, self._top) for segment in segments]

    def _recognize_sets(self, video: VideoSource, timeline: Timeline) -> Timeline:
        """Each set is recognised as a whole, and its repetitions share that answer."""
        answers: list[dict[str, Any]] = []
        for repetition_set in timeline.sets or ():
            clip = video.get_subclip(
                video.get_frame_range(repetition_set.start, repetition_set.end)
            )
            result = self._recognizer.recognize(clip, self._top, self.cache)
            answers.append({name: getattr(result, name) for name in _ANSWER_FIELDS})
        sets = (
            replace(s, **answer) for s, answer in zip(timeline.sets or (), answers, strict=True)
        )
        segments = (
            replace(segment, **answers[segment.set - 1])
            if segment.set
            else replace(segment, actions=(), known=False)
            for segment in timeline.segments
        )
        return replace(timeline, sets=tuple(sets), segments=tuple(segments))

    def _add_scores(self, video: FrameStream, segments: Iterable[Segment]) -> Iterator[Segment]:
        """Grade every shot, or else every known step or every repetition."""
        assert self._scorer
        assert isinstance(video, VideoSource)
        for segment in segments:
            is_attempt = segment.known if self._segmenter else segment.set
            if is_attempt or isinstance(self._segmenter, Detector):
                clip = video.get_subclip(range(segment.start_frame, segment.end_frame))
                score = self._scorer.score(clip, self._difficulty, self.cache)
                segment = replace(
                    segment, score=score.score, interval=score.interval, score_known=score.known
                )
            yield segment


analyze = JobFunction(AnalyzeJob)
