"""The result of an evaluation, and its page."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillroom.common.output_file import open_output_file
from stillroom.report.table import format_difference, format_metric
from stillroom.report.templates import load_template

type Table = list[list[str]]
"""A header row, and the other rows."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores of one model, or of an old and a new one."""

    report: dict[str, Any]
    """What `stillroom evaluate --json` writes."""

    @property
    def metrics(self) -> dict[str, float]:
        """The scores of the last model. The first is the primary metric."""
        return dict(self.report["models"][-1]["metrics"])

    @property
    def is_regression(self) -> bool:
        """Whether the new model is significantly worse than the old one, overall or on a label."""
        return bool(self.report["comparison"] and self.report["comparison"]["is_regression"])

    def build_model_table(self) -> Table:
        """Return each model's metrics, with the 95% interval of the first."""
        metric, models = self.report["metric"], self.report["models"]
        rows = [["model", *self.metrics]]
        for prefix, model in zip(["old: ", "new: "] if models[1:] else [""], models, strict=True):
            first_cell, *other_cells = (format_metric(name, value) for name, value in model["metrics"].items())
            rows.append([prefix + model["name"], f"{first_cell} ({_format_range(metric, model)})", *other_cells])
        return rows

    def build_group_tables(self) -> dict[str, Table]:
        """Return the breakdown by each column of `--by`."""
        metric = self.report["metric"]
        header = ["old", "new", "difference", "95%"] if self.report["comparison"] else [metric, "95%"]
        return {
            column: [[column, "examples", *header], *(_format_group(metric, row) for row in rows)]
            for column, rows in self.report["groups"].items()
        }

    def render_html(self) -> str:
        """Return a self-contained HTML page."""
        return load_template("stillroom.evaluation", "evaluation.html").render(
            self.report, model_table=self.build_model_table(), group_tables=self.build_group_tables()
        )

    def save(self, path: str | Path) -> None:
        """Atomically write the page to `path`."""
        with open_output_file(Path(path)) as stream:
            stream.write(self.render_html().encode())

    def _repr_html_(self) -> str:
        """A sandboxed iframe isolates the page from the notebook."""
        style = "width: 100%; height: 40rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.render_html())}"></iframe>'


def _format_range(metric: str, entry: dict[str, Any]) -> str:
    return " to ".join(format_metric(metric, bound) for bound in entry["interval"])


def _format_group(metric: str, row: dict[str, Any]) -> list[str]:
    if "score" in row:
        cells = [format_metric(metric, row["score"]), _format_range(metric, row)]
    else:
        cells = [format_metric(metric, row["old"]), format_metric(metric, row["new"])]
        cells.append(format_difference(metric, row["difference"]))
        cells.append(" to ".join(format_difference(metric, bound) for bound in row["interval"]))
    return [row["value"], f"{row['examples']:,}", *cells]
