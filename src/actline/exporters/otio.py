"""Edits as OpenTimelineIO's JSON."""

import json
from fractions import Fraction
from typing import Any

from actline.exporters.edit_list import EditClip, EditList


def to_otio(edit: EditList) -> str:
    """Return a timeline with a video track, and an audio track for each one in the sources."""
    clips = list(enumerate((placement.clip for placement in edit.place_clips()), 1))
    video_clips = [_build_clip(clip, number) for number, clip in clips]
    tracks = [_build_item("Track.1", "Video", kind="Video", children=video_clips)]
    for index in range(max(len(clip.media.audio_tracks) for clip in edit.clips)):
        audio_clips = [_build_clip(clip, number, index) for number, clip in clips]
        name = f"Audio {index + 1}"
        tracks.append(_build_item("Track.1", name, kind="Audio", children=audio_clips))
    root = {
        "OTIO_SCHEMA": "Timeline.1",
        "name": edit.name,
        "global_start_time": _build_time(0, edit.reference_clip.rate),
        "tracks": _build_item("Stack.1", "tracks", children=tracks),
    }
    return json.dumps(root, indent=1) + "\n"


def _build_clip(clip: EditClip, number: int, audio_index: int | None = None) -> dict[str, Any]:
    """Build the video clip, or the clip of the source's audio track `audio_index`."""
    segment, source_range, markers = clip.segment, _build_range(clip, clip.frames), []
    resolve_metadata: dict[str, object] = {"Link Group ID": number}
    if audio_index is None:
        marker = {"OTIO_SCHEMA": "Marker.2", "name": clip.title, "color": "RED"}
        markers = [marker | {"comment": clip.note, "marked_range": source_range}] * bool(clip.note)
    elif audio_index < len(clip.media.audio_tracks):
        # OTIO itself cannot say which of a file's audio tracks a clip plays.
        resolve_metadata["Channels"] = [
            {"Source Channel ID": channel, "Source Track ID": audio_index}
            for channel in range(clip.media.audio_tracks[audio_index])
        ]
    else:
        return _build_item("Gap.1", "", source_range=source_range)
    reference = {
        "OTIO_SCHEMA": "ExternalReference.1",
        "name": clip.source_name,
        "target_url": clip.timeline.path or "",  # Resolve fails on a file:// URL.
        "available_range": _build_range(clip, range(clip.source_frame_count)),
    }
    metadata = {"transition": segment.transition, "confidence": segment.confidence}
    metadata |= {"probability": segment.action.probability} if segment.action else {}
    return _build_item(
        "Clip.2",
        clip.title,
        source_range=source_range,
        media_references={"DEFAULT_MEDIA": reference},
        active_media_reference_key="DEFAULT_MEDIA",
        metadata={"actline": metadata, "Resolve_OTIO": resolve_metadata},
        markers=markers,
    )


def _build_item(schema: str, name: str, **values: object) -> dict[str, Any]:
    return {"OTIO_SCHEMA": schema, "name": name, "effects": [], "markers": [], **values}


def _build_time(frame: int, rate: Fraction) -> dict[str, Any]:
    return {"OTIO_SCHEMA": "RationalTime.1", "rate": float(rate), "value": float(frame)}


def _build_range(clip: EditClip, frames: range) -> dict[str, Any]:
    return {
        "OTIO_SCHEMA": "TimeRange.1",
        "start_time": _build_time(clip.timecode_frame + frames.start, clip.rate),
        "duration": _build_time(len(frames), clip.rate),
    }
