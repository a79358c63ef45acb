import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_notebook_trains_and_serves_student(tmp_path):
    shutil.copy(EXAMPLES_DIRECTORY / "questions.csv", tmp_path)
    notebook = nbformat.read(EXAMPLES_DIRECTORY / "from_csv_to_server.ipynb", 4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    run, scores, inspection, loaded, served = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert "the bundle is in" in str(run)  # Rich sends displays, not a stream
    assert [line.split()[0] for line in scores[-1].text.splitlines()] == ["teacher", "student", "exported"]
    assert inspection[-1].data["text/html"].startswith("<iframe")
    assert all("lost_or_stolen_card" in outputs[-1].data["text/plain"] for outputs in (loaded, served))
