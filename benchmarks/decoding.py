"""Clips a second through decoding and preprocessing alone, beside a loader for transformers.

python -m benchmarks.decoding DATA [COUNT]

No network runs, so this is the rate at which the cores could feed a GPU. Both read eight frames.
"""

import os
import sys
import time
from itertools import cycle, islice
from pathlib import Path

from actline.encoders.extractor import Clip, FeatureExtractor
from actline.encoders.xclip import XCLIP
from actline.execution.job import Job, JobFunction
from actline.parallel import get_core_count
from actline.results import Action
from actline.runtime.devices import DeviceConfig
from actline.video.inputs import find_media
from actline.video.source import VideoSource
from benchmarks.common import check_target, exit_with_status


class DecodeJob(Job[Action]):
    """`recognize` with a null engine."""

    def __init__(self) -> None:
        super().__init__({})
        self._extractor = FeatureExtractor.from_encoders([XCLIP], DeviceConfig(None, "float32"))

    def process(self, video: VideoSource) -> Action:
        def read_pixels(clips: list[Clip]) -> list[object]:
            return [clip.frames.get_pixels(range(8)) for clip in clips]

        request = self._extractor.build_request(video, (video.start, video.end))
        list(self._extractor.map_clips(read_pixels, video, [request], cache=False))
        return Action(video.name, 1)


def main(data: Path, count: int) -> None:
    from benchmarks.decoding import DecodeJob  # Workers cannot import it from __main__.
    from benchmarks.peers import time_loader

    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    paths = list(islice(cycle(find_media(data / "kinetics")), count))
    decode = JobFunction(DecodeJob)
    decode(paths[: 32 * get_core_count() // 4 + 2])  # It starts the workers.
    start = time.perf_counter()
    decode(paths)
    actual, peer = (
        count / (time.perf_counter() - start),
        count / time_loader(paths, get_core_count()),
    )
    print(f"{get_core_count()} cores, clips a second: actline {actual:.1f}, loader {peer:.1f}")
    check_target("speed against the loader", actual / peer, minimum=2)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 264)
    exit_with_status()
