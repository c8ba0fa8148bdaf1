"""Parsing and validating options."""

import re
from dataclasses import dataclass
from typing import Literal

import pytest

from actline import UsageError
from actline.config import Config, NonNegativeInt, Probability


@dataclass(frozen=True, kw_only=True)
class ExampleConfig(Config):
    epochs: int = 3
    rate: float | None = 0.1
    dropout: Probability = 0.0
    layers: tuple[NonNegativeInt, ...] = (0, 1)
    loss: Literal["mse", "l1"] = "mse"
    augment: bool = False
    name: str = "007"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("epochs", "010", 10),
        ("rate", ".5", 0.5),
        ("rate", "None", None),
        ("layers", "0,2", (0, 2)),
        ("layers", [3], (3,)),
        ("layers", "none", ()),
        ("loss", "L1", "l1"),
        ("augment", "TRUE", True),
    ],
)
def test_override_parses_text_and_values(name, value, expected):
    assert ExampleConfig().override({name: value}) == ExampleConfig(**{name: expected})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("epochs", 0, "the option epochs cannot be '0': Expected `int` >= 1"),
        ("epochs", 1.5, "the option epochs cannot be '1.5': Expected `int`"),
        ("rate", "nan", "the option rate cannot be 'nan'"),
        ("rate", "inf", "the option rate cannot be 'inf'"),
        ("dropout", 2, "the option dropout cannot be '2': Expected `float` <= 1.0"),
        ("layers", "1,-1", "the option layers cannot be '-1'"),
        ("loss", "l2", "the option loss is mse or l1, not 'l2'"),
        ("augment", "maybe", "the option augment cannot be 'maybe': Expected `bool`"),
        ("epoch", 1, "there is no option 'epoch'; try epochs"),
    ],
)
def test_override_names_option_and_cause(name, value, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        ExampleConfig().override({name: value})
