"""Rendering the web pages' templates, with the stylesheet and scripts inlined."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache

import jinja2

from actline.exporters.text import sanitize_text
from actline.files import ASSETS
from actline.strip import format_duration


def render_page(template: str, scripts: Sequence[str] = (), **values: object) -> str:
    """`scripts` name files in `assets/page`. The page's CSP allows only their hash."""
    script = "\n".join(_read_asset(f"{name}.js") for name in scripts)
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _get_environment().get_template(template)
    return page.render(style=_read_asset("style.css"), script=script, checksum=checksum, **values)


def _read_asset(name: str) -> str:
    return (ASSETS / "page" / name).read_text(encoding="utf-8")


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(printable=sanitize_text, length_text=format_duration)
    return environment
