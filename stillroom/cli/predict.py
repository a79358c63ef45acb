"""The `predict` command."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from stillroom.cli.options import Encoding, Model, PairColumns, TextColumns, report_interrupt_as_resumable
from stillroom.common.errors import UserError
from stillroom.common.output_file import open_output_file


def predict(
    model: Model,
    texts: Annotated[list[str] | None, typer.Argument(help="Texts, or files. Default: standard input.")] = None,
    files: Annotated[list[str] | None, typer.Option("--input", "-i", help="A file, directory or glob to read.")] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="A file, or DIRECTORY/ for resumable parts. Default: standard output."),
    ] = None,
    output_format: Annotated[
        Literal["jsonl", "csv", "tsv", "parquet", "xlsx"] | None,
        typer.Option("--format", help="Default: by the output's suffix, else jsonl; parquet for a directory."),
    ] = None,
    text: TextColumns = None,
    pair: PairColumns = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="A column to copy, such as an id.")] = None,
    encoding: Encoding = None,
    top: Annotated[int, typer.Option(min=0, help="Also give this many of the best labels or tokens.")] = 0,
    prompt_name: Annotated[
        str | None, typer.Option(help="An embedding model's prompt, such as query or document.")
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="For a decoder. Default: 50.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="A decoder's sampling temperature. Default: greedy.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="A decoder samples among this many tokens.")] = None,
    seed: Annotated[int | None, typer.Option(help="A decoder's sampling seed. Default: 0.")] = None,
    address: Annotated[str | None, typer.Option(metavar="URL", help="Run as a job, through this Ray Jobs API.")] = None,
    cluster: Annotated[Path | None, typer.Option(metavar="FILE", help="Run as a job on this `ray up` cluster.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the job.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Run on this many Ray workers. Default for a job: all CPUs or GPUs.")
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], typer.Option(help="Of Ray workers. auto: GPUs, if any, except for a bundle.")
    ] = "auto",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace parts made with other inputs.")] = False,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write a summary.")] = None,
    submitted: Annotated[bool, typer.Option("--submitted", hidden=True)] = False,
) -> None:
    """Run a model on texts or files, here or on a cluster, and write a row for each input."""
    from stillroom.common.logs import create_console, log_to_console
    from stillroom.inference.prediction_request import PredictionRequest
    from stillroom.inference.prediction_rows import ColumnSelection
    from stillroom.inference.sampling import SamplingSettings
    from stillroom.pipeline import prediction_job

    is_remote = address is not None or cluster is not None
    if detach and not is_remote:
        raise UserError("--detach needs --address or --cluster")
    sampling = SamplingSettings.from_options(
        {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "seed": seed}
    )
    request = PredictionRequest(
        model,
        texts or [],
        files or [],
        ColumnSelection(text, pair, keep or []),
        output=output,
        output_format=output_format,
        encoding=encoding,
        top=top,
        prompt_name=prompt_name,
        sampling=sampling,
        overwrite=overwrite,
        uses_ray=is_remote or workers is not None,
        workers=workers,
        device=device,
    ).normalize()
    if json_path:
        prediction_job.check_summary_path(json_path, request, cluster)
    is_resumable = (request.uses_ray or request.writes_directory) and not is_remote
    with log_to_console(create_console(sys.stderr)), report_interrupt_as_resumable() if is_resumable else nullcontext():
        if submitted:
            return prediction_job.run_submitted_prediction()
        if is_remote:
            summary = prediction_job.submit_prediction(request, address, cluster, detach)
        else:
            summary = prediction_job.run_prediction(request)
    if json_path:
        with open_output_file(json_path) as stream:
            stream.write(json.dumps(summary, indent=2).encode() + b"\n")
