"""The report's plots, as SVG. They contain no user text."""

import io
from itertools import cycle
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

ROLE_COLORS = {
    "base": "#8a93a3",
    "teacher": "#1c2330",
    "student": "#2457c5",
    "exported": "#12805c",
    "untaught": "#b3541e",
    "small": "#8544b5",
    "deployed": "#c08a00",
    "tfidf": "#b3261e",
}
UNSELECTED_STUDENT_COLOR = "#9db4e6"


def _create_axes(x_label: str, y_label: str, width_inches: float = 4.8) -> Any:
    axes = Figure(figsize=(width_inches, 3.1), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e9ef")
    return axes


def _render_svg(axes: Any) -> str:
    """Return the <svg> element, without the XML prolog and metadata."""
    buffer = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def plot_quality_against_latency(entries: dict[str, dict[str, Any]], metric: str) -> str:
    """Plot `metric` against latency for each model in `entries`. A model without a latency is a horizontal line."""
    axes = _create_axes("latency for one text (ms)", metric, width_inches=8)
    student_markers = cycle("s^D")
    for role, entry in entries.items():
        if (score := entry["metrics"].get(metric)) is None:
            continue
        if "latency_ms" in entry:
            label = f"{role} (in torch)" if "latency_in" in entry else role
            color = ROLE_COLORS.get(role, UNSELECTED_STUDENT_COLOR)
            marker = "o" if role in ROLE_COLORS else next(student_markers)
            axes.plot(entry["latency_ms"], score, marker, color=color, label=label)
            axes.vlines(entry["latency_ms"], *entry["interval"], color=color)
        else:
            axes.axhline(score, linestyle="--", color=ROLE_COLORS[role], label=role)
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside right center", frameon=False)
    return _render_svg(axes)


def plot_loss_curve(held_out: list[list[float]], training: list[list[float]], loss_name: str) -> str:
    """Plot the [step, loss] points `held_out` and `training`, which both measure `loss_name`."""
    axes = _create_axes("step", loss_name)
    axes.plot(*zip(*training, strict=True), color="#9db4e6", label="training")
    if held_out:
        axes.plot(*zip(*held_out, strict=True), "o-", color="#2457c5", label="held out")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.legend(frameon=False)
    return _render_svg(axes)


def plot_coverage_curve(selective_result: dict[str, Any]) -> str:
    """Plot test precision against coverage from `selective_result`, the result of `evaluate_selective_prediction`."""
    axes = _create_axes("test examples accepted", "precision", width_inches=8)
    axes.plot(*zip(*selective_result["curve"], strict=True), color="#2457c5")
    axes.axhline(selective_result["wanted_precision"], linestyle="--", color="#8a93a3", label="target")
    if selective_result["precision"] is not None:
        color = "#12805c" if selective_result["status"] == "met" else "#b3261e"
        axes.plot(selective_result["share"], selective_result["precision"], "o", color=color, label="chosen threshold")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside right center", frameon=False)
    return _render_svg(axes)
