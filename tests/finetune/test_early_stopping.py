"""Early stopping: when it ends a schedule, and that a resumed run ends at the same step."""

import random

import pytest
from pytest import approx

from stillroom.common.errors import UserError
from stillroom.finetune.config import FinetuneConfig
from stillroom.tasks.settings import FinetuneSettings
from stillroom.training.early_stopping import EarlyStopping
from stillroom.training.schedule import Schedule
from tests.distributed_helpers import RecordingChannel, read_metric_curve, read_step_metrics, train_job
from tests.synthetic_data import begin_stage, make_pipeline, make_task_section, make_words, train_stage, write_table


@pytest.mark.parametrize(
    ("losses", "scores", "expected_last_step"),
    [
        ([5, 4, 3, 3, 3, 3, 1, 1], [1] * 8, 55),
        ([5, 5, 5, 5, 5, 5, 5, 5], [1] * 8, 55),  # never before half of the schedule
        ([5, 4, 3, 3, 3, 3, 3, 3], [1, 1, 1, 1, 2, 2, 2, 2], 75),
        ([8, 7, 6, 5, 4, 3, 2, 1], [1] * 8, 100),
        ([5, 5, 5, 5, 5, 5, 5, 5], [None] * 8, 100),
    ],
)
def test_schedule_ends_after_loss_and_score_have_both_stalled(losses, scores, expected_last_step):
    defaults = {"batch_tokens": 1, "warmup_steps": 0, "learning_rate": 1, "early_stopping_steps": 20}
    schedule = Schedule.from_config(FinetuneConfig.from_settings(FinetuneSettings(steps=100), "task", defaults))
    stopping = EarlyStopping(schedule, lambda row: row["eval/score"])
    for index, (loss, score) in enumerate(zip(losses, scores, strict=True), 1):
        stopping.record_evaluation({"step": 10 * index, "eval/loss": loss, "eval/score": score})
    assert stopping.last_step == expected_last_step
    rates = [stopping.get_learning_rate(step) for step in range(1, expected_last_step + 1)]
    assert rates == sorted(rates, reverse=True) and 0 < rates[-1] < 0.1


def test_resumed_run_stops_at_same_step_with_same_learning_rates(tmp_path):
    rng = random.Random(0)
    rows = [(" ".join(make_words(rng, 6)), rng.choice("abc")) for _ in range(100)]  # the labels are noise
    task = {"kind": "classify", "train": write_table(tmp_path / "a.csv", ["text", "label"], rows), "dropout": 0.0}
    task |= {"steps": 36, "early_stopping": True, "learning_rate": 0.002}
    expected, _ = train_stage(make_pipeline(tmp_path, task, output="uninterrupted"), "finetune")
    *_, last_row = read_step_metrics(expected)
    assert last_row["step"] < 36 and "eval/loss" in last_row
    job = begin_stage(make_pipeline(tmp_path, task), "finetune")
    train_job(job, channel=RecordingChannel(stop_after=last_row["step"] - 1))  # during the final decay
    train_job(begin_stage(make_pipeline(tmp_path, task), "finetune"), world_size=2, zero=1)
    assert read_metric_curve(job, "train/learning_rate") == read_metric_curve(expected, "train/learning_rate")
    assert read_metric_curve(job) == approx(read_metric_curve(expected), abs=1e-3)


def test_early_stopping_is_default_only_without_length_and_never_for_stored_runs(tmp_path):
    def resolve_config(**keys):
        return make_pipeline(tmp_path, make_task_section("one", tmp_path) | keys).stages["finetune"].resolve_config()

    config = resolve_config()
    assert config.early_stopping_steps and config.fit_head
    for keys in ({"epochs": 20}, {"schedule": "wsd"}, {"early_stopping": False}):
        assert not resolve_config(**keys).early_stopping_steps
    with pytest.raises(UserError, match="`early_stopping` needs"):
        resolve_config(early_stopping=True, schedule="wsd")
    restored = config.restore_from(config.model_dump(exclude={"early_stopping_steps", "fit_head"}))
    assert not (restored.early_stopping_steps or restored.fit_head)
