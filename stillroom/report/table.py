"""The model comparison table, for the page and the terminal."""

from typing import Any

LOWER_IS_BETTER_METRICS = ("loss", "mean_error", "perplexity", "pair_loss", "generator_loss", "bits_per_byte")
"""Every other metric is shown as a percentage."""
METRIC_TITLES = {"loss": "held-out loss"}


def list_model_entries(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the entry of each model and baseline in `report`, followed by the students that were not selected."""
    students = (report.get("task") or {}).get("students", ())
    others = {f"student {entry['name']}": entry for entry in students if not entry["is_selected"]}
    entries: dict[str, dict[str, Any]] = report["models"] | report.get("baselines", {}) | others
    return entries


def build_model_table(report: dict[str, Any]) -> list[list[str]]:
    """Return a header row, and a row for each model and baseline in `report`."""
    entries = list_model_entries(report)
    # A name with a slash is the metric of one corpus source.
    metric_names = list(
        dict.fromkeys(name for entry in entries.values() for name in entry["metrics"] if "/" not in name)
    )
    if "exported" not in entries and "agreement" in metric_names:
        metric_names.remove("agreement")
    rows = [["model", *(METRIC_TITLES.get(name, name) for name in metric_names), "parameters", "size", "latency"]]
    for role, entry in entries.items():
        metric_cells = [format_metric(name, entry["metrics"].get(name)) for name in metric_names]
        if "interval" in entry:
            low, high = entry["interval"]
            metric_cells[0] += f" ({100 * low:.1f} to {100 * high:.1f})"
        rows.append([role, *metric_cells, *_format_costs(entry)])
    return rows


def format_metric(name: str, value: float | None) -> str:
    """Return the `value` of the metric `name` for a table."""
    if value is None:
        return ""
    return f"{value:.4g}" if name in LOWER_IS_BETTER_METRICS else f"{value:.1%}"


def format_difference(name: str, difference: float) -> str:
    """Return the signed `difference` in the metric `name`, in points if the metric is a percentage."""
    if name in LOWER_IS_BETTER_METRICS:
        return f"{difference:+z.3g}"
    return f"{100 * difference:+z.1f}" if difference == 0 or abs(difference) >= 0.001 else f"{100 * difference:+.1g}"


def _format_costs(entry: dict[str, Any]) -> list[str]:
    if "latency_ms" not in entry:
        return ["", "", ""]
    runtime = " in torch" if "latency_in" in entry else ""
    return [f"{entry['parameters']:,}", f"{entry['bytes'] / 1e6:.1f} MB", f"{entry['latency_ms']:.3g} ms{runtime}"]
