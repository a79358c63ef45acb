"""Garbage-collector settings for the processes that Stillroom starts."""

import gc

OLDEST_GENERATION_THRESHOLD = 1000


def reduce_gc_frequency() -> None:
    """Make full collections rare. While torch and transformers are imported, they are slow and free little.

    The collections at interpreter exit must still run: without them, Triton's nanobind module reports leaks.
    """
    gc.set_threshold(*gc.get_threshold()[:2], OLDEST_GENERATION_THRESHOLD)
