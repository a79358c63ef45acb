import json
import os
import re
import shutil
import time
import zipfile
from pathlib import Path

import pytest
import requests

from stillroom.common.errors import UserError
from stillroom.common.storage import StoragePath
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.submit import RECIPE_FILE_NAME, submit_recipe, write_input_archive
from stillroom.pretrain.corpus.inputs import check_inputs
from testing.ray_head import AUTH_TOKEN, find_free_port, start_ray_head
from tests.cluster.tiny_job import write_tiny_job
from tests.source_tree import CHECKOUT, copy_source_tree, install_distribution

PRINT_IMPORT_PATHS = (
    "import stillroom.cluster.jobs as a, stillroom.distill.settings as b, stillroom.pretrain.corpus.settings as c; "
    "print(*(f'imported:{module.__file__}' for module in (a, b, c)))"
)
# After SIGTERM it needs longer than Ray's default of 3 s.
SLOW_EXIT_SCRIPT = """
import pathlib, signal, sys, threading, time
from stillroom.training.ray_session import connect_to_ray
with connect_to_ray():
    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    pathlib.Path(sys.argv[1]).touch()
    stop_requested.wait(120)
    time.sleep(4)
    pathlib.Path(sys.argv[2]).touch()
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    write_tiny_job(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture(scope="module")
def head(s3_server):
    # With no PYTHONPATH, a job can import the checkout's Stillroom only if the upload contains it.
    with start_ray_head("--num-cpus=2", PYTHONPATH="") as head:
        head.environment["PYTHONPATH"] = str(CHECKOUT)
        yield head


def load_tiny_recipe(*overrides):
    return load_recipe("recipe.yaml", ["output=s3://team/run", *overrides])


def write_files(*names):
    for name in names:
        Path(name).expanduser().parent.mkdir(parents=True, exist_ok=True)
        Path(name).expanduser().write_text(f"The text of {name}")


def unpack_as_job(recipe, job_directory):
    """Archive `recipe`, extract it into `job_directory`, change to that directory and load the recipe there."""
    write_input_archive(recipe, job_directory.with_suffix(".zip"))
    with zipfile.ZipFile(job_directory.with_suffix(".zip")) as archive:
        archive.extractall(job_directory)
    os.chdir(job_directory)
    return load_recipe(RECIPE_FILE_NAME)


def call_jobs_api(head, path, **body):
    headers = {"Authorization": f"Bearer {AUTH_TOKEN}"}
    response = requests.post(f"{head.address}/api/jobs/{path}", json=body, headers=headers, timeout=60)
    response.raise_for_status()
    return response.json()


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def read_steps(output):
    lines = (output / "pretrain/metrics.jsonl").read_bytes().decode().split("\n")[:-1]
    return [row["step"] for row in map(json.loads, lines) if "train/loss" in row]


@pytest.mark.parametrize("files", ["[text]", "[./text/1*.txt, text/1.txt]", "['**/*.txt']", "[venv/a.txt]", "[.]"])
def test_archive_gives_job_same_inputs_as_local_run(tmp_path, files):
    write_files("venv/a.txt")  # Ray's upload would skip this directory, and apply the .gitignore
    Path(".gitignore").write_text("*.txt\n")
    recipe = load_tiny_recipe(f"corpus.files={files}")
    inputs = check_inputs(recipe.corpus)
    assert unpack_as_job(recipe, tmp_path / "job") == recipe
    assert check_inputs(recipe.corpus) == inputs


def test_archive_contains_inputs_outside_working_directory_and_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_files("../a.txt", "~/b/b.txt", ".env")
    write_files("../base/config.json", "../base/model.safetensors", "../base/optimizer.pt")
    recipe = load_tiny_recipe("corpus.files=[../a.txt, ~/b/*.txt]", "model=../base")
    identities = sorted(check_inputs(recipe.corpus).values())
    uploaded = unpack_as_job(recipe, tmp_path / "job")
    assert sorted(check_inputs(uploaded.corpus).values()) == identities
    assert sorted(path.name for path in Path(uploaded.model).iterdir()) == ["config.json", "model.safetensors"]
    assert sum(path.is_file() for path in Path().rglob("*")) == 5


def test_archive_omits_buckets_hub_names_and_absolute_paths(tmp_path, caplog):
    recipe = load_tiny_recipe("corpus.files=[s3://team/text, hf://datasets/a/b, /shared/text]", "model=org/name")
    assert unpack_as_job(recipe, tmp_path / "job") == recipe
    assert [path.name for path in Path().iterdir()] == [RECIPE_FILE_NAME]
    assert "/shared/text is an absolute path, so it is not uploaded" in caplog.text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output=runs/tiny", "deleted with it. Add output=s3://"),
        ("corpus.files=[text, large.txt]", r"5,000 MB \(the largest is large.txt\).*Copy them to s3://"),
        ("corpus.files=[missing/*.txt]", "No file matches"),
        ("corpus.files=[json.py]", "would import json.py"),
        ("model=text", "contains no model"),
    ],
)
def test_submit_rejects_invalid_recipe_before_connecting(override, message):
    write_files("json.py")
    with Path("large.txt").open("wb") as file:
        file.truncate(5_000_000_000)
    with pytest.raises(UserError, match=message):
        submit_recipe(load_tiny_recipe(override), cluster_file=Path("never-read.yaml"))


def test_submit_reports_invalid_destination():
    for destination, message in [
        ({}, "one of --address"),
        ({"address": "127.0.0.1:6379"}, "not the address of a Jobs API"),
        ({"address": f"http://127.0.0.1:{find_free_port()}"}, "No Jobs API responds"),
        ({"cluster_file": Path("missing.yaml")}, "missing.yaml does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            submit_recipe(load_tiny_recipe(), **destination)


def test_submit_exits_with_2_for_user_error_on_cluster(head, bucket):
    command = f"stillroom submit recipe.yaml output={bucket}/run corpus.files=/no/such.txt --address $JOBS"
    other_cluster = f"http://127.0.0.1:{find_free_port()}"
    log = head.run_command(command, expected_status=2, RAY_ADDRESS=other_cluster, HF_TOKEN="hf_very_secret")
    assert "Submitted job" in log and "/no/such.txt does not exist" in log and "Traceback" not in log
    job_list = head.run_command("ray job list --address $JOBS")
    assert "FAILED" in job_list and not re.search(f"very_secret|secret-for-testing|{AUTH_TOKEN}", job_list + log)


@pytest.mark.parametrize("token", ["", "wrong"])
def test_submit_names_token_command_when_token_is_rejected(head, token):
    command = "stillroom submit recipe.yaml output=s3://a/b --address $JOBS"
    log = head.run_command(command, expected_status=2, RAY_AUTH_TOKEN=token)
    assert "ray get-auth-token" in log and "Traceback" not in log


@pytest.mark.slow
def test_both_uploads_contain_symlinked_packages(head, tmp_path):
    copy_source_tree(Path.cwd())
    Path("print_paths.py").write_text(PRINT_IMPORT_PATHS)
    log = head.run_command("ray job submit --address $JOBS --working-dir . -- python print_paths.py")
    with zipfile.ZipFile("inputs.zip", "w") as archive:
        archive.write("print_paths.py")
    submit = (
        "import os; from stillroom.cluster import jobs; client = jobs.create_job_client(os.environ['JOBS']); "
        "jobs.follow_job(client, jobs.submit_job(client, 'python print_paths.py', 'inputs.zip'))"
    )
    log += " " + head.run_command(f'python -c "{submit}"')
    uploads = re.findall(r"imported:\S+/runtime_resources/(\w+)_files/", log)
    assert uploads == ["working_dir"] * 3 + ["py_modules"] * 3, log


def test_stopped_job_has_time_to_save_without_stop_timeout_variable(head):
    Path("slow_exit.py").write_text(SLOW_EXIT_SCRIPT)
    ready_path, saved_path = Path.cwd() / "ready", Path.cwd() / "saved"
    entrypoint = f"PYTHONPATH={CHECKOUT} python {Path.cwd()}/slow_exit.py {ready_path} {saved_path}"
    job_id = call_jobs_api(head, "", entrypoint=entrypoint)["submission_id"]
    wait_until(ready_path.exists)
    call_jobs_api(head, f"{job_id}/stop")
    wait_until(saved_path.exists, timeout_seconds=30)


@pytest.mark.slow
def test_installed_wheel_writes_cluster_files_and_uploads_its_code(head, bucket, tmp_path):
    site_packages = install_distribution(copy_source_tree(tmp_path / "checkout"), tmp_path / "site-packages")
    with (site_packages / "stillroom/__init__.py").open("a") as file:
        file.write("\nimport sys\nif 'runtime_resources' in __file__: print('from the wheel', file=sys.__stderr__)\n")
    head.run_command("python -m stillroom cluster docker", PYTHONPATH=str(site_packages))
    assert "from the wheel" in Path("stillroom-docker/code/stillroom/__init__.py").read_text()
    command = f"python -m stillroom submit recipe.yaml output={bucket}/run --address $JOBS"
    assert "from the wheel" in head.run_command(command, PYTHONPATH=str(site_packages))
    assert read_steps(bucket / "run") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_stopped_plain_ray_job_saves_checkpoint_and_submit_resumes_it(head, tmp_path):
    copy_source_tree(Path.cwd())
    output = StoragePath.parse(tmp_path / "shared")
    arguments = f"recipe.yaml output={output} pretrain.steps=600 pretrain.checkpoint_every=5000"
    head.run_command(
        "ray job submit --address $JOBS --submission-id plain --no-wait --working-dir . "
        f"-- python -m stillroom run {arguments}"
    )
    wait_until(lambda: (output / "pretrain/metrics.jsonl").exists() and read_steps(output))
    first_job_metrics = (output / "pretrain/metrics.jsonl").read_bytes().rpartition(b"\n")[0]
    head.run_command("ray job stop plain --address $JOBS")
    assert "was stopped" in head.run_command("ray job status plain --address $JOBS")
    assert "Saving a checkpoint" in head.run_command("ray job logs plain --address $JOBS")
    assert len(read_steps(output)) < 600

    shutil.rmtree("stillroom")
    job_id = re.search(
        r"Submitted job (\w+)", head.run_command(f"stillroom submit {arguments} --address $JOBS --detach")
    )[1]
    head.run_command(f"ray job logs -f {job_id} --address $JOBS")
    assert read_steps(output) == list(range(1, 601))
    assert (output / "pretrain/metrics.jsonl").read_bytes().startswith(first_job_metrics), "the run restarted"
