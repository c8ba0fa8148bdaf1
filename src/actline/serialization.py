"""Converting result dataclasses to JSON values, and validating stored ones with msgspec."""

import re
from dataclasses import Field, dataclass, field, fields, is_dataclass
from fractions import Fraction
from functools import cache
from typing import Any, get_args

import msgspec

NOT_JSON = {"json": False}  # the metadata of a field that is never stored
# Long timelines hold millions of these, so they skip the recursive calls.
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})


class Result:
    """A dataclass that can be written as JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, with the keys that `--json` prints."""
        result_type: type = type(self)
        return {
            name: value if type(value) in _JSON_SCALARS else to_builtins(value)
            for name, definition in _get_json_fields(result_type).items()
            if (value := getattr(self, name)) is not None or definition.default is not None
        }


@dataclass(frozen=True)
class StoredResult(Result):
    """A result that is loaded again. `extra` holds the stored keys that have no field."""

    extra: dict[str, Any] = field(
        default_factory=dict, kw_only=True, repr=False, compare=False, metadata=NOT_JSON
    )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | self.extra


def to_builtins(value: Any) -> Any:
    """Convert results, fractions and arrays within `value` to JSON values."""
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, (tuple, list)):
        return [item if type(item) in _JSON_SCALARS else to_builtins(item) for item in value]
    if isinstance(value, dict):
        return {name: to_builtins(item) for name, item in value.items()}
    if isinstance(value, Fraction):
        return f"{value.numerator}/{value.denominator}"
    return value.tolist() if hasattr(value, "tolist") else value


def from_builtins[T: StoredResult](result_type: type[T], values: dict[str, Any]) -> T:
    """Validate JSON `values` against the annotations of `result_type`.

    Raises:
        ValueError: With a message that locates the value, such as "segment 3, end: Expected ...".
    """
    try:
        return msgspec.convert(
            _collect_extra_keys(result_type, values), result_type, dec_hook=_parse_fraction
        )
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
        path = re.sub(r"s?\[(\d+)\]", lambda index: f" {int(index[1]) + 1}", path.rstrip("`"))
        raise ValueError(f"{path.replace('.', ', ')}: {cause}" if path else cause) from None


@cache
def _get_json_fields(result_type: type) -> dict[str, Field[Any]]:
    return {f.name: f for f in fields(result_type) if f.metadata.get("json", True)}


@cache
def _find_dataclass(annotation: Any) -> Any:
    """Return the dataclass within an annotation such as `tuple[Action, ...] | None`, if any."""
    if is_dataclass(annotation):
        return annotation
    return next(filter(None, map(_find_dataclass, get_args(annotation))), None)


def _collect_extra_keys(annotation: Any, value: Any) -> Any:
    """Move the unknown keys of each nested object under `extra`, since msgspec drops them."""
    if not isinstance(value, list | dict) or not (result_type := _find_dataclass(annotation)):
        return value
    if isinstance(value, list):
        return [_collect_extra_keys(result_type, item) for item in value]
    known = _get_json_fields(result_type)
    fields_by_key: dict[str, Any] = {"extra": {}}
    for key, item in value.items():
        if key not in known:
            fields_by_key["extra"][key] = item
        elif type(item) in _JSON_SCALARS:
            fields_by_key[key] = item
        else:
            fields_by_key[key] = _collect_extra_keys(known[key].type, item)
    return fields_by_key


def _parse_fraction(_: type, text: object) -> Fraction:
    if not (match := re.fullmatch(r"([1-9]\d{0,18})(?:/([1-9]\d{0,18}))?", str(text))):
        raise ValueError(f'Expected a positive fraction such as "30000/1001", got {text!r}')
    return Fraction(int(match[1]), int(match[2] or 1))
