"""Identify input files by content, and detect files that change before they have been read completely."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import xxhash

from stillroom.common.errors import UserError
from stillroom.data.readers import hub
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.settings import InputSettings

MAX_LISTED_FILES = 5


def compute_file_identity(file: InputFile) -> str:
    """Return the content hash of a local `file`, the size and time of one in a bucket, or a Hub file's pinned URI."""
    if hub.is_hub_dataset(file.location.uri):
        return file.location.uri
    if not file.location.is_local:
        seconds = (file.mtime_ns or 0) // 10**9  # A listing and a lookup report different precisions.
        return f"{file.size} bytes, written {seconds}"
    digest = xxhash.xxh3_128()
    with file.open_raw() as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def require_unchanged_inputs(
    sources: Collection[InputSettings],
    recorded_identities: Mapping[str, str],
    compute_identities: Callable[[], Mapping[str, str]],
) -> Iterator[None]:
    """Raise a `UserError` unless what the block reads from `sources` is what `recorded_identities` describes.

    After the block, `compute_identities` must still return `recorded_identities`. The files' metadata must also be as
    it was before the block, which detects a file that was changed and then restored.
    """
    versions = _get_file_versions(sources)

    def check_inputs() -> None:
        identities = compute_identities()
        changed = _find_changed_names(versions, _get_file_versions(sources))
        if changed := changed or _find_changed_names(recorded_identities, identities):
            names = ", ".join(changed[:MAX_LISTED_FILES])
            others = f" and {len(changed) - MAX_LISTED_FILES:,} more" if len(changed) > MAX_LISTED_FILES else ""
            raise UserError(
                f"The input {names}{others} changed during the run, so what was read is discarded. "
                "Run the command again when nothing is writing to the input files"
            )

    try:
        yield
    except UserError:
        check_inputs()  # A half-written file also causes parsing errors, whose messages would mislead.
        raise
    check_inputs()


def _get_file_versions(sources: Collection[InputSettings]) -> dict[str, tuple[int | None, ...]]:
    """Unlike the modification time, a local file's change time cannot be restored by the program that wrote it."""
    return {
        file.name: (file.size, file.mtime_ns, _get_change_time(file))
        for source in sources
        for file in find_source_files(source).files
    }


def _get_change_time(file: InputFile) -> int | None:
    return Path(file.location.path).stat().st_ctime_ns if file.location.is_local else None


def _find_changed_names[Value](before: Mapping[str, Value], after: Mapping[str, Value]) -> list[str]:
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
