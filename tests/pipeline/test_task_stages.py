"""Each task type through fine-tuning, distillation, export and the report, without Ray."""

import pytest

from tests import synthetic_data


@pytest.mark.parametrize("task_name", ["several", "number", "tag", "answer", "embed", "scored"])
def test_task_type_is_exported_and_reported(tmp_path, task_name):
    task = synthetic_data.make_task_section(task_name, tmp_path) | {"steps": 2}
    sections = {"distill": {"steps": 2, "augment": 0}, "export": {}, "wandb": {"mode": "disabled"}}
    expected_baselines = {"tfidf"}
    if task_name == "tag":
        sections["report"] = {"baselines": True, "small_model": str(tmp_path / "bert")}
        expected_baselines |= {"untaught", "small"}
    pipeline = synthetic_data.make_pipeline(tmp_path, task, **sections)
    for stage_name in pipeline.training_stages:
        synthetic_data.train_stage(pipeline, stage_name)
    for stage_name in ("export", "report"):
        synthetic_data.run_driver_stage(pipeline, stage_name)
    report = (pipeline.output / "report.json").read_json()
    assert list(report["models"]) == ["teacher", "student", "exported"]
    assert set(report["baselines"]) == expected_baselines
    entries = report["models"] | report["baselines"]
    assert all(report["task"]["metric"] in entry["metrics"] for entry in entries.values())
    assert report["curve_names"]["distill"] == "divergence from the teacher"
