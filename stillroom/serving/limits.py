"""The server's configurable limits, and the memory budget that all requests share."""

from dataclasses import dataclass

from stillroom.serving.protocol import RequestError

SMALL_REQUEST_BYTES = 256 * 1024
"""Requests up to this size are always admitted, so that large requests cannot starve them."""


@dataclass(frozen=True)
class ServerLimits:
    """The options of `stillroom serve`. The names follow text-embeddings-inference where it has the same limit."""

    payload_limit: int = 2_000_000
    max_client_batch_size: int = 32
    max_concurrent_requests: int = 512
    max_request_tokens: int = 65_536
    max_buffered_bytes: int = 256_000_000


@dataclass
class MemoryBudget:
    """Counts the bytes that requests in flight hold for their bodies, tokens, model outputs and responses."""

    max_bytes: int
    reserved_bytes: int = 0


@dataclass
class MemoryReservation:
    """One request's part of `budget`. Use it from one event loop."""

    budget: MemoryBudget
    size_bytes: int = 0

    def grow(self, byte_count: int) -> None:
        """Reserve `byte_count` more bytes, or reject the request if the budget cannot cover them."""
        new_size, max_bytes = self.size_bytes + byte_count, self.budget.max_bytes
        if new_size > max_bytes:
            raise RequestError(413, f"The request needs over {max_bytes:,} bytes of memory (--max-buffered-bytes)")
        if new_size > SMALL_REQUEST_BYTES and self.budget.reserved_bytes + byte_count > max_bytes:
            message = f"The requests in flight fill {max_bytes:,} bytes of memory (--max-buffered-bytes). Retry shortly"
            raise RequestError(429, message, "Overloaded")
        self.set_size(new_size)

    def set_size(self, size_bytes: int) -> None:
        """Set the reservation to `size_bytes` without checking the budget."""
        self.budget.reserved_bytes += size_bytes - self.size_bytes
        self.size_bytes = size_bytes
