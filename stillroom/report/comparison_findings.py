"""The findings of a paired comparison."""

from collections.abc import Iterator
from typing import Any

from stillroom.report.findings import Finding, Severity, format_count, join_first_names, quote_label
from stillroom.report.table import LOWER_IS_BETTER_METRICS, format_difference, format_metric


def build_paired_findings(comparison: dict[str, Any], old_name: str, new_name: str) -> Iterator[Finding]:
    """Describe `comparison`, from `compare_results`. `old_name` and `new_name` are phrases such as "the new model"."""
    yield _describe_overall_difference(comparison, old_name, new_name)
    labels = comparison["labels"]
    if regressions := [row for row in labels if row["regression"]]:
        text = f"{new_name} is significantly worse than {old_name} on {format_count(len(regressions), 'label')}."
        yield Finding(Severity.REGRESSION, text, f"F1: {_format_label_changes(regressions)}.")
    if missed := [row for row in labels if row["old"] > 0 and row["new"] == 0 and not row["regression"]]:
        text = (
            f"{new_name} misses every example of {format_count(len(missed), 'label')} that {old_name} found, "
            "but there are too few examples to rule out chance."
        )
        yield Finding(Severity.CAVEAT, text, f"F1: {_format_label_changes(missed)}.")


def _describe_overall_difference(comparison: dict[str, Any], old_name: str, new_name: str) -> Finding:
    metric = comparison["metric"]
    difference, low, high = (
        format_difference(metric, value) for value in (comparison["difference"], *comparison["interval"])
    )
    unit = "" if metric in LOWER_IS_BETTER_METRICS else " points"
    figures = (
        f"{metric} goes from {format_metric(metric, comparison['old'])} to {format_metric(metric, comparison['new'])} "
        f"on {format_count(comparison['examples'], 'example')}, {difference}{unit} (95%: {low} to {high})."
    )
    severity, relation = {
        "better": (Severity.INFORMATION, "significantly better than"),
        "worse": (Severity.REGRESSION, "significantly worse than"),
        "inconclusive": (Severity.INSIGNIFICANT_GAIN, "within noise of"),
    }[comparison["verdict"]]
    return Finding(severity, f"overall, {new_name} is {relation} {old_name}: {figures}")


def _format_label_changes(rows: list[dict[str, Any]]) -> str:
    changes = (
        f"{quote_label(row['label'])} {row['old']:.0%} to {row['new']:.0%} ({format_count(row['examples'], 'example')})"
        for row in rows
    )
    return join_first_names(changes, len(rows))
