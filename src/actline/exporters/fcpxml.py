"""Edits as FCPXML 1.9, for Final Cut Pro."""

from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

from actline.exporters.edit_list import EditClip, EditList
from actline.exporters.xml_tree import add_element, serialize_xml

_CONFORM_RATES = "23.98 24 25 29.97 30 47.95 48 50 59.94 60".split()  # those in the DTD


class _Format(NamedTuple):
    rate: Fraction
    width: int
    height: int
    pixel_aspect: Fraction = Fraction(1)


def to_fcpxml(edit: EditList) -> str:
    """Each clip is an `asset-clip`, which carries its source's audio."""
    root, reference = Element("fcpxml", version="1.9"), edit.reference_clip
    resources, rate = add_element(root, "resources"), reference.rate
    placements = list(edit.place_clips(_get_asset_start))
    format_ids: dict[_Format, str] = {}
    asset_ids: dict[str | None, str] = {}

    def get_format_id(video_format: _Format) -> str:
        if video_format not in format_ids:
            format_ids[video_format] = _add_format(resources, video_format)
        return format_ids[video_format]

    event = add_element(add_element(root, "library"), "event", name=edit.name)
    sequence = add_element(
        add_element(event, "project", name=edit.name),
        "sequence",
        duration=_format_time(sum(len(placement.record) for placement in placements), rate),
        tcStart="0s",
        format=get_format_id(_Format(rate, reference.timeline.width, reference.timeline.height)),
        tcFormat=reference.timecode.display_format,
    )
    spine = add_element(sequence, "spine")
    for clip, source, record in placements:
        format_id, start = get_format_id(_get_format(clip)), _format_time(source.start, rate)
        if clip.timeline.path not in asset_ids:
            asset_ids[clip.timeline.path] = _add_asset(resources, clip, format_id)
        item = add_element(
            spine,
            "asset-clip",
            ref=asset_ids[clip.timeline.path],
            name=clip.title,
            offset=_format_time(record.start, rate),
            start=start,
            duration=_format_time(len(record), rate),
            format=format_id,
            tcFormat=clip.timecode.display_format,
        )
        if clip.rate != rate:  # By default, a similar rate would be played frame for frame.
            name = f"{float(clip.rate):.4g}"
            source_rate = name if name in _CONFORM_RATES else None
            add_element(item, "conform-rate", scaleEnabled=0, srcFrameRate=source_rate)
        if clip.note:
            duration = _format_time(1, clip.rate)
            add_element(item, "marker", start=start, duration=duration, value=clip.note)
        if len(clip.media.audio_tracks) > 1:
            for first, stop in pairwise(accumulate(clip.media.audio_tracks, initial=1)):
                channels = ", ".join(map(str, range(first, stop)))
                add_element(item, "audio-channel-source", srcCh=channels)
    return serialize_xml(root, "<!DOCTYPE fcpxml>\n")


def _get_asset_start(clip: EditClip) -> int:
    """Final Cut reads timecode from a track only, not from a tag such as that of Sony's `rtmd`."""
    return 0 if clip.media.timecode_source == "tag" else clip.timecode_frame


def _get_format(clip: EditClip) -> _Format:
    """Final Cut applies the rotation itself, and expects the coded size after it."""
    media = clip.media
    if media.rotation % 180:
        return _Format(clip.rate, media.coded_height, media.coded_width, 1 / media.pixel_aspect)
    return _Format(clip.rate, media.coded_width, media.coded_height, media.pixel_aspect)


def _add_format(resources: Element, video_format: _Format) -> str:
    format_id, (rate, width, height, aspect) = f"r{len(resources) + 1}", video_format
    attributes = {"frameDuration": _format_time(1, rate), "width": width, "height": height}
    if aspect != 1:
        attributes |= {"paspH": aspect.numerator, "paspV": aspect.denominator}
    add_element(resources, "format", id=format_id, **attributes)
    return format_id


def _add_asset(resources: Element, clip: EditClip, format_id: str) -> str:
    asset_id, tracks = f"r{len(resources) + 1}", clip.media.audio_tracks
    audio = {"hasAudio": 1, "audioSources": len(tracks), "audioChannels": sum(tracks)}
    asset = add_element(
        resources,
        "asset",
        id=asset_id,
        name=clip.source_name,
        start=_format_time(_get_asset_start(clip), clip.rate),
        duration=_format_time(clip.source_frame_count, clip.rate),
        format=format_id,
        hasVideo=1,
        **(audio if tracks else {}),
    )
    add_element(asset, "media-rep", kind="original-media", src=clip.source_url)
    return asset_id


def _format_time(frame_count: int, rate: Fraction) -> str:
    return f"{frame_count * rate.denominator}/{rate.numerator}s"
