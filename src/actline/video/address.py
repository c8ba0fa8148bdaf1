"""Recognising network addresses, and removing the credentials from them."""

import re

_SCHEME = re.compile(r"[a-z][\w+.-]+://", re.IGNORECASE)
# Some cameras take the password in the path, as in /user=admin_password=secret_channel=1.
_PATH_SECRET = re.compile(r"((?:pass\w*|pwd|token|secret|auth\w*|key)=).*", re.I | re.DOTALL)


def is_address(source: str) -> bool:
    return bool(_SCHEME.search(source))


def redact_address(address: str) -> str:
    """Remove the user name, password, query and fragment of a URL. Other text is unchanged."""
    if not (scheme := _SCHEME.search(address)):
        return address
    # A password may contain unescaped delimiters, so everything up to the last "@" is removed.
    prefix, _, location = address[scheme.end() :].rpartition("@")
    if re.search(r"/.*=", prefix, re.DOTALL):  # This "@" may be within a query's password.
        location = "***" if "@" in prefix or ":" in prefix else prefix
    location = re.split(r"[?#]", location, maxsplit=1)[0]
    return scheme[0] + _PATH_SECRET.sub(r"\1***", location)
