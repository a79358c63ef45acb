"""`stillroom run` as a subprocess, on real Ray Train, DeepSpeed and W&B. The quick tests share one run."""

import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest
import transformers

import stillroom
from stillroom.models import source
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from tests.command_helpers import (
    PRIVATE_EMAIL,
    assert_matches_uninterrupted_run,
    assert_processes_exit,
    extract_wandb_history,
    find_descendants,
    read_all_files,
    read_metric_rows,
    read_wandb_history,
    read_wandb_records,
    run_command,
    start_command,
    wait_for_command,
    wait_until,
    write_project,
)

OVERRIDES = ["distill={steps: 20, batch_tokens: 512, student: {layers: 1, hidden: 16}}", "wandb.log_models=true"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A finished run's project directory, terminal output, and processes during pretraining."""
    directory = tmp_path_factory.mktemp("project")
    write_project(directory)
    process = start_command(directory, *OVERRIDES, "compute={workers: 2, zero: 2}", WANDB_DATA_DIR=str(directory))
    wait_until(lambda: (directory / "run/pretrain/before.json").exists() or process.poll() is not None, interval=0.2)
    processes, command_lines = find_descendants(directory), []
    for descendant in processes:
        with suppress(psutil.Error):
            command_lines.append(" ".join(descendant.cmdline()))
    output = wait_for_command(process)
    return SimpleNamespace(directory=directory, output=output, processes=processes, command_lines=command_lines)


@pytest.fixture
def project(finished_run, tmp_path, monkeypatch):
    """A copy of the finished project at another path, which is the current directory."""
    directory = Path(shutil.copytree(finished_run.directory, tmp_path / "project", symlinks=True))
    monkeypatch.chdir(directory)
    return directory


def get_modification_times(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "logs" not in path.parts)
    return {path: path.stat().st_mtime_ns for path in paths if path.name != ".lock"}


@pytest.mark.parametrize(("stage_name", "step_count"), [("pretrain", 40), ("distill", 20)])
def test_model_learns_and_loads_with_transformers(finished_run, stage_name, step_count):
    directory = finished_run.directory / "run" / stage_name
    rows, initial_metrics = read_metric_rows(directory), json.loads((directory / "before.json").read_text())
    assert [row["step"] for row in rows] == list(range(1, step_count + 1))
    assert {"train/loss", "train/grad_norm", "train/tokens", "time"} <= set(rows[0])
    assert rows[-1]["train/tokens"] == pytest.approx(512 * step_count, abs=48)
    assert rows[-1]["eval/loss"] < initial_metrics["eval/loss"] - 0.3
    fill_mask = transformers.pipeline("fill-mask", str(directory / "model"))
    assert len(fill_mask(f"My printer {fill_mask.tokenizer.mask_token} jammed.")) == 5
    assert f"{rows[-1]['eval/loss']:.4f}" in (directory / "model/README.md").read_text()
    assert (directory / "model/cleaning.json").exists()


def test_two_ray_workers_match_one_plain_worker(project):
    assert_matches_uninterrupted_run(project, "pretrain")


def test_report_compares_models_and_escapes_text(finished_run):
    output = finished_run.directory / "run"
    models = json.loads((output / "report.json").read_text())["models"]
    assert models["teacher"]["metrics"]["loss"] == read_metric_rows(output / "pretrain")[-1]["eval/loss"]
    assert models["student"]["parameters"] < models["teacher"]["parameters"] and models["student"]["latency_ms"] > 0
    page = (output / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_terminal_gets_plain_progress_and_log_gets_library_output(finished_run):
    output = finished_run.output
    assert output.count("pretrain: 2 CPU workers, ZeRO 2") == 1
    assert output.count("pretrain: 2 workers all-reduce at") == 1, "rank 0's log records reach the driver once"
    assert "corpus: Reading" in output and "wandb sync" in output
    assert "pretrain: step 40/40  loss" in output and "tokens/s" in output
    assert [noise for noise in ("pid=", "\x1b", "\r", "it/s", "WARNING", "INFO", "nanobind") if noise in output] == []
    assert "pid=" in next((finished_run.directory / "run/logs").iterdir()).read_text()


def test_private_ray_starts_no_api_server(finished_run):
    """Ray's API server queries the clouds' metadata addresses."""
    command_lines = "\n".join(finished_run.command_lines)
    assert "raylet" in command_lines and "dashboard/dashboard.py" not in command_lines


def test_no_process_outlives_successful_run(finished_run):
    assert_processes_exit(finished_run.processes)


def test_wandb_gets_one_run_per_stage_with_config_steps_and_lineage(finished_run):
    for stage_name in ("pretrain", "distill"):
        directory = finished_run.directory / "run" / stage_name
        records = read_wandb_records(directory)
        [run_record] = [record["run"] for record in records if "run" in record]
        assert (run_record["run_group"], run_record["job_type"]) == ("run", stage_name)
        assert "learning_rate" in json.dumps(run_record["config"])
        initial_row, *history = extract_wandb_history(records)
        assert "eval/loss" in initial_row
        for wandb_row, stored_row in zip(history, read_metric_rows(directory), strict=True):
            assert stored_row.items() <= wandb_row.items()
        [artifact] = [record["artifact"] for record in records if "artifact" in record]
    assert json.loads(artifact["metadata"])["parent"] == "run-pretrain:latest"


def test_redacted_values_reach_no_file_and_text_does_not_reach_wandb(finished_run):
    files = read_all_files(finished_run.directory / "run")
    texts = pq.read_table(finished_run.directory / "run/corpus/documents")["text"].to_pylist()
    assert all(text.endswith("Write to [EMAIL]") for text in texts)
    assert PRIVATE_EMAIL not in finished_run.output
    assert not [path for path, data in files.items() if PRIVATE_EMAIL[:12].encode() in data]
    assert not [path for path, data in files.items() if "wandb" in path.parts and b"Zebrafish" in data]


def test_finished_stages_are_skipped_when_only_compute_changes(project):
    modification_times = get_modification_times(project)
    result = stillroom.run("recipe.yaml", [*OVERRIDES, "compute.zero=3", "pretrain.checkpoint_every=7", "seed=0"])
    assert result.models["distill"] == str(project / "run/distill/model") and "student" in result.report["models"]
    assert get_modification_times(project) == modification_times


def test_rebuilt_report_replaces_earlier_report_and_keeps_its_mode(project):
    page = project / "run/report.html"
    page.chmod(0o600)
    stillroom.run("recipe.yaml", [*OVERRIDES, "report.examples=['My [MASK] is on fire.']"])
    assert "is on fire" in page.read_text() and page.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pretrain.learning_rate=0.5", "pretrain.learning_rate was 0.003 and is now 0.5"),
        ("pretrain.steps=30", "pretrain.steps was 40 and is now 30"),
        ("seed=1", "seed was 0 and is now 1"),
        ("model.layers=3", "model.layers was 2 and is now 3"),
        ("corpus.text=body", "corpus holds the results of another recipe: corpus.text"),
        ("distill.temperature=3", "distill holds the results of another recipe: distill.temperature"),
        (None, "the file tickets.csv has changed"),
    ],
)
def test_changed_recipe_or_input_modifies_nothing(project, override, message):
    if not override:
        Path("tickets.csv").write_text(Path("tickets.csv").read_text().replace("router", "rooter"))
    modification_times = get_modification_times(project)
    with pytest.raises(stillroom.UserError, match=message):
        stillroom.run("recipe.yaml", [*OVERRIDES, *filter(None, [override])])
    assert get_modification_times(project) == modification_times


def test_stage_without_results_accepts_changed_recipe(project):
    stage = Pipeline.from_recipe(load_recipe("recipe.yaml", [*OVERRIDES, "distill.temperature=3"])).stages["distill"]
    for name in ("manifest.json", "metrics.jsonl", "checkpoints"):
        with pytest.raises(stillroom.UserError, match="another recipe"):
            stage.check_output(overwrite=False)
        (stage.output_directory / name).delete()
    stage.check_output(overwrite=False)


def test_lengthened_stage_keeps_stored_warmup_and_last_stable_checkpoint(project):
    stage = Pipeline.from_recipe(load_recipe("recipe.yaml", ["pretrain.steps=500"])).stages["pretrain"]
    stage.check_output(overwrite=False)
    assert stage.resolve_config().warmup_steps == 30
    schedule = stage.prepare_job().schedule
    assert (schedule.steps, schedule.warmup_steps) == (500, 3)
    assert [path.name[:13] for path in (project / "run/pretrain/checkpoints").iterdir()] == ["step-00000032"]
    assert stage.directory.is_current and not stage.is_finished


def test_run_keeps_initial_hub_commit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    recipe, requested_revisions = load_recipe("recipe.yaml", ["model=distilbert/distilbert-base-uncased"]), []
    first_pipeline = Pipeline.from_recipe(recipe)
    first_pipeline.stage_directories["corpus"].begin({})
    download = source.hf_hub_download

    def record_download(*arguments, revision):
        requested_revisions.append(revision)
        return download(*arguments)

    monkeypatch.setattr(source, "hf_hub_download", record_download)
    assert Pipeline.from_recipe(recipe).inputs.model == first_pipeline.inputs.model
    assert requested_revisions == [first_pipeline.inputs.model.revision]


@pytest.mark.slow
def test_lengthened_run_resumes_from_before_decay(tmp_path):
    write_project(tmp_path)
    stable_rate = "pretrain.learning_rate=1e-3"  # A higher rate can amplify rounding differences beyond 1e-4.
    run_command(tmp_path, stable_rate, "compute={workers: 2, zero: 2}", "--until", "pretrain")
    output = run_command(tmp_path, stable_rate, "pretrain.steps=50", "--until", "pretrain")
    assert "resuming after step 32" in output
    assert read_metric_rows(tmp_path / "run/pretrain")[31]["compute/workers"] == 2
    # The default warmup depends on the length, and a lengthened run keeps its original warmup.
    assert_matches_uninterrupted_run(tmp_path, "pretrain", stable_rate, "pretrain.steps=50", "pretrain.warmup_steps=3")


@pytest.mark.slow
def test_interrupted_and_killed_runs_leave_no_process_and_resume(tmp_path):
    write_project(tmp_path)
    # At a high learning rate, the rounding differences between execution plans would grow over 400 steps.
    arguments = ["pretrain={steps: 400, batch_tokens: 256, learning_rate: 0.0002}", "--until", "pretrain"]
    stage_directory = tmp_path / "run/pretrain"

    process = start_command(tmp_path, *arguments)
    wait_until(lambda: read_metric_rows(stage_directory))
    assert "Another run is writing" in run_command(tmp_path, *arguments, status=2)
    processes = find_descendants(tmp_path)
    os.killpg(process.pid, signal.SIGINT)
    assert "Running the same command resumes" in wait_for_command(process, status=1)
    assert_processes_exit(processes)
    rows_at_interrupt = read_metric_rows(stage_directory)

    process = start_command(tmp_path, *arguments, "compute.workers=2", "pretrain.checkpoint_every=5")
    wait_until(lambda: len(read_metric_rows(stage_directory)) > len(rows_at_interrupt) + 20)
    processes = find_descendants(tmp_path)
    process.kill()
    assert_processes_exit(processes)
    assert len(read_metric_rows(stage_directory)) < 400

    run_command(tmp_path, *arguments)
    assert read_metric_rows(stage_directory)[: len(rows_at_interrupt)] == rows_at_interrupt, "Ctrl-C must lose no step"
    assert_matches_uninterrupted_run(tmp_path, "pretrain", arguments[0])
    assert [row["step"] for row in read_wandb_history(stage_directory)] == list(range(401))


@pytest.mark.slow
def test_corpus_error_while_workers_start_exits_with_status_2_and_leaves_no_process(tmp_path):
    write_project(tmp_path)
    (tmp_path / "tickets.csv").write_text("subject,body\n" + "printer,is jammed\n" * 3)
    assert "There is only one document" in run_command(tmp_path, status=2)
    wait_until(lambda: not find_descendants(tmp_path), timeout=10)
