"""Maps a function over items with plain Ray tasks, which start in a fraction of the time that Ray Data needs."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import ray

from stillroom.common.errors import UserError

CANCEL_TIMEOUT_SECONDS = 30


def map_in_tasks[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_pending_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in any order. At most `max_pending_count` items are in flight.

    After an error, no task is left running. A `UserError` of `function` reaches the caller unwrapped.
    """
    task, function_reference = ray.remote(_call_function), ray.put(function)
    references = (task.remote(function_reference, item) for item in items)
    pending: list[Any] = []
    try:
        while True:
            for reference in islice(references, max_pending_count - len(pending)):
                pending.append(reference)  # One at a time, because iterating over `items` may raise.
            if not pending:
                return
            [finished], pending = ray.wait(pending)
            if isinstance(result := ray.get(finished), UserError):
                raise result
            yield result
    finally:
        if pending and ray.is_initialized():
            for reference in pending:
                ray.cancel(reference, force=True)
            ray.wait(pending, num_returns=len(pending), timeout=CANCEL_TIMEOUT_SECONDS)


def _call_function(function: Callable[[Any], Any], item: Any) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A task has one CPU.
    try:
        return function(item)
    except UserError as error:  # Passed as a value, it makes Ray log no traceback.
        return error
