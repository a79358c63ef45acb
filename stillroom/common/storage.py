"""One interface to files and directories on a local disk, `s3://` and `gs://`."""

import json
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pyarrow import fs

from stillroom.common.errors import UserError
from stillroom.common.run_layout import DRAFT_PREFIX

SCHEMES = ("s3", "gs")


@cache
def _get_bucket_filesystem(scheme: str, bucket: str) -> fs.FileSystem:
    # By default the GCS client retries each request for 15 minutes. The S3 client has a short retry limit.
    options = "?retry_limit_seconds=30" if scheme == "gs" else ""
    return fs.FileSystem.from_uri(f"{scheme}://{bucket}{options}")[0]


@dataclass(frozen=True, order=True)
class StoragePath:
    """The absolute path or URI of a file or directory. It holds only a string, so it can be sent to workers."""

    uri: str

    @classmethod
    def parse(cls, name: str | Path) -> "StoragePath":
        """Return the path for `name`, a local path or an `s3://` or `gs://` URI. Local paths are resolved."""
        scheme, separator, _ = str(name).partition("://")
        if not separator:
            return cls(str(Path(name).expanduser().resolve()))
        if scheme not in SCHEMES:
            raise UserError(f"{name}: use a local path, s3:// or gs://, not {scheme}://")
        return cls(str(name).rstrip("/"))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, part: str) -> "StoragePath":
        return StoragePath(posixpath.join(self.uri, part))

    @property
    def name(self) -> str:
        """The last component."""
        return posixpath.basename(self.uri)

    @property
    def parent(self) -> "StoragePath":
        """The containing directory."""
        return StoragePath(posixpath.dirname(self.uri))

    @property
    def is_local(self) -> bool:
        """Whether the path is on a mounted file system rather than in a bucket."""
        return self.uri.startswith("/")

    @property
    def path(self) -> str:
        """The path within `filesystem`."""
        return self.uri if self.is_local else self.uri.partition("://")[2]

    @property
    def filesystem(self) -> fs.FileSystem:
        """The Arrow file system that holds the path."""
        if self.is_local:
            return fs.LocalFileSystem()
        return _get_bucket_filesystem(self.uri.partition("://")[0], self.path.partition("/")[0])

    def get_info(self) -> fs.FileInfo:
        """Return the type, size and modification time. A missing path has the type `NotFound`."""
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        """Return whether a file or directory exists at this path."""
        return bool(self.get_info().type != fs.FileType.NotFound)

    def list_children(self) -> list["StoragePath"]:
        """Return this directory's direct entries, sorted. A missing directory has none."""
        # On gs://, Arrow's shallow listing omits directories that have no marker object.
        entries = self._list_entries(recursive=self.uri.startswith("gs://"))
        return sorted({self / posixpath.relpath(info.path, self.path).partition("/")[0] for info in entries})

    def list_files(self) -> dict[str, fs.FileInfo]:
        """Return every file below this directory by its relative path, sorted."""
        files = [info for info in self._list_entries(recursive=True) if info.is_file]
        return dict(sorted((posixpath.relpath(info.path, self.path), info) for info in files))

    def _list_entries(self, recursive: bool) -> list[fs.FileInfo]:
        return list(self.filesystem.get_file_info(fs.FileSelector(self.path, True, recursive)))

    def read_bytes(self) -> bytes:
        """Return the file's contents, without decompressing them."""
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())

    def read_json(self) -> Any:
        """Return the file's contents parsed as JSON."""
        return json.loads(self.read_bytes())

    def write_bytes(self, data: bytes) -> None:
        """Atomically replace the file with `data`."""
        with self.stage_for_write() as path:
            path.write_bytes(data)

    def write_json(self, value: Any) -> None:
        """Atomically replace the file with `value` serialized as JSON."""
        self.write_bytes(json.dumps(value, indent=2).encode() + b"\n")

    @contextmanager
    def stage_for_write(self) -> Iterator[Path]:
        """Yield a local path at which to create a file or directory. It replaces this path when the block ends.

        Readers never see a partially written file.
        """
        if self.is_local:
            Path(self.parent.uri).mkdir(parents=True, exist_ok=True)
        draft = Path(self.parent.uri if self.is_local else tempfile.gettempdir(), f"{DRAFT_PREFIX}{uuid.uuid4().hex}")
        try:
            yield draft
            if draft.is_dir():
                self.delete()
            if self.is_local:
                draft.replace(self.uri)
            else:
                StoragePath(str(draft)).copy_to(self)
        finally:
            StoragePath(str(draft)).delete()

    def copy_to(self, target: "StoragePath") -> None:
        """Copy this file or directory to `target`."""
        pairs = (
            [(self, target)]
            if self.get_info().is_file
            else [(self / name, target / name) for name in self.list_files()]
        )
        for source, destination in pairs:
            if destination.is_local:
                Path(destination.parent.uri).mkdir(parents=True, exist_ok=True)
            fs.copy_files(
                source.path,
                destination.path,
                source_filesystem=source.filesystem,
                destination_filesystem=destination.filesystem,
                chunk_size=16 << 20,
            )

    def delete(self) -> None:
        """Remove this file or directory if it exists."""
        file_type = self.get_info().type
        if file_type == fs.FileType.File:
            self.filesystem.delete_file(self.path)
        elif file_type == fs.FileType.Directory and self.is_local:
            shutil.rmtree(self.path)
        elif file_type == fs.FileType.Directory:
            with suppress(FileNotFoundError):  # on gs://, Arrow also deletes a directory marker, which may not exist
                self.filesystem.delete_dir(self.path)
