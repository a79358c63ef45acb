"""`stillroom doctor` on one GPU."""

import json
import subprocess
import sys

import pytest

from tests.source_tree import CHECKOUT

pytestmark = pytest.mark.gpu


def test_doctor_passes_on_one_gpu(tmp_path):
    options = ["--workers=1", "--device=cuda", f"--output={tmp_path}/run", f"--json={tmp_path}/report.json"]
    exit_status = subprocess.run([sys.executable, "-m", "stillroom", "doctor", *options], cwd=CHECKOUT).returncode
    results = {result["check"]: result for result in json.loads((tmp_path / "report.json").read_text())["results"]}
    print(json.dumps(results, indent=1))
    statuses = {name: result["status"] for name, result in results.items()}
    assert statuses.pop("storage") in ("pass", "warn")  # the disk may be slow
    assert statuses == {"network": "skip", "scaling": "skip"} | dict.fromkeys(
        ["environment", "workers", "attention", "step", "throughput", "zero-1", "zero-2", "zero-3"], "pass"
    )
    assert exit_status == 0
    assert results["environment"]["details"]["gpus"]
    assert any(name.startswith("fast path") for name in results["attention"]["details"]["relative_errors"])
    assert results["step"]["summary"].startswith("the compiled step in bf16")
    assert results["throughput"]["details"]["fast_path"]
