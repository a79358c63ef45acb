"""The GCP files, run by Ray's launcher against a fake Compute Engine. No test contacts Google."""

import re
import subprocess

import google.auth
import httplib2
import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key
from google.auth.credentials import AnonymousCredentials
from ray.autoscaler import sdk

from tests.cluster.cluster_files import assert_valid_and_strict, load_yaml
from tests.cluster.fake_gcp import FakeComputeEngine, build_instance_validator, get_grants, run_account_script
from tests.cluster.launcher import ClusterLauncher

HEAD_ACCOUNT, WORKER_ACCOUNT = (f"nlp-{role}@team.iam.gserviceaccount.com" for role in ("head", "worker"))
ZONE = "projects/team/zones/us-central1-a"


def is_granted(grants, permission, resource):
    return any(permission == granted and re.fullmatch(pattern, resource) for granted, pattern in grants)


def get_metadata(instance):
    return {item["key"]: item["value"] for item in instance["metadata"]["items"]}


def test_launcher_creates_and_deletes_nodes_with_granted_permissions(render_cluster, tmp_path, monkeypatch):
    directory = render_cluster("gcp name=nlp spot=true")
    cluster_file = directory / "cluster.yaml"
    head_grants = get_grants(run_account_script(directory / "account.sh"), HEAD_ACCOUNT)
    compute = FakeComputeEngine()  # it rejects every IAM request, and every change to the project's metadata
    monkeypatch.setattr(google.auth, "default", lambda **_: (AnonymousCredentials(), "team"))
    monkeypatch.setattr(httplib2.Http, "request", lambda _, *args, **kwargs: compute.handle_request(*args, **kwargs))
    launcher = ClusterLauncher(tmp_path, monkeypatch)

    ssh_commands = launcher.start_cluster(cluster_file)
    [head] = compute.instances.values()
    assert "ubuntu@192.0.2.2 " in ssh_commands[-1] and "ray start --head" in ssh_commands[-1]
    assert head["serviceAccounts"][0]["email"] == HEAD_ACCOUNT
    assert sdk.get_head_node_ip(str(cluster_file)) == "192.0.2.2"
    assert (launcher.user_home / ".ssh/stillroom-team-nlp").stat().st_mode & 0o077 == 0
    launcher.start_cluster(cluster_file)
    assert list(compute.instances) == [head["name"]], "a second `ray up` replaced the head"

    compute.required_permissions.clear()
    for node_type in ("cpu", "gpu"):
        node_id, ssh_commands = launcher.start_worker(node_type)
        worker = compute.instances[node_id]
        assert "ubuntu@10.42.0." in ssh_commands[-1] and "ray start --address" in ssh_commands[-1]
        assert worker["serviceAccounts"][0]["email"] == WORKER_ACCOUNT
        assert (worker.get("scheduling", {}).get("provisioningModel") == "SPOT") == (node_type == "gpu")
    head_key = load_ssh_private_key((launcher.head_home / "ray_bootstrap_key.pem").read_bytes(), None)
    for instance in compute.instances.values():
        metadata = get_metadata(instance)
        assert load_ssh_public_key(metadata["ssh-keys"].removeprefix("ubuntu:").encode()) == head_key.public_key()
        assert metadata["block-project-ssh-keys"] == "TRUE"
        assert instance["networkInterfaces"][0]["subnetwork"] == "projects/team/regions/us-central1/subnetworks/nlp"
    launcher.head_provider.terminate_nodes([node_id])
    assert node_id not in compute.instances
    assert [need for need in compute.required_permissions if not is_granted(head_grants, *need)] == []

    launcher.stop_cluster(cluster_file)
    assert not compute.instances


def test_account_script_grants_nothing_beyond_bucket_and_cluster(render_cluster):
    calls = run_account_script(render_cluster("gcp name=nlp") / "account.sh")
    head_grants, worker_grants = get_grants(calls, HEAD_ACCOUNT), get_grants(calls, WORKER_ACCOUNT)
    assert is_granted(head_grants, "roles/storage.objectAdmin", "gs://text")
    assert is_granted(worker_grants, "roles/storage.objectAdmin", "gs://text")
    assert all(permission.startswith("roles/storage.") for permission, _ in worker_grants)
    for resource in ("gs://other", HEAD_ACCOUNT, f"{ZONE}/instances/database", f"{ZONE}/instances/ray-nlp-2-worker-a"):
        permissions = {name for name, _ in head_grants + worker_grants if is_granted(head_grants, name, resource)}
        assert all(name.endswith((".get", ".list")) for name in permissions), resource
    source_ranges = [options["source-ranges"] for _, options in calls if "source-ranges" in options]
    assert source_ranges == ["10.42.0.0/16", "203.0.113.7/32"]


def test_account_script_accepts_existing_resources_and_stops_on_other_errors(render_cluster):
    script = render_cluster("gcp") / "account.sh"
    stub = 'case "$*" in *" create "*) echo "ERROR: %s" >&2; exit 1;; esac; echo "$1" >> gcloud.log'
    assert run_account_script(script, stub % "The resource already exists")[-1][0] == "iam"
    with pytest.raises(subprocess.CalledProcessError):
        run_account_script(script, stub % "Permission denied")


def test_node_configs_match_instance_schema(render_cluster):
    validator = build_instance_validator()
    for node_type in load_yaml(render_cluster("gcp spot=true") / "cluster.yaml")["available_node_types"].values():
        assert_valid_and_strict(lambda config: list(validator.iter_errors(config)), node_type["node_config"])
