"""The source on the oldest versions that `make gpu` supports. `make test-compat` creates that environment."""

import importlib
import pkgutil
import subprocess
import sys
from importlib import metadata

import pytest

import stillroom
from tests.cluster.tiny_job import write_tiny_job
from tests.source_tree import CHECKOUT

pytestmark = pytest.mark.compat

# These need an extra, or run the command line on import.
EXCLUDED_MODULES = {"stillroom.__main__", "stillroom.deployment", "stillroom.cluster.gcp_provider"}


def test_environment_has_oldest_versions_and_no_stillroom_install():
    assert sys.version_info[:2] == (3, 12)
    assert metadata.version("torch").startswith("2.11.") and metadata.version("transformers").startswith("5.17.")
    assert not list(metadata.distributions(name="stillroom"))


def test_every_module_imports():
    names = {module.name for module in pkgutil.walk_packages(stillroom.__path__, "stillroom.")} - EXCLUDED_MODULES
    assert "stillroom.distill.losses" in names
    for name in [*sorted(names), "benchmarks.gpu", "benchmarks.trainer_peer"]:
        importlib.import_module(name)


def test_gpu_tests_are_collected():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", "tests/gpu"]
    subprocess.run(command, cwd=CHECKOUT, check=True)


def test_every_stage_runs(tmp_path, monkeypatch):
    write_tiny_job(tmp_path)
    rows = [
        f"{path.read_text()[:40]} {index % 2},label{index % 2}" for index, path in enumerate(tmp_path.glob("text/*"))
    ]
    (tmp_path / "labelled.csv").write_text("\n".join(["text,label", *rows]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=":")
    overrides = [
        "model={architecture: modernbert, layers: 2, hidden: 64}",
        "task={kind: classify, train: labelled.csv, steps: 3}",
        "distill={student: {layers: 1, hidden: 64}, steps: 3}",
        "export={precision: fp32}",
        "compute.zero=2",
        "wandb.mode=disabled",
    ]
    assert {"teacher", "student", "exported"} <= stillroom.run("recipe.yaml", overrides).report["models"].keys()
