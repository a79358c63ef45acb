"""What a sweep decides before and between its trials. Nothing here starts Ray."""

import json
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stillroom
from stillroom.common.errors import RunError, UserError
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.sweep.best_run import assemble_run
from stillroom.pipeline.sweep.concurrency import divide_resources
from stillroom.pipeline.sweep.grid import SweepOptions, expand_grid
from stillroom.pipeline.sweep.remote import REQUEST_FILE_NAME, SweepRequest, write_sweep_archive
from stillroom.pipeline.sweep.results import SweepResult
from stillroom.pipeline.sweep.scoreboard import Scoreboard
from stillroom.pipeline.sweep.stopping import CurvePoint, is_hopeless
from stillroom.pipeline.sweep.trials import build_trials, group_stages, share_datasets
from stillroom.training.scaling_limits import ScalingLimits
from stillroom.training.settings import ComputeSettings
from tests import synthetic_data
from tests.distributed_helpers import make_hf_model, write_model


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "base", make_hf_model("bert"))
    task = synthetic_data.make_task_section("one", Path()) | {"folds": 0}
    return {"output": "run", "model": "base", "task": task, "distill": {}}


def write_stage(stage, scores, is_finished=True, loss=1):
    """Store the evaluations `scores`, of which a full schedule has five, as if `stage` had trained."""
    stage.directory.begin({"steps": 50})
    rows = [
        {
            "step": 10 * index,
            "time": 0,
            "train/loss": 1,
            "train/tokens": index,
            "eval/loss": loss,
            "eval/score": score,
            "eval/accuracy": score,
        }
        for index, score in enumerate(scores)
    ]
    (stage.output_directory / "before.json").write_json(rows[0])
    (stage.output_directory / "metrics.jsonl").write_bytes("".join(json.dumps(row) + "\n" for row in rows[1:]).encode())
    if is_finished:
        (stage.output_directory / "best.json").write_json(max(rows, key=lambda row: row["eval/score"]))
        stage.directory.finish()


def create_scoreboard(trials):
    return Scoreboard(trials, SweepResult(output=trials[0].pipeline.output.uri, stage="finetune", metric="", trials=[]))


def test_grid_splits_only_top_level_commas_and_keeps_spelling(recipe):
    arguments = [
        "task.betas=[0.9, 0.98],[0.8,0.9]",
        "task.learning_rate=1e-4, 3.0e-4",
        "task.text=[a,b]",
        "task.separator=','",
    ]
    trials = expand_grid(recipe, arguments)
    assert trials[1].values == {"task.betas": "[0.9, 0.98]", "task.learning_rate": "3.0e-4"}
    assert [(trial.recipe.task.betas[0], trial.recipe.task.learning_rate) for trial in trials] == [
        (0.9, 1e-4), (0.9, 3e-4), (0.8, 1e-4), (0.8, 3e-4),
    ]  # fmt: skip
    assert all((trial.recipe.task.text, trial.recipe.task.separator) == (["a", "b"], ",") for trial in trials)


def test_larger_sample_extends_smaller_one(recipe):
    values = ",".join(map(str, range(1, 200)))
    arguments = [f"{key}={values}" for key in ("seed", "task.steps", "distill.steps")]
    small, large = ([trial.values for trial in expand_grid(recipe, arguments, count)] for count in (3, 7))
    assert large[:3] == small and len({tuple(values.values()) for values in large}) == 7
    with pytest.raises(UserError, match="7,880,599 trials"):
        expand_grid(recipe, arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task.steps=5"], "at least one key with several values"),
        (["task.steps=5,6", "task.steps=7"], "given twice"),
        (["task.steps=5,[6"], "not valid YAML"),
        (["task.steps=5,-1"], "With task.steps=-1"),
        (["task.stepz=5,6"], "Did you mean steps"),
        (["compute.zero=1,2"], "cannot be swept"),
        (["task.max_length=32,999"], "With task.max_length=999"),
        (["task.learning_rate=1e-4,0.0001"], "would train the same model"),
        (["task.eval_every=5,6"], "would train the same model"),
        (["task.metric=accuracy,macro_f1"], "changes the validation data or its metric"),
    ],
)
def test_invalid_sweep_is_rejected_before_training(recipe, arguments, message):
    with pytest.raises(UserError, match=message):
        stillroom.sweep(recipe, arguments)
    assert not Path("run/trials").exists()


def test_foreign_results_file_is_kept(recipe):
    Path("run").mkdir()
    Path("run/sweep.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="was not written by"):
        stillroom.sweep(recipe, ["seed=0,1"])


def test_trials_share_stages_with_equal_fingerprints(recipe):
    recipe |= {"corpus": {"files": "one.csv"}, "pretrain": {}}
    trials = build_trials(expand_grid(recipe, ["task.steps=5,6", "distill.steps=7,8"]), "distill", {})
    shared, teachers, students = group_stages(trials)
    assert [(group.label, group.stages[-1].name, len(group.trials)) for group in [*shared, *teachers]] == [
        ("", "pretrain", 4), ("task.steps=5", "finetune", 2), ("task.steps=6", "finetune", 2),
    ]  # fmt: skip
    assert [[stage.name for stage in group.stages] for group in students] == [["distill"]] * 4
    assert len({trial.pipeline.corpus_stage.output_directory for trial in trials}) == 1
    wandb = teachers[0].to_assignment().recipe.wandb
    assert (wandb.group, wandb.name) == ("run", "run task.steps=5")


def test_best_run_has_stage_that_earlier_run_finished(recipe):
    specs = expand_grid(recipe, ["distill.steps=7,8"])
    write_stage(Pipeline.from_recipe(specs[0].recipe).training_stages["finetune"], [0, 1])
    trials = build_trials(specs, "distill", {})
    [[teacher_group], student_groups] = group_stages(trials)
    scoreboard = create_scoreboard(trials)
    assert not scoreboard.should_run(teacher_group) and all(map(scoreboard.should_run, student_groups))
    write_stage(trials[1].stages[-1], [0, 1])
    stages = Pipeline.from_recipe(assemble_run(trials[1])).training_stages
    assert all(stage.is_finished and stage.output_directory.parent == trials[1].directory for stage in stages.values())


def test_resumed_sweep_ranks_saved_checkpoints_and_stops_only_hopeless_trial(recipe):
    trials = build_trials(expand_grid(recipe, ["seed=0,1,2,3,4"]), "finetune", {})
    write_stage(trials[0].stages[0], [0.1, 0.8, 0.9, 0.9, 0.9, 0.9])
    write_stage(trials[1].stages[0], [0.1, 0.7, 0.95, 0.8, 0.8, 0.8])
    write_stage(trials[2].stages[0], [0.1, 0.1, 0.2], is_finished=False)
    write_stage(trials[3].stages[0], [0.1, 0.4, 0.7], is_finished=False)
    scoreboard, [groups] = create_scoreboard(trials), group_stages(trials)
    assert list(map(scoreboard.stop_if_hopeless, groups)) == [False, False, True, False, False]
    assert list(map(scoreboard.should_run, groups)) == [False, False, False, True, True]
    scoreboard.record_end(groups[4], RunError("diverged"))
    result = SweepResult.read(trials[0].pipeline.output)
    assert result.metric == "accuracy"
    assert [(trial.values["seed"], trial.state, trial.score) for trial in result.trials] == [
        ("1", "finished", 0.95),
        ("0", "finished", 0.9),
        ("3", "interrupted", 0.7),
        ("2", "stopped", 0.2),
        ("4", "failed", None),
    ]


def test_equal_scores_are_ranked_by_loss(recipe):
    trials = build_trials(expand_grid(recipe, ["seed=0,1"]), "finetune", {})
    for trial, loss in zip(trials, [0.2, 0.1], strict=True):
        write_stage(trial.stages[0], [0, 1], loss=loss)
    assert create_scoreboard(trials).write_result()[0] is trials[1]


def test_cross_validated_trial_is_ranked_on_mean_of_folds(recipe):
    trials = build_trials(expand_grid(recipe, ["seed=0,1", "task.folds=2"]), "finetune", {})
    for trial, scores in zip(trials, [(0.9, 0.5), (0.8, 0.8)], strict=True):
        for stage, score in zip(trial.stages, scores, strict=True):
            write_stage(stage, [0, score])
    scoreboard = create_scoreboard(trials)
    assert scoreboard.write_result()[0] is trials[1]
    assert [trial.score for trial in scoreboard.result.trials] == pytest.approx([0.8, 0.7])


def test_trials_of_update_have_fingerprints_of_ordinary_update(recipe):
    earlier = synthetic_data.make_pipeline(
        Path.cwd(), recipe["task"] | {"steps": 1, "balance": False}, output="earlier"
    )
    synthetic_data.train_stage(earlier, "finetune")
    recipe["task"] = synthetic_data.make_task_section("one", Path(), size=200) | {"folds": 0}
    specs = expand_grid(recipe, ["seed=0,1", "update_from=earlier"])
    trials = build_trials(specs, "finetune", {})
    share_datasets(trials)
    expected = Pipeline.from_recipe(specs[1].recipe).stage_directories["finetune"].given
    assert trials[1].stages[0].directory.given == expected and expected["task.balance"] is False
    assert Pipeline.from_recipe(assemble_run(trials[1])).stage_directories["finetune"].given == expected


@given(st.lists(st.floats(-10, 10), min_size=6, max_size=6), st.integers(1, 6), st.integers(1, 100))
def test_trial_is_never_hopeless_beside_same_curve_or_longer_schedule(scores, length, token_count):
    curve = [CurvePoint(index / 5, index * token_count, score) for index, score in enumerate(scores)]
    longer_curve = [CurvePoint(index / 5, 10 * index * token_count, 100 * index) for index in range(6)]
    assert not is_hopeless(curve[:length], [curve, longer_curve])


GPU_NODE, CPU_NODE = {"CPU": 96, "GPU": 8}, {"CPU": 16, "memory": 26e9}


@pytest.mark.parametrize(
    ("compute", "nodes", "limits", "requested_count", "expected"),
    [
        ({"device": "cuda"}, [GPU_NODE] * 2, None, None, (6, 2, None)),
        ({"device": "cuda", "workers": 4}, [GPU_NODE], None, None, (2, 4, None)),
        ({"device": "cuda"}, [CPU_NODE], ScalingLimits(32, 4, 16), None, (4, 1, None)),
        ({"device": "cuda", "workers": 4}, [CPU_NODE], ScalingLimits(32, 4, 16), 6, (6, 4, None)),
        ({"device": "cpu"}, [CPU_NODE], None, None, (4, 1, 4)),
        ({"device": "cpu"}, [CPU_NODE], None, 99, (6, 1, 2)),
    ],
)
def test_resources_are_divided_among_six_trials(compute, nodes, limits, requested_count, expected):
    resources = divide_resources(ComputeSettings(**compute), nodes, limits, 6, requested_count, 64e9)
    assert (resources.parallel_count, resources.compute.workers, resources.compute.cpus_per_worker) == expected


def test_unsatisfiable_parallel_count_is_rejected():
    with pytest.raises(UserError, match="need 12 GPUs, but there are at most 8"):
        divide_resources(ComputeSettings(device="cuda", workers=4), [GPU_NODE], None, 6, 3, 64e9)


def test_job_archive_has_swept_inputs_and_same_recipes(recipe, tmp_path):
    write_model(tmp_path / "other", make_hf_model("bert"))
    specs = expand_grid(recipe, ["model=base,other", "output=s3://team/run", "task.learning_rate=1e-4"])
    request = SweepRequest(trials=specs, options=SweepOptions(until="finetune"))
    write_sweep_archive(request, tmp_path / "job.zip")
    with zipfile.ZipFile(tmp_path / "job.zip") as archive:
        assert {"one.csv", "base/model.safetensors", "other/model.safetensors"} <= set(archive.namelist())
        assert SweepRequest.model_validate_json(archive.read(REQUEST_FILE_NAME)) == request
