"""Runs a sweep: the shared stages, then the trials, then the rest of the best trial's recipe."""

import logging
import sys
import threading
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from stillroom.common.errors import RunError, UserError
from stillroom.common.lock import lock_output
from stillroom.common.logs import log_to_console
from stillroom.common.run_layout import OUTPUT_MARKER
from stillroom.common.storage import StoragePath
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.runner import abort_run, run_recipe, run_stages_in_order
from stillroom.pipeline.runtime import redirect_output_to_log, stop_on_signal
from stillroom.pipeline.sweep.best_run import assemble_run
from stillroom.pipeline.sweep.concurrency import TrialResources, choose_trial_resources
from stillroom.pipeline.sweep.grid import SweepOptions, TrialSpec
from stillroom.pipeline.sweep.results import SweepResult, TrialState, format_values, print_sweep
from stillroom.pipeline.sweep.scoreboard import Scoreboard
from stillroom.pipeline.sweep.trials import (
    StageGroup,
    Trial,
    build_trials,
    check_trials_are_comparable,
    group_stages,
    select_ranked_stage,
    share_datasets,
)
from stillroom.training.tracking.terminal import Terminal

logger = logging.getLogger(__name__)


def run_sweep(specs: list[TrialSpec], options: SweepOptions) -> SweepResult:
    """Run or resume the trials in `specs` with `options`, print their table, and return it."""
    recipe = specs[0].recipe
    output, stage_name = StoragePath.parse(recipe.output), select_ranked_stage(recipe, options.until)
    previous_result = SweepResult.read(output)
    model_revisions = previous_result.model_revisions if previous_result else {}
    trials = build_trials(specs, stage_name, model_revisions)
    context = RunContext(recipe.compute, Terminal(sys.stdout))
    console = context.terminal.console
    on_lock_loss = partial(abort_run, context, threading.current_thread())
    with log_to_console(console), lock_output(output, on_lock_loss, command="sweep"):
        share_datasets(trials)
        check_trials_are_comparable(trials)
        for stage in (stage for trial in trials for stage in trial.stages):
            stage.check_output(options.overwrite)
        for stage in trials[0].stages:
            stage.check_inputs()
        if not (output / OUTPUT_MARKER).exists():
            (output / OUTPUT_MARKER).write_bytes(b"")
        result = SweepResult(
            output=output.uri,
            stage=stage_name,
            metric=trials[0].metric_key,
            validation_size=trials[0].count_validation_examples() or None,
            trials=[],
            model_revisions=model_revisions,
        )
        scoreboard = Scoreboard(trials, result)
        with redirect_output_to_log(output) as log_path, closing(context):
            try:
                scoreboard.write_result()
                _TrialRunner(trials, options, context, scoreboard).run_trials()
            except RunError as error:
                raise RunError(f"{error}\nThe log is {log_path}.") from error
            finally:
                best_trial, *_ = scoreboard.write_result()
        if result.trials[0].state != TrialState.FINISHED:
            print_sweep(result, console)
            is_user_error = all(isinstance(error, UserError) for error in scoreboard.list_errors())
            raise (UserError if is_user_error else RunError)(f"No trial finished. The log is {log_path}.")
        logger.info(f"The best trial is {format_values(best_trial.values)}. Its remaining stages follow.")
        try:
            result.best_output = run_recipe(assemble_run(best_trial), options.until, options.overwrite).output
            result.write()
        finally:
            print_sweep(result, console)
    return result


@dataclass
class _TrialRunner:
    trials: list[Trial]
    options: SweepOptions
    context: RunContext
    scoreboard: Scoreboard

    def run_trials(self) -> None:
        levels = group_stages(self.trials)
        all_groups = [group for groups in levels for group in groups]
        for group in all_groups if self.options.early_stopping else ():
            self.scoreboard.stop_if_hopeless(group)  # those that an earlier command stopped
        if any(map(self.scoreboard.should_run, all_groups)):
            self._choose_resources(len(self.trials))  # an unsatisfiable request is reported before any stage runs
        self._build_corpora()
        for groups in levels:
            if self.context.stop_event.is_set():
                raise KeyboardInterrupt
            if len(groups[0].trials) == len(self.trials):
                self._run_shared_group(groups[0])
            else:
                self._run_side_by_side(groups)
        if self.context.stop_event.is_set():
            raise KeyboardInterrupt

    def _build_corpora(self) -> None:
        """One at a time, since each uses every CPU."""
        for corpus in (trial.pipeline.corpus_stage for trial in self.trials):
            if corpus and not corpus.directory.has_manifest:
                run_stages_in_order([corpus], self.context)

    def _run_shared_group(self, group: StageGroup) -> None:
        """The stages that every trial needs get all the workers, as in a run."""
        if not self.scoreboard.should_run(group):
            return
        try:
            run_stages_in_order(group.to_assignment().build_unfinished_stages(), self.context)
        finally:
            self.scoreboard.reload_stages(group.stages)
        self.context.get_worker_groups().close()

    def _run_side_by_side(self, groups: list[StageGroup]) -> None:
        if not (groups := list(filter(self.scoreboard.should_run, groups))):
            return
        from stillroom.pipeline.sweep.tuning import run_groups_on_tune

        resources = self._choose_resources(len(groups))
        compute = resources.compute
        logger.info(
            f"{len(groups)} trials of {', '.join(stage.name for stage in groups[0].stages)}, "
            f"{resources.parallel_count} at a time, with compute.workers={compute.workers} on {compute.device}"
        )
        with stop_on_signal(self.context.stop_event):
            run_groups_on_tune(groups, resources, self.scoreboard, self.context.stop_event, self.options.early_stopping)

    def _choose_resources(self, trial_count: int) -> TrialResources:
        compute = self.trials[0].pipeline.recipe.compute
        return choose_trial_resources(compute, self.context.ensure_ray(), trial_count, self.options.parallel)
