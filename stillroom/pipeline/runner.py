"""Runs a recipe's stages through the `Stage` interface."""

import logging
import signal
import sys
import threading
from contextlib import closing
from functools import partial

from stillroom.common.errors import NonRetryableError, RunError, UserError
from stillroom.common.lock import lock_output
from stillroom.common.logs import log_stage, log_to_console
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import Recipe
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.runtime import redirect_output_to_log, stop_on_signal
from stillroom.pipeline.stages.base import Executor, RunResult, Stage
from stillroom.pipeline.status.stages import write_stage_plan
from stillroom.training.tracking.terminal import Terminal

logger = logging.getLogger(__name__)


def run_recipe(recipe: Recipe, until: str | None = None, overwrite: bool = False) -> RunResult:
    """Run or resume the stages of `recipe`.

    Args:
        recipe: The validated recipe.
        until: The name of the last stage to run. By default all stages run.
        overwrite: Whether to replace results that were produced with other settings or inputs.
    """
    if until is not None and until not in recipe.stage_names:
        raise UserError(f"Cannot stop at `{until}`: this recipe's stages are {', '.join(recipe.stage_names)}")
    context = RunContext(recipe.compute, Terminal(sys.stdout))
    pipeline = Pipeline.from_recipe(recipe)
    output = pipeline.output
    with (
        log_to_console(context.terminal.console),
        lock_output(output, on_loss=partial(abort_run, context, threading.current_thread())),
    ):
        stages = pipeline.select_stages(until)
        for stage in stages:
            stage.check_output(overwrite)
        # Only now, because input patterns skip a marked directory, and a rejected one may hold the user's files.
        write_stage_plan(output, pipeline.stage_directories)
        with redirect_output_to_log(output) as log_path:
            try:
                run_stages(stages, context)
            except RunError as error:
                advice = "" if isinstance(error, NonRetryableError) else " Running the same command resumes."
                raise RunError(f"{error}\nThe log is {log_path}.{advice}") from error
        result = RunResult(output.uri)
        for stage in stages:
            result = stage.add_to_result(result)
        return result


def run_stages(stages: list[Stage], context: RunContext) -> None:
    """Check and run the unfinished `stages` with `context`. Their outputs must have passed `check_output`."""
    pending: dict[Executor, list[Stage]] = {executor: [] for executor in Executor}
    for stage in stages:
        if stage.is_finished:
            logger.info("already finished", extra={"stage": stage.name})
        else:
            pending[stage.executor].append(stage)
    for group in pending.values():
        for stage in group:
            stage.check_inputs()
    with stop_on_signal(None), closing(context):
        if pending[Executor.WORKERS]:
            context.get_worker_groups()  # an unsatisfiable `compute` section is reported before any stage runs
        run_stages_in_order(pending[Executor.RAY_TASKS], context)
        context.prestart_workers()
        run_stages_in_order(pending[Executor.WORKERS], context)
    run_stages_in_order(pending[Executor.DRIVER], context)


def run_stages_in_order(stages: list[Stage], context: RunContext) -> None:
    """Check the settings of all `stages`, and then run them with `context` until its stop event is set."""
    for stage in stages:
        stage.check_config()  # an error in the last stage is reported before the first one runs
    for stage in stages:
        if context.stop_event.is_set():
            raise KeyboardInterrupt
        with log_stage(stage.name):
            stage.run(context)


def abort_run(context: RunContext, run_thread: threading.Thread) -> None:
    """Interrupt `run_thread` like a second Ctrl-C, so that `context` saves no checkpoint after losing the lock."""
    logger.warning(
        "Another run took over the output while this one could not reach it. Stopping.", extra={"stage": None}
    )
    context.stop_event.set()
    if run_thread is threading.main_thread() and run_thread.ident is not None:
        signal.pthread_kill(run_thread.ident, signal.SIGINT)
