"""Routes the records of the `stillroom` logger hierarchy. The root logger is never modified."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TextIO

from rich.console import Console

_package_logger = logging.getLogger("stillroom")
_attached_handlers: list[logging.Handler] = []
# Not a context variable: background threads, such as the W&B uploader, log on behalf of the current stage.
_stage_names: list[str] = []


class ConsoleHandler(logging.Handler):
    """Prints each message as plain text, prefixed with the current stage name. Errors go to standard error.

    A record overrides the prefix with `extra={"stage": name}`, or omits it with `extra={"stage": None}`.
    """

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record`."""
        stage_name = getattr(record, "stage", _stage_names[-1] if _stage_names else None)
        message = f"{stage_name}: {self.format(record)}" if stage_name else self.format(record)
        if record.levelno >= logging.ERROR:
            print(message, file=sys.stderr)
        else:
            self._console.print(message)


def create_console(stream: TextIO) -> Console:
    """Return a console that writes to `stream` without interpreting markup or wrapping lines."""
    return Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def route_logs(handler: logging.Handler) -> Iterator[None]:
    """Send the package's records of level INFO and above to `handler` for the duration of the block.

    Propagation to the root logger and the handler of an enclosing block are suspended, so nothing is printed twice.
    """
    previous_level, previous_propagate = _package_logger.level, _package_logger.propagate
    if _attached_handlers:
        _package_logger.removeHandler(_attached_handlers[-1])
    _attached_handlers.append(handler)
    _package_logger.addHandler(handler)
    _package_logger.setLevel(previous_level or logging.INFO)
    _package_logger.propagate = False
    try:
        yield
    finally:
        _attached_handlers.remove(handler)
        _package_logger.removeHandler(handler)
        if _attached_handlers:
            _package_logger.addHandler(_attached_handlers[-1])
        _package_logger.setLevel(previous_level)
        _package_logger.propagate = previous_propagate


def log_to_console(console: Console | None = None) -> AbstractContextManager[None]:
    """Print the package's records on `console` (default: standard output) for the duration of the block."""
    return route_logs(ConsoleHandler(console or create_console(sys.stdout)))


@contextmanager
def log_stage(stage_name: str) -> Iterator[None]:
    """Prefix the console messages that are logged within the block with `stage_name`."""
    _stage_names.append(stage_name)
    try:
        yield
    finally:
        _stage_names.pop()
