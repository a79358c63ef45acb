"""A directory of finished parts, which is also the state from which a job resumes.

A part's file appears atomically under a name that identifies its rows, so writing a part twice cannot repeat a row.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from stillroom.common.errors import RunError, UserError
from stillroom.common.lock import lock_output
from stillroom.common.run_layout import DRAFT_PREFIX
from stillroom.common.storage import StoragePath
from stillroom.inference.prediction_rows import Record
from stillroom.inference.prediction_summary import PredictionSummary
from stillroom.inference.prediction_writers import PredictionWriter

STATE_DIRECTORY = ".stillroom-predict"
"""Hidden, so that readers of the directory skip it."""
JOB_FILE = "job.json"
SUCCESS_FILE = "_SUCCESS"
PART_PREFIX = "part-"
STORAGE_THREAD_COUNT = 16
MAX_LISTED_DIFFERENCES = 5
SUMMARY_ADAPTER = TypeAdapter(PredictionSummary)


class FinishedPart(NamedTuple):
    """A part whose file has been written."""

    name: str
    summary: PredictionSummary


@dataclass(frozen=True)
class PartDirectory:
    """The parts in `path` of the job with `fingerprint`, which `writer` serializes with `prediction_keys`."""

    path: StoragePath
    fingerprint: dict[str, Any]
    """Everything that determines the rows, by its name in messages."""
    writer: PredictionWriter
    prediction_keys: list[str]

    @property
    def _state_path(self) -> StoragePath:
        return self.path / STATE_DIRECTORY

    def get_part_path(self, name: str) -> StoragePath:
        """Return the file of the part `name`."""
        return self.path / f"{name}.{self.writer.output_format}"

    @contextmanager
    def open_for_job(self, overwrite: bool) -> Iterator[None]:
        """Lock the directory for the block. With `overwrite`, discard the parts of a job with another fingerprint."""
        with ExitStack() as stack:
            try:
                is_file = self.path.get_info().is_file
                names = [] if is_file else [child.name for child in self.path.list_children()]
                if is_file or (names and STATE_DIRECTORY not in names):
                    raise UserError(f"{self.path} already exists and is not an empty directory. Choose another output")
                # If the lock is lost, `write_part` detects another fingerprint. With the same one, both write the same.
                stack.enter_context(lock_output(self._state_path, on_loss=lambda: None))
            except OSError as error:
                raise UserError(f"{self.path} cannot be written: {error}") from None
            self._begin_job(overwrite)
            yield

    def _begin_job(self, overwrite: bool) -> None:
        job_file = self._state_path / JOB_FILE
        stored = job_file.read_json() if job_file.exists() else {}
        if stored != self.fingerprint:
            parts = [path for path in self.path.list_children() if path.name.startswith(PART_PREFIX)]
            if parts and not overwrite:
                keys = [key for key in stored | self.fingerprint if stored.get(key) != self.fingerprint.get(key)]
                raise UserError(
                    f"{self.path} holds predictions that differ in {', '.join(keys[:MAX_LISTED_DIFFERENCES])}. "
                    "Add --overwrite to replace them, or choose another output"
                )
            for path in [self.path / SUCCESS_FILE, *self._list_summary_files(), *parts]:
                path.delete()
            job_file.write_json(self.fingerprint)

    def read_finished_parts(self) -> dict[str, PredictionSummary]:
        """Return the summary of each finished part by its name."""
        part_paths = set(self.path.list_children())
        files = {file.name.removesuffix(".json"): file for file in self._list_summary_files()}
        names = [name for name in files if self.get_part_path(name) in part_paths]
        with ThreadPoolExecutor(STORAGE_THREAD_COUNT) as pool:
            summaries = pool.map(lambda name: SUMMARY_ADAPTER.validate_json(files[name].read_bytes()), names)
            return dict(zip(names, summaries, strict=True))

    def write_part(self, name: str, rows: Iterable[Record]) -> FinishedPart:
        """Write `rows` as the part `name`."""
        summary = PredictionSummary()
        counted_rows = list(summary.count_rows(rows))
        self._check_job_file()
        with self.get_part_path(name).stage_for_write() as path, path.open("wb") as stream:
            self.writer(counted_rows, stream, self.prediction_keys)
        (self._state_path / f"{name}.json").write_bytes(SUMMARY_ADAPTER.dump_json(summary))
        return FinishedPart(name, summary)

    def mark_complete(self) -> None:
        """Remove what killed attempts left behind, and write the marker that tells readers that every part exists."""
        for path in [*self.path.list_children(), *self._state_path.list_children()]:
            if path.name.startswith(DRAFT_PREFIX):
                path.delete()
        (self.path / SUCCESS_FILE).write_bytes(b"")

    def _list_summary_files(self) -> list[StoragePath]:
        return [path for path in self._state_path.list_children() if path.name.startswith(PART_PREFIX)]

    def _check_job_file(self) -> None:
        job_file = self._state_path / JOB_FILE
        if not job_file.exists():
            raise UserError(f"A worker cannot see {self.path}. Use a bucket, or a directory that all nodes share")
        if job_file.read_json() != self.fingerprint:
            raise RunError(f"Another job has taken over {self.path}")
