"""Exports, read back by OpenTimelineIO, and clips, read back frame by frame."""

import json
import struct
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from hypothesis import given, strategies as st

import actline
from actline.exporters.edit_list import EditClip, EditList
from actline.exporters.formats import render_edit
from actline.results import MediaInfo
from actline.video.inputs import open_video
from actline.video.timecode import Timecode
from timelines import build_timeline, save_timeline
from videos import (
    compute_mean_error,
    make_tag_setter,
    make_three_shots,
    read_all_frames,
    write_video,
)

FILM, NTSC = Fraction(24000, 1001), Fraction(30000, 1001)


def render(name, result):
    ((_, text),) = render_edit(EditList.from_timeline(result), name, "")
    return text


to_edl, to_otio = partial(render, "edl"), partial(render, "otio")


def parse_xml(name, result):
    return ElementTree.fromstring(render(name, result))


def get_seconds(element, attribute):
    return Fraction(element.get(attribute).removesuffix("s"))


def get_filters(clip_item):
    """Return the parameter values of each xmeml filter, by name."""
    return {
        effect.findtext("name"): {
            parameter.findtext("parameterid"): float(parameter.findtext("value"))
            for parameter in effect.iter("parameter")
        }
        for effect in clip_item.findall("filter/effect")
    }


def import_opentimelineio():
    return pytest.importorskip("opentimelineio")  # It has no wheel, so .ci/run builds it.


def parse(text, adapter, rate):
    options = {"rate": float(rate)} if adapter == "cmx_3600" else {}
    return import_opentimelineio().adapters.read_from_string(text, adapter, **options)


def parse_clips(text, adapter, rate):
    return list(parse(text, adapter, rate).find_clips())


def get_source_frames(clip):
    return round(clip.source_range.start_time.value), round(
        clip.source_range.end_time_exclusive().value
    )


@given(
    st.integers(0, 2_500_000),
    st.sampled_from([(FILM, 0), (25, 0), (NTSC, 0), (NTSC, 2), (2 * NTSC, 4)]),
)
def test_timecode_agrees_with_opentimelineio(frames, numbering):
    rate, dropped = numbering
    frames %= round(23 * 3600 * rate)
    timecode = Timecode(round(rate), dropped)
    text = timecode.format(frames)
    otio = import_opentimelineio()
    assert otio.opentime.from_timecode(text, float(rate)).value == frames
    assert text == otio.opentime.to_timecode(
        otio.opentime.RationalTime(frames, float(rate)), float(rate), bool(dropped)
    )
    assert timecode.parse(text) == frames


@pytest.mark.parametrize(("export", "adapter"), [(to_otio, "otio_json"), (to_edl, "cmx_3600")])
@pytest.mark.parametrize(
    ("rate", "start", "origin"),
    [
        (FILM, None, 0),
        (FILM, "01:00:00:00", 86400),
        (NTSC, "01:00:00:00", 108000),
        (NTSC, "01:00:00;00", 107892),
    ],
)
def test_export_does_not_drift_over_90_minutes(export, adapter, rate, start, origin):
    frames = [*range(0, round(5400 * rate), 1799), round(5400 * rate)]
    result = build_timeline(["run"] * (len(frames) - 1), frames, rate, timecode=start)
    clips = parse_clips(export(result), adapter, rate)
    assert [get_source_frames(clip) for clip in clips] == [
        (origin + s.start_frame, origin + s.end_frame) for s in result.segments
    ]
    assert round(parse(export(result), adapter, rate).duration().value) == frames[-1]


def test_exports_carry_names_and_only_known_labels():
    result = build_timeline(("run\n002  AX V C", None, "jump"), path="/videos/A001 take#2.mov")
    edl, tracks = to_edl(result), to_otio(result)
    assert "wild guess" not in edl + tracks
    events = parse_clips(edl, "cmx_3600", 25)
    assert [event.name for event in events] == ["A001 take#2.mov"] * 3
    assert list(events[2].metadata["cmx_3600"]["comments"]) == ["COMMENT: jump"]
    clips = parse_clips(tracks, "otio_json", 25)
    assert [clip.name for clip in clips[1:]] == ["Shot 2", "jump"]
    assert clips[0].media_reference.target_url == "/videos/A001 take#2.mov"


def test_exports_use_source_timecode(cli):
    write_video("A007.mov", make_three_shots(), rate=NTSC, tags={"timecode": "10:20:30;15"})
    cli("split", "A007.mov", "--export", "csv,VTT,otio,edl", "--out", "out")
    edl = Path("out/A007/timeline.edl").read_text()
    assert "FCM: DROP FRAME" in edl
    assert "002  A007     V     C        10:20:32;05 10:20:33;25 00:00:01;20 00:00:03;10" in edl
    events = parse_clips(edl, "cmx_3600", NTSC)
    clips = parse_clips(Path("out/A007/timeline.otio").read_text(), "otio_json", NTSC)
    assert list(map(get_source_frames, events)) == list(map(get_source_frames, clips))


def test_exports_replace_undecodable_reel_bytes():
    path = Path(write_video("a.mkv", make_three_shots(), tags={"reel_name": "Aqqq"}))
    path.write_bytes(path.read_bytes().replace(b"Aqqq", b"A\xe9\xffq"))
    assert open_video(path).reel == "A??q"
    actline.split(path, out="out", export="edl,otio,fcpxml,xml")


def test_otio_and_edl_include_audio():
    write_video("a.mp4", make_three_shots(), tone=get_beep_amplitude)
    result = actline.split("a.mp4")
    edit, edl = parse(to_otio(result), "otio_json", 25), parse(to_edl(result), "cmx_3600", 25)
    video, audio = edit.tracks
    assert (video.kind, audio.kind) == ("Video", "Audio")
    assert list(map(get_source_frames, video)) == list(map(get_source_frames, audio))
    assert [t.kind for t in edl.tracks] == ["Video", "Audio"]
    assert len(parse(to_edl(build_timeline(audio_channels=2)), "cmx_3600", 25).audio_tracks()) == 2


def test_edl_splits_after_999_events():
    save_timeline(build_timeline(["run"] * 1500, range(0, 3001, 2)), "edl")
    lists = [Path("out/match", name).read_text() for name in ("timeline.edl", "timeline-2.edl")]
    events = [clip for text in lists for clip in parse_clips(text, "cmx_3600", 25)]
    assert list(map(get_source_frames, events)) == [(n, n + 2) for n in range(0, 3000, 2)]
    assert "\n999  " in lists[0] and "\n001  " in lists[1]


@pytest.mark.parametrize(("rate", "end"), [(120, "00:00:01:15"), (Fraction(1, 2), "00:05:00:00")])
def test_edl_keeps_duration_at_nonstandard_rate(rate, end):
    assert to_edl(build_timeline(rate=rate)).split("\n\n")[-1].splitlines()[0].endswith(end)


def test_read_timecode_rescales_half_rate_track():
    path = write_video(
        Path("a.mov"), make_three_shots(), rate=2 * NTSC, tags={"timecode": "00:00:01:00"}
    )
    assert open_video(path).timecode == "00:00:01:00"
    # Frame 70 of a track that counts 30 a second is frame 20 of the third second at 60.
    fast, slow = struct.pack(">IIB", 60000, 1001, 60), struct.pack(">IIB", 30000, 1001, 30)
    path.write_bytes(
        path.read_bytes().replace(fast, slow).replace(b"mdat\0\0\0\x3c", b"mdat\0\0\0\x46")
    )
    assert open_video(path).timecode == "00:00:02:20"


@pytest.fixture
def render_selects():
    """Three clips of two sources: one in drop-frame with audio, and a silent one at 25."""
    camera = build_timeline(
        rate=NTSC, frames=(0, 60, 120, 180), timecode="10:00:00;00", audio_channels=2
    )
    other = build_timeline(path="/videos/<b> & é.mov", timecode="01:00:00:00")
    hits = (camera, 1), (other, 2), (camera, 0)
    clips = [EditClip(t, t.segments[n], "a <b>", "a note", t.frame_rate) for t, n in hits]
    return lambda name: next(render_edit(EditList("found", clips), name, ""))[1]


def test_otio_and_edl_mix_rates_and_timecodes(render_selects):
    edit = parse(render_selects("otio"), "otio_json", NTSC)
    assert list(map(get_source_frames, edit.tracks[0])) == [
        (1078980, 1079040),
        (90100, 90150),
        (1078920, 1078980),
    ]
    assert [item.schema_name() for item in edit.tracks[1]] == ["Clip", "Gap", "Clip"]
    edl = render_selects("edl")
    assert "AA/V  C        10:00:02;00 10:00:04;00 00:00:00;00" in edl
    assert "FCM: NON-DROP FRAME\n002  b        V     C        01:00:04:00 01:00:06:00" in edl


def test_fcpxml_mixes_rates_and_timecodes(render_selects):
    root = ElementTree.fromstring(render_selects("fcpxml"))
    assets = {asset.get("id"): asset for asset in root.iter("asset")}
    clips = list(root.iter("asset-clip"))
    asset_starts = [get_seconds(assets[clip.get("ref")], "start") for clip in clips]
    assert asset_starts == [1078920 / NTSC, 3600, 1078920 / NTSC]
    # The first frame of the 29.97 fps sequence after 01:00:04:00 is 108012.
    assert [get_seconds(clip, "start") * NTSC for clip in clips] == [1078980, 108012, 1078920]
    assert [get_seconds(clip, "offset") * NTSC for clip in clips] == [0, 60, 119]
    assert clips[1].find("conform-rate").attrib == {"scaleEnabled": "0", "srcFrameRate": "25"}
    assert [asset.get("audioChannels") for asset in assets.values()] == ["2", None]


def test_fcpxml_validates_against_dtd(render_selects, data_directory):
    from lxml import etree

    dtd = etree.DTD(data_directory / "editors/fcpxml/FCPXMLv1_9.dtd")
    media = MediaInfo(90, 120, Fraction(4, 3), audio_tracks=(2, 1))
    for text in (render_selects("fcpxml"), render("fcpxml", build_timeline(media=media))):
        dtd.assertValid(etree.fromstring(text.encode()))


def test_xmeml_round_trips_through_opentimelineio(render_selects):
    edit = parse(render_selects("xml"), "fcp_xml", NTSC)
    video, left, right = ([*track.find_clips()] for track in edit.tracks)
    starts = [
        (c.source_range.start_time - c.available_range().start_time).to_seconds() for c in video
    ]
    assert starts == pytest.approx([2.002, 4.004, 0]) and (len(left), len(right)) == (2, 2)
    assert (
        video[1].media_reference.target_url == "file://localhost/videos/%3Cb%3E%20%26%20%C3%A9.mov"
    )


@given(
    st.sampled_from([FILM, 24, 25, NTSC, 50, 2 * NTSC]),
    st.sampled_from([FILM, 25, NTSC, 30, 60]),
    st.sampled_from([None, "01:00:00:00", "13:07:41:11"]),
    st.integers(1, 100_000),
    st.integers(10, 500),
)
def test_mixed_rate_clip_is_on_sequence_grid_and_within_segment(
    rate, sequence_rate, timecode, first, length
):
    source = build_timeline(("a", "b"), (0, first, first + length), rate, timecode=timecode)
    reference = replace(build_timeline(rate=sequence_rate), path="/videos/other.mov", height=2000)
    hits = (source, 1), (reference, 0), (reference, 1)
    edit = EditList("", [EditClip(t, t.segments[n], "", "", t.frame_rate) for t, n in hits])
    fcpxml, xmeml = (
        ElementTree.fromstring(next(render_edit(edit, name, ""))[1]) for name in ("fcpxml", "xml")
    )
    clip, item = fcpxml.find(".//asset-clip"), xmeml.find(".//clipitem")
    start, duration = get_seconds(clip, "start"), get_seconds(clip, "duration")
    assert (start * sequence_rate).denominator == (duration * sequence_rate).denominator == 1
    start -= get_seconds(fcpxml.find(f".//asset[@id='{clip.get('ref')}']"), "start")
    frame_duration = 1 / Fraction(sequence_rate)
    xmeml_range = [int(item.findtext(tag)) * frame_duration for tag in ("in", "out")]
    for actual_start, actual_end in ((start, start + duration), xmeml_range):
        assert 0 <= actual_start - first / Fraction(rate) < frame_duration
        assert 0 <= (first + length) / Fraction(rate) - actual_end < frame_duration
    assert item.findtext("rate/timebase") == str(round(sequence_rate))
    assert item.findtext("file/rate/timebase") == str(round(rate))


@pytest.mark.parametrize(("counterclockwise", "clockwise"), [(-90, 90), (90, -90), (180, 180)])
def test_rotated_source_is_upright_in_xmeml_and_fcpxml(counterclockwise, clockwise):
    write_video(
        "a.mp4",
        make_three_shots()[:5],
        configure=lambda s: s.set_display_rotation(counterclockwise),
    )
    result = actline.split("a.mp4")
    xmeml, size = parse_xml("xml", result), ["160", "120"] if clockwise == 180 else ["120", "160"]
    assert [xmeml.findtext(f".//format//{tag}") for tag in ("width", "height")] == size
    assert [xmeml.findtext(f".//file//{tag}") for tag in ("width", "height")] == ["160", "120"]
    assert get_filters(xmeml.find(".//clipitem")) == {
        "Basic Motion": {"scale": 100, "rotation": clockwise}
    }
    (video_format,) = parse_xml("fcpxml", result).iter("format")
    assert [video_format.get("width"), video_format.get("height")] == size


def test_xmeml_scales_clips_to_fit_sequence():
    sizes = (1920, 1080), (1280, 720), (540, 960), (3840, 1000)
    sources = [replace(build_timeline(path=f"/{w}.mov"), width=w, height=h) for w, h in sizes]
    edit = EditList("", [EditClip(t, t.segments[0], "", "", t.frame_rate) for t in sources])
    items = ElementTree.fromstring(next(render_edit(edit, "xml", ""))[1]).iter("clipitem")
    scales = [get_filters(item).get("Basic Motion", {}).get("scale") for item in items]
    assert scales == [None, 150, 112.5, 50]


@pytest.mark.parametrize(
    ("width", "height", "aspect", "name", "anamorphic", "distortion"),
    [
        (1440, 1080, "4/3", "HD-(1440x1080)", "FALSE", None),
        (960, 720, "4/3", "HD-(960x720)", "FALSE", None),
        (720, 480, "8/9", "NTSC-601", "FALSE", None),
        (720, 480, "32/27", "NTSC-601", "TRUE", None),
        (720, 576, "16/15", "PAL-601", "FALSE", None),
        (720, 576, "64/45", "PAL-601", "TRUE", None),
        (960, 1080, "2/1", "square", "FALSE", -100),
    ],
)
def test_exports_declare_pixel_aspect(width, height, aspect, name, anamorphic, distortion):
    def set_aspect(stream):
        stream.cctx.sample_aspect_ratio = Fraction(aspect)

    write_video("a.mp4", np.zeros((2, height, width, 3), np.uint8), configure=set_aspect)
    result = actline.split("a.mp4")
    item = parse_xml("xml", result).find(".//clipitem")
    actual = [item.findtext(f"file//{tag}") for tag in ("width", "pixelaspectratio", "anamorphic")]
    assert actual == [str(width), name, anamorphic]
    filters = {"Basic Motion": {"scale": 200, "rotation": 0}, "Distort": {"aspect": distortion}}
    assert get_filters(item) == (filters if distortion else {})
    sequence_format, asset_format = parse_xml("fcpxml", result).iter("format")
    assert sequence_format.get("width") == str(round(width * Fraction(aspect)))
    assert asset_format.get("width") == str(width)
    assert f"{asset_format.get('paspH')}/{asset_format.get('paspV')}" == aspect


def test_fcpxml_ignores_timecode_without_tmcd_track():
    options = {"write_tmcd": "0", "movflags": "use_metadata_tags"}
    write_video(
        "a.mp4", make_three_shots(), tags={"timecode": "10:00:00:00"}, muxer_options=options
    )
    result = actline.split("a.mp4")
    fcpxml = parse_xml("fcpxml", result)
    assert get_seconds(fcpxml.find(".//asset"), "start") == 0
    assert [get_seconds(clip, "start") for clip in fcpxml.iter("asset-clip")] == [0, 2, 4]
    assert parse_xml("xml", result).findtext(".//file/timecode/string") == "10:00:00:00"


def test_fcpxml_reads_tmcd_track_with_invalid_drop_frame_flag():
    path = write_video(
        Path("a.mov"), make_three_shots()[:5], rate=24, tags={"timecode": "19:38:40:13"}
    )
    entry = b"tmcd" + bytes(7) + b"\1" + bytes(4)
    path.write_bytes(path.read_bytes().replace(entry + bytes(4), entry + b"\0\0\0\1"))
    with av.open(path) as container:
        assert not any("timecode" in stream.metadata for stream in container.streams)
    asset = parse_xml("fcpxml", actline.split(path)).find(".//asset")
    assert get_seconds(asset, "start") == Fraction(1697293, 24)


def test_exports_and_clips_keep_every_audio_track(clean_video):
    with av.open(clean_video) as source, av.open("a.mov", "w") as target:
        video = target.add_stream_from_template(source.streams.video[0])
        tracks = [target.add_stream("aac", 48000, layout=name) for name in ("stereo", "mono")]
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = video
            target.mux(packet)
        for track in tracks:
            silence = np.zeros((track.cctx.channels, 6 * 48000), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", track.cctx.layout.name)
            frame.sample_rate, frame.pts = 48000, 0
            target.mux(track.encode(frame) + track.encode())
    result = actline.split("a.mov", clips=True, out="out")
    assert open_video("out/a/clips/a-002.mp4").media.audio_tracks == (2, 1)

    xmeml = parse_xml("xml", result)
    assert [e.text for e in xmeml.findall(".//file/media/audio/channelcount")] == ["2", "1"]
    source_tracks = [
        [item.findtext("sourcetrack/trackindex") for item in track]
        for track in xmeml.findall("sequence/media/audio/track")
    ]
    assert source_tracks == [["1"] * 3, ["2"] * 3, ["3"] * 3]
    item_ids = {item.get("id") for item in xmeml.iter("clipitem")}
    assert {link.text for link in xmeml.iter("linkclipref")} == item_ids and len(item_ids) == 12

    fcpxml = parse_xml("fcpxml", result)
    assert [fcpxml.find(".//asset").get(f"audio{key}") for key in ("Sources", "Channels")] == [
        "2",
        "3",
    ]
    assert [e.get("srcCh") for e in fcpxml.iter("audio-channel-source")] == ["1, 2", "3"] * 3

    _, *audio_tracks = json.loads(to_otio(result))["tracks"]["children"]
    channels = [
        [tuple(c.values()) for c in track["children"][0]["metadata"]["Resolve_OTIO"]["Channels"]]
        for track in audio_tracks
    ]
    assert channels == [[(0, 0), (1, 0)], [(0, 1)]]


def get_beep_amplitude(times):
    """Nonzero only during the second shot."""
    return 0.5 * ((times >= 2) & (times < 4))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"options": {"g": "250", "sc_threshold": "0"}}),
        ("a.ts", {}),
        ("a.mkv", {"matrix": "ITU709", "configure": make_tag_setter(colorspace=1)}),
        ("rotated.mp4", {"configure": lambda stream: stream.set_display_rotation(90)}),
    ],
)
def test_clips_are_frame_exact_with_audio(tmp_path, name, options):
    source = write_video(tmp_path / name, make_three_shots(), tone=get_beep_amplitude, **options)
    save_timeline(build_timeline(path=str(source)), clips=True)
    files, original = sorted(Path("out").glob("*/clips/*")), open_video(source)
    assert [file.name for file in files] == [f"{source.stem}-00{n}.mp4" for n in (1, 2, 3)]
    for number, file in enumerate(files):
        clip = open_video(file)
        assert (clip.frame_count, clip.duration) == (50, pytest.approx(2))
        assert (clip.display.width, clip.display.height) == (
            original.display.width,
            original.display.height,
        )
        expected = read_all_frames(original)[1][50 * number : 50 * number + 50]
        assert max(map(compute_mean_error, read_all_frames(clip)[1], expected, strict=True)) < 3.5
        with av.open(file) as container:
            audio = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        assert len(audio) == pytest.approx(96000, abs=1024)
        amplitude = np.abs(audio[:96000]).reshape(100, -1).max(1)  # in steps of 20 ms
        assert np.array_equal(amplitude[1:-1] > 0.25, [number == 1] * 98)


def test_clips_cover_range_of_variable_rate_video(tmp_path):
    frame_numbers = [*range(50), *range(50, 100, 3), *range(100, 150)]
    source = write_video(tmp_path / "a.mkv", make_three_shots()[frame_numbers], pts=frame_numbers)
    result = actline.split(source, start=1, end=5, clips=True, export="edl")
    clips = [open_video(file) for file in sorted(Path("actline-results/a/clips").iterdir())]
    assert [clip.frame_count for clip in clips] == [25, 17, 25]
    assert [clip.duration for clip in clips] == pytest.approx([1, 2, 1])
    assert [get_source_frames(c) for c in parse_clips(to_edl(result), "cmx_3600", 25)] == [
        (25, 50),
        (50, 100),
        (100, 125),
    ]
