"""`stillroom sweep` on real Ray Tune, Ray Train and W&B, locally and as a job."""

import json
import signal
from pathlib import Path

import pytest
import yaml

import stillroom
from testing.ray_head import start_ray_head
from tests import synthetic_data
from tests.command_helpers import read_metric_rows, read_wandb_records, start_command, wait_for_command, wait_until
from tests.distributed_helpers import make_hf_model, write_model
from tests.source_tree import CHECKOUT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "base", make_hf_model("bert", initializer_range=0.1))
    task = synthetic_data.make_task_section("one", Path(), size=700) | {"steps": 100, "batch_tokens": 256, "folds": 0}
    Path("recipe.yaml").write_text(yaml.safe_dump({"output": "run", "model": "base", "task": task}))


def test_interrupted_sweep_resumes_stops_hopeless_trial_and_completes_best(tmp_path):
    arguments = ["task.learning_rate=3e-3,2e-3,1e-9", "task.steps=1200", "--parallel=2", "--json=out.json"]
    process = start_command(tmp_path, *arguments, command="sweep")
    wait_until(lambda: sum(bool(read_metric_rows(path)) for path in tmp_path.glob("run/trials/*/finetune")) == 2)
    assert stillroom.get_status("run").holder.pid == process.pid
    process.send_signal(signal.SIGINT)
    assert "Running the same command resumes" in wait_for_command(process, status=1)
    interrupted = [trial for trial in stillroom.get_status("run").sweep.trials if trial.state == "interrupted"]
    assert interrupted

    output = wait_for_command(start_command(tmp_path, *arguments, command="sweep"))
    assert all(f"resumes after step {trial.step}" in output for trial in interrupted)
    assert "WARNING" not in output
    result = json.loads(Path("out.json").read_text())
    best, second, hopeless = result["trials"]
    assert [trial["state"] for trial in result["trials"]] == ["finished", "finished", "stopped"]
    assert hopeless["values"] == {"task.learning_rate": "1e-9"} and hopeless["step"] < 1200
    assert best["score"] >= second["score"] and result["best_output"] == best["directory"]
    for trial in (best, second):
        stage_directory = Path(trial["directory"], "finetune")
        assert trial["score"] == json.loads((stage_directory / "best.json").read_text())["eval/accuracy"]
        assert [row["step"] for row in read_metric_rows(stage_directory)] == list(range(1, trial["step"] + 1))
        assert Path(trial["directory"], "report.json").exists() == (trial is best), "only the best sees the test split"
        wandb_run = json.dumps(next(record for record in read_wandb_records(stage_directory) if "run" in record))
        assert '"run"' in wandb_run and f"run task.learning_rate={trial['values']['task.learning_rate']}" in wandb_run


def test_submitted_sweep_shares_teacher_and_survives_failed_trial(tmp_path):
    values = "distill.student.layers=1 distill.augment=0 distill.steps=20 distill.warmup_steps=1,2,99"
    with start_ray_head("--num-cpus=2", PYTHONPATH="") as head:
        command = (
            f"python -m stillroom sweep recipe.yaml output={tmp_path}/run {values} --address $JOBS --json out.json"
        )
        output = head.run_command(command, PYTHONPATH=str(CHECKOUT))
    assert "Uploading package" not in output
    result = json.loads(Path("out.json").read_text())
    assert [trial["state"] for trial in result["trials"]] == ["finished", "finished", "failed"]
    assert "the run has only 20 steps" in result["trials"][2]["error"] and "Trials by the accuracy of distill" in output
    teacher_files = list(tmp_path.glob("run/trials/*/finetune/model/model.safetensors"))
    assert len(teacher_files) == 2 and teacher_files[0].samefile(teacher_files[1])
    assert {stage.state for stage in stillroom.get_status(result["best_output"]).stages} == {"finished"}
