"""A local S3 server, provided by moto."""

import re
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import requests

from stillroom.common.storage import StoragePath

START_TIMEOUT_SECONDS = 120
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "secret-for-testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass(frozen=True)
class S3Server:
    """A running server. It logs each request to `log_path`."""

    process: subprocess.Popen
    url: str
    log_path: Path

    @property
    def environment(self) -> dict[str, str]:
        """The variables that direct an S3 client to this server."""
        return {**CREDENTIALS, "AWS_ENDPOINT_URL": self.url}

    def create_bucket(self) -> StoragePath:
        """Create an empty bucket with a random name."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        requests.put(f"{self.url}/{name}", timeout=60).raise_for_status()
        return StoragePath(f"s3://{name}")

    def count_downloads(self, path: StoragePath) -> int:
        """Return the number of GET requests for `path` or any file below it."""
        return self.log_path.read_text().count(f"GET /{path.path}")


@contextmanager
def serve_s3(log_path: Path, host: str = "127.0.0.1", prefix: Sequence[str] = ()) -> Iterator[S3Server]:
    """Run a server on a free port of `host`. `prefix` is a wrapper command, such as one that enters a namespace."""
    with log_path.open("w") as log_file:
        command = [*prefix, sys.executable, "-m", "moto.server", "--host", host, "--port", "0"]
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
    try:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not (match := re.search(r"Running on (http://[\d.:]+)", log_path.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The S3 server did not start:\n{log_path.read_text()}")
            time.sleep(0.05)
        yield S3Server(process, match[1], log_path)
    finally:
        process.kill()
        process.wait()
