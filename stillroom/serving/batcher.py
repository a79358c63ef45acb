"""Batches the windows of concurrent requests.

There is no batching delay: a batch holds whatever is queued when a thread becomes free. Requests contribute windows
round-robin, so a large request delays a small one by at most one batch.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stillroom.inference.onnx_backend import OnnxBackend
from stillroom.tasks.task import Array, Window

MAX_BATCH_TOKENS = 1024
MIN_MULTITHREADED_WORK = 1e9
"""Token count times graph size in bytes. Below this, waking other threads takes longer than it saves."""


@dataclass
class _PendingRequest:
    completion: asyncio.Future[None]
    window_count: int
    outputs: dict[int, Array] = field(default_factory=dict)


class _QueueItem(NamedTuple):
    request: _PendingRequest
    window_index: int
    window: Window


class DynamicBatcher:
    """Runs `backend` in a thread pool, and calls `on_batch` with each batch's size. Use it from one event loop."""

    def __init__(self, backend: OnnxBackend, on_batch: Callable[[int], None]) -> None:
        self._backend = backend
        self._on_batch = on_batch
        self._pool = ThreadPoolExecutor(backend.thread_count)
        self._running_count = 0
        self._request_queues: deque[deque[_QueueItem]] = deque()
        self._queued_token_count = 0

    async def run_windows(self, windows: list[Window]) -> list[Array]:
        """Queue `windows` and return the model outputs for each."""
        loop = asyncio.get_running_loop()
        request = _PendingRequest(loop.create_future(), len(windows))
        if not self._request_queues:
            loop.call_soon(self._dispatch_batches)  # runs after the other requests of this event loop iteration
        self._request_queues.append(deque(_QueueItem(request, index, window) for index, window in enumerate(windows)))
        self._queued_token_count += sum(len(window.ids) for window in windows)
        await request.completion
        return [request.outputs[index] for index in range(len(windows))]

    def _dispatch_batches(self) -> None:
        while self._request_queues and self._running_count < self._backend.thread_count:
            idle_thread_count = self._backend.thread_count - self._running_count
            items, token_count = self._dequeue_batch(
                min(MAX_BATCH_TOKENS, self._queued_token_count / idle_thread_count)
            )
            is_only_batch = not (self._running_count or self._request_queues)
            use_all_threads = is_only_batch and token_count * self._backend.graph_size_bytes > MIN_MULTITHREADED_WORK
            self._running_count += 1
            self._on_batch(len(items))
            self._pool.submit(self._run_batch, items, use_all_threads, asyncio.get_running_loop())

    def _dequeue_batch(self, target_token_count: float) -> tuple[list[_QueueItem], int]:
        items, token_count = [], 0
        while self._request_queues and token_count < target_token_count:
            request_queue = self._request_queues.popleft()
            items.append(request_queue.popleft())
            token_count += len(items[-1].window.ids)
            if request_queue:
                self._request_queues.append(request_queue)
        self._queued_token_count -= token_count
        return items, token_count

    def _run_batch(self, items: list[_QueueItem], use_all_threads: bool, loop: asyncio.AbstractEventLoop) -> None:
        results = self._compute_outputs([item.window for item in items], use_all_threads)
        loop.call_soon_threadsafe(self._deliver_results, items, results)

    def _compute_outputs(self, windows: list[Window], use_all_threads: bool) -> list[Any]:
        """Return each window's outputs or exception. A failed batch is retried one window at a time."""
        try:
            return self._backend.run_windows(windows, use_all_threads)
        except Exception as error:
            if len(windows) == 1:
                return [error]
            return [self._compute_outputs([window], use_all_threads)[0] for window in windows]

    def _deliver_results(self, items: list[_QueueItem], results: list[Any]) -> None:
        self._running_count -= 1
        self._dispatch_batches()
        for (request, window_index, _), result in zip(items, results, strict=True):
            request.outputs[window_index] = result
            if request.completion.done():
                continue
            if isinstance(result, Exception):
                request.completion.set_exception(result)
            elif len(request.outputs) == request.window_count:
                request.completion.set_result(None)
