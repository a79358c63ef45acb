"""Against Ray's real autoscaler, whose nodes are local processes that only declare GPUs."""

import json
from pathlib import Path

import pytest
from ray.autoscaler._private.fake_multi_node import node_provider

from stillroom.training.scaling_limits import ScalingLimits
from testing.ray_head import start_ray_head
from tests.cluster.cluster_files import write_stub_programs
from tests.source_tree import CHECKOUT

OBJECT_STORE_BYTES = 200 << 20


def describe_node_type(max_workers, **resources):
    return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": max_workers}


def build_autoscaler_config():
    provider = {
        "type": "external",
        "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
        "gcs_address": "GCS_ADDRESS",
        "head_node_id": node_provider.FAKE_HEAD_NODE_ID,
    }
    command_groups = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    return {f"{name}_commands": [] for name in command_groups} | {
        "cluster_name": "test",
        "provider": provider | dict.fromkeys(["launch_multiple", "use_node_id_as_ip", "disable_node_updaters"], True),
        "max_workers": 3,
        "upscaling_speed": 100,
        "idle_timeout_minutes": 5,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": describe_node_type(0, CPU=2),
            "cpu": describe_node_type(1, CPU=2, object_store_memory=OBJECT_STORE_BYTES),
            "gpu": describe_node_type(2, CPU=6, GPU=2, object_store_memory=OBJECT_STORE_BYTES),
        },
    }


def start_autoscaling_head(options, config):
    return start_ray_head(
        f"--autoscaling-config=ray_bootstrap_config.yaml {options}",
        json.dumps(config),
        RAY_enable_autoscaler_v2="1",
        RAY_FAKE_CLUSTER="1",
        RAY_CLOUD_INSTANCE_ID=node_provider.FAKE_HEAD_NODE_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=node_provider.FAKE_HEAD_NODE_ID,
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_DATA_MIN_GAP_BETWEEN_AUTOSCALING_REQUESTS="1",
        PYTHONPATH=str(CHECKOUT),
    )


@pytest.fixture(scope="module")
def head():
    with start_autoscaling_head("--num-cpus=2 --include-dashboard=false", build_autoscaler_config()) as head:
        yield head


def run_driver(head, function_name):
    head.run_command(f"python -m tests.cluster.autoscaling_driver {function_name} {head.gcs_address}")


def test_default_recipe_selects_gpus_from_autoscaler_node_types(head):
    run_driver(head, "check_gpu_detection")


@pytest.mark.slow
def test_default_recipe_fails_when_autoscaler_config_is_unreadable(head):
    config_path = Path(head.environment["HOME"], "ray_bootstrap_config.yaml")
    moved_path = config_path.rename(config_path.with_suffix(".moved"))
    try:
        run_driver(head, "check_unreadable_config")
    finally:
        moved_path.rename(config_path)


@pytest.mark.slow
def test_corpus_starts_only_cpu_nodes_and_training_starts_requested_gpu_nodes(head):
    run_driver(head, "check_corpus_scaling")
    run_driver(head, "check_training_scaling")


@pytest.mark.slow
def test_doctor_starts_second_node_and_checks_both_through_cluster_file(render_cluster, tmp_path):
    config = build_autoscaler_config()
    config["available_node_types"] = {
        "ray.head.default": describe_node_type(0, CPU=1),
        "cpu": describe_node_type(1, CPU=1, object_store_memory=OBJECT_STORE_BYTES),
    }
    cluster_file = render_cluster("onprem hosts=127.0.0.1") / "cluster.yaml"
    with start_autoscaling_head("--num-cpus=1", config) as head:
        # The state that `ray up` leaves for its `local` provider, and an `ssh` that only forwards the port.
        state = {"state": "running", "tags": {"ray-node-type": "head", "ray-node-status": "up-to-date"}}
        Path(head.environment["RAY_TMPDIR"], "ray/cluster-stillroom.state").write_text(json.dumps({"127.0.0.1": state}))
        stand_in = Path(__file__).with_name("ssh_stand_in.py")
        write_stub_programs(tmp_path / "bin", {"ssh": f'exec python {stand_in} {head.dashboard_port} "$@"'})
        command = (
            f"python -m stillroom doctor --cluster {cluster_file} --workers 2 --output {tmp_path}/run --json out.json"
        )
        head.run_command(command, PATH=f"{tmp_path}/bin:{head.environment['PATH']}")
    results = json.loads(Path("out.json").read_text())["results"]
    assert {result["status"] for result in results if result["check"] != "storage"} == {"pass"}
    assert [result["details"]["resources"]["CPU"] for result in results if result["check"] == "environment"] == [1, 1]
    assert [result["rank"] for result in results if result["check"] == "network"] == [0, 1]


@pytest.mark.parametrize(
    ("gpu_type_changes", "expected"),
    [
        ({}, ScalingLimits(max_gpus=4, default_gpus=2, max_cpus_without_new_gpu_nodes=4)),
        ({"min_workers": 2}, ScalingLimits(max_gpus=4, default_gpus=4, max_cpus_without_new_gpu_nodes=16)),
        ({"max_workers": 0}, ScalingLimits(max_gpus=0, default_gpus=0, max_cpus_without_new_gpu_nodes=4)),
        ({"max_workers": 99}, ScalingLimits(max_gpus=6, default_gpus=2, max_cpus_without_new_gpu_nodes=4)),
    ],
)
def test_scaling_limits_follow_group_bounds(gpu_type_changes, expected):
    config = build_autoscaler_config()
    config["available_node_types"]["gpu"] |= gpu_type_changes
    assert ScalingLimits.from_config(config, {"CPU": 2.0}) == expected
