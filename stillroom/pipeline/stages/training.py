"""The base class of the stages that train a model: resuming, lengthening, tracking and the model card."""

import logging
from abc import abstractmethod
from collections import deque
from dataclasses import asdict, dataclass, replace
from typing import Any

from stillroom.models.architectures import is_general_path
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pipeline.model_card import render_model_card
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.runtime import stop_on_signal
from stillroom.pipeline.stages.base import DirectoryStage, Executor, RunResult
from stillroom.pipeline.stages.corpus import CorpusStage
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.config import TrainingConfig
from stillroom.training.job import Job, StepMetrics, TrainingStarted, Workload
from stillroom.training.metrics import BEST_METRICS_FILE, read_metrics
from stillroom.training.schedule import Schedule
from stillroom.training.settings import ComputeSettings, TrainingSettings
from stillroom.training.tracking.settings import WandbSettings
from stillroom.training.tracking.wandb_run import WandbRun

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingOptions:
    """The recipe keys outside a stage's section that training reads."""

    seed: int
    compute: ComputeSettings
    wandb: WandbSettings
    example_texts: list[str]
    """The value of `report.examples`, for `wandb.log_examples`."""


@dataclass
class TrainingStage[ConfigT: TrainingConfig](DirectoryStage):
    """Trains one model on the workers. A subclass resolves its settings to a `ConfigT` and builds a job from it."""

    executor = Executor.WORKERS

    options: TrainingOptions
    corpus: CorpusStage | None

    @property
    @abstractmethod
    def training_settings(self) -> TrainingSettings:
        """The training settings as the user wrote them."""

    @property
    @abstractmethod
    def dimensions(self) -> ModelDimensions:
        """The dimensions of the trained model."""

    @property
    @abstractmethod
    def origin(self) -> str:
        """The phrase in the model card that describes how the model was produced."""

    @property
    @abstractmethod
    def pipeline_tag(self) -> str:
        """The Hugging Face task name in the model card."""

    @property
    @abstractmethod
    def parent(self) -> "TrainingStage[Any] | None":
        """The stage whose model this one starts from or is distilled from."""

    @abstractmethod
    def resolve_config(self) -> ConfigT:
        """Derive the unset settings from the model and the data."""

    @abstractmethod
    def build_job(self, config: ConfigT) -> Job:
        """Return the job that trains with `config`. Nothing is written."""

    @abstractmethod
    def _describe_evaluation_data(self, resolved: dict[str, Any]) -> str:
        """Return the model card's sentence on the evaluation data and its size, given the `resolved` settings."""

    @property
    def has_training(self) -> bool:
        """Whether the stage trains, rather than adopting an existing model."""
        return True

    @property
    def model(self) -> ModelSource:
        """The model that the stage writes."""
        return ModelSource((self.output_directory / "model").uri)

    def check_output(self, overwrite: bool) -> None:
        """Also accept a directory whose run is being lengthened, whatever `overwrite` is."""
        if not self._is_lengthened():
            super().check_output(overwrite)

    def check_config(self) -> None:
        """Raise `UserError` if the settings do not fit the model or the data."""
        if self.has_training:
            self.resolve_config()

    def run(self, context: RunContext) -> None:
        """Train from the last checkpoint on the workers of `context`, and write the model."""
        from stillroom.training.supervisor import Supervisor

        job = self.prepare_job()
        schedule = job.schedule
        logger.info(self.describe_job(job))
        if is_general_path(self.dimensions.model_type):
            logger.info(f"{self.dimensions.model_type} has no padding-free path, so it trains padded, which is slower")
        resolved = schedule.config.to_stored(self.training_settings)
        wandb_config = {
            "seed": job.seed,
            "model": self._describe_dimensions(),
            "compute": job.compute.model_dump(mode="json"),
            self.directory.section: resolved,
        }
        with WandbRun(self.options.wandb, self.output_directory, wandb_config).open() as wandb_run:
            with (
                context.terminal.track_training(self.name, schedule.steps) as display_event,
                stop_on_signal(context.stop_event),
            ):

                def handle_event(event: TrainingStarted | StepMetrics) -> None:
                    display_event(event)
                    if isinstance(event, dict):
                        wandb_run.log_metrics(event)

                Supervisor(job, context.get_worker_groups(), handle_event, context.stop_event).train()
            self._write_model_card(resolved)
            self._finish_training()
            CheckpointStore(self.output_directory).keep_last_stable(schedule.last_stable_step)
            if schedule.last_stable_step is None:
                (self.output_directory / "start").delete()
            self._log_outputs(wandb_run)
        logger.info(f"the model is in {self.model.name}")

    def add_to_result(self, result: RunResult) -> RunResult:
        """Add the model's directory to `result`."""
        return replace(result, models=result.models | {self.name: self.model.name})

    def prepare_job(self) -> Job:
        """Begin, resume or lengthen the stage's directory, write the workers' inputs, and return the job."""
        config = self._begin_directory()
        self._write_worker_inputs(config)
        return self.build_job(config)

    def describe_job(self, job: Job) -> str:
        """Return a one-line summary of the model's size and the schedule of `job`."""
        dimensions, schedule = self.dimensions, job.schedule
        return (
            f"{dimensions.layers} x {dimensions.hidden} {dimensions.model_type}, {schedule.steps:,} steps of "
            f"{schedule.batch_tokens:,} tokens, learning rate {schedule.learning_rate:.3g}"
        )

    def _write_worker_inputs(self, config: ConfigT) -> None:
        """Write the files that the workers read into the stage's directory. By default there are none."""

    def _finish_training(self) -> None:
        """Record that the model is written. The checkpoints are deleted afterwards."""
        self.directory.finish()

    def _create_job(self, workload: Workload, config: ConfigT) -> Job:
        schedule = Schedule.from_config(config)
        return Job(self.output_directory, workload, schedule, self.options.seed, self.options.compute)

    def _describe_dimensions(self) -> dict[str, Any]:
        """W&B runs have the vocabulary size under the key `vocabulary`."""
        values = asdict(self.dimensions)
        values["vocabulary"] = values.pop("vocab_size")
        return values

    def _is_lengthened(self) -> bool:
        """Return whether the recipe differs from the stored one only by a length that `wsd` can continue to."""
        stored, differences = self.directory.stored_fingerprint, self.directory.find_differences()
        length_keys = {f"{self.directory.section}.{key}" for key in TrainingSettings.LENGTH_KEYS}
        if not (stored and differences and differences.keys() <= length_keys and self.has_training):
            return False
        if self.corpus and not self.corpus.directory.has_manifest:
            return False
        resolved = stored["resolved"]
        return bool(resolved["schedule"] == "wsd" and self.resolve_config().steps >= resolved["steps"])

    def _begin_directory(self) -> ConfigT:
        """Return the configuration to train with. A resumed or lengthened stage keeps its stored values."""
        config, stored = self.resolve_config(), self.directory.stored_fingerprint
        if stored and self.directory.is_current:
            return config.restore_from(stored["resolved"])
        if stored and self._is_lengthened():
            previous_config = config.restore_from(stored["resolved"])
            config = previous_config.model_copy(update={"steps": config.steps})
            self.directory.reopen()
            last_stable_step = Schedule.from_config(previous_config).last_stable_step or 0
            CheckpointStore(self.output_directory).keep_steps(range(last_stable_step + 1))
        elif stored:
            self.directory.clear()
        self.directory.begin(config.to_stored(self.training_settings))
        return config

    def _write_model_card(self, resolved: dict[str, Any]) -> None:
        rows, best_path = read_metrics(self.output_directory), self.output_directory / BEST_METRICS_FILE
        initial_metrics = next(rows)
        final_metrics = best_path.read_json() if best_path.exists() else deque(rows, maxlen=1)[0]
        card = render_model_card(
            self.origin,
            self.inputs.model,
            self.dimensions,
            self.pipeline_tag,
            {key: value for key, value in resolved.items() if value is not None and key not in ("student", "plan")},
            (initial_metrics, final_metrics),
            self._describe_evaluation_data(resolved),
        )
        (self.output_directory / "model/README.md").write_bytes(card.encode())

    def _log_outputs(self, wandb_run: WandbRun) -> None:
        if self.options.wandb.log_models:
            wandb_run.log_model(self.parent.output_directory if self.parent else None)
