"""Opening an HLS playlist over HTTPS, with Python's TLS.

FFmpeg does not pass `ca_file` on to the requests for segments. The build in PyAV's Linux wheels
then trusts only /etc/pki/tls/cert.pem, which Debian and Ubuntu lack.
"""

import io
import urllib.request
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

import av
from av.container import InputContainer

from actline.errors import InputError, describe_error
from actline.video.address import redact_address

_MAX_RESPONSE_BYTES = 256 * 2**20


def is_https_playlist(address: str) -> bool:
    return address.startswith("https:") and address.partition("?")[0].endswith((".m3u8", ".m3u"))


def open_https_playlist(address: str, options: dict[str, str], timeout: float) -> InputContainer:
    """Credentials in `address` are sent only to its own host."""
    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))

    def download(url: str, headers: dict[str, str]) -> tuple[bytes, str]:
        """Return the content and the address after any redirection. No error names either."""
        if not url.startswith(("https://", "http://")):
            raise OSError("its playlist is encrypted, or lists something other than HTTP addresses")
        try:
            parts = urlsplit(url)
            host = parts.netloc.rpartition("@")[2]
            if parts.username:
                credentials = unquote(parts.username), unquote(parts.password or "")
                passwords.add_password(None, f"{parts.scheme}://{host}", *credentials)
            request = urllib.request.Request(parts._replace(netloc=host).geturl(), headers=headers)
            with opener.open(request, timeout=timeout) as response:
                return response.read(_MAX_RESPONSE_BYTES), response.url
        except HTTPError as error:
            error.close()
            cause = f"Server returned {error.code} {error.reason}"
            if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise InputError(redact_address(address), f"cannot be read: {cause}") from None
        except HTTPException, ValueError:
            cause = "an address or a response is malformed"
        except OSError as error:
            reason = getattr(error, "reason", None)
            cause = describe_error(reason if isinstance(reason, OSError) else error)
        raise OSError(cause)

    def open_url(url: str, _: int, request_options: dict[str, str]) -> io.BytesIO:
        start, stop = (int(request_options.get(key, 0)) for key in ("offset", "end_offset"))
        headers = {"Range": f"bytes={start}-{stop - 1}"} if stop else {}
        return io.BytesIO(download(url, headers)[0])

    location = download(address, {})[1]  # Relative addresses start from there.
    options = options | {"http_persistent": "0", "http_multiple": "0"}
    return av.open(location, "r", format="hls", options=options, io_open=open_url)
