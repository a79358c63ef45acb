"""Mirrors a stage's `metrics.jsonl` to W&B, across restarts.

It runs in the driver, so workers need no API key, and in a background thread, so W&B cannot block training. Rows that
W&B has missed are read from `metrics.jsonl`.

A W&B history is append-only. When a rollback, a fresh start or a lengthened schedule changes steps that were already
logged, the run is tagged as superseded and a new run receives the current history.
"""

import logging
import math
import os
import queue
import re
import shlex
import shutil
import tempfile
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.training.job import StepMetrics
from stillroom.training.metrics import read_metrics
from stillroom.training.tracking.settings import WandbSettings

logger = logging.getLogger(__name__)

INIT_TIMEOUT_SECONDS = 30
FINISH_TIMEOUT_SECONDS = 60
MODEL_UPLOAD_TIMEOUT_SECONDS = 3600
SUPERSEDED_TAG = "superseded"
LOSS_TOLERANCE = 0.01  # relative; a step that is repeated after a crash is not bitwise reproducible on a GPU


def build_private_wandb_settings(finish_timeout_seconds: float) -> Any:
    """Return the settings of a run that sends only what is logged to it, and ends within `finish_timeout_seconds`."""
    import wandb

    return wandb.Settings(
        console="off",  # the console output and the command line can quote users' text
        silent=True,
        x_disable_meta=True,
        disable_git=True,
        save_code=False,
        init_timeout=INIT_TIMEOUT_SECONDS,
        finish_timeout=finish_timeout_seconds,
    )


class _CurvePoint(NamedTuple):
    """The values by which a repeated step is compared with its earlier execution."""

    loss: float
    learning_rate: float

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float]) -> Self:
        return cls(metrics.get("train/loss", 0.0), metrics.get("train/learning_rate", 0.0))

    def is_close(self, other: Self) -> bool:
        has_same_loss = math.isclose(self.loss, other.loss, rel_tol=LOSS_TOLERANCE, abs_tol=1e-4)
        return has_same_loss and math.isclose(self.learning_rate, other.learning_rate)


class WandbRun:
    """The W&B run of `stage_directory`, with `settings` and `config`. Public methods only enqueue work."""

    def __init__(self, settings: WandbSettings, stage_directory: StoragePath, config: dict[str, Any]) -> None:
        self._settings = settings
        self._stage_directory = stage_directory
        self._config = config
        self._run_id_path = stage_directory / "wandb/id"
        self._finish_timeout_seconds = MODEL_UPLOAD_TIMEOUT_SECONDS if settings.log_models else FINISH_TIMEOUT_SECONDS
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._exit_code = 1
        self._run: Any = None
        self._last_logged_step: float = -1
        self._logged_curve: dict[float, _CurvePoint] = {}
        self._repeated_rows: dict[float, StepMetrics] = {}

    @contextmanager
    def open(self) -> Iterator[Self]:
        """Start the run in the background, and finish it when the block ends. W&B errors are logged, not raised."""
        mode = self._settings.mode or os.environ.get("WANDB_MODE")
        if mode == "disabled":
            yield self
            return
        # Read here, before the workers remove the steps after their checkpoint from the file.
        self._logged_curve = {row["step"]: _CurvePoint.from_metrics(row) for row in read_metrics(self._stage_directory)}
        thread = threading.Thread(target=self._process_tasks, args=(mode,), daemon=True)
        thread.start()
        try:
            yield self
            self._exit_code = 0
        finally:
            self._tasks.put(None)
            thread.join(INIT_TIMEOUT_SECONDS + self._finish_timeout_seconds)

    def log_metrics(self, row: StepMetrics) -> None:
        """Log `row`, unless its step has already been logged with the same values."""
        self._tasks.put(partial(self._log_row, row))

    def log_model(self, parent_directory: StoragePath | None) -> None:
        """Upload the stage's model as an artifact, linked to the model of the stage in `parent_directory`."""
        self._tasks.put(partial(self._log_model, parent_directory))

    def update_summary(self, values: dict[str, Any]) -> None:
        """Add `values` to the run's summary."""
        self._tasks.put(lambda: self._run.summary.update(values))

    def log_table(self, name: str, rows: list[dict[str, str]]) -> None:
        """Add `rows`, which all have the same keys, to the run's summary as the table `name`."""
        self._tasks.put(partial(self._log_table, name, rows))

    def _process_tasks(self, mode: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would send crash reports even in offline mode
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
                stage_directory = self._stage_directory
                self._local_directory = Path(stage_directory.uri if stage_directory.is_local else temporary_directory)
                self._start_run(mode)
                while task := self._tasks.get():
                    task()
                self._finish_run()
        except Exception as error:
            traceback.print_exc()  # standard error is redirected to the log file
            logger.warning(f"W&B failed; training is not affected and metrics.jsonl has every step: {error}")

    def _start_run(self, mode: str | None) -> None:
        import wandb

        run_id = self._run_id_path.read_bytes().decode() if self._run_id_path.exists() else self._create_run_id()
        if mode in (None, "online"):
            try:
                if wandb.login(prompt=False, verify=False):
                    self._init_run("online", run_id)
                    self._restore_logged_curve()
                    return
            except wandb.Error as error:
                logger.warning(f"W&B cannot be reached, so it records offline: {error}")
                # The failed `init` still holds the id, and the server may already have some of that run's steps.
                run_id = f"{run_id}-offline"
        # An offline run cannot be appended to, so it is rewritten from metrics.jsonl.
        for path in (self._stage_directory / "wandb").list_children():
            if path.name.startswith("offline-run-"):
                path.delete()
        self._init_run("offline", run_id)

    def _create_run_id(self) -> str:
        run_id = uuid.uuid4().hex[:12]
        self._run_id_path.write_bytes(run_id.encode())
        return run_id

    def _init_run(self, mode: Literal["online", "offline"], run_id: str) -> None:
        import wandb

        group = self._settings.group or self._stage_directory.parent.name
        self._run = wandb.init(
            project=self._settings.project,
            entity=self._settings.entity,
            group=group,
            job_type=self._stage_directory.name,
            name=f"{self._settings.name or group}-{self._stage_directory.name}",
            tags=self._settings.tags,
            config=self._config,
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=self._local_directory,
            reinit="create_new",
            settings=build_private_wandb_settings(self._finish_timeout_seconds),
        )
        self._run.define_metric("*", step_metric="step")
        if mode == "online":
            logger.info(f"W&B: {self._run.url}")

    def _restore_logged_curve(self) -> None:
        """Compare a resumed run's last step with `metrics.jsonl`, which may have been rewritten without W&B."""
        last_step = self._last_logged_step = self._run.summary.get("step", -1)
        self._logged_curve = {step: point for step, point in self._logged_curve.items() if step <= last_step}
        server_point = _CurvePoint.from_metrics(self._run.summary)
        if not self._logged_curve.setdefault(last_step, server_point).is_close(server_point):
            self._replace_run()

    def _log_row(self, row: StepMetrics) -> None:
        step = row["step"]
        if step in self._logged_curve and not self._logged_curve[step].is_close(_CurvePoint.from_metrics(row)):
            self._replace_run()
        if step <= self._last_logged_step:
            self._repeated_rows[step] = row
            return
        if step > self._last_logged_step + 1:
            self._log_missing_rows(end_step=step)
        self._append_row(row)

    def _log_missing_rows(self, end_step: float) -> None:
        # In a bucket, metrics.jsonl is uploaded periodically and may lack the latest repeated rows.
        rows = self._repeated_rows | {row["step"]: row for row in read_metrics(self._stage_directory)}
        for step in sorted(rows):
            if self._last_logged_step < step < end_step:
                self._append_row(rows[step])

    def _append_row(self, row: StepMetrics) -> None:
        self._run.log(row)
        self._last_logged_step = row["step"]
        self._logged_curve[row["step"]] = _CurvePoint.from_metrics(row)

    def _replace_run(self) -> None:
        """Finish the run, whose history has been abandoned, and start an empty one."""
        is_offline, run_directory = self._run.offline, Path(self._run.dir).parent
        run_id = self._create_run_id()
        if not is_offline:
            self._run.name = f"{self._run.name}-{SUPERSEDED_TAG}"
            self._run.tags = (*self._run.tags, SUPERSEDED_TAG)
            logger.info(f"W&B run {self._run.id} has steps that were redone, so it is tagged `{SUPERSEDED_TAG}`")
        self._run.finish()
        if is_offline:
            shutil.rmtree(run_directory)
        self._last_logged_step = -1
        self._logged_curve = {}
        self._init_run("offline" if is_offline else "online", run_id)

    def _finish_run(self) -> None:
        last_step: float = -1
        self._repeated_rows = {}
        for row in read_metrics(self._stage_directory):
            self._log_row(row)
            last_step = row["step"]
        if self._exit_code == 0 and self._last_logged_step > last_step:  # an abandoned attempt ran for longer
            self._replace_run()
            self._log_missing_rows(end_step=math.inf)

        is_offline, run_directory = self._run.offline, Path(self._run.dir).parent
        self._run.finish(self._exit_code)
        if is_offline:
            stored_directory = self._stage_directory / "wandb" / run_directory.name
            if not stored_directory.is_local:
                StoragePath(str(run_directory)).copy_to(stored_directory)
            logger.info(f"W&B recorded offline. To upload: wandb sync {shlex.quote(stored_directory.uri)}")

    def _log_table(self, name: str, rows: list[dict[str, str]]) -> None:
        import wandb

        self._run.summary[name] = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])

    def _log_model(self, parent_directory: StoragePath | None) -> None:
        import wandb

        parent_name = f"{_get_artifact_name(parent_directory)}:latest" if parent_directory else None
        metadata = {"parent": parent_name, **self._config}
        artifact = wandb.Artifact(_get_artifact_name(self._stage_directory), "model", metadata=metadata)
        with open_local_copy(self._stage_directory / "model") as model_directory:
            artifact.add_dir(str(model_directory))
        self._run.log_artifact(artifact)
        if parent_name and not self._run.offline:
            try:
                self._run.use_artifact(parent_name)
            except wandb.Error:
                logger.warning(f"W&B does not have {parent_name}, so the model is logged without a link to it")


def _get_artifact_name(stage_directory: StoragePath) -> str:
    return re.sub(r"[^\w.-]", "-", f"{stage_directory.parent.name}-{stage_directory.name}", flags=re.ASCII)
