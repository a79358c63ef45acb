"""Reads and writes `metrics.jsonl`, which holds exactly one row for each step of a stage."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stillroom.common.storage import StoragePath
from stillroom.training.job import StepMetrics

METRICS_FILE = "metrics.jsonl"
INITIAL_METRICS_FILE = "before.json"
"""The evaluation before step 1."""
BEST_METRICS_FILE = "best.json"
"""The metrics of the saved model, if the objective has a selection metric."""
TAIL_BYTES = 1 << 20
SELECTION_METRIC_KEY = "merit"  # the stored name in best.json
MIN_UPLOAD_INTERVAL_SECONDS = 10
UPLOAD_BYTES_PER_SECOND = 100_000  # object storage cannot append, so a larger file is uploaded less often


def read_metrics(stage_directory: StoragePath) -> Iterator[StepMetrics]:
    """Yield the initial evaluation in `stage_directory` as step 0, and then the row of each step."""
    if (stage_directory / INITIAL_METRICS_FILE).exists():
        yield (stage_directory / INITIAL_METRICS_FILE).read_json()
    for row, _ in _read_rows(stage_directory / METRICS_FILE):
        yield row


def read_recent_metrics(stage_directory: StoragePath) -> list[StepMetrics]:
    """Return the rows of the latest steps in `stage_directory`, from the last `TAIL_BYTES` of its file."""
    path, rows = stage_directory / METRICS_FILE, []
    with suppress(FileNotFoundError, ValueError), path.filesystem.open_input_file(path.path) as file:
        offset = max(0, file.size() - TAIL_BYTES)
        for line in file.read_at(file.size() - offset, offset).split(b"\n")[1 if offset else 0 : -1]:
            rows.append(json.loads(line))
    return rows


def _read_rows(path: StoragePath) -> Iterator[tuple[StepMetrics, bytes]]:
    """Yield each row with its line. Stop at a partial or invalid line, which a crash can leave at the end."""
    if not path.exists():
        return
    *terminated_lines, _ = path.read_bytes().split(b"\n")
    with suppress(ValueError):
        for line in terminated_lines:
            yield json.loads(line), line


class MetricsWriter:
    """Appends to the metrics in `stage_directory`, after removing the rows beyond `completed_steps`."""

    def __init__(self, stage_directory: StoragePath, completed_steps: int) -> None:
        self._target = stage_directory / METRICS_FILE
        retained = b"".join(line + b"\n" for row, line in _read_rows(self._target) if row["step"] <= completed_steps)
        self._target.write_bytes(retained)
        if self._target.is_local:
            self._local_path = Path(self._target.uri)
        else:
            self._temporary_directory = tempfile.TemporaryDirectory()
            self._local_path = Path(self._temporary_directory.name, METRICS_FILE)
            self._local_path.write_bytes(retained)
        self._upload_lock = threading.Lock()
        self._last_upload_time = time.monotonic()

    def append_row(self, row: StepMetrics) -> None:
        """Append `row` to the local file, and start a background upload if one is due."""
        with self._local_path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
            upload_interval = max(MIN_UPLOAD_INTERVAL_SECONDS, file.tell() / UPLOAD_BYTES_PER_SECOND)
        is_upload_due = not self._target.is_local and time.monotonic() > self._last_upload_time + upload_interval
        if is_upload_due and not self._upload_lock.locked():
            self._last_upload_time = time.monotonic()
            threading.Thread(target=self._flush_ignoring_errors, daemon=True).start()

    def flush(self) -> None:
        """Make the appended rows durable."""
        if self._target.is_local:
            with self._local_path.open("rb") as file:
                os.fsync(file.fileno())
        else:
            with self._upload_lock:
                self._target.write_bytes(self._local_path.read_bytes())

    def _flush_ignoring_errors(self) -> None:
        with suppress(OSError):  # the next checkpoint reports a persistent storage failure
            self.flush()
