"""Reading clips or stills with a class each: from directories, tables and benchmarks' lists."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from actline.errors import InputError
from actline.files import PathLike
from actline.training.examples import Example, ExampleSet
from actline.training.media_index import MediaIndex, are_numbered_frames
from actline.training.tables import (
    SUBSETS,
    TimeRange,
    normalize_name,
    read_label_text,
    read_ranges,
    read_table,
    wrap_label_errors,
)
from actline.video.inputs import STILL_SUFFIXES, find_media, get_natural_sort_key, is_searchable

log = logging.getLogger("actline")


def read_classes(
    data: PathLike,
    videos: PathLike | None = None,
    prepare: Callable[[list[Example]], list[Example]] = list,
) -> ExampleSet:
    """Read the labels, but none of the media.

    Args:
        data: A directory for each class, a table, or a benchmark's list or directory of lists.
        videos: The directory that holds a list's media, if it is not the list's.
        prepare: Applied to the examples, as `TrainingContext.prepare_examples`.

    Returns:
        Each example once, with one spelling for each class.
    """
    with wrap_label_errors(path := Path(data), "classes"):
        media_index = MediaIndex(
            Path(videos or (path if path.is_dir() else path.parent)), frames=True
        )
        examples = list((_read_directory if path.is_dir() else _read_file)(path, media_index))
    if not examples:
        raise InputError(path, "holds no labelled clips or stills; give a directory per class")
    spellings: dict[str, str] = {}  # "Jump" and "jump" are one class.
    normalized = (
        replace(e, label=spellings.setdefault(normalize_name(e.label), e.label)) for e in examples
    )
    return ExampleSet(path, prepare(list(dict.fromkeys(normalized))))


def _read_directory(directory: Path, media_index: MediaIndex) -> Iterator[Example]:
    lists = sorted(directory.glob("*list[0-9]*.txt"))
    if lists := [f for f in lists if re.fullmatch(r"(train|val|test)list\d+", f.stem)]:
        first_fold = min(file.stem.partition("list")[2] for file in lists)
        for file in (file for file in lists if file.stem.endswith(f"list{first_fold}")):
            subset = file.stem.partition("list")[0]
            yield from (replace(e, subset=subset) for e in _read_file(file, media_index))
    elif splits := sorted(directory.glob("*_test_split1.txt")):
        for file in splits:
            yield from _read_file(file, media_index)
    elif media_index.directory != directory:
        raise InputError(directory, "holds its own clips; --videos is for a list or a table")
    else:
        children = list_subdirectories(directory)
        names = {child.name.lower() for child in children}
        has_subsets = names & {"train", "training"} and names <= SUBSETS.keys()
        if has_subsets and any(list_subdirectories(child) for child in children):
            for child in children:
                yield from _read_class_directories(child, SUBSETS[child.name.lower()])
        else:
            yield from _read_class_directories(directory, None)


def list_subdirectories(directory: Path) -> list[Path]:
    return sorted(
        (f for f in directory.iterdir() if f.is_dir() and is_searchable(f)),
        key=get_natural_sort_key,
    )


def _read_class_directories(directory: Path, subset: str | None) -> Iterator[Example]:
    for class_directory in list_subdirectories(directory):
        if not (files := find_media(class_directory)):
            log.warning(f"{class_directory} holds no clips or stills, so it is skipped.")
        parents = {file.parent for file in files if file.suffix.lower() in STILL_SUFFIXES}
        parents.discard(class_directory)
        frame_directories = {path for path in parents if are_numbered_frames(os.listdir(path))}
        for media in dict.fromkeys(f.parent if f.parent in frame_directories else f for f in files):
            yield Example(str(media), media, class_directory.name, subset=subset)


def _read_file(path: Path, media_index: MediaIndex) -> Iterator[Example]:
    text = read_label_text(path)
    lines = [line.strip() for line in text.splitlines() if line.strip()]

    def build_example(name: str, label: str, subset: str | None = None, *aliases: str) -> Example:
        media = media_index.find_media(*aliases, name)
        return Example(str(media or name), media, label, subset=subset)

    def match_all_lines(pattern: str) -> list[re.Match[str]]:
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        return matches if len(matches) == len(lines) else []

    if path.suffix.lower() == ".json":  # Something-Something V2
        for entry in json.loads(text):
            yield build_example(str(entry["id"]), re.sub(r"[\[\]]", "", entry["template"]))
    elif lines and "youtube_id" in lines[0].lower():
        for row in read_table(path, ("label", "youtube_id", "start", "end")):
            name, start, end = (row.get_text(column) for column in ("youtube_id", "start", "end"))
            example = build_example(
                name, row.get_text("label"), None, f"{name}_{start:0>6}_{end:0>6}"
            )
            is_whole = example.media is not None and example.media.stem == name
            yield (
                replace(example, part=TimeRange(float(start), float(end)), may_be_trimmed=True)
                if is_whole
                else example
            )
    elif hmdb := re.fullmatch(r"(.+)_test_split\d", path.stem):
        for name, subset_code in (line.rsplit(maxsplit=1) for line in lines):
            if subset_code != "0":
                subset = {"1": "train", "2": "test"}[subset_code]
                yield build_example(f"{hmdb[1]}/{name}", hmdb[1], subset)
    elif rows := match_all_lines(r"(\d+);([^;]+)"):  # Something-Something V1
        yield from (build_example(row[1], row[2]) for row in rows)
    elif re.fullmatch(r"(train|val|test)list\d+", path.stem):  # UCF101 and TRX
        for line in lines:
            name = re.sub(r"(\.\w+)\s+\d+$", r"\1", line)
            yield build_example(name, name.split("/")[-2])
    elif rows := match_all_lines(r"(.+?)(?: \d+ |[ ,])(\d+)"):  # MMAction2 and UniFormerV2
        label_maps = sorted(path.parent.glob("label_map*.txt"))
        names = read_label_text(label_maps[0]).splitlines() if len(label_maps) == 1 else None
        yield from (build_example(row[1], names[int(row[2])] if names else row[2]) for row in rows)
    else:
        table = read_table(path, ("path", "label"))
        for row, part in zip(table, read_ranges(table), strict=True):
            if not row.get_text("label"):
                raise row.build_error("the label is missing")
            yield Example.from_row(row, part, media_index.directory)
