"""The only module that uses private Ray APIs. Each has a contract test, and pyproject.toml bounds Ray's version."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import ray
import yaml
from ray._private import node, ray_constants, services, state, utils, worker

from stillroom.common.lock_holder import get_ray_job_id

PROCESS_EXIT_TIMEOUT_SECONDS = 10
SUPERVISOR_TIMEOUT_SECONDS = 30
AGENT_POLL_SECONDS = 5
HEAD_NODE_RESOURCE = "node:__internal_head__"


class AutoscalerConfigError(Exception):
    """The cluster has an autoscaler whose config cannot be read."""


@contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original_value = getattr(owner, name)  # raises if a Ray release has removed it
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)


def disable_usage_reporter() -> AbstractContextManager[None]:
    """Prevent a Ray head that is started within the block from starting its API server.

    Without a dashboard, that server only reports usage. It queries the cloud metadata endpoints even with reporting
    disabled, and Ray has no setting to prevent that.
    """
    return _replace_attribute(node.Node, "start_api_server", lambda *args, **kwargs: None)


@contextmanager
def disable_head_services() -> Iterator[None]:
    """Make a Ray head that is started within the block omit its API server, autoscaler and dashboard agent.

    The raylet requires an agent process, and waits for it. Ray's agent takes seconds to import every dashboard module,
    so `_run_idle_dashboard_agent` replaces it.
    """
    build_command = services._build_python_executable_command_memory_profileable

    def build_agent_command(component: str, *args: Any, **kwargs: Any) -> list[str]:
        if component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
            return [sys.executable, "-P", __file__]
        return list(build_command(component, *args, **kwargs))

    with (
        disable_usage_reporter(),
        _replace_attribute(node.Node, "start_monitor", lambda _: None),
        _replace_attribute(services, "_build_python_executable_command_memory_profileable", build_agent_command),
        _replace_attribute(utils, "get_dashboard_dependency_error", lambda: None),  # It imports those modules too.
    ):
        yield


def _run_idle_dashboard_agent() -> None:
    """Tell the raylet that the agent serves no port, as Ray's minimal install does, and exit when the raylet has."""
    options, raylet_pid = dict(argument.partition("=")[::2] for argument in sys.argv), os.getppid()
    raylet: Any = ray._raylet
    for name in ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME"):
        raylet.persist_port(options["--session-dir"], options["--node-id"], getattr(raylet, name), -1)
    while os.getppid() == raylet_pid:
        time.sleep(AGENT_POLL_SECONDS)


def disable_placement_group_capture() -> None:
    """Schedule this process's tasks and actors outside its placement group, which Tune makes them inherit."""
    worker.Worker.should_capture_child_tasks_in_placement_group = False  # type: ignore[assignment, method-assign]


def disable_upload_logging() -> None:
    """Stop the Jobs API client from logging each upload."""
    from ray.dashboard.modules import dashboard_sdk
    from ray.dashboard.modules.job import sdk

    for logger_name in (dashboard_sdk.__name__, sdk.__name__, "ray._private.runtime_env"):  # each sets its own level
        logging.getLogger(logger_name).setLevel(logging.WARNING)


def find_cluster_address() -> str | None:
    """Return the GCS address that `ray.init()` would connect to, or `None` if it would start a new instance.

    The address comes from `RAY_ADDRESS`, or else from the file that `ray start` leaves behind.

    Raises:
        ValueError: The address is malformed.
        ConnectionError: `RAY_ADDRESS` is `auto` and no instance was found.
    """
    return services.canonicalize_bootstrap_address(None)  # type: ignore[arg-type]


def is_gcs_reachable(address: str, timeout_seconds: float) -> bool:
    """Return whether a gRPC server at `address` answers within `timeout_seconds`, even if it rejects our token."""
    import grpc
    from ray._private.grpc_utils import init_grpc_channel  # applies Ray's TLS settings

    with init_grpc_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=timeout_seconds)
        except grpc.RpcError as error:
            return error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    return True


def list_raylet_child_pids() -> list[int]:
    """Return the process ids of the agents and workers of the Ray instance that this process started."""
    return [child.pid for child in _get_head_processes()["raylet"].children()]


def shutdown_private_instance() -> None:
    """Shut down the Ray instance that this process started, and return once all of its processes have exited.

    `ray.shutdown` kills the raylet after one second, which orphans any worker process that has not exited by then.
    """
    head_node = worker.global_worker.node
    if head_node is None:
        return
    kill_all_processes = head_node.kill_all_processes
    roots = list(_get_head_processes().values())
    early_descendants = _list_descendants(roots)  # disconnecting ends the actors, which orphans their subprocesses

    def kill_with_descendants(**options: Any) -> None:
        for root in roots:
            with suppress(psutil.NoSuchProcess):
                root.suspend()  # so that it cannot start a process after the listing
        _kill_processes([*early_descendants, *_list_descendants(roots), *roots])
        kill_all_processes(**options)

    with _replace_attribute(head_node, "kill_all_processes", kill_with_descendants):
        ray.shutdown()


def _get_head_processes() -> dict[str, psutil.Process]:
    head_node: Any = worker.global_worker.node
    return {name: psutil.Process(process.pid) for name, process in head_node.live_processes()}


def _list_descendants(roots: list[psutil.Process]) -> list[psutil.Process]:
    descendants = []
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            descendants += root.children(recursive=True)
    return descendants


def _kill_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + PROCESS_EXIT_TIMEOUT_SECONDS
    for process in processes:
        # `psutil.wait_procs` would also wait for zombies, which a container's init process may never reap.
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def get_available_resources_by_node() -> dict[str, dict[str, float]]:
    """Return the unclaimed resources of each live node, by node id. The values can be slightly stale."""
    resources: dict[str, dict[str, float]] = state.available_resources_per_node()
    return resources


def create_trainer(function: Callable[[], None], on_controller_start: Callable[[Any], None], **options: Any) -> Any:
    """Return `DataParallelTrainer(function, **options)` without the actors that only delay its start and shutdown.

    Each of them would import Ray Train in a process of its own. The workers cannot use `ray.train.report` or Ray
    datasets, and only their placement group signals demand to the autoscaler. `fit` passes the handle of the controller
    actor to `on_controller_start`.
    """
    from ray.train.v2._internal.constants import get_env_vars_to_propagate
    from ray.train.v2._internal.execution.controller import TrainController
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    skipped_callbacks = {"DatasetsCallback"}
    if not services.get_webui_url_from_internal_kv():
        skipped_callbacks.add("PlacementGroupCleanerCallback")  # without a dashboard it delays the shutdown by 12 s
    variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"} | get_env_vars_to_propagate()

    class MinimalScalingPolicy(FixedScalingPolicy):  # type: ignore[misc]
        def after_controller_start(self, train_run_context: object) -> None:
            pass

        def _maybe_send_resource_request(self) -> None:
            pass

    class MinimalTrainController(TrainController):  # type: ignore[misc]
        def __init__(self, **arguments: Any) -> None:
            os.environ.update(variables)  # With a runtime environment, this actor could not use a prestarted process.
            _disable_synchronization_actor()
            super().__init__(**arguments)

    class MinimalTrainer(DataParallelTrainer):  # type: ignore[misc]
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if type(callback).__name__ not in skipped_callbacks]

        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            arguments["scaling_policy"] = MinimalScalingPolicy(self.scaling_config)
            controller = start_actor_on_this_node(MinimalTrainController, **arguments)
            on_controller_start(controller)
            ray.get(controller.run.remote())
            return ray.get(controller.get_result.remote())

    return MinimalTrainer(function, **options)


def _disable_synchronization_actor() -> None:
    from ray.train.v2._internal.execution.worker_group import state as group_state
    from ray.train.v2._internal.execution.worker_group import worker_group

    actor_class = SimpleNamespace(remote=lambda **_: "disabled")
    worker_group.SynchronizationActor = SimpleNamespace(options=lambda **_: actor_class)
    group_state._shutdown_sync_actor = lambda _: None


def start_actor_on_this_node(actor_class: type, **arguments: Any) -> Any:
    """Start `actor_class(**arguments)` as an actor that reserves no CPU, on the caller's node. Return its handle."""
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(actor_class).options(num_cpus=0, label_selector=this_node).remote(**arguments)


def is_preemption_pending() -> bool:
    """Return whether Ray Train has told this worker that a node of its group is being drained.

    `ray.train.get_preemption_info` broadcasts the same value through an actor, which is a barrier for all ranks.
    """
    from ray.train.v2._internal.execution.context import get_train_context

    return get_train_context().preemption_context.preemption_info is not None


def find_rendezvous_address() -> tuple[str, int]:
    """Return this node's IP address and a free port on it."""
    from ray.train._internal.utils import get_address_and_port

    address: tuple[str, int] = get_address_and_port()
    return address


def get_worker_death_cause(error: BaseException) -> BaseException | None:
    """Return why a Ray Train worker died or became unreachable, or `None` if `error` was raised by its function."""
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError, WorkerHealthCheckTimeoutError

    if isinstance(error, WorkerHealthCheckFailedError):
        cause: BaseException = error.health_check_failure
        return cause
    return error if isinstance(error, WorkerHealthCheckTimeoutError | ray.exceptions.RayError) else None


def read_autoscaler_config() -> dict[str, Any] | None:
    """Return the config of the cluster's autoscaler, or `None` if it cannot add nodes. Call this on the head node.

    The autoscaler does not publish its node types, so they come from the source that it reads itself.

    Raises:
        AutoscalerConfigError: That source is unknown or unreadable.
    """
    try:
        if monitor := _find_monitor_process():
            options = dict(argument.partition("=")[::2] for argument in monitor.cmdline())
            if not (path := options.get("--autoscaling-config")):
                return None
            config: dict[str, Any] = yaml.safe_load(Path(monitor.cwd(), Path(path).expanduser()).read_text())
            return config
        if "RAY_CLUSTER_NAME" in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
            return read_kuberay_autoscaler_config(os.environ["RAY_CLUSTER_NAME"])
    except (OSError, psutil.Error, yaml.YAMLError) as error:
        raise AutoscalerConfigError(str(error)) from None
    if _has_autoscaler_report():
        raise AutoscalerConfigError("the autoscaler does not run on the head node")
    return None


def read_kuberay_autoscaler_config(cluster_name: str) -> dict[str, Any]:
    """Return the autoscaler config of the RayCluster `cluster_name`, using the head pod's service account."""
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    namespace = Path(node_provider.IN_CLUSTER_TOKEN_PATH).with_name("namespace").read_text().strip()
    config: dict[str, Any] = autoscaling_config.AutoscalingConfigProducer(cluster_name, namespace)()
    return config


def _find_monitor_process() -> psutil.Process | None:
    """Return this cluster's monitor. Under KubeRay's autoscaler it runs in another container, and is not found."""
    logs_suffix = f"{ray.get_runtime_context().get_session_name()}/logs"
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        is_monitor = any(argument.endswith("/monitor.py") for argument in arguments)
        if is_monitor and any(argument.endswith(logs_suffix) for argument in arguments):
            return process
    return None


def _has_autoscaler_report() -> bool:
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    gcs_client = worker.global_worker.gcs_client  # type: ignore[attr-defined]
    has_v2_report = GetClusterStatusReply.FromString(gcs_client.get_cluster_status()).autoscaling_state.ByteSize() > 0
    return bool(has_v2_report or gcs_client.internal_kv_exists(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None))


def extend_job_stop_timeout(seconds: int) -> None:
    """Make `ray job stop` wait `seconds` for this job to exit, unless RAY_JOB_STOP_WAIT_TIME_S is set.

    The job's supervisor actor reads that variable from its environment when the job is stopped.
    """
    job_id = get_ray_job_id()
    if job_id is None or "RAY_JOB_STOP_WAIT_TIME_S" in os.environ:
        return
    with suppress(ValueError):  # the job belongs to another cluster
        supervisor: Any = ray.get_actor(f"_ray_internal_job_actor_{job_id}", namespace="SUPERVISOR_ACTOR_RAY_NAMESPACE")
        reply = supervisor.__ray_call__.remote(
            lambda _: os.environ.setdefault("RAY_JOB_STOP_WAIT_TIME_S", str(seconds))
        )
        ray.get(reply, timeout=SUPERVISOR_TIMEOUT_SECONDS)


def get_gcp_node_provider_class() -> Any:
    """Return Ray's node provider for GCP. Importing it requires the Google API client."""
    from ray.autoscaler._private.gcp.node_provider import GCPNodeProvider

    return GCPNodeProvider


if __name__ == "__main__":
    _run_idle_dashboard_agent()
