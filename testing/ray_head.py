"""A Ray head on loopback, with a Jobs API and token authentication."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

AUTH_TOKEN = "0123456789abcdef" * 4
START_TIMEOUT_SECONDS = 180


def find_free_port():
    """Return a loopback port that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RayHead:
    """The addresses of a head, and the environment of a shell that uses it."""

    def __init__(self, home):
        self.dashboard_port, self.gcs_port = find_free_port(), find_free_port()
        self.address, self.gcs_address = f"http://127.0.0.1:{self.dashboard_port}", f"127.0.0.1:{self.gcs_port}"
        self.environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": AUTH_TOKEN,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # `ray start` would still report that reporting is off
        }

    def run_command(self, command, expected_status=0, **variables):
        """Run the shell `command`, in which $JOBS is the Jobs API, with extra environment `variables`.

        Return its output with whitespace collapsed.
        """
        result = subprocess.run(
            command,
            shell=True,
            env=self.environment | {"JOBS": self.address} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert result.returncode == expected_status, result.stdout
        return " ".join(result.stdout.split())


@contextmanager
def start_ray_head(options, bootstrap_config="{}", **variables):
    """Run `ray start --head OPTIONS` with extra environment `variables`, and yield its `RayHead`.

    `bootstrap_config` is written to ~/ray_bootstrap_config.yaml, with GCS_ADDRESS replaced by the head's.
    """
    # pytest's temporary directories exceed the length limit of Ray's socket paths.
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        head = RayHead(home)
        head.environment |= variables
        # Without this file, Ray queries cloud metadata servers.
        Path(home, "ray_bootstrap_config.yaml").write_text(bootstrap_config.replace("GCS_ADDRESS", head.gcs_address))
        command = (
            f"ray start --head --block {options} --port={head.gcs_port} --dashboard-port={head.dashboard_port} "
            f"--dashboard-agent-listen-port={find_free_port()} --ray-client-server-port={find_free_port()} "
            "--min-worker-port=0 --max-worker-port=0"
        )
        environment = head.environment | {"PYTHONUNBUFFERED": "1", "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
        log_path = Path(home, "log")
        with log_path.open("w") as log:
            process = psutil.Popen(command.split(), env=environment, cwd=home, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while "Ray runtime started" not in log_path.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.2)
            yield head
        finally:
            descendants = []  # an autoscaler's nodes outlive the head
            with suppress(psutil.NoSuchProcess):
                descendants = process.children(recursive=True)
                process.send_signal(signal.SIGTERM)
            process.wait()
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
