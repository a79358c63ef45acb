"""Connects to a Ray cluster, or runs a private Ray instance for the duration of a command."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stillroom.common.errors import UserError
from stillroom.common.process_reaper import kill_on_parent_death

logger = logging.getLogger(__name__)

PROBE_TIMEOUT_SECONDS = 5
JOB_STOP_TIMEOUT_SECONDS = 300
"""How long `ray job stop` waits for a run to save its checkpoint. Ray's default is 3."""

# Ray's processes wake many times a second to report to a dashboard or an autoscaler, which a private instance does not
# have. Each wake-up preempts one thread of a CPU worker, and its other threads then wait for that one.
PRIVATE_RAY_ENVIRONMENT = {
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other busy process starves training
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_get_check_signal_interval_milliseconds": "1000",
    "RAY_idle_worker_killing_time_threshold_ms": "10000",  # Ray Train's controller starts in a prestarted process
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
}
PRIVATE_TRAIN_ENVIRONMENT = {"RAY_TRAIN_METRICS_ENABLED": "0", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}


@contextmanager
def connect_to_ray() -> Iterator[bool]:
    """Join the cluster that this process belongs to, or else start a private instance. Yield whether it is a cluster.

    Raises:
        UserError: `RAY_ADDRESS` names a cluster that does not respond.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    from stillroom.common.ray_internals import extend_job_stop_timeout

    if ray.is_initialized():
        extend_job_stop_timeout(JOB_STOP_TIMEOUT_SECONDS)
        yield True
    elif address := _find_live_cluster():
        ray.init(address, logging_level=logging.WARNING)
        try:
            extend_job_stop_timeout(JOB_STOP_TIMEOUT_SECONDS)
            yield True
        finally:
            ray.shutdown()
    else:
        with start_private_ray(logging_level=logging.WARNING):
            yield False


@contextmanager
def start_private_ray(**init_options: Any) -> Iterator[None]:
    """Run a single-node Ray instance with `init_options` for `ray.init`. None of its processes outlives the block."""
    import ray

    from stillroom.common import ray_internals

    with ray_internals.disable_head_services(), set_environment_defaults(PRIVATE_RAY_ENVIRONMENT):
        ray.init("local", include_dashboard=False, **init_options)
    try:
        with (
            # If the driver is killed, Ray's agents would spend a minute reporting that to the dead GCS.
            kill_on_parent_death(ray_internals.list_raylet_child_pids()),
            set_environment_defaults(PRIVATE_TRAIN_ENVIRONMENT),
        ):
            yield
    finally:
        ray_internals.shutdown_private_instance()


def _find_live_cluster() -> str | None:
    """Return the address of a cluster that responds. Ray itself would retry a dead one for minutes."""
    from stillroom.common import ray_internals

    configured_address = os.environ.get("RAY_ADDRESS")
    if configured_address and "://" in configured_address:
        return configured_address  # Ray Client has its own protocol and timeout
    try:
        address = ray_internals.find_cluster_address()
        if address is None or ray_internals.is_gcs_reachable(address, PROBE_TIMEOUT_SECONDS):
            return address
        problem = f"no Ray head responds at {address}"
    except (ValueError, ConnectionError) as error:
        problem = str(error).rstrip(".")
    if configured_address:
        raise UserError(
            f"RAY_ADDRESS is {configured_address}, but {problem}. Start the cluster, or unset it to run locally."
        )
    logger.warning(f"Ignoring the address file of an earlier `ray start`: {problem}. Running on this machine.")
    return None


@contextmanager
def set_environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    """Set the variables in `defaults` that are unset, for the duration of the block."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
