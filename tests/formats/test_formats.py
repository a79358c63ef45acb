"""Each directory here is a bundle, or a run stopped after step 3, in a released format. Never regenerate one."""

import json
import shutil
from pathlib import Path

import pytest

import stillroom
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.inference import bundle
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.stage_directory import FORMAT_VERSION
from tests import distributed_helpers, synthetic_data


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_pretraining_resumes_with_recorded_losses(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(str(version)), tmp_path / "project"))
    pipeline = Pipeline.from_recipe(load_recipe("recipe.yaml"))
    corpus, pretrain = pipeline.stage_directories.values()
    assert corpus.is_finished and pretrain.is_current
    job = pipeline.training_stages["pretrain"].prepare_job()
    events = distributed_helpers.train_job(job)
    assert [event["step"] for event in events if isinstance(event, dict)] == [4, 5, 6]
    assert distributed_helpers.read_metric_curve(job) == pytest.approx(
        json.loads(Path("losses.json").read_text()), abs=1e-4
    )
    assert (
        Cleaner.load(Path("run/pretrain/model")).clean_text("Unit SN-12, ann@example.com").text
        == "Unit [SERIAL], [EMAIL]"
    )


def test_stored_task_distillation_resumes_with_recorded_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("task-1"), tmp_path / "project"))
    pipeline = Pipeline.from_recipe(load_recipe("recipe.yaml"))
    assert pipeline.stage_directories["finetune"].is_finished
    job, events = synthetic_data.train_stage(pipeline, "distill")
    assert [event["step"] for event in events if isinstance(event, dict)] == [4, 5, 6]
    assert distributed_helpers.read_metric_curve(job) == pytest.approx(
        json.loads(Path("losses.json").read_text()), abs=1e-4
    )


@pytest.mark.parametrize("version", range(1, bundle.FORMAT_VERSION + 1))
def test_stored_bundle_returns_recorded_prediction(version):
    directory = Path(__file__).with_name(f"bundle-{version}")
    text, expected = json.loads((directory / "answer.json").read_text())
    assert stillroom.load(directory)(text) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("project", "stage_name"), [("1", "pretrain"), ("task-1", "finetune"), ("task-1", "distill")])
def test_resolved_config_has_no_none_and_round_trips_stored_values(project, stage_name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(project), tmp_path / "project"))
    stage = Pipeline.from_recipe(load_recipe("recipe.yaml")).training_stages[stage_name]
    stored = stage.directory.stored_fingerprint["resolved"]
    config_with_other_defaults = stage.resolve_config().model_copy(update={"warmup_steps": 0, "dropout": 0.5})
    config = config_with_other_defaults.restore_from(stored)
    assert None not in config.model_dump().values()
    assert stored.items() <= config.to_stored(stage.training_settings).items()
