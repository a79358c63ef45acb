"""Runs the stages of a recipe in this process, with one worker and without Ray."""

import os
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch.distributed as dist

from stillroom.common.run_layout import OUTPUT_MARKER
from stillroom.pipeline.run_context import RunContext
from stillroom.training.tracking.terminal import Terminal
from stillroom.training.worker import run_worker
from testing.launcher import RecordingChannel


class InProcessSupervisor:
    """Replaces `Supervisor`: it calls the worker function directly, and recovers from no failure."""

    def __init__(self, job, group_manager, on_event, stop_event):
        self.job = replace(job, attempt_id=os.urandom(4).hex())

    def train(self):
        """Train the job to its end."""
        run_worker(self.job, RecordingChannel())


@contextmanager
def open_in_process_context(compute, backend="gloo"):
    """Yield a `RunContext` for the settings `compute`, whose training stages use a process group of `backend`."""
    context = RunContext(compute, Terminal(sys.stdout))
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with (
            patch.dict(os.environ, RANK="0", WORLD_SIZE="1"),
            patch("stillroom.training.supervisor.Supervisor", InProcessSupervisor),
            patch("stillroom.training.worker.release_memory"),  # Its garbage collection is slow in a large process.
            patch.object(context, "get_worker_groups"),
        ):
            yield context
    finally:
        dist.destroy_process_group()


def run_stages_in_process(pipeline, until=None, backend="gloo"):
    """Run the unfinished stages of `pipeline` up to the one named `until`, in a process group of `backend`."""
    (pipeline.output / OUTPUT_MARKER).write_bytes(b"")
    with open_in_process_context(pipeline.recipe.compute, backend) as context:
        for stage in pipeline.select_stages(until):
            if stage.is_finished:
                continue
            stage.check_inputs()
            stage.check_config()
            if stage is pipeline.corpus_stage:
                stage.directory.begin({})
                stage.build_corpus()
                stage.directory.finish()
            else:
                stage.run(context)
