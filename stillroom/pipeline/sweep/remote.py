"""Runs a sweep as a Ray job. The submitter expands the grid, because a swept value may name a file to upload."""

from functools import partial
from pathlib import Path

from pydantic import BaseModel

from stillroom.cluster.remote_command import submit_command
from stillroom.common.logs import log_to_console
from stillroom.pipeline.job_archive import JobArchive
from stillroom.pipeline.sweep.grid import SweepOptions, TrialSpec
from stillroom.pipeline.sweep.results import SweepResult

REQUEST_FILE_NAME = ".sweep.json"


class SweepRequest(BaseModel):
    """What the job reads."""

    trials: list[TrialSpec]
    options: SweepOptions


def write_sweep_archive(request: SweepRequest, path: Path) -> None:
    """Write `request`, and the local inputs of all its trials, to the zip file `path`."""
    archive = JobArchive()
    trials = [TrialSpec(values=spec.values, recipe=archive.add_recipe_inputs(spec.recipe)) for spec in request.trials]
    uploaded_request = SweepRequest(trials=trials, options=request.options)
    archive.add_text(REQUEST_FILE_NAME, uploaded_request.model_dump_json(exclude_unset=True))
    archive.write(path)


def submit_sweep(
    request: SweepRequest, address: str | None, cluster_file: Path | None, detach: bool
) -> SweepResult | None:
    """Run `request` on the cluster at `address` or of `cluster_file`. Return its result, or None if `detach`."""
    arguments, write_archive = ["sweep", REQUEST_FILE_NAME, "--job"], partial(write_sweep_archive, request)
    with log_to_console():
        outcome = submit_command(arguments, write_archive, address, cluster_file, detach=detach)
    return None if detach else SweepResult.model_validate_json(outcome.require_result())
