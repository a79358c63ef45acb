"""A per-node LRU cache of remote files, limited to a fraction of the node's disk."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stillroom.common.storage import StoragePath


def get_cache_directory() -> Path:
    """Create and return this node's cache directory, which `STILLROOM_CACHE` overrides."""
    root = Path(os.environ.get("STILLROOM_CACHE", "~/.cache/stillroom")).expanduser()
    root.mkdir(parents=True, exist_ok=True)
    return root


@contextmanager
def open_local_copy(location: StoragePath) -> Iterator[Path]:
    """Yield a local path to the file or directory `location`. Open or map it inside the block, as it may be evicted.

    Any number of processes can be inside the block at once, so ranks may wait for each other there.
    """
    if location.is_local:
        yield Path(location.uri)
        return
    info = location.get_info()
    files = {"": info} if info.is_file else location.list_files()
    if not files:
        raise FileNotFoundError(f"{location} does not exist")
    version = [(name, file.size, file.mtime_ns) for name, file in files.items()]
    root = get_cache_directory()
    entry = root / hashlib.sha256(repr((location, version)).encode()).hexdigest()[:32]
    with _lock_file(entry.with_suffix(".use"), fcntl.LOCK_SH):
        with _lock_file(entry.with_suffix(".fetch")):
            if not entry.exists():
                _download_entry(location, entry, sum(file.size for file in files.values()))
        os.utime(entry)
        yield entry / location.name


@contextmanager
def _lock_file(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, mode)
        yield


def _download_entry(location: StoragePath, entry: Path, size_bytes: int) -> None:
    # A killed process's partial download is overwritten by the next attempt, or evicted like any entry.
    partial_entry = entry.with_suffix(".part")
    with _lock_file(entry.parent / "entries.lock"):
        _evict_entries(entry.parent, size_bytes)
    location.copy_to(StoragePath(str(partial_entry / location.name)))
    with _lock_file(entry.parent / "entries.lock"):
        partial_entry.rename(entry)


def _evict_entries(root: Path, required_bytes: int) -> None:
    """Evict the least recently used entries that are not in use, until `required_bytes` fit."""
    entries = [path for path in root.iterdir() if path.is_dir()]
    sizes = {entry: sum(file.size for file in StoragePath(str(entry)).list_files().values()) for entry in entries}
    used_bytes = sum(sizes.values())
    gigabytes = os.environ.get("STILLROOM_CACHE_GB")
    limit_bytes = float(gigabytes) * 1e9 if gigabytes else (shutil.disk_usage(root).free + used_bytes) / 2
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime):
        if used_bytes + required_bytes <= limit_bytes:
            return
        with suppress(BlockingIOError), _lock_file(entry.with_suffix(".use"), fcntl.LOCK_EX | fcntl.LOCK_NB):
            # Renamed first, so that a partially deleted entry is never treated as complete.
            shutil.rmtree(entry.rename(entry.with_suffix(".part")))
            used_bytes -= sizes[entry]
