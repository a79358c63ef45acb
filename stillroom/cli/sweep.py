"""The `sweep` command."""

from pathlib import Path
from typing import Annotated

import typer

import stillroom
from stillroom.cli.options import JsonFile, Overwrite, RecipeFile, report_interrupt_as_resumable, write_json_file
from stillroom.common.errors import UserError
from stillroom.common.output_file import check_output_path


def sweep(
    recipe: RecipeFile,
    values: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=A,B,C...", help="Such as task.learning_rate=3e-5,1e-4,3e-4.")
    ] = None,
    samples: Annotated[int | None, typer.Option(metavar="N", help="Try N random combinations, not all.")] = None,
    parallel: Annotated[int | None, typer.Option(min=1, help="Trials at a time. Default: as many as fit.")] = None,
    early_stopping: Annotated[bool, typer.Option(help="Stop the trials that are far behind.")] = True,
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="Rank this stage, and stop after it.")] = None,
    overwrite: Overwrite = False,
    address: Annotated[str | None, typer.Option(metavar="URL", help="A Ray Jobs API.")] = None,
    cluster: Annotated[Path | None, typer.Option(metavar="FILE", help="The `ray up` file of a cluster.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the job.")] = False,
    json: JsonFile = None,
    job: Annotated[bool, typer.Option("--job", hidden=True)] = False,
) -> None:
    """Train a recipe with several values side by side, and rank them on validation data. Run it again to resume."""
    if json and detach:
        raise UserError("--json needs the results, so it excludes --detach. Use `stillroom status OUTPUT --json` later")
    if json:
        check_output_path(json, [recipe])
    with report_interrupt_as_resumable():
        if job:
            return _run_submitted_sweep(recipe)
        result = stillroom.sweep(
            recipe,
            values or [],
            samples=samples,
            parallel=parallel,
            early_stopping=early_stopping,
            until=until,
            overwrite=overwrite,
            address=address,
            cluster=cluster,
            detach=detach,
        )
    if json and result:
        write_json_file(json, result.model_dump(mode="json"))


def _run_submitted_sweep(request_file: Path) -> None:
    from stillroom.cluster.remote_command import print_job_result
    from stillroom.pipeline.sweep.remote import SweepRequest
    from stillroom.pipeline.sweep.runner import run_sweep

    request = SweepRequest.model_validate_json(request_file.read_bytes())
    print_job_result(run_sweep(request.trials, request.options).model_dump_json())
