"""Writes the files and directories that commands produce, without destroying anything that the user has.

This module uses only the standard library, because the light install runs `stillroom predict`.
"""

import fcntl
import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from stillroom.common.errors import UserError
from stillroom.common.run_layout import DRAFT_PREFIX, find_owning_run

DESCRIPTOR_PATH_PREFIXES = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")

type FileReference = Path | IO[Any]


@contextmanager
def open_output_file(
    path: Path, inputs: Iterable[FileReference] = (), *, is_run_file: bool = False
) -> Iterator[BinaryIO]:
    """Yield a stream whose contents atomically replace the file at `path` when the block ends without an error.

    An existing file keeps its mode and, where permitted, its owner and group. A symbolic link keeps pointing at the
    file. A pipe, a device or an inherited descriptor such as /dev/stdout is written directly.

    Args:
        path: The file to write. Missing parent directories are created.
        inputs: The paths and open streams that the command reads. `path` must not be any of them.
        is_run_file: Whether the caller is the run that owns `path`. Nobody else may replace a run's files.

    Raises:
        UserError: `path` is an input, belongs to a run, cannot be written, or is being written by another command.
    """
    check_output_path(path, inputs, is_run_file=is_run_file)
    stream: BinaryIO
    if _is_stream(path):
        with _translate_os_errors(path):
            stream = path.open("ab")
        with stream:
            yield stream
        return
    target = path.resolve()
    # The name is fixed, so that the draft is also the writers' lock, and the next writer reuses a killed one's.
    draft = target.with_name(DRAFT_PREFIX + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16])
    with _translate_os_errors(path):
        stream = _open_draft(draft, target)
    with stream:
        try:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def check_output_path(path: Path, inputs: Iterable[FileReference] = (), *, is_run_file: bool = False) -> None:
    """Raise `UserError` if `open_output_file` would reject `path`, `inputs` and `is_run_file`. Nothing is written."""
    target = path if path.exists() else path.resolve()  # `missing/../name` resolves to an existing file
    if any(is_same_file(target, reference) for reference in inputs):
        raise UserError(f"{path} is an input of this command, and writing it would destroy it. Choose another output")
    if not is_run_file:
        _check_outside_runs(path)
    if target.is_dir():
        raise UserError(f"{path} is a directory. Name a file as the output")
    if target.exists() and not os.access(target, os.W_OK):
        raise UserError(f"{path} is read-only. Choose another output")


@contextmanager
def create_output_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory whose contents appear at `path` when the block ends without an error.

    Raises:
        UserError: `path` is neither missing nor an empty directory, belongs to a run, or cannot be written.
    """
    _check_outside_runs(path)
    target = path.resolve()
    with _translate_os_errors(path):
        _check_is_empty(target, path)
        # An existing directory may be a mount point or a shell's working directory, so it is filled, not replaced.
        draft = (target if target.exists() else target.parent) / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
        draft.mkdir(parents=True)
    try:
        yield draft
        with _translate_os_errors(path):
            _check_is_empty(target, path)
            if target.exists():
                for child in list(draft.iterdir()):
                    child.rename(target / child.name)
            else:
                draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def is_same_file(first: FileReference, second: FileReference) -> bool:
    """Return whether `first` and `second` are the same regular file, through any symbolic or hard link."""
    try:
        first_status, second_status = _get_status(first), _get_status(second)
    except (OSError, ValueError):  # a missing file, or an in-memory stream
        return False
    return stat.S_ISREG(first_status.st_mode) and os.path.samestat(first_status, second_status)


def _get_status(reference: FileReference) -> os.stat_result:
    return reference.stat() if isinstance(reference, Path) else os.fstat(reference.fileno())


def _is_stream(path: Path) -> bool:
    return str(path).startswith(DESCRIPTOR_PATH_PREFIXES) or (path.exists() and not path.is_file())


def _open_draft(draft: Path, target: Path) -> BinaryIO:
    """Return `draft` opened for writing, empty, exclusively locked, and with the permissions of `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target_status = target.stat() if target.exists() else None
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600 if target_status else 0o666)
    stream = os.fdopen(descriptor, "wb")
    try:
        if not _try_lock(stream) or not is_same_file(draft, stream):  # the previous holder may have just renamed it
            raise UserError(f"Another command is writing to {target}. Wait for it, or choose another output")
        stream.truncate()
        if target_status:
            with suppress(OSError):
                os.fchown(descriptor, -1, target_status.st_gid)
                os.fchown(descriptor, target_status.st_uid, -1)
            os.fchmod(descriptor, stat.S_IMODE(target_status.st_mode))
    except BaseException:
        stream.close()
        raise
    return stream


def _try_lock(stream: BinaryIO) -> bool:
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _check_outside_runs(path: Path) -> None:
    if run_directory := find_owning_run(path):
        raise UserError(f"{path} is among the files that the run in {run_directory} manages. Choose another output")


def _check_is_empty(directory: Path, display_path: Path) -> None:
    if not directory.exists():
        return
    if not directory.is_dir() or any(not child.name.startswith(DRAFT_PREFIX) for child in directory.iterdir()):
        raise UserError(f"{display_path} already exists and is not an empty directory. Choose another one")


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}") from None
