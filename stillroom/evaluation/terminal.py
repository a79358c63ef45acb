"""Prints an evaluation."""

from typing import Any

from rich.console import Console

from stillroom.common.terminal import make_printable, print_table
from stillroom.evaluation.result import Evaluation
from stillroom.report.table import format_difference

MAX_LABEL_ROWS = 10
MAX_GROUP_ROWS = 30
MAX_CHANGES = 5
MAX_TEXT_CHARACTERS = 110


def print_evaluation(evaluation: Evaluation, console: Console) -> None:
    """Print the scores in `evaluation` on `console`, and last its findings."""
    report = evaluation.report
    for note in report["notes"]:
        console.print(make_printable(note))
    console.print(f"{report['examples']:,} examples")
    print_table(evaluation.build_model_table(), console)
    for table in evaluation.build_group_tables().values():
        print_table(table, console, MAX_GROUP_ROWS)
    if comparison := report["comparison"]:
        _print_worse_labels(comparison["labels"], console)
        _print_changes(comparison["changes"], console)
    elif labels := report["models"][0]["labels"]:
        rows = [
            [row["label"], f"{row['examples']:,.0f}", *(f"{row[key]:.1%}" for key in ("precision", "recall", "f1"))]
            for row in labels
        ]
        print_table([["lowest F1", "examples", "precision", "recall", "F1"], *rows], console, MAX_LABEL_ROWS)
    for finding in report["findings"]:
        console.print(finding["text"])


def _print_worse_labels(labels: list[dict[str, Any]], console: Console) -> None:
    rows = [
        [
            row["label"],
            f"{row['examples']:,}",
            f"{row['old']:.1%}",
            f"{row['new']:.1%}",
            format_difference("f1", row["difference"]),
            f"yes: {row['regression']}" if row["regression"] else "no",
        ]
        for row in labels
        if row["difference"] < 0
    ]
    if rows:
        header = ["label that got worse", "examples", "old F1", "new F1", "points", "significant"]
        print_table([header, *rows], console, MAX_LABEL_ROWS)


def _print_changes(changes: dict[str, Any], console: Console) -> None:
    summary = f"Changed predictions: {changes['count']:,}"
    if changes["broken"] or changes["fixed"]:
        summary += f" ({changes['broken']:,} now wrong, {changes['fixed']:,} now correct)"
    console.print(summary)
    for row in changes["examples"][:MAX_CHANGES]:
        label = f"label: {row['label']}; " if row["label"] else ""
        console.print(f"  {make_printable(row['text'], MAX_TEXT_CHARACTERS)}")
        console.print("    " + make_printable(f"{label}old: {row['old']}; new: {row['new']}", 2 * MAX_TEXT_CHARACTERS))
    console.print()
