"""A fixture for a local stand-in for the W&B server."""

import threading

import pytest

from testing.wandb_server import WandbServer


@pytest.fixture
def wandb_server(tmp_path, monkeypatch):
    """A stand-in server, with an environment in which the W&B client is logged in to it and reaches nothing else."""
    import wandb

    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        for name in ("WANDB_MODE", "NETRC"):
            monkeypatch.delenv(name, raising=False)
        wandb.teardown()  # the client reads the environment only once
        yield server
        wandb.teardown()
        server.shutdown()
