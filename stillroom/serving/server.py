"""Runs the server in the foreground or in a background thread."""

import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from stillroom.common.errors import UserError
from stillroom.serving.app import create_app, read_api_key
from stillroom.serving.http_protocol import BoundedHttpProtocol
from stillroom.serving.limits import ServerLimits

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 60


def run_server(bundle: str, host: str, port: int, allow_no_api_key: bool, limits: ServerLimits) -> None:
    """Serve `bundle` at `host` and `port` within `limits` until SIGTERM or Ctrl-C, then finish the open requests.

    A `host` other than loopback needs an API key, unless `allow_no_api_key` is set.
    """
    server, listener, url = _create_server(bundle, host, port, allow_no_api_key, limits)
    logger.info(f"Serving {bundle} at {url}")
    # uvicorn raises the signal again after its graceful shutdown.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server.run([listener])


@contextmanager
def serve_in_background(bundle: str, port: int) -> Iterator[str]:
    """Serve `bundle` on loopback at `port` (0 picks a free one) for the duration of the block, and yield the URL."""
    server, listener, url = _create_server(bundle, "127.0.0.1", port, allow_no_api_key=False, limits=ServerLimits())
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


def _create_server(
    bundle: str, host: str, port: int, allow_no_api_key: bool, limits: ServerLimits
) -> tuple[uvicorn.Server, socket.socket, str]:
    if not 0 <= port <= 65535:
        raise UserError(f"port must be between 0 and 65535, got {port}")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        api_key = read_api_key(not ipaddress.ip_address(address[0]).is_loopback, allow_no_api_key)
        listener = socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}") from None
    config = uvicorn.Config(
        create_app(bundle, api_key, limits),
        http=BoundedHttpProtocol,
        ws="none",
        access_log=False,
        log_level="error",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        proxy_headers=False,
    )
    url_host = f"[{host}]" if ":" in host else host
    return uvicorn.Server(config), listener, f"http://{url_host}:{listener.getsockname()[1]}"
