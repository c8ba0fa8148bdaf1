"""Writing one result directory for each input, and resuming from existing ones."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path, PurePath

import av

from actline.errors import InputError, describe_error
from actline.exporters.formats import EDIT_FORMATS as EDIT_FORMATS, parse_formats as parse_formats
from actline.exporters.manifest import (
    Manifest,
    compute_checksum,
    compute_signature,
    find_index_path,
)
from actline.exporters.overlay_video import write_overlay_video
from actline.exporters.stored_result import StoredResult, get_relative_path
from actline.exporters.summary import update_summaries, write_summary
from actline.exporters.text import get_file_name
from actline.files import (
    DEFAULT_OUTPUT_DIRECTORY,
    MANIFEST_NAME,
    PathLike,
    create_temporary_path,
    format_numbered_name,
    is_system_file,
    rename_to_unused_name,
    replace_path,
    require_writable,
)
from actline.results import Failure, Timeline
from actline.runtime.cache import hash_key
from actline.version import __version__
from actline.video.inputs import (
    Source,
    get_natural_sort_key,
    get_source_identity,
    get_source_name,
    open_video,
)
from actline.video.stream import ReadOptions

log = logging.getLogger("actline.results")

_MAX_STEM_BYTES = 200


class ResultWriter:
    """Writes OUT/NAME, replacing only an unmodified result of the same input and options.

    If another directory has that name, the result goes to NAME-2, NAME-3 and so on. A manifest's
    `request` hashes the input's path and the options. Its `result` also hashes the input's state,
    the formats and actline's `version`.

    Args:
        out: The output directory; by default `actline-results`.
        formats: Which files to write beside `timeline.json`.
        clips: Whether to write each segment as a video file.
        read_options: How the inputs are read.
        models: Plain values that change with the models and their options.
        resume: Whether to reuse an earlier run's result for an unchanged input.
    """

    def __init__(
        self,
        out: PathLike | None,
        formats: Iterable[str],
        clips: bool,
        read_options: ReadOptions,
        models: object,
        resume: bool,
    ) -> None:
        self._out = Path(DEFAULT_OUTPUT_DIRECTORY if out is None else out)
        self._formats = sorted({"json", *formats} - {"parquet", "mp4"})
        # It is added to a finished result, so it is no part of the keys and shows corrections.
        self._writes_overlay = "mp4" in formats
        self._clips = clips
        self._read_options = read_options
        self._models = models
        self._resume = resume
        self._summary_suffix = ".parquet" if "parquet" in formats else ".csv"
        self._manifests: dict[str, list[Manifest]] = {}  # by stem
        self._identities: dict[str, object] = {}  # by source, from before it was read
        self._resumed: dict[int, str] = {}  # directory names by the ids of timelines
        self._sources: dict[str, str] = {}  # by directory name
        self._lock = threading.Lock()
        require_writable(self._out)

    def lookup(self, source: Source) -> Timeline | None:
        """Load the result for the same file, models and options, if it is unmodified or corrected.

        A corrected result is also reused if another version of actline wrote it.
        """
        name = get_source_name(source)
        identity = self._identities[name] = get_source_identity(source)
        if not (self._resume and identity):
            return None
        for listed in self._list_manifests(get_safe_stem(os.path.abspath(name))):
            version = listed.metadata.get("version")
            if listed.metadata.get("result") != self._compute_result_key(identity, version):
                continue
            manifest = Manifest.load(listed.path)
            is_corrected = not manifest.is_unmodified("timeline.json")
            if is_corrected or (version == __version__ and _is_directory_unmodified(manifest)):
                with suppress(InputError):
                    timeline = Timeline.load(manifest.directory / "timeline.json")
                    timeline = replace(timeline, source=name)
                    self._resumed[id(timeline)] = manifest.directory.name
                    return timeline
        return None

    def save(self, timeline: Timeline) -> None:
        identity, status = self._identities.pop(timeline.source, None), "Already done:"
        if name := self._resumed.pop(id(timeline), None):
            with _warn_on_error():
                StoredResult(self._out / name / "timeline.json").refresh_exports()
        else:
            with create_temporary_directory(timeline.source, self._out) as directory:
                manifest = self._write_files(timeline, identity, directory)
                name, status = (
                    self._rename(manifest, get_safe_stem(get_file_name(timeline))),
                    "Wrote",
                )
        log.info(f"{status} {self._out / name / ('report.html' * ('html' in self._formats))}")
        self._sources[name] = timeline.source
        if self._writes_overlay:
            path = write_overlay_video(StoredResult(self._out / name / "timeline.json"))
            log.info(f"Wrote {path}")

    def finish(self, failures: list[Failure]) -> None:
        """Write the summary and the index of a batch, and update those of earlier runs."""
        errors = {failure.source: failure.error for failure in failures}
        inputs, summary_path = {*self._sources.values(), *errors}, None
        if self._sources and (self._summary_suffix == ".parquet" or len(inputs) > 1):
            summary_path = write_summary(self._out, self._summary_suffix, self._sources, errors)
            log.info(f"Wrote {summary_path}")
        if len(inputs) > 1 or find_index_path(self._out).exists():
            from actline.exporters.index_page import write_index

            log.info(f"Wrote {write_index(self._out, errors, inputs)}")
        with _warn_on_error():
            update_summaries(self._out, summary_path)

    def _compute_result_key(self, identity: object, version: object = __version__) -> str:
        return hash_key(
            (version, identity, self._models, self._read_options, self._formats, self._clips)
        )

    def _write_files(self, timeline: Timeline, identity: object, directory: Path) -> Manifest:
        result, video = StoredResult(directory / "timeline.json"), None
        if "html" in self._formats and not all(s.thumbnail for s in timeline.segments):
            with suppress(InputError):
                video = result.find_video(timeline)
        index_url = result.find_index_url()
        files = result.render_files(timeline, self._formats, video, {}, index_url)
        files[result.file.name] = timeline.to_json().encode()
        for name, content in files.items():
            (directory / name).write_bytes(content)
        if self._clips:
            _write_clips(timeline, self._read_options, directory / "clips", identity)
        manifest = Manifest(directory / MANIFEST_NAME)
        is_resumable, model = identity and not timeline.error, Path(timeline.model or "none")
        manifest.metadata = {
            "version": __version__,
            "request": timeline.path
            and hash_key((timeline.path, self._models, self._read_options)),
            "result": self._compute_result_key(identity) if is_resumable else None,
            "revision": compute_checksum(files[result.file.name]),
            "index": index_url,
            "video": timeline.path and get_relative_path(Path(timeline.path), directory),
            # `timeline.model` is relative to the working directory, and teaching changes it.
            "model": [os.path.abspath(model), get_relative_path(model, directory)]
            if os.path.isdir(model)
            else [],
        }
        for name in _list_files(directory):
            manifest.signatures[name] = [compute_signature(directory / name)]
        manifest.save()
        return manifest

    def _rename(self, manifest: Manifest, stem: str) -> str:
        """Move a new result over the previous one, or else to an unused name. Return the name."""
        request, suffixes = manifest.metadata["request"], _get_suffixes(manifest)
        suffixes |= {".mp4"} if self._writes_overlay else set()
        for listed in self._list_manifests(stem) if request else ():
            target = listed.directory
            if listed.metadata.get("request") != request or target.name in self._sources:
                continue
            previous = Manifest.load(listed.path)
            try:
                if (
                    previous.metadata.get("request") == request
                    and _get_suffixes(previous) <= suffixes
                    and _is_directory_unmodified(previous)
                ):
                    replace_path(manifest.directory, target)
                    return target.name
            except FileNotFoundError, FileExistsError:  # Another run is replacing it.
                continue
            except PermissionError:
                log.warning(f"{target} is not replaced, because a file in it is open or protected")
        return rename_to_unused_name(manifest.directory, stem).name

    def _list_manifests(self, stem: str) -> list[Manifest]:
        """Those of NAME, NAME-2 and so on, read once however many inputs share the name."""
        with self._lock:
            if stem not in self._manifests:
                paths = takewhile(
                    os.path.lexists, (self._out / format_numbered_name(stem, n) for n in count(1))
                )
                self._manifests[stem] = [Manifest.load(path / MANIFEST_NAME) for path in paths]
            return self._manifests[stem]


def refresh_batch(out: Path) -> None:
    """Update the index and the summaries of an output directory, if it has them."""
    if find_index_path(out).exists():
        from actline.exporters.index_page import write_index

        write_index(out)
    update_summaries(out)


@contextmanager
def create_temporary_directory(source: str, out: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `out`, which is deleted unless it is renamed."""
    try:
        with create_temporary_path(out) as directory:
            directory.mkdir()
            yield directory
    except (OSError, av.FFmpegError) as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # It left a clip unclosable.
            raise error.__context__ from None
        raise InputError(
            source, f"its results cannot be written to {out}: {describe_error(error)}"
        ) from error


def get_safe_stem(name: str) -> str:
    stem = os.fsencode(PurePath(name).stem.lstrip("."))
    return stem[:_MAX_STEM_BYTES].decode(errors="ignore") or "video"


def find_timelines(path: Path) -> list[Path]:
    """Each `timeline.json` below a directory, apart from hidden ones, or else `path` itself."""
    if not path.is_dir():
        return [path]
    files = path.rglob("timeline.json")
    visible = (f for f in files if not any(p.startswith(".") for p in f.relative_to(path).parts))
    return sorted(visible, key=lambda file: get_natural_sort_key(file.parent))


@contextmanager
def _warn_on_error() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        log.warning(f"{error}. The next run updates it.")


def _list_files(directory: Path) -> set[str]:
    """The relative paths of its files, apart from the manifest and temporary or system files."""
    paths = (path for path in directory.rglob("*") if path.is_file() and not is_system_file(path))
    return {
        path.relative_to(directory).as_posix()
        for path in paths
        if path.name != MANIFEST_NAME and not path.match(".*.partial*")
    }


def _is_directory_unmodified(manifest: Manifest) -> bool:
    """Whether no file was added, changed or deleted. A file whose write failed may be absent."""
    written = {name for name, signatures in manifest.signatures.items() if len(signatures) == 1}
    return all(map(manifest.is_unmodified, written | _list_files(manifest.directory)))


def _get_suffixes(manifest: Manifest) -> set[str]:
    """Those of its top-level entries, so that clips differ from the `mp4` export."""
    return {PurePath(name.partition("/")[0]).suffix for name in manifest.signatures}


def _write_clips(
    timeline: Timeline, options: ReadOptions, directory: Path, identity: object
) -> None:
    from actline.video.clips import write_clips

    if timeline.path is None:
        raise InputError(timeline.source, "clips are cut from files that are given by their paths")
    directory.mkdir()
    stem, clip_count = get_safe_stem(timeline.path), len(timeline.segments)
    paths = [
        directory / f"{stem}-{n + 1:0{max(3, len(str(clip_count)))}}.mp4" for n in range(clip_count)
    ]
    write_clips(open_video(timeline.path, options), [s.end for s in timeline.segments], paths)
    if identity and identity != get_source_identity(timeline.path):
        raise InputError(timeline.source, "changed before its clips were cut; run this again")
