"""Generators of small synthetic videos for the tests."""

import os
from fractions import Fraction
from functools import cache

import av
import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 160, 120
_CODEC_OPTIONS = {
    # Otherwise x264's output differs between runs with AVX-512, and with the number of cores.
    "libx264": {"x264opts": "cpu-independent=1", "threads": "1"},
    "libx265": {"x265-params": "log-level=none"},
}


def make_shot(seed, frames, size=(WIDTH, HEIGHT)):
    """A slow pan over a smooth, colourful texture."""
    rng = np.random.default_rng(seed)
    canvas_size = size[0] + frames, size[1]
    layers = [
        Image.fromarray(
            rng.integers(0, 256, (rows, rows * canvas_size[0] // canvas_size[1], 3), np.uint8)
        )
        for rows in (3, 9)
    ]
    coarse, fine = (
        np.asarray(layer.resize(canvas_size, Image.Resampling.BICUBIC)) for layer in layers
    )
    canvas = (0.7 * coarse + 0.3 * fine).astype(np.uint8)
    return np.stack([canvas[:, i : i + size[0]] for i in range(frames)])


@cache
def make_three_shots():
    """Six seconds at 25 frames a second, with cuts at frames 50 and 100."""
    return np.concatenate([make_shot(seed, 50) for seed in (1, 2, 3)])


def make_fade_in(seed):
    return (make_shot(seed, 1)[0] * np.linspace(0.15, 1, 16)[:, None, None, None]).astype(np.uint8)


def make_pan(seed, speed):
    return make_shot(seed, 120)[:: 2 * speed][:12] if speed else make_shot(seed, 1).repeat(12, 0)


def draw_shape(shape, seed):
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (96, 96), "white")
    draw, (a, b) = ImageDraw.Draw(image), rng.integers([5, 65], [30, 90]).tolist()
    colour = tuple(rng.integers(0, 160, 3).tolist())
    if shape in ("circle", "square"):
        (draw.ellipse if shape == "circle" else draw.rectangle)((a, a, b, b), colour)
    lines = {
        "cross": [(a, a, b, b), (a, b, b, a)],
        "stripes": [(0, y, 96, y) for y in range(a, 96, 14)],
    }
    for line in lines.get(shape, ()):
        draw.line(line, colour, 7)
    return image


def write_video(
    path,
    frames,
    *,
    codec="libx264",
    rate=25,
    pts=None,
    pixel_format="yuv420p",
    options=None,
    muxer=None,
    muxer_options=None,
    matrix="ITU601",
    full_range=False,
    configure=None,
    tags=None,
    tone=None,
):
    """`pts` is in frames. `tone` maps times in seconds to the amplitude of a sine wave."""
    with av.open(f"file:{path}", "w", format=muxer, container_options=muxer_options or {}) as file:
        file.metadata.update(tags or {})
        defaults = {"crf": "16", **_CODEC_OPTIONS.get(codec, {})}
        stream = file.add_stream(codec, rate, options=defaults | (options or {}))
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        if configure:
            configure(stream)
        audio_stream = file.add_stream("aac", 48000, layout="mono") if tone else None
        colours = {"dst_colorspace": matrix, "dst_color_range": "JPEG" if full_range else "MPEG"}
        for frame_pts, image in zip(pts or range(len(frames)), frames, strict=True):
            source_format = "rgb48le" if image.dtype == np.uint16 else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), source_format)
            frame = frame.reformat(
                format=pixel_format, **(colours if "yuv" in pixel_format else {})
            )
            frame.pts, frame.time_base = frame_pts, 1 / Fraction(rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if audio_stream:
            times = np.arange(round(len(frames) / rate * 48000)) / 48000
            wave = (tone(times) * np.sin(2 * np.pi * 440 * times)).astype(np.float32)
            samples = av.AudioFrame.from_ndarray(wave[None], "fltp", "mono")
            samples.sample_rate, samples.pts = 48000, 0
            file.mux(audio_stream.encode(samples) + audio_stream.encode())
    if codec == "libsvtav1" and hasattr(os, "sched_setscheduler"):
        # As root it takes real-time priority, which would starve the other test process.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def make_tag_setter(**values):
    def configure(stream):
        for name, value in values.items():
            setattr(stream.cctx, name, value)

    return configure


def remux_video(source, target, *, shift=0.0, skip=0):
    """Copy packets without decoding, `shift` seconds later and without the first `skip`."""
    with av.open(source) as input_file, av.open(target, "w") as output_file:
        stream = output_file.add_stream_from_template(input_file.streams.video[0])
        for packet in [p for p in input_file.demux(video=0) if p.size][skip:]:
            ticks = round(shift / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
            output_file.mux(packet)
    return target


def read_all_frames(video, size=(WIDTH, HEIGHT)):
    render = video.create_renderer(*size)
    times, images = zip(
        *((time, render(frame)) for time, frame in video.iter_frames()), strict=True
    )
    return np.array(times), np.stack(images)


def compute_mean_error(a, b):
    return np.abs(np.asarray(a, float) - b).mean()
