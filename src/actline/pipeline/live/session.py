"""Analysing one live source: its cuts, gaps and segments become events."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime
from typing import TYPE_CHECKING, Any

from actline.errors import InputError
from actline.events import Event, Status
from actline.exporters.live_result import LiveResultWriter
from actline.pipeline.live.history import History
from actline.pipeline.live.models import LiveModels
from actline.pipeline.live.stage import SegmentBuilder, ShotStage
from actline.results import Segment
from actline.tasks.splitter.online import OnlineCutDetector
from actline.video.live.consumer import Consumer
from actline.video.live.reader import LiveFrame, LiveReader
from actline.video.live.recent import Position, RecentClip, RecentFrames
from actline.video.live.sources import LiveSource
from actline.video.stream import TIME_TOLERANCE, ReadOptions

if TYPE_CHECKING:
    from actline.pipeline.live.people import PeopleStage

_STEP_SECONDS = 0.5  # of stream time between two steps of the stages
# A step is deferred while the lag exceeds the first value, by at most the second, in seconds.
_MAX_LAG, _MAX_DEFERRAL = 0.2, 6.0
_SLOW_DEFERRAL, _RECOVERY_SECONDS = 1.0, 15.0


class Session:
    """`run` passes each event to `emit`, until the source ends or `stop` is called.

    Frames without a gap between them form a run, over which the stages keep their state.
    """

    def __init__(
        self,
        source: LiveSource,
        options: ReadOptions,
        models: LiveModels,
        consumers: Sequence[Consumer],
        writer: LiveResultWriter | None,
    ) -> None:
        self._source, self._models, self._writer = source, models, writer
        self._history: History | None = None
        self._people: PeopleStage | None = None
        self._consumers, self._create_stage = consumers, models.create_scene_stage_factory()
        self._reader = LiveReader(
            source, options, models.create_renderer, consumers, self.report_status
        )
        self._end = Position(0.0, 0)  # of what has been analysed
        self._frames: RecentFrames | None = None  # None between runs
        self._announced: dict[int | None, Segment] = {}  # the open `start` event of each person
        self._slow_time: float | None = None  # the last stream time at which a step was deferred
        self._step_time, self._is_deferring = 0.0, False  # of the next step
        self._step_count, self._lag, self._is_stopped = 0, 0.0, False

    def stop(self) -> None:
        self._is_stopped = True
        self._reader.stop()

    def run(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        try:
            with ExitStack() as stack:
                stack.callback(self.stop)
                self._reader.start()
                if self._reader.wait_until_started():
                    self._prepare(self._reader.template)
                if self._history:
                    stack.callback(self._history.close)
                for item in self._reader.iter_frames():
                    self._add_frame(item) if item else self._end_run()
        except InputError as error:
            self.report_status("failed", error.cause)
            raise
        self.report_status("ended", "no more frames are read")

    def report_status(self, status: Status, message: str) -> None:
        self._emit_event("status", status=status, message=message)

    def _prepare(self, template: RecentClip) -> None:
        models = self._models
        models.warm_up(template)
        if models.tracker:
            from actline.pipeline.live.people import PeopleStage

            self._people = PeopleStage(models, template, lambda: self._lag > -math.inf)
        if self._writer:
            fields: dict[str, object] = {
                "path": self._source.path,
                "model": models.recognizer.get_model_name(template),
                "detector": models.tracker and models.tracker.name,
            }
            self._history = History(self._writer, models.level, fields)

    def _add_frame(self, item: LiveFrame) -> None:
        if self._frames is None:
            self._frames = self._begin_run(item.time)
        self._frames.append(item.time, item.frame)
        self._lag = self._reader.get_lag(item.deadline)
        deferral = self._frames.end - self._step_time
        is_due = deferral > -TIME_TOLERANCE
        is_behind = self._lag > _MAX_LAG and self._reader.has_backlog
        may_defer = deferral < _MAX_DEFERRAL and (is_behind or self._is_stopped)
        if self._frames.needs_snapshot or (is_due and not may_defer):
            self._report_rate(item.time - self._step_time if self._is_deferring else 0.0)
            self._step_time, self._is_deferring = self._frames.end + _STEP_SECONDS, False
            self._run_step(self._frames.take_snapshot(), is_final=False)
        elif is_due:
            self._is_deferring = not self._is_stopped

    def _report_rate(self, deferral: float) -> None:
        self._step_count += 1
        if deferral > _SLOW_DEFERRAL and self._step_count > 2:  # Loading delays the first steps.
            if self._slow_time is None:
                interval = f"{deferral + _STEP_SECONDS:.1f} s instead of {_STEP_SECONDS:g} s"
                self.report_status("slow", f"the analysis interval is raised to {interval}")
            self._slow_time = self._step_time + deferral
        elif self._slow_time and self._step_time > self._slow_time + _RECOVERY_SECONDS:
            self._slow_time = None
            self.report_status("recovered", "analysis runs at its full rate again")

    def _begin_run(self, time: float) -> RecentFrames:
        template, start = self._reader.template, self._end
        if (missing_count := round((time - start.time) * template.rate)) > 0:
            self._end = Position(round(time, 6), start.frame + missing_count)
            gap = SegmentBuilder(start).build(self._end, actions=(), known=False, gap=True)
            self._publish(None, [gap], None)
        self._cuts = OnlineCutDetector(self._models.splitter)
        self._stage: ShotStage = self._create_stage(SegmentBuilder(self._end))
        self._step_time, self._is_deferring = time + _STEP_SECONDS, False
        return RecentFrames(template, self._end)

    def _end_run(self) -> None:
        if self._frames:
            frames, self._frames = self._frames, None
            self._run_step(frames.take_snapshot(), is_final=True)

    def _run_step(self, clip: RecentClip, is_final: bool) -> None:
        self._end = clip.get_position(clip.end)
        cuts, horizon = self._cuts.detect(clip, is_final)
        for cut in cuts:
            if (position := clip.get_position(cut.time)).frame > self._stage.builder.start.frame:
                self._advance_stages(clip, position, is_final=True)
                builder = SegmentBuilder(position, cut.transition, cut.confidence)
                self._stage = self._create_stage(builder)
        # The end of the last frame is only an estimate until the next one arrives.
        end = self._end if is_final else clip.get_position(min(horizon, clip.edges[-2]))
        if end.frame > self._stage.builder.start.frame:
            self._advance_stages(clip, end, is_final)
        if self._history:
            self._history.update(clip)

    def _advance_stages(self, clip: RecentClip, end: Position, is_final: bool) -> None:
        if self._people:
            self._advance_people(self._people, clip, end, is_final)
        segments = self._stage.advance(clip, clip, end, is_final)
        self._publish(None, segments, None if is_final else self._stage.open_segment)

    def _advance_people(
        self, people: PeopleStage, clip: RecentClip, end: Position, is_final: bool
    ) -> None:
        was_crowded = people.is_crowded
        for update in people.advance(clip, end, is_final):
            self._publish(update.id, update.segments, update.open_segment)
            if update.has_left:
                self._announced.pop(update.id, None)
            if self._history:
                self._history.add_boxes(update.id, update.frames, update.boxes)
        for consumer in self._consumers:
            consumer.on_boxes(self._source.name, end.time, people.get_latest_boxes())
        if people.is_crowded and not was_crowded:
            self.report_status(
                "crowded", f"only the {people.max_people} largest people are classified"
            )
            if self._history:
                self._history.fields["max_people"] = people.max_people

    def _publish(
        self, person: int | None, segments: Sequence[Segment], open_segment: Segment | None
    ) -> None:
        for segment in segments:
            self._announce(person, segment)
            self._emit_event("end", person=person, segment=segment, **_get_label_fields(segment))
            # One `start` event serves all the repetitions of a set.
            if (announced := self._announced.get(person)) and not announced.set:
                del self._announced[person]
        if open_segment:
            self._announce(person, open_segment)
        if self._history:
            self._history.add_segments(person, segments, open_segment)

    def _announce(self, person: int | None, segment: Segment) -> None:
        previous = self._announced.get(person)
        replaces = previous.label if previous and previous.set == segment.set else None
        if segment.label not in (None, replaces):
            self._announced[person] = segment
            self._emit_event(
                "start", person=person, replaces=replaces, **_get_label_fields(segment)
            )

    def _emit_event(self, kind: Any, **fields: Any) -> None:
        wall_time = datetime.now().astimezone().isoformat(timespec="milliseconds")
        self._emit(Event(kind, self._source.name, self._end.time, wall_time, **fields))


def _get_label_fields(segment: Segment) -> dict[str, Any]:
    probability = segment.action and segment.action.probability
    return {"start": segment.start, "label": segment.label, "probability": probability}
