"""`stillroom predict`: runs a request here, or submits it to a cluster."""

import json
import logging
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from stillroom.common.errors import UserError
from stillroom.common.output_file import check_output_path
from stillroom.inference.batch_prediction import write_predictions
from stillroom.inference.prediction_output import list_local_inputs
from stillroom.inference.prediction_request import PredictionRequest
from stillroom.inference.prediction_writers import select_writer

logger = logging.getLogger(__name__)

REQUEST_FILE_NAME = ".predict.json"


def check_summary_path(path: Path, request: PredictionRequest, cluster_file: Path | None) -> None:
    """Raise `UserError` if writing the summary to `path` would replace `cluster_file` or a file of `request`."""
    if request.output and path.resolve() == Path(request.output).expanduser().resolve():
        raise UserError(f"--json and --output are both {path}")
    inputs = [*list_local_inputs(request.model, []), *([cluster_file] if cluster_file else []), sys.stdin]
    if path.is_file() and request.files:
        from stillroom.data.readers.discovery import find_files

        for pattern in (pattern for pattern in request.files if "://" not in pattern):
            with suppress(UserError):  # a path on the cluster
                inputs += [Path(file.location.uri) for file in find_files(pattern).files]
    check_output_path(path, inputs)


def run_prediction(request: PredictionRequest) -> dict[str, Any]:
    """Write the predictions of `request`, and return their summary."""
    request, start_time = request.normalize(), time.monotonic()
    if request.output and (request.uses_ray or request.writes_directory):
        from stillroom.inference.bulk.job import run_bulk_job

        summary = run_bulk_job(request, request.output)
    else:
        summary = write_predictions(request)
    if failed_count := summary.failed_row_count:
        logger.warning(f"{failed_count:,} of {summary.row_count:,} rows have an `error` instead of a prediction")
    return summary.to_dict(request.output, time.monotonic() - start_time)


def submit_prediction(
    request: PredictionRequest, address: str | None, cluster_file: Path | None, detach: bool = False
) -> dict[str, Any]:
    """Run `request` as a job at `address` or on the cluster of `cluster_file`, and return its summary.

    With `detach`, return the job's ID as soon as the cluster accepts it.
    """
    from stillroom.cluster.remote_command import submit_command
    from stillroom.pipeline.job_archive import JobArchive, require_cluster_output

    request, archive = request.normalize(), JobArchive()
    output = request.output or ""
    require_cluster_output(output, "-o ")
    select_writer(Path(output), request.output_format)
    remote = replace(request, model=archive.add_model(request.model), files=[*map(archive.add_pattern, request.files)])
    archive.add_text(REQUEST_FILE_NAME, TypeAdapter(PredictionRequest).dump_json(remote).decode())
    arguments = ["predict", "--submitted", "--", remote.model]
    outcome = submit_command(arguments, archive.write, address, cluster_file, detach=detach)
    return {"job_id": outcome.job_id} | ({} if detach else json.loads(outcome.require_result()))


def run_submitted_prediction() -> None:
    """In a job, run the request that `submit_prediction` uploaded, and pass its summary to the submitter."""
    from stillroom.cluster.remote_command import print_job_result

    request = TypeAdapter(PredictionRequest).validate_json(Path(REQUEST_FILE_NAME).read_bytes())
    print_job_result(json.dumps(run_prediction(request)))
