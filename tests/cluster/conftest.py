from pathlib import Path

import pytest

from stillroom.cluster.render import write_cluster_files
from tests.cluster.cluster_files import REQUIRED_ASSIGNMENTS


@pytest.fixture
def render_cluster(tmp_path, monkeypatch):
    """A function that runs `stillroom cluster ARGUMENTS` with the required keys, and returns the output directory."""
    monkeypatch.chdir(tmp_path)
    Path("private").write_text("HF_TOKEN=hf_very_secret")
    Path("private").chmod(0o600)

    def render_cluster(arguments):
        cluster_type, *assignments = arguments.split()
        write_cluster_files(cluster_type, REQUIRED_ASSIGNMENTS[cluster_type] + assignments)
        return tmp_path / f"stillroom-{cluster_type}"

    return render_cluster
