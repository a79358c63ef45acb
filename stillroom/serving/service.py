"""Processes one model request, from its body to its response, within the server's limits."""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from random import Random
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Send

from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.inference.predictor import Predictor, PreparedBatch
from stillroom.serving.batcher import DynamicBatcher
from stillroom.serving.handlers import InferenceCall
from stillroom.serving.limits import MemoryBudget, MemoryReservation, ServerLimits
from stillroom.serving.prediction_metrics import PredictionCollector
from stillroom.serving.preparation import prepare_request
from stillroom.serving.protocol import RequestError
from stillroom.serving.responses import make_error_response, make_json_response, send_response
from stillroom.serving.routes import Route, get_supported_routes
from stillroom.tasks.task import Array, Window

logger = logging.getLogger(__name__)

BODY_TIMEOUT_SECONDS = 30
MAX_INLINE_BYTES = 32_768
"""A request that reserves at most this much is processed on the event loop, which is faster than a thread handoff."""
MAX_CONCURRENT_BYTES = 524_288
"""Larger requests are parsed, tokenized and serialized one at a time, which bounds the temporary memory for that."""
RESERVED_BYTES_PER_BODY_BYTE = 4
"""A request holds its body, its parsed texts and their cleaned copies."""
RESERVED_BYTES_PER_TOKEN = 64


class InferenceService:
    """Serves the bundle `predictor` within `limits`. If `api_key` is set, requests must present it."""

    def __init__(self, predictor: Predictor, api_key: str | None, limits: ServerLimits) -> None:
        self.predictor = predictor
        self.routes = get_supported_routes(predictor.task)
        self.limits = limits
        self._api_key = api_key
        self._in_flight_count = 0
        self._memory_budget = MemoryBudget(limits.max_buffered_bytes)
        backend = cast(OnnxBackend, predictor.backend)
        self._concurrent_pool = ThreadPoolExecutor(backend.thread_count)
        self._serial_pool = ThreadPoolExecutor(1)
        [warmup_windows] = predictor.task.encode([predictor.task.make_unlabelled_example("a", Random(0))])
        warmup_output = backend.run_windows(warmup_windows, use_all_threads=False)[0]
        self._output_row_bytes: int = warmup_output.shape[-1] * warmup_output.itemsize

        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Gauge("te_queue_size", "Requests in flight", registry=registry).set_function(lambda: self._in_flight_count)
        self._get_status_counter = cache(Counter("te_request_count", "Requests", ["status"], registry=registry).labels)
        duration_buckets = [0.001 * 2**power for power in range(15)]
        self._durations = Histogram("te_request_duration", "Seconds", buckets=duration_buckets, registry=registry)
        size_buckets = [2**power for power in range(10)]
        batch_sizes = Histogram("te_batch_next_size", "Windows per batch", buckets=size_buckets, registry=registry)
        self._batcher = DynamicBatcher(backend, batch_sizes.observe)
        self._prediction_collector = PredictionCollector(predictor.task)
        predictor.on_predictions = self._prediction_collector.add_predictions

    def render_metrics(self, request: Request) -> bytes:
        """Return the Prometheus metrics. Those that name labels are included only if `request` is authorized."""
        metrics = generate_latest(self._registry)
        return metrics + generate_latest(self._prediction_collector) if self._is_authorized(request) else metrics

    def check_authorization(self, request: Request) -> None:
        """Reject `request` unless it has the API key, if one is set."""
        if not self._is_authorized(request):
            raise RequestError(401, "Send the API key as `Authorization: Bearer KEY`", "Unauthorized")

    def _is_authorized(self, request: Request) -> bool:
        if not self._api_key:
            return True
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())

    async def handle_request(self, route: Route, request: Request, send: Send) -> None:
        """Process `request` for `route`, and send the result or the error through the ASGI callable `send`."""
        reservation = MemoryReservation(self._memory_budget)
        self._in_flight_count += 1
        try:
            response = await self._get_response(route, request, reservation)
            self._get_status_counter(response.status_code).inc()
            await send_response(response, send)
        finally:
            self._in_flight_count -= 1
            reservation.set_size(0)

    async def _get_response(self, route: Route, request: Request, reservation: MemoryReservation) -> Response:
        start_time = time.perf_counter()
        try:
            response = await self._process_request(route, request, reservation)
            reservation.set_size(0)
            reservation.grow(2 * len(response.body))  # the write buffer may hold a copy
        except RequestError as error:
            return make_error_response(error, route.is_openai_route)
        except Exception as error:
            # Only the type is reported, because the message may quote a user's text.
            logger.error(f"A request failed with {type(error).__name__}")
            failure = RequestError(500, f"The model failed with {type(error).__name__}", "Backend")
            return make_error_response(failure, route.is_openai_route)
        self._durations.observe(time.perf_counter() - start_time)
        return response

    async def _process_request(self, route: Route, request: Request, reservation: MemoryReservation) -> Response:
        self.check_authorization(request)
        if route not in self.routes.values():
            task_type, supported_paths = self.predictor.kind, ", ".join(path for path in self.routes if path != "/")
            raise RequestError(
                424, f"This model's kind is `{task_type}`, and its routes are {supported_paths}", "Backend"
            )
        if self._in_flight_count > self.limits.max_concurrent_requests:
            raise RequestError(429, "The queue is full (--max-concurrent-requests). Retry shortly", "Overloaded")
        body = await self._read_body(request, reservation)
        prepared = await self._run_sized(reservation, lambda: prepare_request(self.predictor, route, body, self.limits))
        if isinstance(prepared, Response):
            return prepared
        call, batch = prepared
        windows = batch.flat_windows
        reservation.grow(sum(map(self._estimate_window_bytes, windows)))
        outputs = await self._batcher.run_windows(windows)
        return await self._run_sized(reservation, lambda: _build_response(call, batch, outputs))

    async def _read_body(self, request: Request, reservation: MemoryReservation) -> bytearray:
        body, payload_limit = bytearray(), self.limits.payload_limit
        message: Message = {"more_body": True}
        with suppress(TimeoutError):
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while message.get("more_body"):
                    message = await request.receive()
                    chunk = message.get("body", b"")
                    if len(body) + len(chunk) > payload_limit:
                        raise RequestError(413, f"The body is over {payload_limit:,} bytes (--payload-limit)")
                    reservation.grow(RESERVED_BYTES_PER_BODY_BYTE * len(chunk))
                    body += chunk
        if message.get("more_body") or message["type"] == "http.disconnect":
            raise RequestError(408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} s")
        return body

    def _estimate_window_bytes(self, window: Window) -> int:
        output_bytes = self._output_row_bytes * self.predictor.task.count_output_rows(window)
        return RESERVED_BYTES_PER_TOKEN * len(window.ids) + output_bytes

    async def _run_sized[T](self, reservation: MemoryReservation, function: Callable[[], T]) -> T:
        """Call `function` on the event loop or in the thread pool for requests of the size of `reservation`."""
        if reservation.size_bytes <= MAX_INLINE_BYTES:
            return function()
        pool = self._concurrent_pool if reservation.size_bytes <= MAX_CONCURRENT_BYTES else self._serial_pool
        return await asyncio.get_running_loop().run_in_executor(pool, function)


def _build_response(call: InferenceCall, batch: PreparedBatch, outputs: list[Array]) -> Response:
    return make_json_response(call.build_response(batch, outputs))
