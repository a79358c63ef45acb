import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pyarrow as pa
import pytest
from pydantic import ValidationError

from stillroom.common.errors import UserError
from stillroom.common.run_layout import OUTPUT_MARKER
from stillroom.data.readers.discovery import find_files
from stillroom.pretrain.corpus.inputs import check_inputs
from stillroom.pretrain.corpus.settings import CorpusSettings

NAMES = ["a.txt", "b[1].txt", "README.md", "logo.png", ".hidden.txt", "sub/c.txt", "sub/deep/d.txt", ".git/e.txt"]


def find_paths(pattern):
    return [file.location for file in find_files(pattern).files]


@pytest.fixture
def data(tmp_path, monkeypatch):
    for name in NAMES:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(name)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("data", "a.txt b[1].txt c.txt d.txt"),
        ("data/", "a.txt b[1].txt c.txt d.txt"),
        ("data/**", "a.txt b[1].txt c.txt d.txt"),
        ("data/**/*.txt", "a.txt b[1].txt c.txt d.txt"),
        ("data/*.txt", "a.txt b[1].txt"),
        ("d*/*/*.txt", "c.txt"),
        ("data/s*", "c.txt d.txt"),
        ("data/b[1].txt", "b[1].txt"),
        ("data/*.md", "README.md"),
    ],
)
def test_pattern_matches_expected_files(data, pattern, names):
    for spelling in (pattern, f"{data.parent}/{pattern}"):
        assert [file.name for file in find_paths(spelling)] == names.split()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("none.csv", "does not exist"),
        ("data/*.csv", "No file matches"),
        ("none/*.csv", "No file"),
        ("ftp://a", "s3://"),
    ],
)
def test_pattern_without_files_is_rejected(data, pattern, message):
    with pytest.raises(UserError, match=message):
        find_paths(pattern)


def test_missing_column_is_reported_for_any_source(data):
    (data / "t.csv").write_text("id,Description\n1,a\n")
    with pytest.raises(UserError, match="Did you mean 'Description'"):
        check_inputs(CorpusSettings(files="data/a.txt", replay={"files": "data/t.csv", "text": "descripton"}))


def test_identity_depends_on_content_not_path_or_mtime(data, tmp_path, monkeypatch):
    settings = CorpusSettings(files=["data/*.txt", "data/a.txt"])
    before = check_inputs(settings)
    assert list(before) == ["a.txt", "b[1].txt"]
    assert check_inputs(CorpusSettings(files=f"{data}/*.txt")) == before
    assert check_inputs(CorpusSettings(files="data/a.txt", replay="data/b*.txt")) != before
    shutil.copytree(data, tmp_path / "elsewhere/data", copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert check_inputs(settings) == before
    Path("data/a.txt").write_text("A.txt")
    assert [name for name, identity in check_inputs(settings).items() if identity != before[name]] == ["a.txt"]


@pytest.mark.parametrize("pattern", [".", "**/*.txt", "*"])
def test_run_output_is_not_matched_as_input(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "runs/one/logs/b.txt", f"runs/one/{OUTPUT_MARKER}"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("text")
    assert [file.name for file in find_paths(pattern)] == ["a.txt"]
    assert [file.name for file in find_paths("runs/one/logs")] == ["b.txt"]


def test_saved_dataset_yields_training_split(tmp_path):
    table = pa.table({"text": ["a"]})
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        for name in ("state.json", "dataset_info.json", "cache-1.arrow", "../dataset_dict.json"):
            (tmp_path / split / name).write_text("{}")
        with pa.ipc.new_stream(str(tmp_path / split / "data-00000-of-00001.arrow"), table.schema) as writer:
            writer.write(table)
    assert list(check_inputs(CorpusSettings(files=str(tmp_path)))) == ["data-00000-of-00001.arrow"]
    assert [file.parent.name for file in find_paths(str(tmp_path))] == ["train"]


class MockHubHandler(BaseHTTPRequestHandler):
    """Implements the two Hub API endpoints that reading a dataset uses."""

    commit = "c" * 40
    content = b"text,label\nfrom the hub,1\n"

    def do_GET(self):
        body, status = self.content, 200
        if self.path.startswith("/api/datasets/acme/tickets"):
            files = [{"rfilename": name, "size": len(body)} for name in ("README.md", "d/train.csv", "d/test.csv")]
            body = json.dumps({"id": "acme/tickets", "sha": self.commit, "siblings": files}).encode()
        elif not self.path.startswith(f"/datasets/acme/tickets/resolve/{self.commit}/d/"):
            status = 404
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": '"e1"', "X-Repo-Commit": self.commit}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_hub_dataset_is_pinned_to_commit_and_checked_without_ray_or_torch(tmp_path):
    script = """
import json, sys
from stillroom.pretrain.corpus.inputs import check_inputs
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.common.errors import UserError
for name, text in [("tickets", None), ("tickets/d/te*", None), ("tickets", "body"), ("none", None)]:
    try:
        print(json.dumps(check_inputs(CorpusSettings(files=f"hf://datasets/acme/{name}", text=text))))
    except UserError as error:
        print(error)
assert not {"ray", "torch", "transformers"} & set(sys.modules)
"""
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "*"}
        run = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
        server.shutdown()
    assert run.returncode == 0, run.stderr
    dataset_line, glob, column, missing = run.stdout.splitlines()
    name = "hf://datasets/acme/tickets"
    assert json.loads(dataset_line) == {"train.csv": f"{name}@{MockHubHandler.commit}/d/train.csv"}
    assert list(json.loads(glob)) == ["test.csv"]
    assert "Its columns: 'text', 'label'" in column
    assert "acme/none on the Hub (HTTP 404)" in missing


def test_weights_sum_to_one_and_map_files_covers_all_sources():
    settings = CorpusSettings(files="a", replay="b", sources={"docs": {"files": ["c", "d"], "weight": 0.5}})
    assert list(settings.get_source_weights()) == ["domain", "docs", "replay"]
    assert sum(settings.get_source_weights().values()) == pytest.approx(1)
    mapped = settings.map_files(str.upper)
    assert [source.files for source in mapped.get_sources().values()] == [["A"], ["C", "D"], ["B"]]
    assert mapped.map_files(str.lower) == settings


@pytest.mark.parametrize(
    "keys",
    [
        {"sources": {"domain": "b"}},
        {"sources": {"../b": "b"}},
        {"sources": {"replay": "b"}, "replay": "c"},
        {"sources": {"b": {"files": "b", "weight": 0.9}}, "replay": {"files": "c", "weight": 0.1}},
        {"encoding": "nonsense"},
    ],
)
def test_invalid_source_settings_are_rejected(keys):
    with pytest.raises(ValidationError):
        CorpusSettings(files="a", **keys)
