import os
import subprocess
import sys

import pytest

from stillroom.common.hub_timeouts import clamp_hub_timeouts

# The server closes each connection without a response, so the request fails after the connection attempt.
SCRIPT = """
import socket, threading, {first}, {second}, httpx2
from huggingface_hub import constants, get_session
server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=lambda: server.accept()[0].close(), daemon=True).start()
try:
    get_session().get(f"http://127.0.0.1:{{server.getsockname()[1]}}", timeout=constants.HF_HUB_ETAG_TIMEOUT)
except httpx2.TransportError:
    print("connected")
"""


@pytest.mark.parametrize(
    "modules", [("stillroom", "huggingface_hub.constants"), ("huggingface_hub.constants", "stillroom")]
)
def test_hub_request_does_not_overflow_with_huge_timeout(modules):
    script = SCRIPT.format(first=modules[0], second=modules[1])
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_OFFLINE": "0"}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, timeout=60) == "connected\n"
    )


def test_clamp_keeps_ordinary_timeout(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "300")
    clamp_hub_timeouts()
    assert os.environ["HF_HUB_ETAG_TIMEOUT"] == "300"
