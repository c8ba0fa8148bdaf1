"""Grading an attempt."""

import logging
from dataclasses import replace
from typing import Unpack

import numpy as np

from actline.execution.job import Job, JobFunction, RunOptions
from actline.exporters.figures import IMAGE_SUFFIXES, MAX_ROWS, draw_scores, write_image
from actline.files import PathLike, check_output
from actline.pipeline.people_options import People, open_person_finder
from actline.results import Failure, Score
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.scorer.predict import Scorer
from actline.video.source import VideoSource


class ScoreJob(Job[Score]):
    """Grade an attempt, with a 90% interval and a part for each judge or criterion.

    Args:
        model: A directory from `train("scorer", ...)`.
        difficulty: For a scorer whose training data had a difficulty column.
        people: Whether to grade each tracked person. The result's own score is the main person's.
        detector: With `people`, a detection checkpoint's Hugging Face id or directory.
        picture: The path of a plot of the distributions and moments of the first 50 inputs.
        overwrite: Whether existing files may be replaced.
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.

    Returns:
        A `Score`.
    """

    def __init__(
        self,
        *,
        model: PathLike,
        difficulty: float | None = None,
        people: People = False,
        detector: PathLike | None = None,
        picture: PathLike | None = None,
        overwrite: bool = False,
        precision: str | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        super().__init__(options)
        directory = ModelDirectory.open(model)
        device = DeviceConfig.from_options(self.device, precision)
        self._scorer = Scorer(directory, device)
        self._finder = open_person_finder(people, detector, device, self.cache, directory)
        self._scorer.check_difficulty(difficulty)
        self._image_path = check_output(picture, overwrite, *IMAGE_SUFFIXES) if picture else None
        self._difficulty = difficulty
        self._plotted: list[Score] = []

    def process(self, video: VideoSource) -> Score:
        if not self._finder:
            return self._scorer.score(video, self._difficulty, self.cache)
        from actline.pipeline.people import get_main_track
        from actline.tasks.people.crops import open_context_crop

        tracks, scores = self._finder.find_tracks(video), {}
        main_track = get_main_track(video, tracks)
        for track in tracks:
            crop = open_context_crop(video, track, tracks)
            score = self._scorer.score(crop, self._difficulty, self.cache)
            start, end = round(crop.start, 6), round(crop.end, 6)
            scores[track] = replace(score, id=track.id, start=start, end=end)
        return replace(scores[main_track], people=tuple(scores.values()))

    def save(self, result: Score) -> Score:
        rows = [replace(s, source=f"{s.source}, person {s.id}") for s in result.people or ()]
        self._plotted = [*self._plotted, *(rows or [result])][:MAX_ROWS]
        return result

    def finish(self, failures: list[Failure]) -> None:
        if self._image_path and self._plotted:
            scale = self._scorer.scale
            bin_values = scale.from_bins(np.arange(float(scale.bins))[:, None]).T
            write_image(self._image_path, draw_scores(self._plotted, scale.names, bin_values))
            logging.getLogger("actline").info(f"Wrote {self._image_path}")


score = JobFunction(ScoreJob)
