"""The kinds of live source, and how each is opened."""

import math
import os
import re
import ssl
import stat
import sys
import threading
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer

from actline.errors import InputError, UsageError, describe_error
from actline.files import PathLike
from actline.video.address import is_address, redact_address
from actline.video.container import iter_top_level_chunks, open_container
from actline.video.inputs import get_source_name, is_path, is_pipe, open_pipe
from actline.video.live.playlist import is_https_playlist, open_https_playlist
from actline.video.pipe import open_pipe_container
from actline.video.stream import MAX_PIXELS

DEFAULT_TIMEOUT = 10.0  # seconds
_SEGMENTED_TIMEOUT = 30.0  # seconds, for sources that deliver several seconds of video at once
_POLL_SECONDS = 0.05
_SCHEMES = "rtsp", "rtsps", "http", "https"
_NETWORK_PROTOCOLS = "rtsp,rtsps,rtp,udp,tcp,tls,http,https,httpproxy,crypto"  # but not "file"
_CAMERA_PREFIX = "camera:"


class LiveSource(ABC):
    """`name` holds no credentials. `timeout` is the user's value in seconds, or None."""

    path: str | None = None  # absolute, of a regular file
    reconnects = False  # whether it is opened again after it fails or ends
    is_recorded = False  # whether the data being read predates the call to `open`

    def __init__(self, name: str, timeout: float | None) -> None:
        self.name, self.timeout = name, timeout

    @abstractmethod
    def open(self, stack: ExitStack, stopped: threading.Event) -> InputContainer:
        """Connect, and register any open file with `stack`.

        Raises:
            InputError: If another attempt cannot succeed.
            OSError, av.FFmpegError: Otherwise. Their text may include credentials.
        """


class PipeSource(LiveSource):
    """Standard input, a FIFO or a file object."""

    def __init__(self, source: PathLike | BinaryIO, timeout: float | None) -> None:
        super().__init__(get_source_name(source), timeout)
        self._source = source
        self.start_time = math.inf  # when the first bytes arrived, on the monotonic clock

    def open(self, stack: ExitStack, stopped: threading.Event) -> InputContainer:
        source = self._source
        file: Any = stack.enter_context(open_pipe(source)) if is_path(source) else source
        # A buffered file's `read` would wait for the whole of `size`.
        self._read_available = getattr(file, "read1", file.read)
        return open_pipe_container(self, self.name)

    def read(self, size: int = -1, /) -> bytes:
        data: bytes = self._read_available(size)
        self.start_time = min(self.start_time, time.monotonic())
        return data


class FileSource(LiveSource):
    """A file that may be growing. It ends when it has not changed for the timeout."""

    is_recorded = True

    def __init__(self, path: PathLike, timeout: float | None) -> None:
        super().__init__(os.fspath(path), timeout)
        self._path, self.path = Path(path), os.path.abspath(path)
        try:
            is_file = stat.S_ISREG(self._path.stat().st_mode)
        except OSError as error:
            name = re.sub(r".*:.*@", "***@", self.name, flags=re.DOTALL)  # a mistyped address
            raise InputError(name, f"cannot be read: {describe_error(error)}") from None
        if not is_file:
            raise InputError(path, "is not a regular file or a FIFO; a camera is camera:N")

    def open(self, stack: ExitStack, stopped: threading.Event) -> InputContainer:
        self._file, self._stopped = stack.enter_context(self._path.open("rb", 0)), stopped
        status = self._path.stat()
        chunks = {name for name, *_ in iter_top_level_chunks(self._file, status.st_size, False)}
        if b"moov" in chunks and b"mdat" in chunks and b"moof" not in chunks:
            return open_container(self._path)[0]  # A complete MP4 requires seeking.
        self._file.seek(0)
        self._initial_size = status.st_size
        self._last_growth = time.monotonic() - max(time.time() - status.st_mtime, 0)
        return open_pipe_container(self, self.name)

    def read(self, size: int = -1, /) -> bytes:
        """Read up to `size` bytes, waiting at the end of the file for more."""
        has_waited = False
        while not (data := self._file.read(size)):
            has_grown = self._file.tell() > self._initial_size or not self._initial_size
            timeout = self.timeout or (_SEGMENTED_TIMEOUT if has_grown else DEFAULT_TIMEOUT)
            if time.monotonic() > self._last_growth + timeout or self._stopped.wait(_POLL_SECONDS):
                return b""
            has_waited = True
        if self._file.tell() > self._initial_size:
            self._last_growth = time.monotonic()
        self.is_recorded &= not has_waited
        return data


class NetworkSource(LiveSource):
    """An RTSP, HLS or HTTP address."""

    reconnects = True

    def __init__(self, address: str, timeout: float | None) -> None:
        super().__init__(redact_address(address), timeout)
        scheme, separator, location = address.partition("://")
        if scheme.lower() not in _SCHEMES:
            raise UsageError(f"{self.name}: the scheme must be one of {', '.join(_SCHEMES)}")
        self._address = scheme.lower() + separator + location

    def open(self, stack: ExitStack, stopped: threading.Event) -> InputContainer:
        is_rtsp = self._address.startswith("rtsp")
        options = {"protocol_whitelist": _NETWORK_PROTOCOLS, "max_pixels": str(MAX_PIXELS)}
        if is_rtsp:  # UDP loses packets whenever the receiver is busy.
            options |= {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
        timeout = self.timeout or (DEFAULT_TIMEOUT if is_rtsp else _SEGMENTED_TIMEOUT)
        # FFmpeg looks for root certificates only where the system that built it keeps them.
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
        start_time = time.monotonic()
        try:
            if is_https_playlist(self._address):
                container = open_https_playlist(self._address, options, timeout)
            else:
                container = av.open(self._address, "r", options=options, timeout=timeout)
        except av.FFmpegError:
            if time.monotonic() - start_time < timeout:
                raise
            raise TimeoutError(f"no response within {timeout:g} s") from None
        has_size = container.format.name != "hls" and (container.size or 0) > 0
        self.is_recorded = bool(container.duration) or has_size
        return container


class CameraSource(LiveSource):
    """`camera:N`, through FFmpeg's capture device for this operating system."""

    reconnects = True

    def __init__(self, name: str, timeout: float | None) -> None:
        super().__init__(name, timeout)
        if not (index := name.removeprefix(_CAMERA_PREFIX)).isdecimal():
            raise UsageError(f"a camera is camera:N with an index N from 0, not {name!r}")
        self._index = int(index)

    def open(self, stack: ExitStack, stopped: threading.Event) -> InputContainer:
        device, format_name, options = find_camera(self._index, sys.platform)
        timeout = self.timeout or DEFAULT_TIMEOUT
        return av.open(device, "r", format=format_name, options=options, timeout=timeout)


def find_camera(index: int, platform: str) -> tuple[str, str, dict[str, str]]:
    """Return the device name, format and options that open camera `index` on `platform`."""
    if platform == "darwin":  # Most cameras reject the default rate of 30000/1001.
        return f"{index}:none", "avfoundation", {"framerate": "30"}
    if platform != "win32":
        return f"/dev/video{index}", "v4l2", {}
    devices = [d for d in av.enumerate_input_devices("dshow") if "video" in d.media_types]
    if index >= len(devices):
        raise FileNotFoundError(f"{len(devices)} cameras were found")
    return f"video={devices[index].name.removeprefix('video=')}", "dshow", {"rtbufsize": "64M"}


def create_source(source: object, timeout: float | None) -> LiveSource:
    """Select the kind of `source` and validate it, without connecting."""
    if isinstance(source, str) and is_address(source):
        return NetworkSource(source, timeout)
    if isinstance(source, str) and source.startswith(_CAMERA_PREFIX):
        return CameraSource(source, timeout)
    if is_path(source):
        return PipeSource(source, timeout) if is_pipe(source) else FileSource(source, timeout)
    if hasattr(source, "read"):
        return PipeSource(source, timeout)  # type: ignore[arg-type]
    raise UsageError(
        f"a source must be a path, an address or a binary file, not {type(source).__name__}"
    )
