"""The events that `watch` yields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from actline.results import Segment
from actline.serialization import NOT_JSON, Result

Status = Literal[
    "connected",
    "disconnected",
    "stalled",
    "resumed",
    "damaged",
    "resized",
    "slow",
    "recovered",
    "crowded",
    "ended",
    "failed",
]


@dataclass(frozen=True)
class Event(Result):
    """A recognised label (`start`), a final segment (`end`), or a change of `status`.

    The segments of the scene, and those of each `person`, are in order and do not overlap. An
    `end` closes the `start` events since the previous `end` of the same source and person.
    """

    event: Literal["start", "end", "status"]
    source: str  # without credentials, and unique within a run
    time: float  # the stream time up to which frames had been analysed, in seconds
    wall_time: str  # when the event was emitted, in ISO 8601 with a UTC offset
    person: int | None = None
    start: float | None = None  # the stream time at which the segment began
    label: str | None = None
    probability: float | None = None  # that `label` is correct
    replaces: str | None = None  # the label of the same segment's previous `start` event
    status: Status | None = None
    message: str | None = None  # describes `status`
    segment: Segment | None = field(default=None, metadata=NOT_JSON)  # of an `end` event

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that `--json` prints. An `end` event includes those of its segment."""
        return super().to_dict() | (self.segment.to_dict() if self.segment else {})
