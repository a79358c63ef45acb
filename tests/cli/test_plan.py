import json
import re

from pytest import approx

from tests import distributed_helpers
from tests.command_helpers import call_main, write_project
from tests.synthetic_data import write_table


def test_plan_prints_estimates_and_writes_nothing(tmp_path, monkeypatch, capsys):
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    overrides = ["model={layers: 24, hidden: 2048}", "pretrain.steps=100000"]
    assert call_main("plan", "recipe.yaml", *overrides, "--gpu", "L4", "--gpus", "4", "--price", "2") == 0
    output = capsys.readouterr().out
    assert "kept 400" in output and "####" in output and "4 x L4" in output and "$2.00 an hour" in output
    zero_rows = [line.split() for line in output.splitlines() if " GB " in line and line.strip()[0] in "0123"]
    memory_gb = [float(cells[1]) for cells in zero_rows[:4]]
    assert memory_gb == sorted(memory_gb, reverse=True) and memory_gb[0] > 16 * 0.85 > memory_gb[3]
    assert [cells[0] for cells in zero_rows if "chosen" in cells] == ["2"]
    assert not (tmp_path / "run").exists()


def test_plan_totals_every_stage_and_respects_model_length(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    distributed_helpers.write_model(tmp_path / "model", distributed_helpers.make_hf_model("bert"))
    rows = [(f"w{index % 59} w{index // 59} " * (200 if index < 30 else 3), "ab"[index % 2]) for index in range(100)]
    write_table(tmp_path / "a.csv", ["text", "label"], rows)
    task = {"kind": "classify", "train": "a.csv", "folds": 2}
    recipe = {"output": "run", "model": "model", "corpus": {"files": "a.csv", "drop_junk": False}, "task": task}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"pretrain": {}, "distill": {}}))
    assert call_main("plan", "recipe.yaml", "--gpu", "L4", "--price", "360000") == 0
    output = capsys.readouterr().out
    costs = {
        name: float(cost.replace(",", ""))
        for name, cost in re.findall(r"^ (.+?) +\d:\d\d:\d\d +\$([\d.,]+)", output, re.M)
    }
    assert costs.pop("total") == approx(sum(costs.values()), abs=0.1)
    assert {
        "pretrain",
        "fold-2-finetune",
        "baseline-unadapted",
        "finetune",
        "distill: the teacher's pass",
    } <= costs.keys()
    assert "30 examples are longer than 80 tokens, and are truncated. The model takes no more" in output
    assert "suggested: 80\n" in output and "quality floor" in output and not (tmp_path / "run").exists()
