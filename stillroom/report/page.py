"""Renders report.html, a single file that opens offline."""

from typing import Any

from stillroom.report import plots
from stillroom.report.findings import ROLE_DESCRIPTIONS, build_selective_prediction_finding, serialize_findings
from stillroom.report.table import build_model_table, list_model_entries
from stillroom.report.templates import load_template

MAX_LABEL_ROWS = 1000


def render_report(report: dict[str, Any]) -> str:
    """Return the HTML page for `report`, the contents of report.json."""
    task = report.get("task")
    loss_plots = {
        stage: plots.plot_loss_curve(points, report["training_curves"][stage], report["curve_names"][stage])
        for stage, points in report["curves"].items()
    }
    quality_plot = coverage_plot = selective_prediction_finding = None
    if task and task["metric"]:
        quality_plot = plots.plot_quality_against_latency(list_model_entries(report), task["metric"])
    if task and task["automation"]:
        coverage_plot = plots.plot_coverage_curve(task["automation"])
        [selective_prediction_finding] = serialize_findings(
            [build_selective_prediction_finding(task["deployed"], task["automation"])]
        )
    return load_template("stillroom.report", "page.html").render(
        report,
        task=task,
        model_table=build_model_table(report),
        loss_plots=loss_plots,
        quality_plot=quality_plot,
        coverage_plot=coverage_plot,
        selective_prediction_finding=selective_prediction_finding,
        role_descriptions=ROLE_DESCRIPTIONS,
        max_label_rows=MAX_LABEL_ROWS,
    )
