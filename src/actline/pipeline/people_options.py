"""Checking the options `people` and `detector` without importing the person stage."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from actline.errors import UsageError
from actline.files import PathLike
from actline.results import Person
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import METADATA_NAME, ModelDirectory

if TYPE_CHECKING:
    from actline.pipeline.people import PersonFinder

People = bool | Sequence[Person]


def reads_crops(model: object) -> bool:
    """Whether `model`, loaded or as a path, was taught or trained with `people`."""
    model = getattr(model, "source", model)
    if isinstance(model, str | os.PathLike) and Path(model, METADATA_NAME).is_file():
        model = ModelDirectory.open(model)
    return isinstance(model, ModelDirectory) and bool(model.metadata.get("people"))


def open_person_finder(
    people: People, detector: PathLike | None, device: DeviceConfig, cache: bool, *models: object
) -> PersonFinder | None:
    """None unless `people` are requested, or one of `models` was fitted on people's crops."""
    if not (people or isinstance(people, Sequence)):
        if not any(map(reads_crops, models)):
            if detector is not None:
                raise UsageError("`detector` finds people, so it requires `people`")
            return None
        people = True
    from actline.pipeline.people import PersonFinder

    return PersonFinder(people, detector, device, cache)
