"""Resolve a recipe's patterns (file, directory, glob or Hub dataset) to input files."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pyarrow.fs import FileInfo

from stillroom.common.errors import UserError
from stillroom.common.run_layout import OUTPUT_MARKER
from stillroom.common.storage import StoragePath
from stillroom.data.readers import hub
from stillroom.data.readers.input_file import NON_PROSE_FORMATS, InputFile, get_format_from_name
from stillroom.data.readers.settings import InputSettings

WILDCARD = re.compile(r"[*?\[]")
METADATA_FILE = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(info|infos|dict)\.json|state\.json", re.IGNORECASE)
TRAIN_SPLIT = re.compile(r"(^|[/_.-])train([/_.-]|$)")


class FileMatches(NamedTuple):
    """The result of resolving one or more patterns."""

    files: list[InputFile]
    skipped: list[str]
    """The names of the files in a matched directory that are not read."""


class _Listing(NamedTuple):
    prefix: str
    """The part of the pattern before the first wildcard."""
    glob_parts: list[str]
    root: StoragePath
    infos: dict[str, FileInfo]
    """The files that may match, by path relative to `root`."""


def find_source_files(source: InputSettings) -> FileMatches:
    """Return the files of `source` without duplicates, in an order that is independent of its patterns' order."""
    files: dict[StoragePath, InputFile] = {}
    skipped: set[str] = set()
    for pattern in sorted(source.files):
        matches = find_files(pattern, accept_any_extension=source.format is not None)
        files |= {file.location: file.with_options(source.format, source.encoding) for file in matches.files}
        skipped.update(matches.skipped)
    skipped -= {file.name for file in files.values()}
    return FileMatches(sorted(files.values(), key=lambda file: file.name), sorted(skipped))


def find_files(pattern: str, accept_any_extension: bool = False) -> FileMatches:
    """Return the files that `pattern` matches, and the data files inside the directories that it matches.

    With `accept_any_extension`, a directory's files need not have the extension of a known format.
    """
    is_hub_dataset = hub.is_hub_dataset(pattern)
    if not is_hub_dataset and (info := (location := StoragePath.parse(pattern)).get_info()).is_file:
        return FileMatches([InputFile(pattern, location, info.size, info.mtime_ns)], [])
    prefix, glob_parts, root, infos = _list_candidates(pattern.rstrip("/") or "/")
    if not is_hub_dataset:
        infos = _exclude_run_outputs(root, infos)

    direct_matches, directory_members = [], []
    for path in infos:
        parts = path.split("/")
        depth = _get_match_depth(parts, glob_parts)
        if depth == len(parts):
            direct_matches.append(path)
        elif depth is not None and not any(map(_is_hidden, parts[depth:])):
            directory_members.append(path)
    has_splits = not glob_parts and (is_hub_dataset or "dataset_dict.json" in infos)
    data_paths = _select_data_files(directory_members, accept_any_extension, has_splits)
    if not direct_matches and not data_paths:
        if directory_members:
            raise UserError(f"{pattern} holds no file of a known format. Name them with a glob, or set `format`")
        raise UserError(f"No file matches {pattern}" if glob_parts else f"{pattern} is an empty directory")
    files = [
        InputFile(posixpath.join(prefix, path), root / path, infos[path].size, infos[path].mtime_ns)
        for path in sorted(direct_matches + data_paths)
    ]
    skipped = sorted(set(directory_members) - set(data_paths))
    return FileMatches(files, [posixpath.join(prefix, path) for path in skipped])


def _select_data_files(paths: list[str], accept_any_extension: bool, has_splits: bool) -> list[str]:
    """Exclude metadata, scripts and held-out splits from `paths`, each only if other files remain."""
    if not accept_any_extension:
        paths = [path for path in paths if get_format_from_name(path)]
    paths = [path for path in paths if not METADATA_FILE.fullmatch(posixpath.basename(path))] or paths
    if not accept_any_extension:
        paths = [path for path in paths if get_format_from_name(path) not in NON_PROSE_FORMATS] or paths
    if has_splits:
        paths = [path for path in paths if TRAIN_SPLIT.search(path)] or paths
    return paths


def _exclude_run_outputs(root: StoragePath, infos: dict[str, FileInfo]) -> dict[str, FileInfo]:
    """Remove files in a run's output directory, so that `files: .` does not read logs and held-out text."""

    @cache
    def is_in_output(directory: str) -> bool:
        if not directory:
            return False
        marker = f"{directory}/{OUTPUT_MARKER}"
        has_marker = marker in infos or (root.is_local and (root / marker).exists())
        return has_marker or is_in_output(posixpath.dirname(directory))

    return {path: info for path, info in infos.items() if not is_in_output(posixpath.dirname(path))}


def _list_candidates(pattern: str) -> _Listing:
    if hub.is_hub_dataset(pattern):
        prefix, inner_path = hub.split_dataset_uri(pattern)
        return _Listing(prefix, inner_path.split("/") if inner_path else [], *hub.list_dataset_files(prefix))
    parts = pattern.split("/")
    literal_count = len(parts)
    if not StoragePath.parse(pattern).exists():
        literal_count = next((index for index, part in enumerate(parts) if WILDCARD.search(part)), -1)
        if literal_count < 0:
            raise UserError(f"{pattern} does not exist")
    prefix, glob_parts = "/".join(parts[:literal_count]), parts[literal_count:]
    if not prefix and pattern.startswith("/"):
        prefix = "/"
    root = StoragePath.parse(prefix or ".")
    if not glob_parts or not root.is_local:
        return _Listing(prefix, glob_parts, root, root.list_files())

    # Use pathlib's glob instead of a recursive listing, so that `*.csv` does not walk every subdirectory.
    local_glob = "/".join(part if part == "**" else re.sub(r"\*\*+", "*", part) for part in glob_parts)
    infos = {}
    for match in Path(root.uri).glob(local_glob):
        path = match.relative_to(root.uri).as_posix()
        if match.is_file():
            infos[path] = (root / path).get_info()
        elif match.is_dir():
            members = StoragePath(str(match)).list_files()
            infos |= {posixpath.normpath(f"{path}/{name}"): info for name, info in members.items()}
    return _Listing(prefix, glob_parts, root, infos)


def _get_match_depth(path_parts: Sequence[str], glob_parts: Sequence[str]) -> int | None:
    """Return how many leading `path_parts` match: all for the file itself, fewer for a parent directory, or None."""
    if not glob_parts or list(glob_parts) == ["**"]:
        return 0
    if not path_parts:
        return None
    is_hidden = _is_hidden(path_parts[0])
    if glob_parts[0] == "**":
        depth = None if is_hidden else _get_match_depth(path_parts[1:], glob_parts)
        return _get_match_depth(path_parts, glob_parts[1:]) if depth is None else depth + 1
    if (is_hidden and glob_parts[0].startswith(("*", "?"))) or not fnmatch.fnmatchcase(path_parts[0], glob_parts[0]):
        return None
    depth = _get_match_depth(path_parts[1:], glob_parts[1:])
    return None if depth is None else depth + 1


def _is_hidden(name: str) -> bool:
    """Match dotfiles, Excel's lock files, macOS archive metadata and the cache files of `datasets`."""
    return name.startswith((".", "~$", "__MACOSX")) or (name.startswith("cache-") and name.endswith(".arrow"))
