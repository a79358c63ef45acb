"""Measures and releases a worker's memory."""

import ctypes
import gc
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch


def get_peak_memory_bytes(device: str) -> int:
    """Return the peak allocated memory if `device` is `cuda`, and otherwise the peak resident set size."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def release_memory(device: str) -> None:
    """Release the memory of a finished job on `device`, and reset the peak for the next job."""
    torch.compiler.reset()
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with suppress(AttributeError, OSError):  # requires glibc and Linux
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident set size
