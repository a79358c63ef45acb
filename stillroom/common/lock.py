"""The exclusive lock on a run's output. It is released automatically when its holder dies."""

import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stillroom.common.errors import UserError
from stillroom.common.lock_holder import read_lock_holder, record_lock_holder
from stillroom.common.run_layout import LOCK_FILE
from stillroom.common.storage import StoragePath

RENEWAL_INTERVAL_SECONDS = 2.0
EXPIRY_RENEWALS = 10


@contextmanager
def lock_output(output: StoragePath, on_loss: Callable[[], None], command: str = "run") -> Iterator[None]:
    """Hold the lock on `output` for the duration of a `with` block, on behalf of `command`.

    `on_loss` is called if another run takes over a bucket's lock, which happens only after this run has failed to
    renew it for `EXPIRY_RENEWALS` intervals.
    """
    with (
        _hold_file_lock(output) if output.is_local else _hold_lease(output, on_loss),
        record_lock_holder(output, command),
    ):
        yield


def is_output_locked(output: StoragePath) -> bool:
    """Return whether a live process holds the lock on `output`. Nothing is written.

    In a bucket, this waits for the lease's next renewal, or for its expiry if the holder has died.
    """
    if not output.is_local:
        return _is_lease_renewed(output / LOCK_FILE)
    try:
        with Path(output.uri, LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _make_busy_error(output: StoragePath) -> UserError:
    holder = read_lock_holder(output)
    description = f": {holder.describe()}" if holder else ""
    return UserError(
        f"Another run is writing to {output}{description}. Wait for it, stop it, or choose another `output`."
    )


def _read_lease(lease_path: StoragePath) -> bytes:
    try:
        return lease_path.read_bytes()
    except FileNotFoundError:
        return b""


def _is_lease_renewed(lease_path: StoragePath) -> bool:
    """Poll for a change of the lease until it expires, so that no clocks are compared."""
    initial_lease = _read_lease(lease_path)
    for _ in range(EXPIRY_RENEWALS if initial_lease else 0):
        time.sleep(RENEWAL_INTERVAL_SECONDS)
        if (current_lease := _read_lease(lease_path)) != initial_lease:
            return bool(current_lease)
    return False


@contextmanager
def _hold_file_lock(output: StoragePath) -> Iterator[None]:
    """The kernel releases the lock when its holder dies."""
    try:
        Path(output.uri).mkdir(parents=True, exist_ok=True)
        file_lock = FileLock(Path(output.uri, LOCK_FILE)).acquire(timeout=1)
    except Timeout:
        raise _make_busy_error(output) from None
    except OSError as error:
        raise UserError(f"Cannot write to the output directory {output}: {error.strerror}") from None
    with file_lock:
        yield


@contextmanager
def _hold_lease(output: StoragePath, on_loss: Callable[[], None]) -> Iterator[None]:
    """The holder rewrites the lease periodically."""
    lease_path = output / LOCK_FILE
    owner = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
    released = threading.Event()

    def renew_lease() -> None:
        while not released.wait(RENEWAL_INTERVAL_SECONDS):
            with suppress(OSError):
                if not _read_lease(lease_path).startswith(owner):
                    return on_loss()
                lease_path.write_bytes(owner + f" {time.time()}".encode())

    if _is_lease_renewed(lease_path):
        raise _make_busy_error(output)
    lease_path.write_bytes(owner)
    time.sleep(RENEWAL_INTERVAL_SECONDS / 2)  # of two runs that start together, the later write wins
    if _read_lease(lease_path) != owner:
        raise _make_busy_error(output)
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        released.set()
        renewal_thread.join()
        with suppress(OSError):
            if _read_lease(lease_path).startswith(owner):
                lease_path.delete()
