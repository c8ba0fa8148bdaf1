"""The interface of the objects that receive a live stream's packets, frames and events."""

from collections.abc import Mapping

import av
from av.video.stream import VideoStream

from actline.events import Event
from actline.video.render import Display, Region


class Consumer:
    """Receives the packets, frames and events of every source. Each method does nothing by default.

    The methods run on the threads that read and analyse a source, so they must return quickly and
    be thread-safe. They must not modify their arguments. `source` is `Event.source`, and `time` is
    the stream time, which continues across reconnections and timestamp jumps.
    """

    def on_connect(self, source: str, stream: VideoStream) -> None:
        """Receive the stream of the following packets. It is valid until `on_disconnect`."""

    def on_packet(self, source: str, time: float, packet: av.Packet[VideoStream]) -> None:
        """Receive every video packet in decoding order, even if analysis skips it.

        The first of a connection is a key frame. `pts` and `dts`, multiplied by `time_base`, are
        stream times; they are None in a raw bitstream.
        """

    def on_disconnect(self, source: str) -> None:
        """Stop using the stream of the last `on_connect`."""

    def on_frame(self, source: str, time: float, frame: av.VideoFrame, display: Display) -> None:
        """Receive every decoded frame at full size. `display` is constant for a source."""

    def on_boxes(self, source: str, time: float, boxes: Mapping[int, Region]) -> None:
        """Receive each visible person's box in `display` pixels, by `Event.person`."""

    def on_event(self, event: Event) -> None:
        """Receive every event, before the caller of `watch` does."""

    def close(self) -> None:
        """Finish pending work. Called once, after the last event, also after Ctrl-C."""
