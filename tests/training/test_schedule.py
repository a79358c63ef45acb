"""Learning-rate schedules and divergence detection."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stillroom.training.config import TrainingConfig
from stillroom.training.divergence import DivergenceDetector, DivergenceError
from stillroom.training.schedule import Schedule
from stillroom.training.settings import TrainingSettings

PEAK_LR = 2


def make_schedule(name, steps, warmup_steps):
    settings = TrainingSettings(schedule=name, steps=steps, learning_rate=PEAK_LR, batch_tokens=1)
    return Schedule.from_config(TrainingConfig(**settings.model_dump(exclude_none=True), warmup_steps=warmup_steps))


@pytest.mark.parametrize(
    ("name", "hf_name", "hf_options"),
    [
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 21, "decay_type": "1-sqrt"}),
    ],
)
def test_learning_rates_match_transformers_without_its_zero_steps(name, hf_name, hf_options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK_LR)
    [get_expected_factor] = transformers.get_scheduler(hf_name, optimizer, 10, 101, hf_options).lr_lambdas
    schedule = make_schedule(name, steps=100, warmup_steps=10)
    for step in range(1, 101):
        assert schedule.get_learning_rate(step) == pytest.approx(PEAK_LR * get_expected_factor(step))


@given(st.integers(1, 300), st.integers(0, 300), st.integers(0, 300))
def test_longer_wsd_schedule_is_identical_until_decay(steps, extra_steps, warmup_steps):
    schedule = make_schedule("wsd", steps, warmup_steps)
    longer_schedule = make_schedule("wsd", steps + extra_steps, warmup_steps)
    for step in range(1, schedule.last_stable_step + 1):
        assert schedule.get_learning_rate(step) == longer_schedule.get_learning_rate(step)
    assert all(0 < schedule.get_learning_rate(step) <= PEAK_LR for step in range(1, steps + 1))


def test_divergence_detector_ignores_short_spike_and_reports_start_of_long_one():
    detector = DivergenceDetector(3.0)
    for step, loss in enumerate([3, 3, 30, 30, 3] + [30] * 9, 1):
        detector.check_step(step, loss, 1.0, is_last_step=False)
    with pytest.raises(DivergenceError, match="exploded") as exception_info:
        detector.check_step(15, 30, 1.0, is_last_step=False)
    assert exception_info.value.step == 6
