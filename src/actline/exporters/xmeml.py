"""Edits as Final Cut 7's XML (xmeml), for Premiere, which does not probe the media files."""

import math
from fractions import Fraction
from itertools import accumulate, pairwise
from xml.etree.ElementTree import Element

from actline.exporters.edit_list import EditClip, EditList, Placement
from actline.exporters.xml_tree import add_children, add_element, serialize_xml
from actline.results import MediaInfo, Timeline

Values = dict[str, object]

# The format names a pixel aspect ratio by `pixelaspectratio` and `anamorphic`.
_PIXEL_ASPECTS = {
    ("square", "FALSE"): 1,
    ("NTSC-601", "FALSE"): 10 / 11,
    ("NTSC-601", "TRUE"): 40 / 33,
    ("PAL-601", "FALSE"): 12 / 11,
    ("PAL-601", "TRUE"): 16 / 11,
    ("HD-(1440x1080)", "FALSE"): 4 / 3,
    ("HD-(1280x1080)", "FALSE"): 3 / 2,
}
_ASPECT_TOLERANCE = 0.025  # FFmpeg's SD ratios refer to 720 columns and the format's to 704.


def to_xmeml(edit: EditList) -> str:
    """Return a sequence with a video track and a linked audio track for each source channel."""
    root, reference = Element("xmeml", version="4"), edit.reference_clip
    placements, rate = list(edit.place_clips()), _describe_rate(reference.rate)
    sequence = add_element(root, "sequence", id="sequence-1")
    duration = sum(len(placement.record) for placement in placements)
    add_children(sequence, name=edit.name, duration=duration, rate=rate)
    media = add_element(sequence, "media")
    video, audio = add_element(media, "video"), add_element(media, "audio")
    frame = MediaInfo(reference.timeline.width, reference.timeline.height)
    add_children(video, format=_describe_video(frame, reference.rate))
    add_children(sequence, timecode=_describe_timecode(reference, 0))
    channel_count = max(sum(clip.media.audio_tracks) for clip in edit.clips)
    tracks = [add_element(parent, "track") for parent in [video] + [audio] * channel_count]
    file_ids: dict[str | None, str] = {}
    for number, placement in enumerate(placements, 1):
        clip = placement.clip
        links = _build_links(clip, number, tracks)
        for track, link in zip(tracks, links, strict=False):
            item = add_element(track, "clipitem", id=link["linkclipref"])
            add_children(item, name=clip.title, enabled="TRUE")
            add_children(item, **_describe_timing(placement, reference.rate))
            is_new_file = clip.timeline.path not in file_ids
            file_id = file_ids.setdefault(clip.timeline.path, f"file-{len(file_ids) + 1}")
            file = add_element(item, "file", id=file_id)
            if is_new_file:
                add_children(file, **_describe_file(clip))
            if link["mediatype"] == "audio":
                source_track = {"mediatype": "audio", "trackindex": link["trackindex"]}
                add_children(item, sourcetrack=source_track)
            else:
                add_children(item, filter=_build_filters(clip, reference.timeline))
                if clip.note:
                    marker = {"name": clip.title, "comment": clip.note}
                    add_children(item, marker=marker | {"in": placement.source.start, "out": -1})
            add_children(item, link=links)
    return serialize_xml(root, "<!DOCTYPE xmeml>\n")


def _build_links(clip: EditClip, number: int, tracks: list[Element]) -> list[Values]:
    """Address the clip's next item on the video track and on the track of each audio channel."""
    groups = [n for n, count in enumerate(clip.media.audio_tracks, 1) for _ in range(count)]
    return [
        {
            "linkclipref": f"clipitem-{number}-{channel}",
            "mediatype": "audio" if channel else "video",
            "trackindex": channel or 1,
            "clipindex": len(tracks[channel]) + 1,
            **({"groupindex": group} if channel else {}),
        }
        for channel, group in enumerate([0, *groups])
    ]


def _describe_timing(placement: Placement, sequence_rate: Fraction) -> Values:
    """Premiere and Resolve read `in` and `out` at the sequence's rate, whatever the file's is."""
    clip, source, record = placement
    return {
        "duration": math.floor(clip.source_frame_count * sequence_rate / clip.rate),
        "rate": _describe_rate(sequence_rate),
        "start": record.start,
        "end": record.stop,
        "in": source.start,
        "out": source.stop,
    }


def _describe_file(clip: EditClip) -> Values:
    audio = [
        {"channelcount": stop - first}
        | {"audiochannel": [{"sourcechannel": channel} for channel in range(first, stop)]}
        for first, stop in pairwise(accumulate(clip.media.audio_tracks, initial=1))
    ]
    return {
        "name": clip.source_name,
        "pathurl": clip.source_url.replace("file:///", "file://localhost/", 1),
        "rate": _describe_rate(clip.rate),
        "duration": clip.source_frame_count,
        "timecode": _describe_timecode(clip, clip.timecode_frame),
        "media": {"video": _describe_video(clip.media, clip.rate), "audio": audio},
    }


def _build_filters(clip: EditClip, sequence: Timeline) -> list[Values]:
    """Rotate the clip upright and fit it into the frame. Premiere does neither by itself."""
    media, filters = clip.media, []
    scale = min(sequence.width / clip.timeline.width, sequence.height / clip.timeline.height)
    if not _find_aspect_name(media.pixel_aspect):
        # Distort only shrinks: the height for a negative value, and the width for a positive one.
        aspect = float(media.pixel_aspect)
        scale *= max(aspect, 1)
        percent = 100 * (1 - aspect if aspect > 1 else 1 / aspect - 1)
        filters.append(_describe_filter("Distort", "deformation", aspect=percent))
    if scale != 1 or media.rotation:
        rotation = -90 if media.rotation == 270 else media.rotation
        motion = _describe_filter("Basic Motion", "basic", scale=100 * scale, rotation=rotation)
        filters.insert(0, motion)
    return filters


def _describe_filter(name: str, effect_id: str, **parameters: float) -> Values:
    effect: Values = {"name": name, "effectid": effect_id, "effectcategory": "motion"}
    effect |= {"effecttype": "motion", "mediatype": "video"}
    effect["parameter"] = [
        {"parameterid": key, "name": key.capitalize(), "value": f"{value:g}"}
        for key, value in parameters.items()
    ]
    return {"effect": effect}


def _find_aspect_name(aspect: Fraction) -> tuple[str, str] | None:
    errors = {name: abs(math.log(aspect / value)) for name, value in _PIXEL_ASPECTS.items()}
    nearest = min(errors, key=errors.__getitem__)
    return nearest if errors[nearest] <= _ASPECT_TOLERANCE else None


def _describe_video(media: MediaInfo, rate: Fraction) -> Values:
    aspect_name, anamorphic = _find_aspect_name(media.pixel_aspect) or ("square", "FALSE")
    if aspect_name == "HD-(1440x1080)" and media.coded_height == 720:
        aspect_name = "HD-(960x720)"
    size = {"width": media.coded_width, "height": media.coded_height}
    aspect = {"anamorphic": anamorphic, "pixelaspectratio": aspect_name}
    return {"samplecharacteristics": {"rate": _describe_rate(rate), **size, **aspect}}


def _describe_rate(rate: Fraction) -> Values:
    return {"timebase": round(rate), "ntsc": str(rate.denominator > 1).upper()}


def _describe_timecode(clip: EditClip, frame: int) -> Values:
    return {
        "rate": _describe_rate(clip.rate),
        "string": clip.timecode.format(frame),
        "frame": frame,
        "displayformat": clip.timecode.display_format,
    }
