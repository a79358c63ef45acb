import threading

import pytest

from stillroom.common import lock
from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath


@pytest.fixture(autouse=True)
def short_renewal_interval(monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_INTERVAL_SECONDS", 0.2)


@pytest.mark.parametrize("is_remote", [False, True])
def test_lock_rejects_second_run_until_released(is_remote, bucket, tmp_path):
    output = bucket / "run" if is_remote else StoragePath.parse(tmp_path)
    with lock.lock_output(output, pytest.fail), pytest.raises(UserError, match="Another run is writing"):
        lock.lock_output(output, pytest.fail).__enter__()
    with lock.lock_output(output, pytest.fail):
        assert (output / ".lock").exists()


def test_expired_lease_is_taken_over_and_lost_lease_is_reported(bucket):
    (bucket / ".lock").write_bytes(b"a dead run")
    lost = threading.Event()
    with lock.lock_output(bucket, lost.set):
        assert not lost.wait(0.5)
        for _ in range(20):  # a renewal may overwrite it
            (bucket / ".lock").write_bytes(b"a newer run")
            if lost.wait(0.33):
                break
        assert lost.is_set()
    assert (bucket / ".lock").read_bytes() == b"a newer run"
