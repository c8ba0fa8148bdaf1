"""Drawing a timeline on its video's frames: a caption, each person's box and tag, and a strip."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageDraw

from actline.exporters.text import format_score
from actline.exporters.text_panel import Run, render_panel
from actline.results import Person, Segment, Timeline
from actline.strip import assign_label_colours, get_person_colour
from actline.video.canvas import Canvas, Colour, Sprite
from actline.video.render import Pixels, Region
from actline.video.stream import FrameStream

_WHITE, _MUTED, _DARK = (255, 255, 255), (208, 214, 224), (17, 19, 23)
_GREYS = (91, 100, 116), (112, 122, 140)
_UNNAMED_REPETITION = 255, 194, 75
_PANEL_OPACITY = 215
_MIN_FONT_SIZE, _MIN_SMALL_FONT_SIZE = 13, 11  # pixels
_FONT_SIZE_FRACTION = 1 / 32  # of the geometric mean of the frame's width and height
_MAX_PERSON_LANES = 4
_BOX_CHUNK_SIZE = 256  # frames whose boxes are interpolated at once
_TAG_HOLD_SECONDS = 1.0  # A displaced tag keeps its position this long, so that it does not jitter.
_OKLAB_TO_LMS = np.array([[1, 0.39634, 0.2158], [1, -0.10556, -0.06385], [1, -0.08948, -1.29149]])
_LMS_TO_RGB = np.array(
    [[4.07674, -3.30771, 0.23097], [-1.26844, 2.60976, -0.34132], [-0.0042, -0.70342, 1.70761]]
)


class _Caption(NamedTuple):
    """The texts and the colour of a segment. Parts that do not apply are empty."""

    label: str
    counter: str  # such as "3 / 12"
    score: str
    colour: Colour


class _Lane:
    """The segments of the scene or of one person, by frame index, with their captions."""

    def __init__(self, owner: Timeline | Person, colours: dict[str, Colour]) -> None:
        self.segments, self._colours = owner.segments, colours
        self.sets = dict(enumerate(owner.sets or (), 1))
        self._start_frames = [segment.start_frame for segment in self.segments]
        counts = Counter[int | None]()
        self._numbers = []  # of each repetition within its set
        for segment in self.segments:
            counts[segment.set] += bool(segment.repetition)
            self._numbers.append(counts[segment.set])
        self._totals = counts

    def find_index(self, frame_index: int) -> int | None:
        index = bisect_right(self._start_frames, frame_index) - 1
        return index if index >= 0 and frame_index < self.segments[index].end_frame else None

    def describe(self, index: int) -> _Caption:
        segment = self.segments[index]
        label, count, score = self._get_label(segment), "", ""
        if segment.repetition:
            count = f"{self._numbers[index]} / {self._totals[segment.set]}"
        if segment.score is not None and segment.interval and segment.score_known:
            score = f"Score {format_score(segment.score, segment.interval, True)}"
        colour = _UNNAMED_REPETITION if segment.repetition else _GREYS[index % 2]
        return _Caption(label or "", count, score, self._colours.get(label or "", colour))

    def _get_label(self, segment: Segment) -> str | None:
        repetition_set = self.sets.get(segment.set or 0)
        return segment.label or (repetition_set.label if repetition_set else None)


class _PersonState:
    """A person's boxes, interpolated a chunk at a time, and the position of their tag."""

    def __init__(self, person: Person, lane: _Lane) -> None:
        self.person, self.lane = person, lane
        self.colour = _parse_oklch(get_person_colour(person.id))
        self.tag_position = 0  # an index into the candidate positions
        self.tag_time = -math.inf  # when that last changed
        self._frames = range(0)
        self._boxes: list[list[float]] = []

    def get_box(self, frame_index: int) -> list[float]:
        if frame_index not in self._frames:
            self._frames = range(frame_index, frame_index + _BOX_CHUNK_SIZE)
            self._boxes = self.person.get_boxes(self._frames).tolist()
        return self._boxes[frame_index - self._frames.start]


class Overlay:
    """Draws `timeline` on consecutive frames of `video`. Rasterised text is cached."""

    def __init__(self, timeline: Timeline, video: FrameStream) -> None:
        self._timeline, self._video = timeline, video
        display = video.display
        self._width, self._height = (n + n % 2 for n in (display.width, display.height))
        scaled_size = round(math.sqrt(self._width * self._height) * _FONT_SIZE_FRACTION)
        self._font_size = max(_MIN_FONT_SIZE, scaled_size)
        self._small_font_size = max(_MIN_SMALL_FONT_SIZE, round(0.72 * self._font_size))
        self._margin = 2 * round(self._font_size / 4)
        self._thickness = max(2, round(self._font_size / 10))
        people = sorted(timeline.people or (), key=lambda person: person.frame_range.start)
        owners: list[Timeline | Person] = [timeline, *people]
        labels = chain.from_iterable(
            [*owner.summary, *(s.label for s in owner.sets or () if s.label)] for owner in owners
        )
        css_colours = assign_label_colours(dict.fromkeys(labels))
        colours = {label: _parse_oklch(colour) for label, colour in css_colours.items()}
        self._scene = _Lane(timeline, colours)
        lanes = [(person, _Lane(person, colours)) for person in people]
        self._upcoming, self._present = lanes[::-1], list[_PersonState]()
        self._strip = Sprite(self._render_strip(lanes))
        self._get_caption = lru_cache(1)(self._render_caption)
        self._get_tag = lru_cache(256)(self._render_tag)

    def draw(self, time: float, frame: av.VideoFrame) -> None:
        """Draw on a writable `yuv420p` frame. `time` must not decrease between calls."""
        canvas, frame_index = Canvas(frame), int(self._video.get_frame_indices_at(time))
        if self._timeline.crop:
            canvas.outline(Region(*self._timeline.crop), self._thickness // 2, _MUTED)
        index = self._scene.find_index(frame_index)
        caption = None if index is None else self._get_caption(index)
        occupied = []
        if caption:
            occupied.append(Region(self._margin, self._margin, caption.width, caption.height))
        self._draw_people(canvas, time, frame_index, occupied)
        if caption:
            canvas.blend(caption, self._margin, self._margin)
        top = self._height - self._strip.height
        canvas.blend(self._strip, 0, top)
        x = min(round(self._to_column(time)), self._width - self._thickness)
        overhang = self._thickness * 2
        height = self._strip.height + overhang
        canvas.fill(Region(x - 1, top - overhang - 1, self._thickness + 2, height + 1), _DARK)
        canvas.fill(Region(x, top - overhang, self._thickness, height), _WHITE)

    def _draw_people(
        self, canvas: Canvas, time: float, frame_index: int, occupied: list[Region]
    ) -> None:
        boxes = list(self._iter_boxes(frame_index))
        for state, box in boxes:
            canvas.outline(box, self._thickness, state.colour)
        for state, box in boxes:
            person, index = state.person, state.lane.find_index(frame_index)
            caption = None if index is None else state.lane.describe(index)
            label, count, score = caption[:3] if caption else ("", "", "")
            # In a crowd, a tag that fits nowhere is shortened, at last to the person's number.
            for texts in (
                (person.display_name, label, count, score),
                (person.name or str(person.id), label, count, ""),
                (str(person.id), "", "", ""),
            ):
                tag = self._get_tag(state.colour, *texts)
                candidates = self._list_tag_positions(box, tag)
                if free := [i for i, c in enumerate(candidates) if not _overlaps_any(c, occupied)]:
                    break
            is_held = time - state.tag_time < _TAG_HOLD_SECONDS and state.tag_position in free
            if not is_held and free and state.tag_position != free[0]:
                state.tag_position, state.tag_time = free[0], time
            occupied.append(position := candidates[state.tag_position])
            canvas.blend(tag, position.x, position.y)

    def _iter_boxes(self, frame_index: int) -> Iterator[tuple[_PersonState, Region]]:
        """Yield the part of each person's box that lies in the frame."""
        while self._upcoming and self._upcoming[-1][0].frame_range.start <= frame_index:
            self._present.append(_PersonState(*self._upcoming.pop()))
        self._present = [s for s in self._present if frame_index < s.person.frame_range.stop]
        for state in self._present:
            x, y, width, height = state.get_box(frame_index)
            if math.isnan(x):
                continue
            left, top = max(0, round(x)), max(0, round(y))
            right, bottom = min(self._width, round(x + width)), min(self._height, round(y + height))
            if left < right and top < bottom:
                yield state, Region(left, top, right - left, bottom - top)

    def _list_tag_positions(self, box: Region, tag: Sprite) -> list[Region]:
        """Above the box, inside its top, inside its bottom and below it, moved into the frame."""
        x = max(0, min(box.x, self._width - tag.width))
        bottom, max_y = box.y + box.height, self._height - self._strip.height - tag.height
        tops = box.y - tag.height, box.y, bottom - tag.height, bottom
        return [Region(x, max(0, min(y, max_y)), tag.width, tag.height) for y in tops]

    def _render_caption(self, index: int) -> Sprite:
        segment, caption = self._scene.segments[index], self._scene.describe(index)
        # As in the WebVTT captions, a reviewed label stands alone, and no guess is shown.
        tags = () if segment.reviewed and caption.label else segment.tags or ()
        level = self._timeline.level
        default = f"{level.capitalize()} {index + 1}"
        details = [*(tags[:1] if caption.label else tags[1:3]), caption.score]
        if level == "repetition":
            default = "Repetition" if segment.repetition else "Pause"
            if segment.set and len(self._scene.sets) > 1:
                details.insert(0, f"Set {segment.set} of {len(self._scene.sets)}")
            if not segment.repetition and (
                total := sum(bool(s.repetition) for s in self._scene.segments[:index])
            ):
                details.append(f"{total} repetition{'s' * (total > 1)} so far")
        title = caption.label or next(iter(tags), default)
        lines = [
            [Run(text, self._font_size, _WHITE, True) for text in (title, caption.counter)],
            [Run(" · ".join(filter(None, details)), self._small_font_size, _MUTED)],
        ]
        bar_width, padding = 2 * self._thickness, self._margin
        max_width = self._width - 2 * self._margin - 2 * padding - bar_width
        image = render_panel(
            lines, (*_DARK, _PANEL_OPACITY), (bar_width + padding, padding, padding // 3), max_width
        )
        ImageDraw.Draw(image).rectangle((0, 0, bar_width - 1, image.height), caption.colour)
        return Sprite(np.asarray(image))

    def _render_tag(self, colour: Colour, name: str, label: str, count: str, score: str) -> Sprite:
        size, padding = self._small_font_size, self._margin // 2
        title = [
            Run(name, size, _DARK, True),
            Run(label, size, _DARK),
            Run(count, size, _DARK, True),
        ]
        lines = [title, [Run(score, size, _DARK)]]
        image = render_panel(lines, (*colour, 255), (padding, padding, 0), self._width * 3 // 4)
        return Sprite(np.asarray(image))

    def _render_strip(self, people: Sequence[tuple[Person, _Lane]]) -> Pixels:
        """The scene's segments at the bottom, and above them the longest tracks that fit."""
        rows: list[list[tuple[Person, _Lane]]] = [[] for _ in range(_MAX_PERSON_LANES)]
        is_taken = np.zeros((_MAX_PERSON_LANES, self._width + 1), bool)
        for person, lane in sorted(people, key=lambda item: item[0].start - item[0].end):
            left, right = (round(self._to_column(time)) for time in (person.start, person.end))
            if len(free := np.flatnonzero(~is_taken[:, left:right].any(axis=1))):
                is_taken[free[0], left:right] = True
                rows[free[0]].append((person, lane))
        rows = [row for row in rows if row]
        gap = 2 * max(1, round(self._font_size / 28))
        scene_height, person_height = (2 * round(self._font_size / n) for n in (3.4, 8))
        person_rows_height = len(rows) * (person_height + gap)
        size = self._width, gap + person_rows_height + scene_height
        image = Image.new("RGBA", size, (*_DARK, _PANEL_OPACITY))
        draw = ImageDraw.Draw(image)
        lanes = [(self._scene, gap + person_rows_height, scene_height)]
        for row_index, row in enumerate(rows):
            top = gap + row_index * (person_height + gap)
            lanes += [(lane, top, person_height) for _, lane in row]
        for lane, top, height in lanes:
            for index, segment in enumerate(lane.segments):
                left, right = (round(self._to_column(t)) for t in (segment.start, segment.end))
                right -= gap // 2 if right - left > 2 * gap else 0
                if left < right:
                    draw.rectangle(
                        (left, top, right - 1, top + height - 1), lane.describe(index).colour
                    )
        return np.asarray(image)

    def _to_column(self, time: float) -> float:
        fraction = (time - self._video.start) / (self._video.end - self._video.start)
        return min(max(fraction, 0), 1) * self._width


def _overlaps_any(a: Region, others: Sequence[Region]) -> bool:
    return any(
        a.x < b.x + b.width
        and b.x < a.x + a.width
        and a.y < b.y + b.height
        and b.y < a.y + a.height
        for b in others
    )


def _parse_oklch(css_colour: str) -> Colour:
    lightness, chroma, degrees = map(float, re.findall(r"[\d.]+", css_colour))
    hue = math.radians(degrees)
    lms = _OKLAB_TO_LMS @ [lightness, chroma * math.cos(hue), chroma * math.sin(hue)]
    linear = (_LMS_TO_RGB @ lms**3).clip(0, 1)
    encoded = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    red, green, blue = np.rint(255 * encoded).astype(int).tolist()
    return red, green, blue
