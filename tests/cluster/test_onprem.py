"""The on-premises file with the real tools: `ray up`, a job on two hosts that share no disk, and `ray down`."""

import json
import re
import shlex
import sys
import time

import pytest

from testing.namespace_hosts import create_host_network, get_skip_reason
from testing.s3_server import serve_s3
from tests.cluster.tiny_job import write_tiny_job

pytestmark = pytest.mark.slow
CLUSTER_FILE = "stillroom-onprem/cluster.yaml"


def run_python(host, code):
    prelude = "from stillroom.common.storage import StoragePath; "
    return host.run_script(f"set -a; . ./secrets.env; python -c {shlex.quote(prelude + code)}")


@pytest.fixture
def hosts(tmp_path):
    if reason := get_skip_reason():
        pytest.skip(reason)
    with create_host_network(tmp_path, host_count=2) as hosts:
        client = hosts[0]
        with serve_s3(tmp_path / "s3.log", client.address, client.network_prefix) as s3:
            # One CPU per host, so that two workers cannot share a host.
            variables = s3.environment | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}', "HF_TOKEN": "hf_very_secret"}
            lines = [f"{name}={shlex.quote(value)}\n" for name, value in variables.items()]
            (client.home / "secrets.env").write_text("".join(lines))
            (client.home / "secrets.env").chmod(0o600)
            run_python(client, "import boto3; boto3.client('s3').create_bucket(Bucket='team')")
            yield hosts


def test_onprem_cluster_trains_on_two_hosts_and_writes_model_to_bucket(hosts):
    client, head, worker = hosts
    write_tiny_job(client.home)
    assignments = f"hosts={head.address},{worker.address} user=root key=key secrets=secrets.env venv={sys.prefix}"
    client.run_script(f"stillroom cluster onprem {assignments}")
    submit_command = f"stillroom submit recipe.yaml output=s3://team/run compute.workers=2 --cluster {CLUSTER_FILE}"
    assert "Has `ray up" in " ".join(client.run_script(submit_command, expected_status=2).split())

    log = client.run_script(f"ray up -y {CLUSTER_FILE}")
    log += client.run_script(submit_command)

    run_python(client, "StoragePath('s3://team/run/pretrain').copy_to(StoragePath.parse('pretrain-output'))")
    rows = map(json.loads, (client.home / "pretrain-output/metrics.jsonl").read_text().splitlines())
    steps = [(row["step"], row["compute/workers"]) for row in rows if "train/loss" in row]
    assert steps == [(step, 2) for step in range(1, 7)]
    run_python(
        client, "import transformers; transformers.AutoModelForMaskedLM.from_pretrained('pretrain-output/model')"
    )
    for host in (head, worker):
        assert any((host.home / ".cache/stillroom").glob("*/*")), "this host read no shard, so it did not train"

    assert re.findall(r"(\S+):8265\s", head.run_script("ss -ltn")) == ["127.0.0.1"]
    request = "import requests; print(requests.get('http://127.0.0.1:8265/api/jobs/'))"
    assert "401" in head.run_script(f"python -c {shlex.quote(request)}")
    log += client.run_script(f"ray exec {CLUSTER_FILE} 'ray job list'")
    assert "SUCCEEDED" in log
    token = (client.home / ".ray/auth_token").read_text().strip()
    for host in (head, worker):
        log += host.run_script("cat /tmp/ray/session_latest/logs/*.{log,out,err} ~/ray_bootstrap_config.yaml || true")
    assert "very_secret" not in log and token not in log

    client.run_script(f"ray down -y {CLUSTER_FILE}")
    deadline = time.monotonic() + 300
    while any("raylet" in host.run_script("cat /proc/[0-9]*/comm || true") for host in (head, worker)):
        assert time.monotonic() < deadline
        time.sleep(2)
