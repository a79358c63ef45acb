"""Checks that a worker shares the output location with the driver, and measures how fast it writes and reads there."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stillroom.common.node_cache import get_cache_directory
from stillroom.common.storage import StoragePath
from stillroom.pipeline.doctor.results import Finding, Status

PROBE_BYTES = 32 << 20
MIN_BYTES_PER_SECOND = 10e6
MARKER_NAME = "driver"
STORAGE_REMEDY = (
    "Use s3://, gs:// or a directory that every node mounts, with free space, and give every node permission to "
    "list, read, write and delete there."
)


@contextmanager
def create_probe_directory(output_directory: StoragePath) -> Iterator[StoragePath]:
    """Yield a new directory in `output_directory` that holds the driver's marker file, and delete it afterwards."""
    probe_directory = output_directory / f".doctor-{uuid.uuid4().hex}"
    is_new = output_directory.is_local and not output_directory.exists()
    (probe_directory / MARKER_NAME).write_bytes(b"")
    try:
        yield probe_directory
    finally:
        probe_directory.delete()
        if is_new:
            with suppress(OSError):
                Path(output_directory.uri).rmdir()


def check_storage(_distributed: object, probe_directory: StoragePath | None) -> Finding:
    """Write a file to `probe_directory`, or to the node's cache if that is None, and read it back."""
    if probe_directory and not (probe_directory / MARKER_NAME).exists():
        return Finding(status=Status.FAIL, summary=f"{probe_directory.parent} is not shared with the driver")
    directory = probe_directory or StoragePath.parse(get_cache_directory())
    path, data = directory / f"doctor-{uuid.uuid4().hex}", os.urandom(PROBE_BYTES)
    try:
        start_time = time.perf_counter()
        path.write_bytes(data)
        if path.is_local:
            _flush_page_cache(path)
        write_end_time = time.perf_counter()
        stored_data = path.read_bytes()
        write_speed = PROBE_BYTES / (write_end_time - start_time)
        read_speed = PROBE_BYTES / (time.perf_counter() - write_end_time)
    finally:
        path.delete()
    if stored_data != data:
        return Finding(status=Status.FAIL, summary=f"{path} was read back with different contents")
    location = str(probe_directory.parent) if probe_directory else f"{directory} (no --output was given)"
    finding = Finding(
        status=Status.PASS,
        summary=f"a worker writes {write_speed / 1e6:,.0f} MB/s and reads {read_speed / 1e6:,.0f} MB/s in {location}",
        details={"write_bytes_per_second": write_speed, "read_bytes_per_second": read_speed},
    )
    if min(write_speed, read_speed) < MIN_BYTES_PER_SECOND:
        finding.status = Status.WARN
        finding.remedy = "Checkpoints will be slow. Use a bucket in the cluster's region, or a faster disk."
    return finding


def _flush_page_cache(path: StoragePath) -> None:
    """Write `path` to its device and evict it from memory, so that the timings measure the storage."""
    with Path(path.uri).open("rb") as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # not on macOS
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
