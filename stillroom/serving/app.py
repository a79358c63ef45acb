"""The ASGI application."""

import os
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stillroom.common.errors import UserError
from stillroom.inference.loading import load_predictor
from stillroom.inference.predictor import Predictor
from stillroom.serving.batcher import MAX_BATCH_TOKENS
from stillroom.serving.limits import ServerLimits
from stillroom.serving.protocol import RequestError
from stillroom.serving.responses import make_error_response, make_json_response
from stillroom.serving.routes import ROUTES, Route
from stillroom.serving.service import InferenceService

API_KEY_VARIABLE = "STILLROOM_API_KEY"
TEI_PROTOCOL_VERSION = "1.9.0"
PUBLIC_ENDPOINTS = {"/health": "Status 200 once the model is ready", "/metrics": "Prometheus metrics"}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def read_api_key(is_exposed: bool, allow_no_api_key: bool) -> str | None:
    """Return the API key from the environment. A server that `is_exposed` needs one, unless `allow_no_api_key`."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if is_exposed and not (api_key or allow_no_api_key):
        raise UserError(f"Other machines could reach this server. Set {API_KEY_VARIABLE}, or opt out with --no-api-key")
    return api_key or None


def create_app(bundle: str, api_key: str | None, limits: ServerLimits) -> ASGIApp:
    """Load `bundle` and return an application that serves it within `limits`, requiring `api_key` if it is set."""
    predictor = load_predictor(bundle, bundles_only=True)
    predictor.bundle_metadata["name"] = _derive_model_name(Path(bundle))
    service = InferenceService(predictor, api_key, limits)
    page = Path(__file__).with_name("page.html").read_text()

    async def get_info(request: Request) -> Response:
        service.check_authorization(request)
        return make_json_response(_build_info(predictor, limits))

    async def handle_error(request: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            error = RequestError(error.status_code, f"{error.detail}. /docs lists the routes and their methods")
        return make_error_response(error)

    app = FastAPI(title="Stillroom", redoc_url=None)
    app.add_route("/", lambda _: HTMLResponse(page, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY}))
    app.add_route("/info", get_info)
    app.add_route("/health", lambda _: Response())
    app.add_route("/metrics", lambda request: Response(service.render_metrics(request), media_type=CONTENT_TYPE_LATEST))
    app.add_exception_handler(RequestError, handle_error)
    app.add_exception_handler(HTTPException, handle_error)
    app.openapi = partial(_build_openapi_schema, service.routes, bool(api_key))  # type: ignore[method-assign]
    return _FastPathMiddleware(app, service, ROUTES | service.routes)


def _derive_model_name(bundle_path: Path) -> str:
    """A run's bundle, RUN/export, is named RUN-export."""
    return f"{bundle_path.absolute().parent.name}-export" if bundle_path.name == "export" else bundle_path.name


@dataclass
class _FastPathMiddleware:
    """Bypasses FastAPI's middleware, routing and parsing for model routes, where they cost as much as a small model."""

    app: ASGIApp
    service: InferenceService
    routes: dict[str, Route]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] == "POST":
            path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
            if path in self.routes:
                return await self.service.handle_request(self.routes[path], Request(scope, receive), send)
        await self.app(scope, receive, send)


def _build_info(predictor: Predictor, limits: ServerLimits) -> dict[str, Any]:
    config, metadata = predictor.task.config, predictor.bundle_metadata
    text_columns, pair_columns = predictor.task.input_columns
    return asdict(limits) | {
        "model_id": metadata["name"],
        "served_model_name": metadata["name"],
        "model_sha": metadata["sha256"]["model.onnx"],
        "model_dtype": metadata["precision"],
        "model_type": _describe_model_type(predictor),
        "kind": config.kind,
        "route": predictor.task.routes[0],
        "takes_pairs": predictor.task.reads_pairs and bool(config.pair),
        "columns": {"text": text_columns or ["text"], "pair": pair_columns or []},
        "max_input_length": config.max_length,
        "max_batch_tokens": MAX_BATCH_TOKENS,
        "auto_truncate": True,
        "tokenization_workers": predictor.backend.thread_count,
        "version": TEI_PROTOCOL_VERSION,
    }


def _describe_model_type(predictor: Predictor) -> dict[str, Any]:
    task = predictor.task
    if task.is_bi_encoder:
        return {task.tei_model_type: {"pooling": "+".join(task.config.pooling_modes)}}
    id2label = {str(index): label for index, label in enumerate(task.config.labels)}
    return {task.tei_model_type: {"id2label": id2label, "label2id": task.label_ids}}


def _build_openapi_schema(routes: dict[str, Route], requires_api_key: bool) -> dict[str, Any]:
    request_types = dict.fromkeys(route.request_type for route in routes.values())
    references, schemas = models_json_schema(
        [(request_type, "validation") for request_type in request_types], ref_template="#/components/schemas/{model}"
    )
    responses = {"200": {"description": "The result"}, "4XX": {"description": "`error` names the cause"}}
    protected: dict[str, Any] = {"responses": responses, "security": [{"key": []}] if requires_api_key else []}
    paths = {path: {"get": {"summary": summary, "responses": responses}} for path, summary in PUBLIC_ENDPOINTS.items()}
    paths["/info"] = {"get": {"summary": "The model and the server's limits", **protected}}
    for path, route in routes.items():
        content = {"application/json": {"schema": references[route.request_type, "validation"]}}
        request_body = {"required": True, "content": content}
        paths[path] = {"post": {"summary": route.summary, "requestBody": request_body, **protected}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stillroom", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
