"""The interface through which the runner drives every stage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.data.readers.hub import is_hub_dataset
from stillroom.pipeline.inputs import Inputs
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.stage_directory import StageDirectory

MAX_LISTED_DIFFERENCES = 8


@dataclass(frozen=True)
class RunResult:
    """The return value of `stillroom.run`."""

    output: str
    """The recipe's output directory."""
    models: dict[str, str] = field(default_factory=dict)
    """The directory of each trained model, and of the bundle, by stage name."""
    report: dict[str, Any] | None = None
    """The contents of `report.json`, or None if the run stopped before the report."""


class Executor(Enum):
    """Where a stage runs. Stages run in this order, and Ray is shut down before those on the driver."""

    RAY_TASKS = auto()
    WORKERS = auto()
    DRIVER = auto()


class Stage(ABC):
    """One step of a recipe. The runner calls these methods in the order of their definition."""

    executor: ClassVar[Executor]

    @property
    @abstractmethod
    def name(self) -> str:
        """The name that `--until` and log messages use."""

    @abstractmethod
    def check_output(self, overwrite: bool) -> None:
        """Raise `UserError` if running would destroy files. `overwrite` permits replacing another recipe's results."""

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether the stage's results are up to date, so that it is skipped."""

    def check_inputs(self) -> None:  # noqa: B027
        """Validate the inputs that need no earlier stage. This is called before Ray starts."""

    def check_config(self) -> None:  # noqa: B027
        """Validate the settings that depend on the results of earlier executors."""

    @abstractmethod
    def run(self, context: RunContext) -> None:
        """Produce or resume the stage's results, with the shared resources in `context`."""

    def add_to_result(self, result: RunResult) -> RunResult:
        """Return `result` extended with this stage's outputs."""
        return result


@dataclass
class DirectoryStage(Stage):
    """A stage that writes one fingerprinted directory."""

    directory: StageDirectory
    inputs: Inputs

    @property
    def name(self) -> str:
        """The name of the stage's directory."""
        return self.directory.path.name

    @property
    def output_directory(self) -> StoragePath:
        """The path of the stage's directory."""
        return self.directory.path

    @property
    def is_finished(self) -> bool:
        """Whether the directory has a manifest and the current fingerprint."""
        return self.directory.is_finished

    def check_output(self, overwrite: bool) -> None:
        """Raise unless the directory is new, unchanged or without results, or `overwrite` permits replacing it."""
        differences = self.directory.find_differences()
        if not differences:
            return
        if self.directory.has_results and not overwrite:
            descriptions = [_describe_difference(key, *values) for key, values in differences.items()]
            raise UserError(
                f"{self.output_directory} holds the results of another recipe: "
                f"{'; '.join(descriptions[:MAX_LISTED_DIFFERENCES])}. "
                "Choose another `output`, or replace them with --overwrite."
            )
        for name in self.inputs.names:
            if not is_hub_dataset(name) and f"{StoragePath.parse(name)}/".startswith(f"{self.output_directory}/"):
                raise UserError(
                    f"Overwriting {self.output_directory} would delete {name}, which this recipe reads. "
                    "Choose another `output`."
                )


def _describe_difference(key: str, stored_value: object, current_value: object) -> str:
    if key.startswith("the "):  # the value is a digest
        if stored_value is None:
            return f"{key} is new"
        return f"{key} is gone" if current_value is None else f"{key} has changed"
    stored_text, current_text = ("unset" if value is None else value for value in (stored_value, current_value))
    return f"{key} was {stored_text} and is now {current_text}"
