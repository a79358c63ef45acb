"""Runs with so few labels that they are cross-validated, without Ray."""

import pytest
from sklearn.metrics import accuracy_score

import stillroom
from stillroom.pipeline.sweep.trials import Trial, check_trials_are_comparable
from testing.in_process import run_stages_in_process
from tests import synthetic_data
from tests.pipeline.test_update import DISABLED_TRACKING, build_update, read_report, write_topics

TRAINING = {"kind": "classify", "text": "body", "label": "queue", "steps": 3, "folds": None}


def predict_held_out(pipeline, stage_name, fold_indices):
    """Return the labels and the predictions for the examples that the folds' models did not train on."""
    labels, predicted = [], []
    for index in fold_indices:
        stage = pipeline.training_stages[f"fold-{index + 1}-{stage_name}"]
        dataset = pipeline.task_data.dataset
        held_out = [example for example, fold in zip(dataset.train, dataset.folds, strict=True) if fold == index]
        assert not {example.text for example in held_out} & {example.text for example in stage.training_examples}
        labels += [example.label for example in held_out]
        predicted += [row["label"] for row in stillroom.load(stage.model.name)([example.text for example in held_out])]
    return labels, predicted


def test_final_teacher_trains_on_all_examples_and_report_is_out_of_fold(tmp_path):
    task = TRAINING | {"train": write_topics(tmp_path / "few.csv", {0: 20, 1: 20, 2: 20}, 0)}
    pipeline = synthetic_data.make_pipeline(tmp_path, task, **DISABLED_TRACKING)
    run_stages_in_process(pipeline)
    assert list(pipeline.stages) == ["fold-1-finetune", "fold-2-finetune", "fold-3-finetune", "finetune", "report"]
    assert len(pipeline.training_stages["finetune"].windows.training_lengths) == 60
    report = read_report(pipeline)
    expected = accuracy_score(*predict_held_out(pipeline, "finetune", range(3)))
    assert report["models"]["teacher"]["metrics"]["accuracy"] == pytest.approx(expected)
    assert (pipeline.output / "finetune/best.json").read_json()["eval/score"] == pytest.approx(expected)
    assert report["task"]["scored_examples"] == report["task"]["sizes"]["train"] == 60
    assert "3-fold cross-validation" in (tmp_path / "run/finetune/model/README.md").read_text()

    # The deployed model has seen every earlier example, so an update is scored on the new ones alone.
    new_task = {"kind": "classify", "steps": 2, "train": write_topics(tmp_path / "new.csv", {1: 9, 3: 15}, 1)}
    update = build_update(pipeline.output, tmp_path / "update", new_task)
    run_stages_in_process(update)
    assert read_report(update)["task"]["update"]["comparison"]["examples"] == 24
    assert read_report(update)["task"]["sizes"]["train"] == 84

    # Corrections alone leave no example that the deployed model has not seen.
    rows = [(example.text, "topic 2") for example in pipeline.task_data.dataset.train[:3]]
    new_task["train"] = synthetic_data.write_table(tmp_path / "corrections.csv", ["body", "queue"], rows)
    update = build_update(pipeline.output, tmp_path / "corrected", new_task)
    run_stages_in_process(update)
    assert "is not scored" in read_report(update)["task"]["findings"][0]["text"]
    with pytest.raises(stillroom.UserError, match="no validation examples"):
        check_trials_are_comparable([Trial({}, update, "finetune")])


@pytest.mark.parametrize("has_test_file", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_student_is_scored_on_examples_that_its_teacher_has_not_seen(tmp_path, has_test_file):
    task = TRAINING | {"train": write_topics(tmp_path / "few.csv", {0: 15, 1: 15}, 0), "folds": 2}
    if has_test_file:
        task["test"] = write_topics(tmp_path / "test.csv", {0: 6, 1: 6}, 1)
    sections = {"distill": {"student": {"layers": 1, "hidden": 16}, "steps": 3, "augment": 1}}
    sections |= {"export": {"precision": "fp32"}}
    pipeline = synthetic_data.make_pipeline(tmp_path, task, **sections, **DISABLED_TRACKING)
    run_stages_in_process(pipeline)
    report, student = read_report(pipeline), pipeline.training_stages["distill"]
    assert student.plan.source == pipeline.training_stages["fold-1-distill"].model
    assert len(student.training_examples) == 30
    assert report["task"]["scored_examples"] == (12 if has_test_file else 15)
    assert report["models"]["exported"]["metrics"] == report["models"]["student"]["metrics"]
    if not has_test_file:
        expected = accuracy_score(*predict_held_out(pipeline, "distill", [0]))
        assert report["models"]["student"]["metrics"]["accuracy"] == pytest.approx(expected)
        assert report["task"]["cross_validation"]["examples"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("task_name", ["tag", "answer", "several"])
def test_adapted_run_with_default_student_and_baselines_is_cross_validated(tmp_path, task_name):
    task = synthetic_data.make_task_section(task_name, tmp_path, 40) | {"steps": 2, "folds": 2}
    sections = {"distill": {"steps": 2, "augment": 1}, "export": {}}
    if task_name == "several":
        sections |= {"corpus": {"files": write_topics(tmp_path / "corpus.csv", {0: 200}, 0), "text": "body"}}
        sections |= {"pretrain": {"steps": 2}, "report": {"baselines": True, "small_model": str(tmp_path / "bert")}}
    pipeline = synthetic_data.make_pipeline(tmp_path, task, **sections, **DISABLED_TRACKING)
    run_stages_in_process(pipeline)
    report = read_report(pipeline)
    assert all(
        report["task"]["metric"] in entry["metrics"] for entry in (report["models"] | report["baselines"]).values()
    )
    if task_name == "several":
        assert set(report["baselines"]) == {"untaught", "small", "tfidf"} and "base" in report["models"]
        choices = [
            (pipeline.output / name / "teacher-choice.json").read_json() for name in ("fold-1-finetune", "finetune")
        ]
        assert choices[0] == choices[1]
