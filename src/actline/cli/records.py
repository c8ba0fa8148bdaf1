"""Printing a result that stands alone, such as an evaluation."""

import json
from collections.abc import Iterator
from typing import Any

from actline.exporters.text import sanitize_text
from actline.serialization import Result

_MAX_LISTED = 10
_LABEL_COLUMNS = {
    "recall": ("recall", "{:.0%}"),
    "precision": ("precision", "{:.0%}"),
    "false_alarms_per_hour": ("false alarms/h", "{:.1f}"),
    "onset_delay": ("onset delay", "{:+.2f} s"),
}


def print_record(result: Result, as_json: bool) -> None:
    values = result.to_dict()
    if as_json:
        print(json.dumps(values))
        return
    if "frame_accuracy" in values:  # `accuracy` repeats it, and `confusions` is empty.
        values = {name: v for name, v in values.items() if name not in ("accuracy", "confusions")}
    label_metrics = values.pop("labels") if isinstance(values.get("labels"), dict) else None
    rows = [row for name, value in values.items() for row in _format_rows(name, value)]
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        print(sanitize_text(f"{name:<{width}}  {text}"))
    if label_metrics:
        print("", *map(sanitize_text, _format_label_table(label_metrics)), sep="\n")


def _format_label_table(metrics: dict[str, dict[str, float | None]]) -> Iterator[str]:
    width = max(map(len, ["label", *metrics]))
    yield "  ".join(["label".ljust(width), *(title for title, _ in _LABEL_COLUMNS.values())])
    for label, values in metrics.items():
        cells = (
            ("-" if values[name] is None else template.format(values[name])).rjust(len(title))
            for name, (title, template) in _LABEL_COLUMNS.items()
        )
        yield "  ".join([label.ljust(width), *cells])


def _format_rows(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if name == "mistakes":
        for index, mistake in enumerate(value):
            text = "{source}: {truth}, taken for {label} ({probability:.0%})".format(**mistake)
            yield "" if index else "worst mistakes", text
    elif name == "confusions":
        texts = ["{truth} taken for {label}: {count}".format(**item) for item in value]
        yield from (("" if n else name, text) for n, text in enumerate(texts or ["none"]))
    elif name == "accuracy" and value is None:
        yield name, "not measured: there are too few examples to hold any back"
    elif name == "per_class":
        worst = sorted(value, key=value.get)[: 5 * _MAX_LISTED]
        for index, label in enumerate(worst):
            yield "" if index else "by class", f"{value[label]:>4.0%}  {label}"
    elif isinstance(value, dict) and all(isinstance(item, dict) for item in value.values()):
        yield from ((f"{name}, {part}", _format_inline(item)) for part, item in value.items())
    elif isinstance(value, list) and (
        name in ("skipped", "duplicates") or len(value) > _MAX_LISTED
    ):
        yield name, str(len(value))
    else:
        yield name, _format_inline(value)


def _format_inline(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{name} ({_format_inline(item)})"
            if isinstance(item, dict | list)
            else f"{name} {_format_inline(item)}"
            for name, item in value.items()
        )
    if isinstance(value, list):
        return ", ".join(map(_format_inline, value))
    return "undefined" if value is None else str(value)
