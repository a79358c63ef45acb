"""The `serve` command."""

from typing import Annotated

import typer


def serve(
    bundle: Annotated[str, typer.Argument(help="A bundle, such as runs/NAME/export.")],
    host: Annotated[str, typer.Option(help="Any but loopback needs STILLROOM_API_KEY to be set.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8080,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Let anyone who can reach it use it.")] = False,
    payload_limit: Annotated[int, typer.Option(min=1, help="Bytes in a request.")] = 2_000_000,
    max_client_batch_size: Annotated[int, typer.Option(min=1, help="Inputs in a request.")] = 32,
    max_concurrent_requests: Annotated[int, typer.Option(min=1, help="Further requests get a 429.")] = 512,
    max_request_tokens: Annotated[int, typer.Option(min=1, help="Tokens in a request.")] = 65_536,
    max_buffered_bytes: Annotated[
        int, typer.Option(min=1, help="Memory for all requests in flight. Further large requests get a 429.")
    ] = 256_000_000,
) -> None:
    """Serve a bundle over HTTP, to the clients of text-embeddings-inference and OpenAI."""
    from stillroom.common.logs import log_to_console
    from stillroom.serving.limits import ServerLimits
    from stillroom.serving.server import run_server

    limits = ServerLimits(
        payload_limit, max_client_batch_size, max_concurrent_requests, max_request_tokens, max_buffered_bytes
    )
    with log_to_console():
        run_server(bundle, host, port, no_api_key, limits)
