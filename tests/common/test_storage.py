import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import boto3
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from testing.s3_server import serve_s3


@contextmanager
def serve_gcs(directory):
    """Yield an emulator process and a bucket. With a key file, the GCS client never queries a metadata server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, name = f"http://127.0.0.1:{port}", f"test-{uuid.uuid4().hex[:12]}"
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "private_key": key.decode(), "client_email": "a@b.invalid", "token_uri": url}
    (directory / "key.json").write_text(json.dumps(account))
    options = f"start --host 127.0.0.1 --port {port} --in-memory --quiet --default-bucket {name}"
    process = subprocess.Popen([sys.executable, "-m", "gcp_storage_emulator", *options.split()], cwd=directory)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(directory / "key.json"))
            patch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", url)
            patch.setenv("GCE_METADATA_ROOT", f"127.0.0.1:{port}")
            bucket = StoragePath(f"gs://{name}")
            (bucket / "ready").write_bytes(b"1")  # the client retries until the emulator listens
            yield process, bucket
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def gcs_bucket(tmp_path_factory):
    with serve_gcs(tmp_path_factory.mktemp("gcs")) as (_, bucket):
        yield bucket


@pytest.fixture(params=["tmp_path", "bucket", "gcs_bucket"])
def directory(request):
    return StoragePath.parse(str(request.getfixturevalue(request.param))) / uuid.uuid4().hex


def test_file_round_trips_with_any_name(directory):
    for name in ["a/b.json", "text.gz", "with space é.txt"]:
        assert not (directory / name).exists()
        (directory / name).write_json({"name": name})
        assert pickle.loads(pickle.dumps(directory / name)).read_json() == {"name": name}


def test_list_children_and_list_files(directory):
    assert directory.list_children() == [] and directory.list_files() == {}
    for name in ["step-1/b", "step-1/deep/a", "step-10/c", "note"]:
        (directory / name).write_bytes(name.encode())
    assert [child.name for child in directory.list_children()] == ["note", "step-1", "step-10"]
    assert {name: info.size for name, info in (directory / "step-1").list_files().items()} == {"b": 8, "deep/a": 13}


def test_delete_keeps_directory_with_same_prefix(directory):
    for name in ["step-1/a", "step-1/deep/b", "step-10/a"]:
        (directory / name).write_bytes(b"x")
    (directory / "step-1").delete()
    (directory / "never-there").delete()
    assert not (directory / "step-1").exists()
    assert list(directory.list_files()) == ["step-10/a"]


def test_staged_directory_replaces_existing_one(directory):
    for name in ["old", "new"]:
        with directory.stage_for_write() as path:
            path.mkdir()
            (path / name).write_text(name)
    assert list(directory.list_files()) == ["new"]


def test_failed_write_keeps_existing_file(directory):
    (directory / "file").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), (directory / "file").stage_for_write() as path:
        path.write_bytes(b"half")
        raise ZeroDivisionError
    assert list(directory.list_files()) == ["file"]
    assert (directory / "file").read_bytes() == b"old"


def test_missing_file_raises_file_not_found(directory):
    with pytest.raises(FileNotFoundError):
        (directory / "missing").read_bytes()


def test_multipart_upload_is_readable_by_boto3(bucket, tmp_path):
    data = os.urandom(21 << 20)
    (bucket / "run/big").write_bytes(data)
    assert boto3.client("s3").get_object(Bucket=bucket.path, Key="run/big")["Body"].read() == data
    (bucket / "run").copy_to(StoragePath.parse(tmp_path / "copy"))
    assert (tmp_path / "copy/big").read_bytes() == data


def test_write_to_missing_bucket_names_bucket(s3_server):
    with pytest.raises(OSError, match="no-such-bucket"):
        StoragePath.parse("s3://no-such-bucket/file").write_bytes(b"x")


def test_unsupported_scheme_is_rejected():
    with pytest.raises(UserError, match="not https://"):
        StoragePath.parse("https://example.invalid/text.csv")


def measure_seconds_to_failure(action):
    start = time.monotonic()
    with pytest.raises(OSError) as caught:
        action()
    assert not isinstance(caught.value, FileNotFoundError), "unreachable storage must not be reported as empty"
    return time.monotonic() - start


@pytest.fixture
def disposable_s3(s3_server, tmp_path, monkeypatch):
    """A server process that the test may kill, and a file on it."""
    with serve_s3(tmp_path / "log") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        file = server.create_bucket() / "directory/file"
        file.write_bytes(b"x")
        yield server.process, file


def test_exists_raises_when_s3_is_unreachable(disposable_s3):
    process, file = disposable_s3
    process.kill()
    assert measure_seconds_to_failure(file.exists) < 60


@pytest.mark.slow
def test_every_operation_raises_when_s3_is_unreachable(disposable_s3):
    process, file = disposable_s3
    process.kill()
    for action in [file.read_bytes, file.delete, file.parent.list_files, lambda: file.write_bytes(b"y")]:
        assert measure_seconds_to_failure(action) < 60


@pytest.mark.slow
def test_hung_s3_raises_and_recovers(disposable_s3):
    process, file = disposable_s3
    process.send_signal(signal.SIGSTOP)
    assert measure_seconds_to_failure(file.exists) < 180
    process.send_signal(signal.SIGCONT)
    assert file.read_bytes() == b"x"


@pytest.mark.slow
def test_exists_raises_when_gcs_is_unreachable(tmp_path):
    with serve_gcs(tmp_path) as (process, bucket):
        process.kill()
        assert measure_seconds_to_failure((bucket / "ready").exists) < 120
