"""Fixtures for a local S3 server. Ray workers can reach it only if `s3_server` is set up before Ray starts."""

import pytest

from testing.s3_server import serve_s3


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server, with the environment variables that direct clients to it."""
    with serve_s3(tmp_path_factory.mktemp("s3") / "log") as server, pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3_server):
    """An empty bucket."""
    return s3_server.create_bucket()
