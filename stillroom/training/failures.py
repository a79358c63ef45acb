"""Classifies worker failures by the action that can resolve them, and summarizes their causes."""

import re
import textwrap

from stillroom.common.errors import RunError, UserError

MAX_SUMMARY_CHARACTERS = 400

# CUDA libraries, Triton and NCCL raise plain `RuntimeError`s or `AcceleratorError`s, so the message is the only signal.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"out[ _]of[ _]memory|_ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation|failed to cuda (host )?[cm]?alloc"
    r"|CUBLAS_STATUS_NOT_INITIALIZED when calling `?cublasCreate|can't allocate memory",
    re.IGNORECASE,
)
HARDWARE_FAULT_PATTERN = re.compile(
    r"nvlink|unspecified launch failure|uncorrectable|\bECC error|fallen off the bus|GPU is lost|\bXid\b"
    r"|hardware error|launch timed out|busy or unavailable|system not yet initialized"
    r"|CUDA (driver )?error: unknown error|CUDA_ERROR_(LAUNCH_FAILED|UNKNOWN)",
    re.IGNORECASE,
)
CONNECTION_ERROR_PATTERN = re.compile(
    r"gloo|nccl|connection (was likely )?(closed|reset|refused)|broken pipe|timed out", re.IGNORECASE
)
PERMANENT_ERROR_PATTERN = re.compile(
    r"no space left|quota exceeded|read-only file system|access.denied|permission.denied|no.such.bucket"
    r"|\b40[134] client error|device-side assert triggered|ncclInvalid(Usage|Argument)",
    re.IGNORECASE,
)
BOILERPLATE_PATTERN = re.compile(
    r"(CUDA kernel errors might be|For debugging consider|Compile with `TORCH_USE_CUDA_DSA|Search for `cudaError"
    r"|Exception raised from|frame #\d|Some common causes|There are some potential root causes"
    r"|The actor died unexpectedly before|^\t\w+: ).*",
    re.MULTILINE,
)


class WorkersLostError(Exception):
    """A worker died, stalled or could not start."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation in a worker, which a smaller micro-batch may avoid."""
    if isinstance(error, UserError | RunError | WorkersLostError | OSError):
        return False
    is_memory_error = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_memory_error or bool(OUT_OF_MEMORY_PATTERN.search(str(error)))


def is_hardware_fault(error: BaseException) -> bool:
    """Return whether `error` is a fault of a GPU or its interconnect."""
    return isinstance(error, RuntimeError) and bool(HARDWARE_FAULT_PATTERN.search(str(error)))


def is_transient_error(error: BaseException) -> bool:
    """Return whether restarting the workers with unchanged settings may resolve `error`."""
    if isinstance(error, UserError | RunError | PermissionError | FileNotFoundError) or is_out_of_memory(error):
        return False
    if PERMANENT_ERROR_PATTERN.search(str(error)):
        return False
    is_connection_error = isinstance(error, RuntimeError) and bool(CONNECTION_ERROR_PATTERN.search(str(error)))
    return isinstance(error, WorkersLostError | OSError) or is_connection_error or is_hardware_fault(error)


def find_root_cause_rank(errors_by_rank: dict[int, BaseException]) -> int:
    """Return the rank in `errors_by_rank` that most likely failed first.

    When one rank fails, the others report a lost connection or are aborted by NCCL's watchdog.
    """

    def get_priority(rank: int) -> tuple[bool, ...]:
        error = errors_by_rank[rank]
        is_lost = isinstance(error, WorkersLostError)
        return is_out_of_memory(error), is_hardware_fault(error), is_lost, not is_transient_error(error)

    return max(sorted(errors_by_rank), key=get_priority)


def describe_error(error: BaseException) -> str:
    """Return one line with the type of `error`, its message without generic debugging advice, and its notes."""
    # NCCL states the cause on the last line, so every line is kept.
    message = textwrap.shorten(BOILERPLATE_PATTERN.sub("", str(error)), MAX_SUMMARY_CHARACTERS, placeholder=" ...")
    if isinstance(error, WorkersLostError):
        return message
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    notes = getattr(error, "__notes__", [])
    return f"{summary} ({notes[-1]})" if notes else summary
