"""A row counter on standard error, for work whose size is not known in advance."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator

TERMINAL_INTERVAL_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 10


def track_progress[T](rows: Iterable[T], activity: str, count_rows: Callable[[T], int] | None = None) -> Iterator[T]:
    """Yield `rows` while periodically printing their count and rate, prefixed with `activity`.

    If an element stands for several rows, `count_rows` returns their number.
    """
    interval, line_end = (TERMINAL_INTERVAL_SECONDS, "\r") if sys.stderr.isatty() else (LOG_INTERVAL_SECONDS, "\n")
    start_time = last_print_time = time.monotonic()
    row_count = 0

    def print_count(end: str) -> None:
        rate = row_count / (time.monotonic() - start_time)
        print(f"{activity}: {row_count:,} rows, {rate:,.0f} a second ", end=end, file=sys.stderr)

    for row in rows:
        row_count += count_rows(row) if count_rows else 1
        if (now := time.monotonic()) > last_print_time + interval:
            last_print_time = now
            print_count(line_end)
        yield row
    print_count("\n")
