"""Contract tests: each private Ray API still behaves as `ray_internals.py` assumes.

`shutdown_private_instance` is tested in tests/training/test_ray_session.py, and the autoscaler and job functions in
tests/cluster/.
"""

import logging

import psutil
import pytest
import ray
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError, WorkerHealthCheckTimeoutError
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from stillroom.common import ray_internals
from stillroom.training.ray_session import _find_live_cluster

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_private_instance_has_no_api_server_autoscaler_or_dashboard_agent():
    command_lines = [" ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)]
    assert any("gcs_server" in command_line for command_line in command_lines)
    scripts = {argument for line in command_lines if "raylet/raylet" not in line for argument in line.split()[1:3]}
    assert ray_internals.__file__ in scripts
    assert not [script for script in scripts if script.endswith(("/dashboard.py", "/agent.py", "/monitor.py"))]


def test_address_file_of_live_head_is_found(tmp_path, monkeypatch):
    address = ray.get_runtime_context().gcs_address
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert ray_internals.find_cluster_address() is None
    (tmp_path / "ray").mkdir(exist_ok=True)
    ray._private.utils.write_ray_address(address)  # as `ray start` does
    assert _find_live_cluster() == address


def test_available_resources_are_reported_by_node_id():
    resources = ray_internals.get_available_resources_by_node()
    assert resources[ray.get_runtime_context().get_node_id()]["CPU"] == 4


def test_trainer_omits_only_the_unneeded_callbacks():
    def list_callback_names(trainer):
        return {type(callback).__name__ for callback in trainer._create_default_callbacks()}

    default_names = list_callback_names(DataParallelTrainer(lambda: None))
    remaining_names = list_callback_names(ray_internals.create_trainer(lambda: None, print))
    assert default_names - remaining_names == {"DatasetsCallback", "PlacementGroupCleanerCallback"}


def test_worker_death_is_distinguished_from_exception_in_worker():
    death, timeout = ray.exceptions.ActorDiedError(), WorkerHealthCheckTimeoutError("no reply")
    assert ray_internals.get_worker_death_cause(WorkerHealthCheckFailedError("failed", death)) is death
    assert ray_internals.get_worker_death_cause(timeout) is timeout
    assert ray_internals.get_worker_death_cause(RuntimeError()) is None


def test_upload_loggers_are_silenced():
    from ray._private.runtime_env import packaging
    from ray.dashboard.modules import dashboard_sdk

    ray_internals.disable_upload_logging()
    assert not packaging.default_logger.isEnabledFor(logging.INFO)
    assert not dashboard_sdk.logger.isEnabledFor(logging.INFO)


def test_actor_can_schedule_outside_its_capturing_placement_group():
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    class Parent:
        def get_placement_group_of_child(self):
            ray_internals.disable_placement_group_capture()
            return ray.get(ray.remote(num_cpus=0)(lambda: ray.util.get_current_placement_group()).remote())

    group = ray.util.placement_group([{"CPU": 1}])
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    parent = ray.remote(Parent).options(scheduling_strategy=strategy).remote()
    assert ray.get(parent.get_placement_group_of_child.remote(), timeout=60) is None
    ray.util.remove_placement_group(group)
