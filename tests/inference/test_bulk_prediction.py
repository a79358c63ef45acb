"""Buckets, directories of parts, and Ray jobs. Every output is read back with pandas or pyarrow."""

import datetime
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

import stillroom
from stillroom.common.lock import lock_output
from stillroom.common.storage import StoragePath
from stillroom.inference.bulk import job, parts
from stillroom.inference.bulk.executors import write_parts_locally
from stillroom.inference.bulk.part_directory import STATE_DIRECTORY, PartDirectory
from stillroom.training.ray_session import start_private_ray
from testing.ray_head import start_ray_head
from tests.command_helpers import call_main
from tests.source_tree import CHECKOUT
from tests.synthetic_data import write_table

ROW_COUNT = 47


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parts, "MAX_PART_ROWS", 10)
    monkeypatch.setattr("stillroom.common.lock.RENEWAL_INTERVAL_SECONDS", 0.05)


def make_texts(count):
    """The whole second part, and one more row, have no text."""
    texts = [f"w{index % 59} w{index // 59 % 59} " * (1 + index % 3) for index in range(count)]
    return [*texts[:10], *[""] * 11, *texts[21:]]


@pytest.fixture
def expected(bundles):
    """The rows that the single-file command writes for the tables in `data`."""
    Path("data").mkdir()
    rows = list(enumerate(make_texts(ROW_COUNT)))
    write_table(Path("data/a.csv"), ["id", "text"], rows[:35])
    write_table(Path("data/b.csv"), ["id", "text"], rows[35:])
    stillroom.predict(bundles / "classify", "data", "expected.parquet", keep="id")
    return pd.read_parquet("expected.parquet")


def predict_parts(bundles, output="out/", **options):
    return stillroom.predict(bundles / "classify", "data", output, **{"keep": "id"} | options)


def fail_after_parts(monkeypatch, part_count):
    write_part, names = PartDirectory.write_part, []

    def write_or_fail(self, name, rows):
        if len(names) == part_count:
            Path(self.path.uri, ".draft-killed").write_text("half a part")
            raise KeyboardInterrupt
        names.append(name)
        return write_part(self, name, rows)

    monkeypatch.setattr(PartDirectory, "write_part", write_or_fail)


def test_summary_counts_rows_errors_labels_and_scores(bundles, expected):
    assert call_main("predict", bundles / "classify", "data/", "-o", "a.csv", "--json", "summary.json") == 0
    for summary in (json.loads(Path("summary.json").read_text()), predict_parts(bundles)):
        assert (summary["rows"], summary["failed_rows"], summary["errors"]) == (47, 11, {"There is no text": 11})
        assert summary["labels"] == Counter(expected["label"].dropna())
        assert summary["mean_score"] == approx(expected["score"].mean())
        assert sum(summary["score_histogram"].values()) == 36
    for path in ("data/a.csv", "a.csv"):
        assert call_main("predict", bundles / "classify", "data/", "-o", "a.csv", "--json", path) == 2


@pytest.mark.parametrize("finished_count", [0, 2, 5])
def test_interrupted_directory_resumes_with_each_row_once(bundles, expected, monkeypatch, finished_count):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_after_parts(patch, finished_count)
        predict_parts(bundles)
    assert not Path("out/_SUCCESS").exists()
    inodes = {path: path.stat().st_ino for path in Path("out").glob("part-*")}
    summary = predict_parts(bundles)
    pd.testing.assert_frame_equal(pd.read_parquet("out"), expected, atol=1e-6)
    assert (summary["rows"], summary["resumed_rows"]) == (ROW_COUNT, {0: 0, 2: 20, 5: 45}[finished_count])
    assert len(inodes) == finished_count and Path("out/_SUCCESS").exists() and not list(Path("out").glob(".draft*"))
    # The second part has only errors, and is rewritten once to give its columns the types of the other parts.
    assert all(path.stat().st_ino == inode for path, inode in inodes.items() if "000000-000001" not in path.name)
    assert len({pq.read_schema(path) for path in Path("out").glob("part-*")}) == 1


def test_deleted_part_is_predicted_again(bundles, expected):
    predict_parts(bundles)
    Path("out/part-000000-000002.parquet").unlink()
    assert predict_parts(bundles)["resumed_rows"] == ROW_COUNT - 10
    pd.testing.assert_frame_equal(pd.read_parquet("out"), expected, atol=1e-6)


def test_parts_of_other_inputs_or_options_are_replaced_only_with_overwrite(bundles, expected):
    predict_parts(bundles)
    with pytest.raises(stillroom.UserError, match=r"differ in --top\. Add --overwrite"):
        predict_parts(bundles, top=2)
    with pytest.raises(stillroom.UserError, match="differ in the model"):
        stillroom.predict(bundles / "tag", "data", "out/", keep="id")
    Path("data/b.csv").unlink()
    with pytest.raises(stillroom.UserError, match="differ in the input files"):
        predict_parts(bundles)
    assert len(pd.read_parquet("out")) == ROW_COUNT
    Path("out/notes.txt").write_text("kept")
    assert predict_parts(bundles, overwrite=True, output_format="jsonl")["rows"] == 35
    assert Counter(path.suffix for path in Path("out").glob("[pn]*")) == {".jsonl": 4, ".txt": 1}


def test_model_with_other_module_settings_does_not_resume_parts(bundles, expected):
    model = shutil.copytree(bundles / "embed-model", Path("model"))
    stillroom.predict(model, "data", "out/")
    (model / "config_sentence_transformers.json").write_text('{"prompts": {"q": "w1 "}, "default_prompt_name": "q"}')
    with pytest.raises(stillroom.UserError, match="differ in the model"):
        stillroom.predict(model, "data", "out/")


def test_input_that_changes_during_job_is_reported(bundles, expected, monkeypatch):
    def write_then_append(*arguments):
        yield from write_parts_locally(*arguments)
        Path("data/a.csv").write_text("id,text\n1,w1\n")

    monkeypatch.setattr(job, "write_parts_locally", write_then_append)
    with pytest.raises(stillroom.UserError, match="changed during the job"):
        predict_parts(bundles)
    assert not Path("out/_SUCCESS").exists()


def test_output_directory_inside_input_directory_is_not_read(bundles, expected):
    assert [predict_parts(bundles, "data/out/")["resumed_rows"] for _ in range(2)] == [0, ROW_COUNT]


def test_invalid_requests_are_rejected_and_change_nothing(bundles, expected):
    for options, message in [
        ({"output": "data/", "overwrite": True}, "not an empty directory"),
        ({"keep": "missing"}, "no column 'missing'"),
        ({"device": "cuda"}, "needs --address"),
        ({"device": "cuda", "workers": 1}, "A bundle runs on CPUs"),
        ({"cluster": "cluster.yaml"}, "would be inside the job's temporary directory"),
        ({"output_format": "xml"}, "format must be one of"),
    ]:
        with pytest.raises(stillroom.UserError, match=message):
            predict_parts(bundles, **options)
    with lock_output(StoragePath.parse("out") / STATE_DIRECTORY, print), pytest.raises(stillroom.UserError):
        predict_parts(bundles)
    assert call_main("predict", bundles / "classify", "a text", "-o", "out/") == 2
    assert predict_parts(bundles)["rows"] == ROW_COUNT and len(list(Path("data").iterdir())) == 2


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz", "a.jsonl"])
@pytest.mark.parametrize("task_type", ["embed", "tag"])
def test_concatenated_parts_equal_single_file(bundles, expected, monkeypatch, task_type, name):
    monkeypatch.setattr(
        job,
        "write_parts_on_ray",
        lambda request, _, *arguments: write_parts_locally(request.load_model(), request.top, *arguments),
    )
    for directory, workers in (("single", None), ("parts", 1)):
        stillroom.predict(bundles / task_type, "data", f"{directory}/{name}", keep="id", workers=workers)
    read = {"a.parquet": pd.read_parquet, "a.csv.gz": pd.read_csv}.get(name, Path.read_text)
    single, concatenated = (read(Path(directory, name)) for directory in ("single", "parts"))
    assert single == concatenated if isinstance(single, str) else single.to_json() == concatenated.to_json()
    assert list(Path("parts").iterdir()) == [Path("parts", name)]


def test_kept_parquet_columns_keep_their_types(bundles):
    columns = {
        "id": pa.array([0, None, 2**62 + 1]),
        "weight": pa.array([0.1, 0.0, None], pa.float32()),
        "is_open": [True, False, None],
        "day": [datetime.date(2020, 1, 2)] * 3,
        "created": pa.array([1, 10**18 + 1, None], pa.timestamp("ns", "Europe/Paris")),
        "code": ["007", "8", "9"],
    }
    pq.write_table(table := pa.table(columns | {"text": ["w1", "w2", None]}), "a.parquet")
    for output in ("out.parquet", "out/"):
        stillroom.predict(bundles / "classify", "a.parquet", output, keep=list(columns))
        assert pq.read_table(output, columns=list(columns)).equals(table.select(list(columns)))


def test_buckets_are_read_and_written(bundles, expected, bucket):
    StoragePath.parse("data").copy_to(bucket / "data")
    for output in ("data/out.parquet", "data/out.parquet", "parts/"):
        command = [f"{bucket}/data/*.csv" if output == "parts/" else f"{bucket}/data", "-o", f"{bucket}/{output}"]
        assert call_main("predict", bundles / "classify", *command, "--keep", "id") == 0
        table = pq.read_table((bucket / output.rstrip("/")).path, filesystem=bucket.filesystem).to_pandas()
        pd.testing.assert_frame_equal(table.drop(columns="file"), expected.drop(columns="file"), atol=1e-6)
    for output in (f"{bucket}/data/a.csv", f"{bucket}-missing/a.csv", f"{bucket}-missing/parts/", f"{bucket}/data"):
        assert call_main("predict", bundles / "classify", f"{bucket}/data/a.csv", "-o", output) == 2


def wait_for_parts(directory, count, process):
    deadline = time.monotonic() + 240
    while sum(path.name.startswith("part-") for path in (directory / STATE_DIRECTORY).list_children()) < count:
        assert process.poll() is None and time.monotonic() < deadline, process.stdout.read()
        time.sleep(0.1)


def kill_head_processes(head, pattern):
    """Kill the processes of `head`, which have its home directory, whose command line matches `pattern`."""
    killed_count = 0
    for process in psutil.Process().children(recursive=True):
        try:
            is_match = re.search(pattern, " ".join(process.cmdline()))
            if is_match and head.environment["HOME"] in process.cwd():
                process.send_signal(signal.SIGKILL)
                killed_count += 1
        except psutil.Error:
            continue
    assert killed_count, pattern


@pytest.mark.slow
def test_submitted_job_survives_killed_worker_and_resumes_after_killed_driver(bundles, bucket):
    texts = make_texts(60_000)
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), "a.parquet")
    Path("bundle").symlink_to(bundles / "classify")
    output, parts_path = bucket / "out.parquet", bucket / ".out.parquet.parts"
    with start_ray_head("--num-cpus=1 --num-gpus=1", PYTHONPATH="") as head:
        head.environment["PYTHONPATH"] = str(CHECKOUT)
        command = f"{sys.executable} -m stillroom predict bundle a.parquet --keep id -o {output} --json a.json"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*command.split(), "--address", head.address], env=head.environment, **pipes) as process:
            wait_for_parts(parts_path, 1, process)
            kill_head_processes(head, "^ray::.*BlockProcessor")
            wait_for_parts(parts_path, 3, process)
            kill_head_processes(head, "predict --submitted")
            assert "up to 1 CPU workers" in process.stdout.read() and process.wait() == 1
        assert not output.exists()
        assert "Resuming" in head.run_command(f"{command} --address $JOBS")

    summary = json.loads(Path("a.json").read_text())
    assert summary["rows"] == len(texts) > summary["resumed_rows"] >= 3 * 8192 and not parts_path.list_files()
    table = pq.read_table(output.path, filesystem=bucket.filesystem).to_pydict()
    assert table["id"] == list(range(len(texts))) and table["text"] == texts
    expected_scores = [row["score"] for row in stillroom.load(bundles / "classify")(texts[21::997])]
    assert table["score"][21::997] == approx(expected_scores, abs=1e-5)


@pytest.mark.slow
def test_model_directory_runs_on_gpu_workers_and_worker_errors_reach_caller(bundles, expected, caplog):
    """The GPU is only declared, so the worker falls back to its CPU."""
    with start_private_ray(num_cpus=2, num_gpus=1, log_to_driver=False):
        stillroom.predict(bundles / "classify-model", "data", "out/", keep="id", workers=4)
        with pytest.raises(stillroom.UserError, match="no column 'missing'"):
            predict_parts(bundles, "other/", keep="missing", workers=1)
    assert "up to 1 GPU workers" in caplog.text
    pd.testing.assert_frame_equal(pd.read_parquet("out"), expected, atol=1e-5)
