"""Reading a video's packets by their position in its `PacketIndex`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from actline.progress import record_heartbeat
from actline.video.container import open_container
from actline.video.index import PacketIndex

_SEEKABLE_FORMATS = ("mov", "matroska")  # Other formats are demuxed sequentially.
_MIN_SEEK_DISTANCE = 64  # packets


class PacketReader:
    def __init__(self, path: Path, index: PacketIndex) -> None:
        self._path, self._index = path, index
        self._container, self.stream = open_container(path)
        self._containers = [self._container]
        self._can_seek = (
            self._container.format.name.startswith(_SEEKABLE_FORMATS)
            and index.has_pts
            and bool((np.diff(index.positions) > 0).all())
        )
        self._next_index = 0
        self._packets = self._demux(self.stream)

    def read(self, first: int, last: int) -> Iterator[tuple[int, av.Packet[VideoStream]]]:
        """Yield (index, packet) from `first` to `last`, which must follow all earlier reads."""
        if self._can_seek and first - self._next_index > _MIN_SEEK_DISTANCE:
            self._seek(first)
        for packet in self._packets:
            packet_index, self._next_index = self._next_index, self._next_index + 1
            record_heartbeat()
            if packet_index >= first:
                yield packet_index, packet
            if packet_index >= last:
                return

    def close(self) -> None:
        for container in self._containers:
            container.close()

    def _seek(self, packet_index: int) -> None:
        positions = self._index.positions
        with suppress(av.FFmpegError, StopIteration):
            self._container.seek(int(self._index.pts[packet_index]), stream=self.stream)
            packets = self._demux(self.stream)
            first_packet = next(packets)
            self._next_index = int(np.searchsorted(positions, first_packet.pos or 0))
            if self._next_index <= packet_index and positions[self._next_index] == first_packet.pos:
                self._packets = chain([first_packet], packets)
                return
        # The file's seek table is wrong, so demux from the start.
        container, stream = open_container(self._path)
        self._containers.append(container)
        self._can_seek, self._next_index, self._packets = False, 0, self._demux(stream)

    @staticmethod
    def _demux(stream: VideoStream) -> Iterator[av.Packet[VideoStream]]:
        container = cast(InputContainer, stream.container)
        # `index_packets` has already recorded the same error.
        with suppress(av.FFmpegError, IndexError):
            yield from (packet for packet in container.demux(stream) if packet.size)
