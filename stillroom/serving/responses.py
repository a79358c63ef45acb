"""Builds and sends JSON responses."""

from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Send

from stillroom.serving.protocol import RequestError

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
WRITE_BUFFER_BYTES = 65_536


def make_json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a response with `status` and `headers` whose body is `content` as JSON."""
    return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json")


def make_error_response(error: RequestError, is_openai_route: bool = False) -> Response:
    """Return the response for `error`. If `is_openai_route`, it has the only format that OpenAI's client displays."""
    content: dict[str, Any] = {"error": str(error), "error_type": error.error_type, "message": str(error)}
    if is_openai_route:
        content["error"] = {"message": str(error), "type": error.error_type, "param": None, "code": None}
    return make_json_response(content, error.status, ERROR_HEADERS.get(error.status))


async def send_response(response: Response, send: Send) -> None:
    """Send `response` through the ASGI callable `send`, and return once a large body has left the write buffer."""
    is_large = len(response.body) > WRITE_BUFFER_BYTES
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": is_large})
    if is_large:
        await send({"type": "http.response.body", "body": b""})  # uvicorn first waits for the buffer to drain
