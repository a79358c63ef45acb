"""The record of the process that holds an output's lock. The lock itself, not this record, excludes other runs."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import psutil
from pydantic import BaseModel

from stillroom.common.run_layout import LOCK_HOLDER_FILE
from stillroom.common.storage import StoragePath


class LockHolder(BaseModel):
    """A process that took the lock at `start_time`."""

    command: str
    """`run` or `sweep`."""
    hostname: str
    pid: int
    user: str
    job_id: str | None
    """The Ray job that the process runs in."""
    start_time: datetime

    def describe(self) -> str:
        """Return a phrase that identifies the process."""
        process = f"process {self.pid} of {self.user} on {self.hostname}"
        return f"Ray job {self.job_id} ({process})" if self.job_id else process


def get_ray_job_id() -> str | None:
    """Return the submission ID of the Ray job that this process belongs to, if any."""
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    job_id: str | None = (job_config.get("metadata") or {}).get("job_submission_id")
    return job_id


def read_lock_holder(output: StoragePath) -> LockHolder | None:
    """Return the process that took the lock on `output` and has not released it. It may have been killed."""
    with suppress(OSError, ValueError):
        return LockHolder.model_validate_json((output / LOCK_HOLDER_FILE).read_bytes())
    return None


@contextmanager
def record_lock_holder(output: StoragePath, command: str) -> Iterator[None]:
    """Name this process, which runs `command`, as the holder of the lock on `output` for the duration of the block."""
    holder = LockHolder(
        command=command,
        hostname=socket.gethostname(),
        pid=os.getpid(),
        user=psutil.Process().username(),
        job_id=get_ray_job_id(),
        start_time=datetime.now(UTC),
    )
    (output / LOCK_HOLDER_FILE).write_bytes(holder.model_dump_json().encode())
    try:
        yield
    finally:
        if read_lock_holder(output) == holder:  # another run may have taken over a bucket's lock
            with suppress(OSError):
                (output / LOCK_HOLDER_FILE).delete()
