"""Starts `stillroom serve` on a free loopback port, and sends it requests."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import requests


@contextmanager
def start_server(bundle, *options, python=sys.executable, **environment):
    """Serve `bundle` in a subprocess, and yield its URL and the process. It must log nothing and exit cleanly."""
    command = [python, "-m", "stillroom", "serve", bundle, "--port", "0", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, cwd=bundle, **pipes) as process:
        try:
            first_line = process.stdout.readline()
            assert first_line.startswith("Serving"), first_line + process.stdout.read()
            yield first_line.split()[-1], process
        finally:
            process.terminate()
        output = process.stdout.read()
        assert not output, output
    assert process.returncode == 0


def post_json(url, **body):
    """Post `body` to `url`, and return the content of the successful response."""
    response = requests.post(url, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def open_connection(url):
    """Return a socket that is connected to the server at `url`."""
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=20)
