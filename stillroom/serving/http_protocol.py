"""Connection-level limits, which uvicorn's httptools protocol lacks, and one system call per small response.

This is the only module that depends on uvicorn's internals. tests/serving/test_limits.py is its contract test.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from stillroom.serving.protocol import RequestError
from stillroom.serving.responses import make_error_response

MAX_HEADER_BYTES = 32_768
MAX_PIPELINED_REQUESTS = 32
HEADER_TIMEOUT_SECONDS = 10
"""Counted from the start of the connection or the end of the previous response."""
WRITE_TIMEOUT_SECONDS = 30


class _CoalescingTransport:
    """Delays the headers of a successful response until its body is written, so that both share one TCP segment."""

    __slots__ = ("_headers", "_transport", "close", "is_closing")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.close, self.is_closing = transport, transport.close, transport.is_closing
        self._headers: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._headers is None and data.startswith(STATUS_LINE[200]):
            self._headers = data
        elif self._headers:
            self._transport.writelines((self._headers, data))
            self._headers = b""
        else:
            self._transport.write(data)


class BoundedHttpProtocol(HttpToolsProtocol):
    """Bounds the size of request headers, the wait for them, the pipeline depth, and the wait for a slow reader."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._header_byte_count = 0  # bytes parsed since the last header block or body data; this covers trailers too
        self._is_rejected = False
        self._running_cycle: RequestResponseCycle | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._deadlines: dict[str, float] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the header timeout for `transport`."""
        super().connection_made(transport)
        self._start_timer("header", HEADER_TIMEOUT_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the timeouts. `exc` is the connection error, if there was one."""
        super().connection_lost(exc)
        self._disconnect_running_cycle()
        for timer in self._timers.values():
            timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse `data` in slices, so that the parser never buffers more than the header limit."""
        remaining = memoryview(data)
        while remaining and not (self._is_rejected or self.transport.is_closing()):
            allowance = MAX_HEADER_BYTES - self._header_byte_count
            piece, remaining = remaining[:allowance], remaining[allowance:]
            self._header_byte_count += len(piece)
            super().data_received(piece)
            if len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self._abort_connection()
            elif self._header_byte_count >= MAX_HEADER_BYTES:
                self._reject_large_headers()

    def on_headers_complete(self) -> None:
        """Stop the header timeout."""
        super().on_headers_complete()
        self._header_byte_count = 0
        self._cancel_timer("header")

    def on_body(self, body: bytes) -> None:
        """Exclude `body` from the header limit."""
        self._header_byte_count = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        """Start the header timeout for the next request. It also ends the upload of a body that was rejected."""
        if not self.pipeline and not self.transport.is_closing():
            self._start_timer("header", HEADER_TIMEOUT_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        """Start the write timeout."""
        super().pause_writing()
        self._start_timer("write", WRITE_TIMEOUT_SECONDS)

    def resume_writing(self) -> None:
        """Stop the write timeout."""
        super().resume_writing()
        self._cancel_timer("write")

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running_cycle = cycle
        if cycle.scope["method"] == "POST":  # its response always has a body
            cycle.transport = _CoalescingTransport(self.transport)  # type: ignore[assignment]
        super()._start_asgi_task(cycle, app)

    def _disconnect_running_cycle(self) -> None:
        """uvicorn notifies only the last pipelined request, so the running one would write to a closed transport."""
        if self._running_cycle and not self._running_cycle.response_complete:
            self._running_cycle.disconnected = True
            self._running_cycle.message_event.set()

    def _abort_connection(self) -> None:
        self._disconnect_running_cycle()
        self.transport.abort()

    def _reject_large_headers(self) -> None:
        self._is_rejected = True
        if self.transport.is_closing() or (self.cycle and not self.cycle.response_complete):
            self._abort_connection()
            return
        error = RequestError(431, f"The request line and headers are over {MAX_HEADER_BYTES:,} bytes")
        response = make_error_response(error)
        headers = [b"%b: %b\r\n" % header for header in [*response.raw_headers, (b"connection", b"close")]]
        self.transport.write(b"".join([STATUS_LINE[431], *headers, b"\r\n", response.body]))
        # Closing with unread input would reset the connection, and the client would lose the response.
        # Further input is discarded until the client closes or the header timeout expires.
        self.transport.write_eof()

    def _start_timer(self, name: str, timeout_seconds: float) -> None:
        self._deadlines[name] = self.loop.time() + timeout_seconds
        if name not in self._timers:
            self._timers[name] = self.loop.call_later(timeout_seconds, self._check_deadline, name)

    def _cancel_timer(self, name: str) -> None:
        self._deadlines.pop(name, None)

    def _check_deadline(self, name: str) -> None:
        """Creating a timer for every request would be slow, so one timer follows the latest deadline."""
        del self._timers[name]
        if name not in self._deadlines:
            return
        if (remaining_seconds := self._deadlines[name] - self.loop.time()) > 0:
            self._start_timer(name, remaining_seconds)
        else:
            self._abort_connection()
