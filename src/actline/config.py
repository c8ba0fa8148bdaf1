"""Configurations as frozen dataclasses, whose values msgspec checks against their annotations."""

import difflib
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import msgspec
from msgspec import Meta

from actline.errors import UsageError

NonNegativeInt = Annotated[int, Meta(ge=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Probability = Annotated[float, Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
# A field that is annotated as a plain int or float must be positive.
_DEFAULT_CONSTRAINTS = {
    int: Annotated[int, Meta(gt=0)],
    float: Annotated[float, Meta(gt=0, le=sys.float_info.max)],
}


@dataclass(frozen=True, kw_only=True)
class Config:
    @classmethod
    def get_field_names(cls) -> set[str]:
        return {field.name for field in fields(cls)}

    @classmethod
    def from_values(cls, values: Mapping[str, object]) -> Self:
        """Validate values from a model directory, from Python or from the command line."""
        check_names(values, cls.get_field_names())
        types = {field.name: field.type for field in fields(cls)}
        return cls(**{name: _parse_option(name, types[name], v) for name, v in values.items()})

    def override(self, values: Mapping[str, object]) -> Self:
        return self.from_values(asdict(self) | dict(values))

    def extract_subset[T: Config](self, config_type: type[T]) -> T:
        return config_type(**{name: getattr(self, name) for name in config_type.get_field_names()})


def check_names(names: Iterable[str], allowed: Iterable[str], context: str = "") -> None:
    """Raise `UsageError` for a name that is not in `allowed`, and suggest the closest one."""
    for name in sorted(set(names) - set(allowed)):
        closest = difflib.get_close_matches(name, list(allowed), n=1)
        hint = f"; try {closest[0]}" if closest else ""
        raise UsageError(f"there is no option {name!r}{context}{hint}")


def _parse_option(name: str, annotation: Any, raw_value: object) -> Any:
    """Parse the command-line syntax: `none`, comma-separated tuples and choices in any case."""
    text = str(raw_value)
    arguments, is_none = get_args(annotation), text.lower() == "none"
    if get_origin(annotation) is Literal:
        choices = {str(choice).lower(): choice for choice in arguments}
        if text.lower() not in choices:
            raise UsageError(f"the option {name} is {' or '.join(choices)}, not {text!r}")
        return choices[text.lower()]
    if type(None) in arguments:
        return None if is_none else _parse_option(name, arguments[0], raw_value)
    if get_origin(annotation) is tuple:
        items = [] if is_none else re.findall(r"[^\s,'()\[\]{}]+", text)
        # The items of a sequence may be paths, with any character.
        values = raw_value if isinstance(raw_value, list | tuple) else items
        return tuple(_parse_option(name, arguments[0], item) for item in values)
    value: object = text
    if annotation is not str:
        with suppress(ValueError):  # msgspec parses JSON numbers only, which excludes `.5`.
            value = int(text) if text.isdecimal() else float(text)
    try:
        return msgspec.convert(
            value, _DEFAULT_CONSTRAINTS.get(annotation, annotation), strict=False
        )
    except msgspec.ValidationError as error:
        raise UsageError(f"the option {name} cannot be {text!r}: {error}") from None
