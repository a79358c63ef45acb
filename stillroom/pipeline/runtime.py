"""Process-wide state during a run: the log file and the signal handlers."""

import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from stillroom.common.storage import StoragePath


@contextmanager
def redirect_output_to_log(output_directory: StoragePath) -> Iterator[StoragePath]:
    """Redirect standard output and error to a new file in `output_directory`'s `logs/`, and yield its path."""
    log_path = output_directory / f"logs/{time.strftime('%Y%m%d-%H%M%S')}.log"
    local_path = Path(log_path.uri) if log_path.is_local else Path(tempfile.mkdtemp(), log_path.name)
    local_path.parent.mkdir(exist_ok=True)
    # Libraries keep a reference to the stream that they first saw, so this file is never closed.
    log_file = local_path.open("a", buffering=1, errors="backslashreplace")
    try:
        with redirect_stdout(log_file), redirect_stderr(log_file):
            yield log_path
    finally:
        if not log_path.is_local:
            with suppress(OSError):
                StoragePath(str(local_path)).copy_to(log_path)
                StoragePath(str(local_path.parent)).delete()


@contextmanager
def stop_on_signal(stop_event: threading.Event | None) -> Iterator[None]:
    """Set `stop_event` on the first SIGINT or SIGTERM. The second, or the first without an event, interrupts."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_signal(*_: object) -> None:
        if stop_event is None or stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()
        print("Saving a checkpoint. Press Ctrl-C again to stop without one.", file=sys.__stderr__)

    previous_handlers = {signum: signal.signal(signum, handle_signal) for signum in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
