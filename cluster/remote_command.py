"""Runs a `stillroom` command as a Ray job, and reads its JSON result from the job's log."""

import logging
import shlex
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from stillroom.cluster import jobs
from stillroom.common.errors import RunError, UserError

logger = logging.getLogger(__name__)

RESULT_PREFIX = "STILLROOM_JOB_RESULT "
"""Starts the line of a job's log that holds the command's result as JSON."""


@dataclass(frozen=True)
class JobOutcome:
    """What the submitter knows about the job `job_id`. A detached job has an `exit_status` of 0 and no result."""

    job_id: str
    exit_status: int = 0
    result_json: str | None = None

    def require_result(self) -> str:
        """Return `result_json`, or raise the error that corresponds to `exit_status` if the job printed none."""
        if self.result_json is None:
            error_class = UserError if self.exit_status == jobs.USER_ERROR_EXIT_CODE else RunError
            raise error_class(f"Job {self.job_id} ended without a result. Its log is above.")
        return self.result_json


class ResultLineFilter:
    """Removes the result's line from the chunks of a log, which can end within a line."""

    def __init__(self) -> None:
        self._partial_line = ""

    def __call__(self, chunk: str) -> str:
        """Return the lines that `chunk` completes, except the result's."""
        *lines, self._partial_line = (self._partial_line + chunk).split("\n")
        return "".join(f"{line}\n" for line in lines if not line.startswith(RESULT_PREFIX))


def print_job_result(result_json: str) -> None:
    """In a job, pass the single-line `result_json` to the submitter."""
    print(f"{RESULT_PREFIX}{result_json}", flush=True)


def submit_command(
    arguments: Sequence[str],
    write_archive: Callable[[Path], None],
    address: str | None,
    cluster_file: Path | None,
    *,
    detach: bool = False,
    stop_on_interrupt: bool = False,
) -> JobOutcome:
    """Run `stillroom ARGUMENTS` on a cluster's head, and print its log until it ends.

    Args:
        arguments: The command's name, arguments and options.
        write_archive: Writes the zip of the job's working directory to the given path, before connecting.
        address: The URL of a Jobs API. Give either this or `cluster_file`.
        cluster_file: The `ray up` file of a running cluster.
        detach: Return as soon as the cluster accepts the job.
        stop_on_interrupt: Stop the job on Ctrl-C. By default it keeps running.
    """
    if (address is None) == (cluster_file is None):
        raise UserError("Give one of --address URL and --cluster FILE")
    with tempfile.TemporaryDirectory() as temporary_directory:
        archive = Path(temporary_directory, "inputs.zip")
        write_archive(archive)
        with jobs.open_dashboard_tunnel(cluster_file) if cluster_file else nullcontext(str(address)) as url:
            client = jobs.create_job_client(url)
            job_id = jobs.submit_job(client, shlex.join(["python", "-m", "stillroom", *arguments]), archive)
            if stop_on_interrupt:
                logger.info(f"Submitted job {job_id}.")
            else:
                _log_job_commands(job_id, url, cluster_file)
            if detach:
                return JobOutcome(job_id)
            try:
                exit_status = jobs.follow_job(client, job_id, ResultLineFilter())
            except KeyboardInterrupt:
                if stop_on_interrupt:
                    client.stop_job(job_id)
                raise
            _, prefix, log_tail = f"\n{client.get_job_logs(job_id)}".rpartition(f"\n{RESULT_PREFIX}")
            return JobOutcome(job_id, exit_status, log_tail.partition("\n")[0] if prefix else None)


def _log_job_commands(job_id: str, url: str, cluster_file: Path | None) -> None:
    logger.info(f"Submitted job {job_id}. It keeps running if you disconnect. To manage it:")
    for subcommand in ("status", "logs -f", "stop"):
        command = f"ray job {subcommand} {job_id}"
        if cluster_file:
            logger.info(f"  {shlex.join(['ray', 'exec', str(cluster_file), command])}")
        else:
            logger.info(f"  {command} --address {shlex.quote(url)}")
