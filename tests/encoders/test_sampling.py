"""Which frames a clip is read from."""

from itertools import pairwise
from unittest.mock import patch

import numpy as np
from hypothesis import given, strategies as st

import actline
from actline.encoders.sampling import ClipSampler, snap_to_keyframes
from actline.video.inputs import open_video
from actline.video.packets import PacketReader
from actline.video.stream import ReadOptions
from videos import make_shot, write_video


def count_decoded_frames(indices, keyframes):
    starts = [max(keyframe for keyframe in keyframes if keyframe <= index) for index in indices]
    pairs = zip(starts, indices, strict=True)
    return len({frame for start, index in pairs for frame in range(start, index + 1)})


@given(st.sets(st.integers(1, 299), max_size=40), st.integers(0, 100), st.integers(1, 200))
def test_snapped_frames_stay_in_their_segments_and_cost_no_more(later_keyframes, start, length):
    video = open_video(np.zeros((300, 2, 2, 3), np.uint8), ReadOptions(fps=25))
    keyframes, span = [0, *sorted(later_keyframes)], (start / 25, (start + length) / 25)
    indices = ClipSampler().get_frame_indices(video, span)
    with patch.object(type(video), "keyframe_indices", np.array(keyframes)):
        snapped = snap_to_keyframes(video, span, indices)
    segments = pairwise(start + length * np.arange(9) / 8)
    for before, after, (first, stop) in zip(indices, snapped, segments, strict=True):
        assert after == before or (after in later_keyframes and first <= after <= stop)
    assert snapped == sorted(snapped)
    assert count_decoded_frames(snapped, keyframes) <= count_decoded_frames(indices, keyframes)


def test_clip_with_frequent_keyframes_decodes_only_those():
    options = {"g": "25", "sc_threshold": "0", "bf": "0"}
    clip, packets = write_video("a.mp4", make_shot(1, 250), options=options), []

    def record_packets(*arguments, read=PacketReader.read):
        for index, packet in read(*arguments):
            packets.append(index)
            yield index, packet

    with patch.object(PacketReader, "read", record_packets):
        result = actline.recognize(clip, cache=False)
    assert len(packets) > 6 and all(index % 25 == 0 for index in packets)
    (segment,) = actline.analyze(clip, cache=False).segments
    assert segment.actions == result.actions
