"""Choosing between a cluster and a private Ray instance, and cleaning up after the latter."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from stillroom.common.errors import UserError
from stillroom.training import ray_session
from tests.command_helpers import wait_until

LOOPBACK_HOST = "127.0.0.2"  # Ray would replace 127.0.0.1 with the address of this machine's network interface

# Like Ray Train's controller, the actor is slow to exit. It also has a grandchild, which Ray does not track.
DRIVER_SCRIPT = """
import atexit, subprocess, time
import psutil, ray
from stillroom.training.ray_session import connect_to_ray

class SlowActor:
    def start_processes(self):
        atexit.register(time.sleep, 20)
        shell = subprocess.Popen("sleep 20 & echo; wait", shell=True, stdout=subprocess.PIPE, start_new_session=True)
        shell.stdout.readline()

with connect_to_ray() as is_cluster:
    actor = ray.remote(SlowActor).remote()
    ray.get(actor.start_processes.remote())
    print("result", is_cluster, *(process.pid for process in psutil.Process().children(recursive=True)))
"""
KILLED_DRIVER_SCRIPT = """
import os, signal
import psutil, ray
from stillroom.training.ray_session import connect_to_ray

with connect_to_ray():
    ray.get(ray.remote(lambda: None).remote())
    print(*(process.pid for process in psutil.Process().children(recursive=True)), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def stale_address():
    """An address that refuses connections, like that of a dead head."""
    with socket.socket() as bound_socket:
        bound_socket.bind((LOOPBACK_HOST, 0))
        yield f"{LOOPBACK_HOST}:{bound_socket.getsockname()[1]}"


def test_stale_address_file_is_ignored_and_no_process_outlives_private_instance(tmp_path, stale_address):
    with tempfile.TemporaryDirectory() as ray_directory, (tmp_path / "output").open("w") as output_file:
        # pytest's paths are too long for Ray's Unix sockets, and a pipe would wait for leaked processes.
        Path(ray_directory, "ray").mkdir()
        Path(ray_directory, "ray/ray_current_cluster").write_text(stale_address)
        environment = os.environ | {"RAY_TMPDIR": ray_directory, "RAY_ADDRESS": ""}
        command = [sys.executable, "-c", DRIVER_SCRIPT]
        process = subprocess.run(command, env=environment, stdout=output_file, stderr=output_file, timeout=120)
    output = (tmp_path / "output").read_text()
    assert process.returncode == 0, output
    assert f"no Ray head responds at {stale_address}" in output
    [(_, is_cluster, *pids)] = [line.split() for line in output.splitlines() if line.startswith("result ")]
    assert is_cluster == "False" and len(pids) > 5
    assert [pid for pid in pids if is_alive(int(pid))] == []


def test_no_process_outlives_killed_driver(tmp_path):
    with (tmp_path / "output").open("w") as output_file:
        process = subprocess.run([sys.executable, "-c", KILLED_DRIVER_SCRIPT], stdout=output_file, timeout=120)
    pids = [int(pid) for pid in (tmp_path / "output").read_text().split()]
    assert process.returncode == -signal.SIGKILL and len(pids) > 5
    wait_until(lambda: not any(map(is_alive, pids)), timeout=30)  # without the reaper, Ray's agents take 60 s


def test_configured_address_that_does_not_respond_is_a_user_error(monkeypatch):
    monkeypatch.setattr(ray_session, "PROBE_TIMEOUT_SECONDS", 0.2)
    with socket.create_server((LOOPBACK_HOST, 0)) as silent_server:  # like a frozen head, it accepts but never answers
        monkeypatch.setenv("RAY_ADDRESS", f"{LOOPBACK_HOST}:{silent_server.getsockname()[1]}")
        with pytest.raises(UserError, match=r"RAY_ADDRESS is .* no Ray head responds"), ray_session.connect_to_ray():
            pass
