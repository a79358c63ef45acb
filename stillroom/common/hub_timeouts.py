"""Keeps huggingface_hub's timeouts within the range that the operating system accepts."""

import os
import sys

TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
MAX_TIMEOUT_SECONDS = 2_000_000
"""About 23 days. httpcore2 passes a timeout to epoll, which raises OverflowError above 2**31 - 1 milliseconds."""


def clamp_hub_timeouts() -> None:
    """Lower each of `TIMEOUT_VARIABLES` that exceeds `MAX_TIMEOUT_SECONDS`, for this process and its children."""
    for name in TIMEOUT_VARIABLES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > MAX_TIMEOUT_SECONDS:
            os.environ[name] = str(MAX_TIMEOUT_SECONDS)
            if constants := sys.modules.get("huggingface_hub.constants"):  # it reads the variables once, on import
                setattr(constants, name, MAX_TIMEOUT_SECONDS)
