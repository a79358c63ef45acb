"""Runs every benchmark and its peer, and updates the table in docs/performance.md.

python -m benchmarks DATA OUTPUT [PART...] [--peers-python PYTHON] [--batch-tokens N] [--timed-steps N]

A PART is a module, such as `finetuning`, or one of its cases, such as `finetuning:tag`.
"""

import argparse
import importlib
import re
import sys
from pathlib import Path

from benchmarks.results import BenchmarkContext, describe_processor

PARTS = (
    "corpus",
    "pretraining",
    "families",
    "time_to_loss",
    "finetuning",
    "time_to_student",
    "overhead",
    "exporting",
    "serving",
    "bulk_prediction",
)
PERFORMANCE_PAGE = Path(__file__).parents[1] / "docs/performance.md"
TABLE_ROWS_PATTERN = re.compile(
    r"(?<=\| Measure \| Stillroom \| Peer or limit \| Ratio \|\n\|---\|---\|---\|---\|\n)(\|.*\n)*"
)


def record_result(result):
    """Add `result` to the table, replacing the row with the same metric name if there is one."""
    page = PERFORMANCE_PAGE.read_text()
    lines = [*TABLE_ROWS_PATTERN.search(page)[0].splitlines(), result.format_row()]
    rows = {line.split(" | ")[0]: line for line in lines}
    PERFORMANCE_PAGE.write_text(TABLE_ROWS_PATTERN.sub(lambda _: "\n".join(rows.values()) + "\n", page, count=1))


def main():
    """Run the parts that the command line names, and record each result."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--peers-python", default=sys.executable, help="with datatrove, gunicorn and LitServe")
    parser.add_argument("--batch-tokens", type=int, default=BenchmarkContext.batch_tokens, help="of a pretraining step")
    parser.add_argument("--timed-steps", type=int, default=BenchmarkContext.timed_steps, help="of pretraining")
    arguments = parser.parse_args()
    context = BenchmarkContext(
        arguments.data.resolve(),
        arguments.output.resolve(),
        arguments.peers_python,
        arguments.batch_tokens,
        arguments.timed_steps,
    )
    context.output_directory.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        module_name, _, requested_case = part.partition(":")
        module = importlib.import_module(f"benchmarks.{module_name}")
        for case in [requested_case] if requested_case else module.CASES:
            for result in module.generate_results(context, case):
                result = result._replace(ratio=f"{result.ratio} ({describe_processor()})".lstrip())
                print(result.format_with_target(), flush=True)
                record_result(result)


if __name__ == "__main__":
    main()
