"""The stage that collects the other stages' metrics, evaluates each model, and writes the report."""

import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from stillroom.common.errors import UserError
from stillroom.common.output_file import check_output_path, open_output_file
from stillroom.common.run_layout import REPORT_HTML_FILE, REPORT_JSON_FILE
from stillroom.common.settings import flatten_dict
from stillroom.common.storage import StoragePath
from stillroom.common.terminal import print_table
from stillroom.pipeline.artifacts import RunArtifacts
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.stage_directory import FORMAT_VERSION
from stillroom.pipeline.stages.base import Executor, RunResult, Stage
from stillroom.pipeline.task_data import TaskData
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.corpus.stats import describe_statistics
from stillroom.pretrain.corpus.texts import read_corpus_statistics
from stillroom.report.loss_curves import extract_loss_curves
from stillroom.report.table import build_model_table
from stillroom.training.metrics import read_metrics
from stillroom.training.tracking.wandb_run import WandbRun

logger = logging.getLogger(__name__)

JSON_SIGNATURE = re.compile(rb'\A\{\s*"format_version": \d+,\s*"made_from":')
HTML_SIGNATURE = re.compile(rb"<title>[^<]*: Stillroom report</title>")

type Report = dict[str, Any]


@dataclass
class ReportStage(Stage):
    """Writes `report.json` and `report.html` into the run's output, and prints a summary."""

    executor = Executor.DRIVER

    artifacts: RunArtifacts
    task_data: TaskData | None

    @property
    def name(self) -> str:
        """The name that `--until` and log messages use."""
        return "report"

    def check_output(self, overwrite: bool) -> None:
        """Reject files that no run wrote. An earlier report is replaced whatever `overwrite` is."""
        for path, signature in ((self._json_path, JSON_SIGNATURE), (self._html_path, HTML_SIGNATURE)):
            if path.exists() and not (path.get_info().is_file and signature.search(path.read_bytes())):
                raise UserError(
                    f"{path} was not written by Stillroom, and the report would replace it. "
                    "Move it, or choose another `output`."
                )
            if path.is_local:
                check_output_path(Path(path.uri), is_run_file=True)

    @property
    def is_finished(self) -> bool:
        """The stage always runs, so that every run prints the summary. An up-to-date report is not recomputed."""
        return False

    def run(self, context: RunContext) -> None:
        """Rebuild the report if a stage or a report setting has changed, and print it on the terminal of `context`."""
        dependencies = self._list_dependencies()
        report: Report = self._json_path.read_json() if self._json_path.exists() and self._html_path.exists() else {}
        if report.get("made_from") != dependencies:
            from stillroom.report.page import render_report

            report = {"format_version": FORMAT_VERSION, "made_from": dependencies, **self._build_report()}
            _write_report_file(self._html_path, render_report(report))
            _write_report_file(self._json_path, json.dumps(report, indent=2) + "\n")
            if self.task_data:
                self._log_to_wandb(report)
        _print_summary(report, context.terminal.console)
        logger.info(self._html_path.uri)

    def add_to_result(self, result: RunResult) -> RunResult:
        """Add the contents of `report.json` to `result`."""
        return replace(result, report=self._json_path.read_json())

    @property
    def _json_path(self) -> StoragePath:
        return self.artifacts.output / REPORT_JSON_FILE

    @property
    def _html_path(self) -> StoragePath:
        return self.artifacts.output / REPORT_HTML_FILE

    def _list_dependencies(self) -> list[float | str]:
        artifacts, settings = self.artifacts, self.artifacts.recipe.report
        dependencies: list[float | str] = [*map(artifacts.get_finish_time, artifacts.stage_directories)]
        dependencies += settings.examples
        if self.task_data:
            dependencies.append(settings.precision)
        return dependencies

    def _build_report(self) -> Report:
        artifacts, output = self.artifacts, self.artifacts.output
        metrics = {name: rows for name in artifacts.stage_directories if (rows := list(read_metrics(output / name)))}
        evaluations = {name: [row for row in rows if "eval/loss" in row] for name, rows in metrics.items()}
        report: Report = {"name": output.name, "models": {}, "baselines": {}, "examples": [], "corpus": {}}
        curves = {name: extract_loss_curves(rows) for name, rows in metrics.items()}
        report["curves"] = {name: curve.held_out for name, curve in curves.items()}
        report["training_curves"] = {name: curve.training for name, curve in curves.items()}
        report["curve_names"] = {name: curve.loss_name for name, curve in curves.items()}
        if artifacts.recipe.corpus:
            report["corpus_summary"] = list(describe_statistics(read_corpus_statistics(output / "corpus")))
            for name, source in ShardIndex.load(output / "corpus").sources.items():
                token_counts = {f"{split}_tokens": source.count_tokens(split) for split in ("train", "heldout")}
                report["corpus"][name] = {"weight": source.weight, **token_counts}
        if self.task_data:
            from stillroom.pipeline.cross_validated_report import CrossValidatedReportBuilder
            from stillroom.pipeline.task_report import TaskReportBuilder

            dataset = self.task_data.dataset
            if dataset.folds and not dataset.test:
                return report | CrossValidatedReportBuilder.from_dataset(artifacts, dataset).build_report()
            return report | TaskReportBuilder(artifacts, dataset).build_report()
        if evaluations or artifacts.recipe.export:
            from stillroom.pipeline.mask_report import build_mask_report

            return report | build_mask_report(artifacts, evaluations)
        return report

    def _log_to_wandb(self, report: Report) -> None:
        """Log only figures and findings: labels and texts are not sent to W&B."""
        entries = flatten_dict(report["models"] | report["baselines"], "")
        summary = {
            key.removeprefix(".").replace(".metrics", "").replace(".", "/"): value for key, value in entries.items()
        }
        findings = report["task"]["findings"]
        summary["findings"] = " ".join(finding.get("text_without_labels", finding["text"]) for finding in findings)
        with WandbRun(self.artifacts.recipe.wandb, self.artifacts.output / "report", {}).open() as wandb_run:
            wandb_run.update_summary(summary)


def _write_report_file(path: StoragePath, text: str) -> None:
    if path.is_local:
        with open_output_file(Path(path.uri), is_run_file=True) as stream:
            stream.write(text.encode())
    else:
        path.write_bytes(text.encode())


def _print_summary(report: Report, console: Console) -> None:
    if findings := report.get("task", {}).get("findings"):
        console.print()
        for finding in findings:
            console.print(finding["text"])
    if len(rows := build_model_table(report)) > 1:
        print_table(rows, console)
