"""Naming the action in a clip."""

from typing import Unpack

from actline.errors import InputError
from actline.execution.job import Job, JobFunction, RunOptions
from actline.exporters.figures import (
    IMAGE_SUFFIXES,
    MAX_ROWS,
    KeptTokens,
    draw_kept_tokens,
    write_image,
)
from actline.files import PathLike, check_output
from actline.pipeline.people_options import open_person_finder
from actline.results import Failure, Recognition
from actline.tasks.labels import Labels
from actline.tasks.recognizer.predict import Model, check_top, open_model
from actline.video.source import VideoSource


class RecognizeJob(Job[Recognition]):
    """Rank actions for a clip or a still. By default they are Kinetics-400 and everyday ones.

    Args:
        labels: The actions to choose among: a list, a comma-separated text, or a file.
        model: A model directory, a built-in name, a transformers checkpoint, or a model from
            `load_model`.
        threshold: The probability from which a label is shown; 0 always shows the best.
        top: How many actions to list.
        views: How many samplings and crops to average, such as "4x3".
        explain: The path of an image of the tokens that each frame kept.
        overwrite: Whether existing files may be replaced.
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.

    Returns:
        A `Recognition`.
    """

    def __init__(
        self,
        *,
        labels: Labels | None = None,
        model: Model | None = None,
        threshold: float | None = None,
        top: int = 5,
        views: str | None = None,
        explain: PathLike | None = None,
        overwrite: bool = False,
        precision: str | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        super().__init__(options)
        check_top(top)
        self._top = top
        self._recognizer = open_model(model, labels, views, self.device, precision, threshold)
        self._finder = open_person_finder(
            False, None, self._recognizer.device, self.cache, self._recognizer
        )
        self._image_path = check_output(explain, overwrite, *IMAGE_SUFFIXES) if explain else None
        self._tokens: dict[int, KeptTokens] = {}  # by the id of their result, until that is saved
        self._rows: list[KeptTokens] = []

    def process(self, video: VideoSource) -> Recognition:
        if self._finder:  # The model knows only people's crops.
            video = self._finder.open_main_crop(video)
        result = self._recognizer.recognize(video, self._top, self.cache)
        if self._image_path:
            from actline.tasks.recognizer.explain import explain_tokens

            self._tokens[id(result)] = explain_tokens(self._recognizer, video, result, self.cache)
        return result

    def save(self, result: Recognition) -> Recognition:
        if tokens := self._tokens.pop(id(result), None):
            if len(self._rows) == MAX_ROWS:
                raise InputError(
                    result.source, f"is not drawn: {self._image_path} holds {MAX_ROWS} clips"
                )
            self._rows.append(tokens)
        return result

    def finish(self, failures: list[Failure]) -> None:
        if self._image_path and self._rows:
            write_image(self._image_path, draw_kept_tokens(self._rows))


recognize = JobFunction(RecognizeJob)
