import json
import os
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image

from actline import InputError
from actline.video.inputs import find_media, open_video
from actline.video.stream import ReadOptions
from videos import (
    HEIGHT,
    WIDTH,
    compute_mean_error,
    make_tag_setter,
    make_three_shots,
    read_all_frames,
    remux_video,
    write_video,
)

FORMATS = {
    "plain.mkv": {"options": {"g": "20"}},
    "open_gop.mp4": {"options": {"x264-params": "open-gop=1:keyint=12:scenecut=0:b-adapt=0"}},
    "open_gop_hevc.mp4": {
        "codec": "libx265",
        "options": {"g": "16"},
        "pixel_format": "yuv420p10le",
    },
    "live.webm": {"codec": "libvpx-vp9", "muxer_options": {"live": "1"}, "options": {"g": "30"}},
    "fragments.mp4": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2", "b": "2M"}},
    "h264.avi": {"options": {"g": "25"}},
    "raw.h264": {"options": {"g": "25"}},
    "stream.ts": {"options": {"g": "25"}},
    "interlaced.mpg": {
        "codec": "mpeg2video",
        "options": {"flags": "+ilme+ildct", "b": "2M", "bf": "2"},
    },
    "prores.mov": {"codec": "prores", "pixel_format": "yuv422p10le"},
    "av1.mp4": {"codec": "libsvtav1", "options": {"preset": "12"}},
    "flash.flv": {},
    "full_range.mp4": {"full_range": True, "configure": make_tag_setter(color_range=2)},
    "bt709.mp4": {"matrix": "ITU709", "configure": make_tag_setter(colorspace=1)},
    "vidéo 动作 (take 1): 100%d.mp4": {},
}


@pytest.fixture(scope="module", params=FORMATS)
def decoded_video(request, tmp_path_factory):
    path = write_video(
        tmp_path_factory.mktemp("formats") / request.param,
        make_three_shots(),
        **FORMATS[request.param],
    )
    video = open_video(path)
    return video, *read_all_frames(video)


def assert_decodes_to_three_shots(video, tolerance=3):
    times, images = read_all_frames(video)
    assert (video.display.width, video.display.height) == (WIDTH, HEIGHT)
    assert video.duration == pytest.approx(6)
    assert times == pytest.approx(np.arange(150) / 25)
    assert max(map(compute_mean_error, images, make_three_shots(), strict=True)) < tolerance
    assert video.damage is None


def test_all_formats_decode_to_same_times_and_pixels(decoded_video):
    assert decoded_video[0].frame_count == 150
    assert_decodes_to_three_shots(decoded_video[0], tolerance=3.5)


@given(st.lists(st.integers(0, 149), min_size=1, max_size=8).map(sorted))
def test_get_frames_at_matches_sequential_decoding(decoded_video, indices):
    video, _, images = decoded_video
    render = video.create_renderer(WIDTH, HEIGHT)
    assert np.array_equal(
        [render(frame) for frame in video.get_frames_at(indices)], images[indices]
    )
    assert video.damage is None


def test_start_and_end_select_frame_range(decoded_video):
    video, times, images = decoded_video
    part = open_video(video.path, ReadOptions(start=2.49, end=4.0))
    assert part.span == range(62, 100)
    part_times, part_images = read_all_frames(part)
    assert part_times == pytest.approx(times[62:100])
    assert np.array_equal(part_images, images[62:100])


def test_get_frames_at_skips_unrelated_gops(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_three_shots(), options={"g": "10"})
    with av.open(path) as file:
        middle = [packet for packet in file.demux() if packet.size][60]
    content = bytearray(path.read_bytes())
    content[middle.pos : middle.pos + middle.size] = bytes(middle.size)
    path.write_bytes(content)
    video = open_video(path)
    assert len(list(video.get_frames_at([5, 145]))) == 2
    assert video.damage is None
    read_all_frames(video)
    assert "damaged at 2." in video.damage


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, quarter_turns, mirrored):
    stored = np.rot90(
        make_three_shots()[:, :, :: -1 if mirrored else 1], -quarter_turns, axes=(1, 2)
    )

    def set_rotation(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=mirrored)

    assert_decodes_to_three_shots(
        open_video(write_video(tmp_path / "a.mp4", stored, configure=set_rotation))
    )


def test_pixel_aspect_is_applied(tmp_path):
    squeezed = [np.asarray(Image.fromarray(f).resize((120, HEIGHT))) for f in make_three_shots()]
    path = write_video(
        tmp_path / "a.mp4", squeezed, configure=make_tag_setter(sample_aspect_ratio=Fraction(4, 3))
    )
    assert_decodes_to_three_shots(open_video(path))


@pytest.mark.parametrize(
    ("name", "shift", "hidden_count"), [("late.ts", 600, 0), ("edit.mp4", -1, 25)]
)
def test_time_starts_at_first_displayed_frame(tmp_path, name, shift, hidden_count):
    frames = np.concatenate([make_three_shots()[150 - hidden_count :], make_three_shots()])
    source = write_video(tmp_path / "source.mp4", frames)
    assert_decodes_to_three_shots(open_video(remux_video(source, tmp_path / name, shift=shift)))


def test_stream_starting_mid_gop_decodes_from_first_key_frame(tmp_path):
    frames = np.concatenate([make_three_shots()[:25], make_three_shots()])
    source = write_video(tmp_path / "a.ts", frames, options={"g": "25", "sc_threshold": "0"})
    assert_decodes_to_three_shots(open_video(remux_video(source, tmp_path / "b.ts", skip=7)))


def test_concatenated_streams_of_different_sizes_decode_continuously(tmp_path):
    larger = [np.asarray(Image.fromarray(f).resize((240, 180))) for f in make_three_shots()[75:]]
    parts = (
        write_video(tmp_path / "a.ts", make_three_shots()[:75]),
        write_video(tmp_path / "b.ts", larger),
    )
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_decodes_to_three_shots(open_video(tmp_path / "joined.ts"))


def test_variable_frame_rate_preserves_timestamps(tmp_path):
    indices = [*range(50), *range(50, 100, 3), *range(100, 150)]
    video = open_video(write_video(tmp_path / "a.mkv", make_three_shots()[indices], pts=indices))
    assert read_all_frames(video)[0] == pytest.approx(np.array(indices) / 25)
    assert video.get_frame_indices_at(4.0) == 67
    assert video.damage is None


def test_untagged_hd_is_read_as_bt709(tmp_path):
    green = np.full((2, 720, 1280, 3), (30, 200, 60), np.uint8)
    path = write_video(tmp_path / "a.y4m", green, codec="rawvideo", matrix="ITU709")
    assert compute_mean_error(read_all_frames(open_video(path))[1], green[0, 0, 0]) < 1.5


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_is_tone_mapped(tmp_path, transfer):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (make_three_shots()[:3] / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == 16:
        power = (nits / 10000) ** (2610 / 16384)
        code = ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)
    else:
        luma = nits @ [0.2627, 0.6780, 0.0593] / 1000
        scene = nits / 1000 * luma[..., None] ** (-1 / 6)
        high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-6)) + 0.55991073
        code = np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    path = write_video(
        tmp_path / "a.mp4",
        (code * 65535).astype(np.uint16),
        pixel_format="yuv420p10le",
        matrix="BT2020",
        options={"crf": "5"},
        configure=make_tag_setter(color_trc=transfer, color_primaries=9, colorspace=9),
    )
    assert compute_mean_error(read_all_frames(open_video(path))[1], make_three_shots()[:3]) < 3


@given(st.integers(0, 100), st.integers(0, 80), st.integers(1, 60), st.integers(1, 40))
def test_crop_returns_requested_rectangle(x, y, width, height):
    video = open_video(make_three_shots()[:1], ReadOptions(crop=(x, y, width, height)))
    expected = make_three_shots()[:1, y : y + height, x : x + width]
    assert np.array_equal(read_all_frames(video, (width, height))[1], expected)
    assert read_all_frames(video, (224, 224))[1].mean() == pytest.approx(expected.mean(), abs=2)


def test_still_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(make_three_shots()[0])).save(tmp_path / "a.JPG", exif=exif, quality=95)
    assert (
        compute_mean_error(
            read_all_frames(open_video(tmp_path / "a.JPG"))[1], make_three_shots()[0]
        )
        < 2
    )


def test_sixteen_bit_stills_are_scaled_not_clipped(tmp_path):
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save(tmp_path / "a.png")
    assert compute_mean_error(read_all_frames(open_video(tmp_path / "a.png"))[1], 128) < 1


def test_frame_directory_is_read_in_numeric_order(tmp_path):
    for index, frame in enumerate(make_three_shots(), 1):
        Image.fromarray(frame).save(tmp_path / f"frame{index}.png", compress_level=0)
    assert_decodes_to_three_shots(open_video(tmp_path, ReadOptions(fps=25)))
    (tmp_path / "frame51.png").write_text("broken")
    video = open_video(tmp_path, ReadOptions(fps=25))
    read_all_frames(video)
    assert "frame51.png" in video.damage


@pytest.mark.parametrize(
    "name", ["plain.mkv", "live.webm", "fragments.mp4", "mpeg4.avi", "stream.ts"]
)
@pytest.mark.parametrize("fraction", [0.55, 0.93])
def test_truncation_is_detected_without_decoding(tmp_path, name, fraction):
    path = write_video(tmp_path / name, make_three_shots(), **FORMATS[name])
    os.truncate(path, int(path.stat().st_size * fraction))
    video = open_video(path)
    assert f"truncated: read {video.frame_count} frames" in video.damage
    assert compute_mean_error(read_all_frames(video)[1][:40], make_three_shots()[:40]) < 3


@pytest.mark.parametrize(
    "name", ["plain.mkv", "open_gop.mp4", "stream.ts", "live.webm", "mpeg4.avi"]
)
def test_zeroed_bytes_are_reported_and_intact_frames_decode(tmp_path, name):
    path = write_video(tmp_path / name, make_three_shots(), **FORMATS[name])
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 3000] = bytes(3000)
    path.write_bytes(content)
    video = open_video(path)
    images = read_all_frames(video)[1]
    assert video.damage is not None
    assert compute_mean_error(images[:25], make_three_shots()[:25]) < 3


def test_matroska_damage_after_last_key_frame_is_reported(tmp_path):
    path = write_video(tmp_path / "a.mkv", make_three_shots())
    content = bytearray(path.read_bytes())
    content[-6000:-3000] = bytes(3000)
    path.write_bytes(content)
    video = open_video(path)
    assert f"read {video.frame_count} frames" in video.damage


def test_wrong_header_frame_count_is_ignored(tmp_path):
    path = write_video(tmp_path / "a.avi", make_three_shots(), **FORMATS["mpeg4.avi"])
    content = path.read_bytes()
    path.write_bytes(
        content[:300].replace((150).to_bytes(4, "little"), b"\xe8\3\0\0") + content[300:]
    )
    with av.open(path) as file:
        assert file.streams.video[0].frames == 1000
    assert_decodes_to_three_shots(open_video(path))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.mp4", b"", "is empty"),
        ("text.mp4", b"not a video", "not a video"),
        ("notes.txt", b"some notes\n" * 500, "not a video"),
        ("list.ffconcat", b"ffconcat version 1.0\nfile other.mp4\n", "not a video"),
        ("text.jpg", b"not a picture", "not a picture"),
        ("huge.y4m", b"YUV4MPEG2 W16000 H16000 F25:1\nFRAME\n", "limit"),
    ],
)
def test_open_video_error_names_file_and_cause(tmp_path, clean_video, name, content, cause):
    (tmp_path / "other.mp4").write_bytes(clean_video.read_bytes())
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        open_video(tmp_path / name)


def test_find_media_skips_hidden_files_and_result_directories(tmp_path):
    for name in ("b/10.MP4", "b/9.mov", "a.jpg", "._a.jpg", "n.txt", "r/1.mp4", "r/.actline.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_media(tmp_path) == [tmp_path / name for name in ("a.jpg", "b/9.mov", "b/10.MP4")]


def test_find_media_follows_symlinks_once_and_warns_of_unknown_types(tmp_path, caplog):
    for name in ("in/a.m2t", "in/b.360", "in/c.xyz", "elsewhere/d.dav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert [path.name for path in find_media(tmp_path / "in")] == ["a.m2t", "b.360", "d.dav"]
    assert "c.xyz" in caplog.text


def test_real_unusual_formats_match_reference_pixels(data_directory):
    def read_images(name, fps=None):
        video = open_video(data_directory / "awkward" / name, ReadOptions(fps=fps))
        render = video.create_renderer(80, 60)
        return [
            render(frame)
            for frame in video.get_frames_at(video.get_frame_indices_at([0.4, 2.0, 4.4]))
        ]

    reference = read_images("clean.mp4")
    tolerances = {"grayscale.mp4": 14, "interlaced.mpg": 9, "animated.gif": 7, "hdr_hlg.mp4": 5}
    for name, expected in json.loads(
        (data_directory / "awkward/expected.json").read_text()
    ).items():
        if expected != "error" and expected["cuts"]:
            actual = read_images(name, expected.get("fps"))
            if name != "ntsc_29.97.mp4":  # Its cuts come 2 ms later, after the requested times.
                assert compute_mean_error(actual, reference) < tolerances.get(name, 3.2), name
