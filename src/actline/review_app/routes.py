"""The review server's endpoints. Videos are identified by index, so no request contains a path."""

import json
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import av
import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from actline.errors import ActlineError, InputError, UsageError, describe_error
from actline.exporters.index_page import IndexEntry, read_failures, render_index
from actline.exporters.pages import render_page
from actline.exporters.people import list_all_segments
from actline.exporters.playback import list_frame_times, probe_playback
from actline.exporters.report import (
    REPORT_SCRIPTS,
    build_page_data,
    build_person_data,
    build_segment_data,
    build_summary_data,
)
from actline.results import Keyframe, Match, Segment, Timeline
from actline.review_app import edits, people_edits
from actline.review_app.document import Document, Edit
from actline.review_app.rebase import ConflictError
from actline.review_app.search import export_hits, search
from actline.review_app.teaching import teach_and_relabel
from actline.review_app.workspace import Workspace
from actline.tasks.labels import load_default_labels
from actline.video.preview import PREVIEW_SIZE, iter_frame_jpegs
from actline.web.guard import Guard

_Body = dict[str, Any]

_SCRIPTS = (*REPORT_SCRIPTS, "server", "saving", "naming", "editing", "people-editing", "search")


def build_app(workspace: Workspace, token: str) -> ASGIApp:
    """Every URL path begins with `token`."""
    handlers = Handlers(workspace)
    get_handlers: dict[str, Callable[..., object]] = {
        "/": handlers.get_index_page,
        "/labels": handlers.get_labels,
        "/task": handlers.get_task,
        "/{number:int}/": handlers.get_page,
        "/{number:int}/data": handlers.get_data,
        "/{number:int}/revision": handlers.get_revision,
        "/{number:int}/times": handlers.get_frame_times,
        "/{number:int}/video": handlers.get_video,
        "/{number:int}/preview": handlers.get_preview,
        "/{number:int}/frame/{frame:int}": handlers.get_frame,
        "/{number:int}/thumbnail/{start:float}/{end:float}": handlers.get_thumbnail,
        "/{number:int}/crop/{key}": handlers.get_crop,
    }
    post_handlers: dict[str, Callable[..., object]] = {
        "/teach": handlers.start_teaching,
        "/search": handlers.start_search,
        "/selects": handlers.export_selects,
        "/{number:int}/edit": handlers.apply_edit,
        "/{number:int}/prepare": handlers.start_preview,
    }
    routes = [Route(path, _create_endpoint(handler)) for path, handler in get_handlers.items()]
    routes += [
        Route(path, _create_endpoint(handler), methods=["POST"])
        for path, handler in post_handlers.items()
    ]
    return Guard(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)


class Handlers:
    """One method for each endpoint. It runs on a thread, and returns a response or JSON values."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def get_index_page(self) -> Response:
        workspace, entries = self._workspace, []
        if len(workspace.documents) == 1:
            return RedirectResponse("0/")
        timelines, errors = workspace.load_timelines()
        for number, timeline in timelines.items():
            directory = workspace.documents[number].result.directory.relative_to(
                workspace.directory
            )
            middle = timeline.segments[len(timeline.segments) // 2]
            poster = f"{number}/thumbnail/{middle.start:f}/{middle.end:f}"
            entries.append(IndexEntry(timeline, str(directory), f"{number}/", poster))
        name, failures = workspace.directory.resolve().name, read_failures(workspace.directory)
        return HTMLResponse(render_index(name, entries, failures, errors, editable=True))

    def get_page(self, number: int) -> Response:
        data = self.get_data(number)
        values = {"data": data, "index_url": "../" if data["videos"] > 1 else None}
        return HTMLResponse(render_page("report.html", _SCRIPTS, editable=True, **values))

    def get_data(self, number: int) -> _Body:
        timeline, revision = self._get_document(number).get_current_version()
        session = {"number": number, "videos": len(self._workspace.documents), "revision": revision}
        return build_page_data(timeline) | session | {"video": f"../{number}/video"}

    def get_revision(self, number: int) -> _Body:
        revision = self._get_document(number).get_current_version().revision
        return {"revision": revision, "warning": self._workspace.export_error}

    def get_labels(self) -> _Body:
        """Return the labels in use, reviewed ones first, and the built-in ones, for completion."""
        timelines = self._workspace.load_timelines()[0].values()
        segments = [s for timeline in timelines for s in list_all_segments(timeline)]
        used = (s.label for s in sorted(segments, key=lambda s: not s.reviewed) if s.label)
        return {"used": list(dict.fromkeys(used)), "builtIn": load_default_labels()}

    def get_frame_times(self, number: int) -> _Body:
        """Return the player's offset, and each frame's time unless they are evenly spaced."""
        video = self._get_document(number).open_video()
        return {
            "offset": max(video.clock_start, 0),
            "times": list_frame_times(video),
            "playback": probe_playback(video.path),
        }

    def get_video(self, number: int) -> Response:
        path = self._get_document(number).get_playable_path()
        if not path or not path.is_file():
            raise HTTPException(404)
        return FileResponse(
            path, media_type="video/webm" if path.suffix == ".webm" else "video/mp4"
        )

    def start_preview(self, number: int, body: _Body) -> _Body:
        task = self._workspace.start_preview(self._get_document(number))
        return task.get_state() if task else {"done": True}

    def get_preview(self, number: int) -> Response:
        if not (path := self._workspace.get_preview_path(self._get_document(number))).exists():
            raise HTTPException(404)
        return FileResponse(path, media_type="video/mp4")

    def get_frame(self, number: int, frame: int) -> Response:
        video = self._get_document(number).open_video()
        (jpeg,) = iter_frame_jpegs(video, [min(frame, video.frame_count - 1)], PREVIEW_SIZE)
        return Response(jpeg, media_type="image/jpeg")

    def get_thumbnail(self, number: int, start: float, end: float) -> Response:
        return _create_thumbnail_response(self._get_document(number).get_thumbnail(start, end))

    def get_crop(self, number: int, key: str) -> Response:
        """`key` is FRAME,X,Y,WIDTH,HEIGHT."""
        try:
            crop = msgspec.json.decode(f"[{key}]", type=Keyframe)
        except msgspec.DecodeError:
            raise HTTPException(404) from None
        return _create_thumbnail_response(self._get_document(number).get_crop(crop))

    def apply_edit(self, number: int, body: _Body) -> _Body:
        document, revision = self._get_document(number), _get_field(body, "revision", str)
        author = str(body.get("client"))
        if (kind := _get_field(body, "kind", str)) in ("undo", "redo"):
            change = document.undo(revision, author, redo=kind == "redo")
        else:
            change = document.apply_edit(_parse_edit(kind, body, document), revision, author)
        self._workspace.schedule_export()
        before, after = change.before.timeline, change.after.timeline
        indices, removed_count = _compute_splice(before.segments, after.segments)
        return {
            "previousRevision": change.before.revision,
            "localRevision": change.local_revision,
            "summary": {"revision": change.after.revision} | build_summary_data(after),
            "index": indices.start,
            "removed": removed_count,
            "added": [build_segment_data(segment) for segment in after.segments[indices]],
        } | _compute_people_changes(before, after)

    def get_task(self) -> _Body:
        return self._workspace.task.get_state() if self._workspace.task else {"done": True}

    def start_teaching(self, body: _Body) -> _Body:
        function = partial(teach_and_relabel, self._workspace)
        return self._workspace.start_task(
            "Learning from the reviewed segments", function
        ).get_state()

    def start_search(self, body: _Body) -> _Body:
        text = _get_field(body, "text", str)
        task = self._workspace.start_task("Searching", lambda _: search(self._workspace, text))
        return task.get_state()

    def export_selects(self, body: _Body) -> _Body:
        hits = []
        for hit in _get_field(body, "hits", list):
            self._get_document(number := _get_field(hit, "video", int))
            start, end, similarity = (
                _get_field(hit, n, float) for n in ("start", "end", "similarity")
            )
            hits.append((number, Match(start, end, similarity)))
        text, format_name = _get_field(body, "text", str), _get_field(body, "format", str)
        paths = export_hits(self._workspace, text, hits, format_name)
        return {"files": [str(path.absolute()) for path in paths]}

    def _get_document(self, number: int) -> Document:
        if not 0 <= number < len(self._workspace.documents):
            raise HTTPException(404)
        return self._workspace.documents[number]


def _parse_edit(kind: str, body: _Body, document: Document) -> Edit:
    """Parse an edit of the scene, or with `person` of that person's track or segments."""
    person_id = _get_field(body, "person", int) if "person" in body else None
    if person_id is not None and (edit := _parse_track_edit(kind, person_id, body, document)):
        return partial(_apply_to_track, edit, person_id, body.get("track"))
    edit = partial(
        _apply_to_segment, _parse_segment_edit(kind, body, document), body.get("segment")
    )
    if person_id is None:
        return edit
    edit = partial(people_edits.edit_segments, person_id=person_id, edit=edit)
    return partial(_apply_to_track, edit, person_id, None)


def _parse_track_edit(kind: str, person_id: int, body: _Body, document: Document) -> Edit | None:
    if kind == "renamePerson":
        name = _get_field(body, "name", str)
        return partial(people_edits.rename_person, person_id=person_id, name=name)
    if kind == "deletePerson":
        return partial(people_edits.delete_person, person_id=person_id)
    if kind == "mergeTracks":
        other_id = _get_field(body, "other", int)
        return partial(people_edits.merge_tracks, person_id=person_id, other_id=other_id)
    if kind == "splitTrack":
        frame, times = _get_field(body, "frame", int), _get_frame_times(document)
        return partial(people_edits.split_track, person_id=person_id, frame=frame, times=times)
    return None


def _get_frame_times(document: Document) -> edits.FrameTimes:
    return video.edges.data if (video := document.try_open_video()) else None


def _parse_segment_edit(kind: str, body: _Body, document: Document) -> Edit:
    frame = _get_field(body, "frame", int)
    if kind == "rename":
        return partial(edits.rename, frame=frame, label=_get_field(body, "label", str))
    if kind == "renameSet":
        return partial(edits.rename_set, frame=frame, label=_get_field(body, "label", str))
    if kind == "tags":
        return partial(edits.set_tags, frame=frame, tags=map(str, _get_field(body, "tags", list)))
    if kind == "confirm":
        return partial(edits.confirm, frame=frame)
    if kind == "reject":
        return partial(edits.reject, frame=frame)
    if kind == "merge":
        return partial(edits.merge, frame=frame, into_next=bool(body.get("intoNext")))
    times = _get_frame_times(document)
    if kind == "split":
        return partial(edits.split, frame=frame, times=times)
    if kind == "move":
        to = _get_field(body, "to", int)
        return partial(edits.move_boundary, frame=frame, to=to, times=times)
    if kind == "mark":
        stop, label = _get_field(body, "stop", int), _get_field(body, "label", str)
        return partial(edits.mark, first=frame, stop=stop, label=label, times=times)
    raise UsageError(f"unknown edit kind {kind!r}")


def _apply_to_segment(edit: Edit, bounds: object, timeline: Timeline) -> Timeline:
    """Apply `edit` only if the segment that it began on, with these frame `bounds`, exists."""
    if bounds and all([s.start_frame, s.end_frame] != bounds for s in timeline.segments):
        raise ConflictError("that segment was changed elsewhere")
    return edit(timeline)


def _apply_to_track(edit: Edit, person_id: int, bounds: object, timeline: Timeline) -> Timeline:
    """Apply `edit` only if the person exists, and has these frame `bounds` if they are given."""
    ranges = [person.frame_range for person in timeline.people or () if person.id == person_id]
    if not ranges or (bounds and [ranges[0].start, ranges[0].stop] != bounds):
        raise ConflictError("that person was changed elsewhere")
    return edit(timeline)


def _compute_splice(old: Sequence[Segment], new: Sequence[Segment]) -> tuple[slice, int]:
    """Return the indices in `new` of what replaces one run of `old`, and that run's length."""
    common = min(len(old), len(new))
    head = next((i for i in range(common) if old[i] != new[i]), common)
    tail = next((i for i in range(common - head) if old[-1 - i] != new[-1 - i]), common - head)
    return slice(head, len(new) - tail), len(old) - head - tail


def _compute_people_changes(before: Timeline, after: Timeline) -> _Body:
    """List each changed person with a splice of their segments, and the ids of those removed."""
    previous, changed = {person.id: person for person in before.people or ()}, []
    for person in after.people or ():
        if (old := previous.pop(person.id, None)) == person:
            continue
        old_segments = old.segments if old else ()
        if old and old.keyframes == person.keyframes:
            indices, removed_count = _compute_splice(old_segments, person.segments)
            data = build_person_data(person, indices)
            del data["keyframes"]
        else:  # The crops depend on the boxes.
            indices, removed_count = slice(0, None), len(old_segments)
            data = build_person_data(person)
        changed.append(data | {"index": indices.start, "removed": removed_count})
    return {"changedPeople": changed, "removedPeople": list(previous)}


def _create_thumbnail_response(jpeg: bytes | None) -> Response:
    if not jpeg:
        raise HTTPException(404)
    return Response(jpeg, 200, {"Cache-Control": "private, max-age=3600"}, "image/jpeg")


def _get_field[Value](body: object, name: str, value_type: type[Value]) -> Value:
    value = body.get(name) if isinstance(body, dict) else None
    if value_type is float and isinstance(value, int):
        value = float(value)
    if not isinstance(value, value_type) or (isinstance(value, float) and not math.isfinite(value)):
        raise UsageError(f"the request field {name!r} must be {value_type.__name__}")
    return value


def _create_endpoint(handler: Callable[..., object]) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        arguments, status = dict(request.path_params), 200
        try:
            if request.method == "POST":
                arguments["body"] = await _read_body(request)
            result = await run_in_threadpool(handler, **arguments)
        except (ActlineError, OSError, av.FFmpegError) as error:
            result = {"error": describe_error(error)}
            status = {ConflictError: 409, UsageError: 400, InputError: 422}.get(type(error), 500)
        if isinstance(result, Response):
            return result
        return Response(json.dumps(result), status, media_type="application/json")

    return respond


async def _read_body(request: Request) -> object:
    try:
        return await request.json()
    except ValueError:
        raise UsageError("the request is not JSON") from None
