"""Edits as CMX 3600 lists."""

import math
import re
from dataclasses import replace
from pathlib import PurePath

from actline.exporters.edit_list import EditClip, EditList
from actline.video.timecode import Timecode

_MAX_EVENTS = 999
_MAX_RATE = 60  # The frame field has two digits.
_GENERATOR_REELS = "BL", "BLK", "BLACK", "BARS"


def to_edls(edit: EditList) -> list[str]:
    """Return one list for each 999 events. A list has one rate, at which all sources count."""
    rate = edit.reference_clip.rate / math.ceil(edit.reference_clip.rate / _MAX_RATE)
    is_native_rate = all(clip.timeline.frame_rate == rate for clip in edit.clips)
    rate_suffix = "" if is_native_rate else f" ({float(rate):.4g} fps)"
    edit = replace(edit, clips=[replace(clip, rate=rate) for clip in edit.clips])
    events = list(edit.place_clips(lambda clip: clip.timecode_frame))
    record_timecode, lists = edit.reference_clip.timecode, []
    for offset in range(0, len(events) or 1, _MAX_EVENTS):
        timecode = record_timecode
        lines = [f"TITLE: {edit.name[: 70 - len(rate_suffix)]}{rate_suffix}", _format_fcm(timecode)]
        for number, (clip, source, record) in enumerate(events[offset : offset + _MAX_EVENTS], 1):
            lines += [""] if timecode == clip.timecode else ["", _format_fcm(clip.timecode)]
            timecode = clip.timecode
            points = [timecode.format(frame) for frame in (source.start, source.stop)]
            points += [record_timecode.format(frame) for frame in (record.start, record.stop)]
            channels = {0: "V", 1: "B"}.get(sum(clip.media.audio_tracks), "AA/V")
            lines += [
                f"{number:03}  {_get_reel(clip):<8} {channels:<5} C        {' '.join(points)}"
            ]
            lines += [f"* FROM CLIP NAME: {clip.source_name}"]
            lines += [f"* COMMENT: {clip.note}"] if clip.note else []
        lists.append("\n".join(lines) + "\n")
    return lists


def _format_fcm(timecode: Timecode) -> str:
    return "FCM: DROP FRAME" if timecode.dropped else "FCM: NON-DROP FRAME"


def _get_reel(clip: EditClip) -> str:
    """The reel field has eight characters, so editors relink by the clip name."""
    reel = re.sub(r"[^A-Za-z0-9_]", "", clip.timeline.reel or PurePath(clip.source_name).stem)[:8]
    return reel if reel and reel.upper() not in _GENERATOR_REELS else "AX"
