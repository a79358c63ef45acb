"""The runner drives any implementation of `Stage`."""

import io
from dataclasses import dataclass

import pytest

from stillroom.common.errors import UserError
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.runner import run_stages
from stillroom.pipeline.stages.base import Executor, Stage
from stillroom.training.settings import ComputeSettings
from stillroom.training.tracking.terminal import Terminal


@dataclass
class RecordingStage(Stage):
    """Appends each call to `calls`, and raises `UserError` from the method named `failing_method`."""

    name: str = ""
    executor: Executor = Executor.DRIVER
    calls: list = None
    is_finished: bool = False
    failing_method: str = ""

    def record_call(self, method):
        if method == self.failing_method:
            raise UserError(self.name)
        self.calls.append((method, self.name))

    def check_output(self, overwrite):
        self.record_call("check_output")

    def check_inputs(self):
        self.record_call("check_inputs")

    def check_config(self):
        self.record_call("check_config")

    def run(self, context):
        self.record_call("run")


@pytest.fixture
def context():
    return RunContext(ComputeSettings(), Terminal(io.StringIO()))


def list_runs(calls):
    return [name for method, name in calls if method == "run"]


def test_runner_skips_finished_stages_and_runs_driver_stages_last(context):
    calls = []
    stages = [
        RecordingStage("summary", Executor.DRIVER, calls),
        RecordingStage("finished", Executor.RAY_TASKS, calls, is_finished=True),
        RecordingStage("download", Executor.RAY_TASKS, calls),
    ]
    run_stages(stages, context)
    assert list_runs(calls) == ["download", "summary"]
    assert calls.index(("check_config", "summary")) > calls.index(("run", "download"))


@pytest.mark.parametrize("method", ["check_inputs", "check_config"])
def test_error_in_last_stage_is_raised_before_first_stage_runs(context, method):
    calls = []
    stages = [RecordingStage("first", calls=calls), RecordingStage("last", calls=calls, failing_method=method)]
    with pytest.raises(UserError, match="last"):
        run_stages(stages, context)
    assert list_runs(calls) == []
