"""Captures the package's log messages where the function-scoped `caplog` fixture is not available."""

import logging
from contextlib import contextmanager

from stillroom.common.logs import route_logs


@contextmanager
def capture_messages():
    """Yield a list that receives each message logged within the block."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    with route_logs(handler):
        yield messages
