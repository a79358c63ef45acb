"""A client for Ray's Jobs API: connect to a cluster, submit a job and stream its log."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stillroom.cluster.code import get_package_directory
from stillroom.common.errors import RunError, UserError
from stillroom.training.ray_session import JOB_STOP_TIMEOUT_SECONDS

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

logger = logging.getLogger(__name__)

TUNNEL_TIMEOUT_SECONDS = 180
CONNECT_TIMEOUT_SECONDS = 30
USER_ERROR_EXIT_CODE = 2


@contextmanager
def open_dashboard_tunnel(cluster_file: Path) -> Iterator[str]:
    """Forward a local port over SSH to the Jobs API of the cluster in `cluster_file`, and yield its local URL."""
    if not cluster_file.is_file():
        raise UserError(f"The cluster file {cluster_file} does not exist. `stillroom cluster` writes one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "ray.scripts.scripts", "dashboard", str(cluster_file.absolute()), f"--port={port}"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
        try:
            deadline = time.monotonic() + TUNNEL_TIMEOUT_SECONDS
            while not _is_port_open(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    log_tail = "".join(log.readlines()[-8:])
                    raise UserError(f"Cannot reach the head. Has `ray up {cluster_file}` run? Ray printed:\n{log_tail}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # ssh is a child of `process`
            process.wait()


def _is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def create_job_client(address: str) -> "JobSubmissionClient":
    """Connect to the Jobs API at the URL `address`. Raise `UserError` if it is unreachable or rejects the token."""
    import requests
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    from stillroom.common.ray_internals import disable_upload_logging

    disable_upload_logging()
    if not address.startswith(("http://", "https://")):
        raise UserError(f"{address} is not the address of a Jobs API, such as http://127.0.0.1:8265")
    original_environment = dict(os.environ)
    # Ray prefers this variable, then RAY_ADDRESS, to its argument, and would send the job to another cluster.
    os.environ["RAY_API_SERVER_ADDRESS"] = address
    try:
        requests.head(address, timeout=CONNECT_TIMEOUT_SECONDS)  # Ray's requests have no timeout
        return JobSubmissionClient(address)
    except AuthenticationError:
        raise UserError(
            f"The cluster at {address} rejected this machine's token, or no token is set. Run "
            "`ray get-auth-token` on the head, and put the result in ~/.ray/auth_token or RAY_AUTH_TOKEN here"
        ) from None
    except (OSError, RuntimeError, KeyError) as error:
        raise UserError(f"No Jobs API responds at {address} ({type(error).__name__}). Is the cluster up?") from None
    finally:
        del os.environ["RAY_API_SERVER_ADDRESS"]
        os.environ.update(original_environment)


def submit_job(client: "JobSubmissionClient", command: str, archive: Path) -> str:
    """Run `command` on the head with this copy of Stillroom, in the unpacked zip `archive`. Return the job ID."""
    # Anyone who can list jobs can read `runtime_env`, so it must contain no secret.
    runtime_env = {
        "working_dir": str(archive),
        "py_modules": [str(get_package_directory())],
        "excludes": ["__pycache__"],
        "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(JOB_STOP_TIMEOUT_SECONDS)},
    }
    try:
        return client.submit_job(entrypoint=command, runtime_env=runtime_env)
    except (OSError, RuntimeError) as error:
        raise RunError(f"The cluster rejected the job: {error}") from None


def follow_job(client: "JobSubmissionClient", job_id: str, filter_text: Callable[[str], str] = str) -> int:
    """Print the log of `job_id` until the job ends. Return 0 if it succeeded, 2 if it exited with 2, otherwise 1.

    `filter_text` maps each chunk of the log to the text to print.
    """
    from aiohttp import ClientError
    from ray.job_submission import JobStatus

    async def print_log() -> None:
        async for text in client.tail_job_logs(job_id):
            print(filter_text(text), end="", flush=True)

    try:
        asyncio.run(print_log())
        while not (job_info := client.get_job_info(job_id)).status.is_terminal():
            time.sleep(1)
    except (OSError, RuntimeError, ClientError) as error:
        raise RunError(
            f"Lost the connection to the cluster ({type(error).__name__}). If the head is up, job {job_id} is still "
            "running. If not, start the cluster and submit again: the run resumes"
        ) from None
    if job_info.status == JobStatus.SUCCEEDED:
        return 0
    if job_info.driver_exit_code == USER_ERROR_EXIT_CODE:
        return USER_ERROR_EXIT_CODE  # the log ends with the error message
    if job_info.status == JobStatus.STOPPED:
        logger.error(f"Job {job_id} was stopped. Submit it again to resume.")
    else:
        # With an exit code, Ray's message only repeats the log.
        reason = f"exit status {job_info.driver_exit_code}" if job_info.driver_exit_code else job_info.message
        logger.error(f"Job {job_id} failed: {reason}")
    return 1
