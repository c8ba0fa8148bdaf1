"""Readers for scored attempts: a CSV table, or the annotations of JIGSAWS, MTL-AQA or AQA-7."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from actline.errors import InputError
from actline.files import PathLike
from actline.tasks.scorer.scale import FloatArray
from actline.training.examples import Example
from actline.training.media_index import MediaIndex
from actline.training.pickles import load_plain_data
from actline.training.tables import (
    TimeRange,
    read_label_text,
    read_numbers,
    read_ranges,
    read_table,
    wrap_label_errors,
)

MAX_ATTEMPTS = 10_000
_MAX_PARTS = 50
_JIGSAWS_ITEMS = "tissue needle_handling time_and_motion flow performance final_product".split()
# MUSDL's four folds, as surgeon letter and trial number. They are not grouped by surgeon.
_JIGSAWS_FOLDS = {
    "Knot_Tying": "B1 C4 F5 G1 G3 H3 H5 I1 I2,B4 D5 E1 E2 E3 E4 E5 G4 G5,"
    "B2 B3 C1 D1 D2 F1 G2 H4 I5,C2 C3 C5 D3 D4 F2 F3 F4 I3",
    "Needle_Passing": "B2 B3 B4 C2 D4 E4 F4,D1 D5 E3 E5 H2 H5 I4,"
    "B1 C3 C4 C5 E1 F3 I2,C1 D2 D3 F1 H4 I3 I5",
    "Suturing": "B1 C2 C3 D4 E1 E4 F4 G4 I2,C4 C5 D3 D5 E3 F5 G2 G3 H1 H5,"
    "B3 B5 D1 E5 F1 F2 F3 H4 I4 I5,B2 B4 C1 D2 E2 G1 G5 H3 I1 I3",
}
_AQA7 = "diving gym_vault ski_big_air snowboard_big_air sync_diving_3m sync_diving_10m".split()


@dataclass(frozen=True, kw_only=True)
class Attempt(Example):
    score: float
    parts: tuple[float, ...] = ()
    difficulty: float | None = None


@dataclass(frozen=True)
class ScoreData:
    path: Path
    attempts: list[Attempt]
    part_names: list[str]
    part_range: tuple[float, float] | None = None  # set if the format defines it

    def get_column(self, name: str) -> FloatArray:
        return np.array([getattr(attempt, name) for attempt in self.attempts], float)

    def select_rows(self, rows: Iterable[int]) -> ScoreData:
        return replace(self, attempts=[self.attempts[r] for r in rows])


def read_scores(data: PathLike, videos: PathLike | None = None) -> ScoreData:
    """Read a table or benchmark files. `videos` is the media directory, by default `data`'s."""
    with wrap_label_errors(path := Path(data), "scores"):
        directory = path if path.is_dir() else path.parent
        files = sorted(directory.iterdir()) if path.is_dir() else [path]
        dataset = _read_dataset(path, files, MediaIndex(Path(videos or directory), frames=True))
    if not 0 < len(dataset.attempts) <= MAX_ATTEMPTS:
        raise InputError(path, f"must list between 1 and {MAX_ATTEMPTS:,} attempts")
    return dataset


def _read_dataset(path: Path, files: list[Path], media_index: MediaIndex) -> ScoreData:
    def find_files(pattern: str) -> list[Path]:
        return [file for file in files if re.fullmatch(pattern, file.name)]

    if matches := find_files(r"meta_file_.*\.txt"):
        return ScoreData(path, list(_read_jigsaws(matches[0], media_index)), _JIGSAWS_ITEMS, (1, 5))
    if matches := find_files(r".*annotations_dict\.pkl"):
        dives = list(_read_mtl_aqa(matches[0], media_index))
        return ScoreData(
            path, dives, [f"judge_{n + 1}" for n in range(len(dives[0].parts))], (0, 10)
        )
    if matches := find_files(r".*(train|test)_list\.mat"):
        return ScoreData(path, [a for file in matches for a in _read_aqa7(file, media_index)], [])
    if not path.is_dir():
        return _read_csv(path, media_index.directory)
    if len(matches := find_files(r"(?i)[^.].*\.csv")) != 1:
        raise InputError(path, "does not contain exactly one CSV file; pass the file's path")
    return _read_csv(matches[0], media_index.directory)


def _read_csv(path: Path, directory: Path) -> ScoreData:
    rows = read_table(path, ("path", "score"))
    # In annotations, not every row is scored.
    if "label" in rows[0].cells and "start" in rows[0].cells:
        rows = [row for row in rows if row.get_text("score")] or rows
    columns = dict.fromkeys(name for row in rows for name, text in row.cells.items() if text)
    names = [name for name in columns if re.match(r"(judge|item)[_ \d-]", name)]
    if len(names) > _MAX_PARTS:
        raise InputError(path, f"has {len(names)} judge or item columns; the limit is {_MAX_PARTS}")
    numbers = read_numbers(rows, ["score", *names, *["difficulty"] * ("difficulty" in columns)])
    attempts: dict[str, Attempt] = {}
    for row, clip, (score, *rest) in zip(rows, read_ranges(rows, names), numbers, strict=True):
        if "fold" in columns and not row.get_text("fold"):
            raise row.build_error("the fold is missing")
        difficulty = rest.pop() if "difficulty" in columns else None
        attempt = replace(
            Attempt.from_row(
                row, clip, directory, score=score, parts=tuple(rest), difficulty=difficulty
            ),
            label="",
        )
        if attempts.setdefault(attempt.name, attempt) != attempt:
            raise row.build_error(
                f"{row.get_text('path')} is listed again; use one column per judge"
            )
    return ScoreData(path, list(attempts.values()), names)


def _read_jigsaws(path: Path, media_index: MediaIndex) -> Iterator[Attempt]:
    folds = _JIGSAWS_FOLDS.get(path.stem.removeprefix("meta_file_"), "").split(",")
    fold_ids = {trial: str(i) for i, trials in enumerate(folds) for trial in trials.split()}
    rows = [line.split() for line in read_label_text(path).splitlines() if line.strip()]
    has_folds = all(name[-4] + name[-1] in fold_ids for name, *_ in rows)
    for name, _, total, *items in rows:
        if len(items) != len(_JIGSAWS_ITEMS):
            raise InputError(path, f"{name} has {len(items)} items, not 6")
        media, surgeon = (
            media_index.find_media(f"{name}_capture1", f"{name}_capture2", name),
            name[-4],
        )
        fold, parts = fold_ids[surgeon + name[-1]] if has_folds else None, tuple(map(float, items))
        yield Attempt(str(media or name), media, "", surgeon, fold, score=float(total), parts=parts)


def _read_mtl_aqa(path: Path, media_index: MediaIndex) -> Iterator[Attempt]:
    splits = {subset: path.with_name(f"{subset}_split_0.pkl") for subset in ("train", "test")}
    subsets = {tuple(k): s for s, f in splits.items() if f.exists() for k in load_plain_data(f)}
    for (video, dive), record in load_plain_data(path).items():
        name, clip = f"{video:02}_{dive:02}", None
        if (
            media := media_index.find_media(name)
        ) is None:  # MTL-AQA distributes whole competitions.
            media = media_index.find_media(f"{video:02}")
            clip = TimeRange(record["start_frame"], record["end_frame"] + 1, in_frames=True)
        yield Attempt(
            name,
            media,
            subset=subsets.get((video, dive)),
            part=clip,
            score=float(record["final_score"]),
            parts=tuple(map(float, record.get("judge_scores", ()))),
            difficulty=float(record["difficulty"]),
        )


def _read_aqa7(path: Path, media_index: MediaIndex) -> Iterator[Attempt]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    subset = "test" if path.stem.endswith("test_list") else "train"
    try:
        rows = loadmat(path)[f"consolidated_{subset}_list"].tolist()
    except MatReadError as error:
        raise InputError(path, f"is not a MATLAB file: {error}") from error
    for sport, sample, score in rows:
        name = f"{_AQA7[int(sport) - 1]}/{int(sample):03}"
        media = media_index.find_media(name)
        media = media if media and media.parent.name == name.partition("/")[0] else None
        yield Attempt(name, media, subset=subset, score=score)
