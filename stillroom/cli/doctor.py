"""The `doctor` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from stillroom.common.errors import UserError
from stillroom.common.output_file import check_output_path, open_output_file


def doctor(
    address: Annotated[str | None, typer.Option(metavar="URL", help="A Ray Jobs API.")] = None,
    cluster: Annotated[Path | None, typer.Option(metavar="FILE", help="The `ray up` file of a cluster.")] = None,
    output: Annotated[str | None, typer.Option(metavar="LOCATION", help="A recipe's `output`, to check too.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: all GPUs, or two or more CPU workers.")] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="As `compute.device` in a recipe.")] = "auto",
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write all results, for a bug report.")] = None,
    print_report: Annotated[bool, typer.Option("--print-report", hidden=True)] = False,
) -> None:
    """Check the GPUs, the network and the storage of this machine or a cluster."""
    is_remote = address is not None or cluster is not None
    if address is not None and cluster is not None:
        raise UserError("Give only one of --address URL and --cluster FILE")
    if is_remote and output and "://" not in output and not output.startswith("/"):
        raise UserError(f"--output {output} is a relative path. On a cluster, give s3://, gs:// or an absolute path")
    if json:
        check_output_path(json, [cluster] if cluster else [])

    from stillroom.cluster.remote_command import print_job_result, submit_command
    from stillroom.common.logs import log_to_console
    from stillroom.pipeline.doctor.results import DoctorReport

    if is_remote:
        from stillroom.pipeline.job_archive import JobArchive

        values = {"output": output, "workers": workers, "device": device}
        arguments = ["doctor", "--print-report", *(f"--{name}={value}" for name, value in values.items() if value)]
        with log_to_console():
            outcome = submit_command(arguments, JobArchive().write, address, cluster, stop_on_interrupt=True)
        report = DoctorReport.model_validate_json(outcome.require_result())
    else:
        from stillroom.pipeline.doctor.runner import run_doctor

        report = run_doctor(output, workers, device)
    if print_report:  # in a job, whose submitter prints the summary and sets the exit status
        print_job_result(report.model_dump_json())
        return
    print(report.format_summary())
    if json:
        with open_output_file(json) as stream:
            stream.write(report.model_dump_json(indent=2).encode() + b"\n")
    raise typer.Exit(0 if report.passed else 1)
