import io

from stillroom.training.execution_plan import ExecutionPlan
from stillroom.training.job import TrainingStarted
from stillroom.training.tracking.terminal import Terminal


def test_terminal_displays_live_progress_bar(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    with Terminal(stream).track_training("pretrain", 100) as display_event:
        display_event(TrainingStarted(0, ExecutionPlan("cuda", 8, True, 1, False, False, 1, 4096)))
        display_event({"step": 40, "train/loss": 2.5, "speed/step_seconds": 2, "speed/tokens_per_second": 1000})
        display_event({"step": 40, "eval/loss": 2.0, "eval/accuracy": 0.5, "eval/wiki/loss": 3.0})
    for expected in (
        "8 GPU workers",
        "━",
        "loss 2.500  1,000 tokens/s  0:02:00 left",
        "accuracy 50.0%  wiki loss 3.000",
    ):
        assert expected in stream.getvalue()
