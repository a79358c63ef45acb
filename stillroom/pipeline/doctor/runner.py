"""The driver's side of `stillroom doctor`: starts the workers, runs each check and collects the results."""

import logging
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing
from dataclasses import replace
from typing import Literal

import ray

from stillroom.common.errors import RunError, UserError
from stillroom.common.logs import create_console, log_to_console
from stillroom.common.storage import StoragePath
from stillroom.pipeline.doctor.checks import COMPUTE_CHECKS, NETWORK_REMEDY, STORAGE_CHECK, WorkerCheck
from stillroom.pipeline.doctor.environment import check_environment
from stillroom.pipeline.doctor.network import build_nccl_log_variables
from stillroom.pipeline.doctor.results import CheckResult, DoctorReport, Status, format_results
from stillroom.pipeline.doctor.storage import create_probe_directory
from stillroom.pipeline.runtime import redirect_output_to_log, stop_on_signal
from stillroom.training.failures import WorkersLostError, describe_error
from stillroom.training.ray_session import connect_to_ray
from stillroom.training.resource_allocator import ResourceAllocator
from stillroom.training.settings import ComputeSettings
from stillroom.training.supervisor import find_root_cause
from stillroom.training.worker_group import WorkerGroup
from stillroom.training.worker_group_manager import WorkerGroupManager

logger = logging.getLogger(__name__)

CHECK_TIMEOUT_SECONDS = 300
POLL_INTERVAL_SECONDS = 0.1
SLOW_GPU_RATIO = 0.7
"""A GPU is reported if its throughput is below this fraction of the fastest GPU of the same model."""
SLOW_GPU_REMEDY = "Look for other processes and for throttling with `nvidia-smi -q`, or replace the node."
WORKERS_REMEDY = "Fix any failure under `environment`, and check `ray status` for other jobs and for failed launches."

type Device = Literal["auto", "cpu", "cuda"]


def run_doctor(
    output: str | None = None,
    worker_count: int | None = None,
    device: Device = "auto",
    checks: Sequence[WorkerCheck] = COMPUTE_CHECKS,
) -> DoctorReport:
    """Check the cluster that this process belongs to, or else this machine, and print each result as it arrives.

    Args:
        output: The location of a run's output, to check from every worker. Default: each node's cache directory.
        worker_count: The number of workers. Default: all GPUs, or else one CPU worker per node and at least two.
        device: The workers' device, as in a recipe's `compute` section.
        checks: The checks that follow those of the environment and the storage.
    """
    output_directory = StoragePath.parse(output) if output else None
    log_directory = StoragePath(tempfile.mkdtemp(prefix="stillroom-doctor-"))
    report = DoctorReport()
    with log_to_console(create_console(sys.stdout)):
        with redirect_output_to_log(log_directory) as log_path, connect_to_ray() as is_cluster, stop_on_signal(None):
            compute = _choose_compute(worker_count, device, is_cluster)
            with closing(WorkerGroupManager(compute, is_cluster, build_nccl_log_variables())) as group_manager:
                for results in _run_checks(group_manager, output_directory, checks):
                    report.results += results
                    logger.info(format_results(results))
        if report.passed:
            log_directory.delete()
        else:
            logger.info(f"The workers' log is {log_path}.")
    return report


def _choose_compute(worker_count: int | None, device: Device, is_cluster: bool) -> ComputeSettings:
    compute = ComputeSettings(workers=worker_count, device=device, stall_seconds=CHECK_TIMEOUT_SECONDS)
    if worker_count or ResourceAllocator(compute, is_cluster).use_gpu:
        return compute
    node_count = sum(node["Alive"] and node["Resources"].get("CPU", 0) >= 1 for node in ray.nodes())
    return compute.model_copy(update={"workers": (1, max(2, node_count))})


def _run_checks(
    group_manager: WorkerGroupManager, output_directory: StoragePath | None, checks: Sequence[WorkerCheck]
) -> Iterator[list[CheckResult]]:
    """Yield the results of each check. Workers that a check has broken are replaced for the next one."""
    workers_result = _start_workers(group_manager)  # first, because an autoscaler may add nodes
    yield check_environment()
    yield [workers_result]
    if workers_result.status == Status.FAIL:
        summary = "the workers did not start"
        yield [CheckResult(check=check.name, status=Status.SKIP, summary=summary) for check in (STORAGE_CHECK, *checks)]
        return
    yield _check_storage(group_manager, output_directory)
    for check in checks:
        results = run_check(group_manager, check)
        if check.name == "throughput":
            flag_slow_gpus(results)
        yield results


def _start_workers(group_manager: WorkerGroupManager) -> CheckResult:
    try:
        group = _get_group(group_manager)
        group.submit_job(lambda _: True)
        _collect_results(group, [])
    except (UserError, RunError) as error:
        return CheckResult(check="workers", status=Status.FAIL, summary=str(error), remedy=WORKERS_REMEDY)
    except Exception as error:
        remedy = f"{WORKERS_REMEDY} {NETWORK_REMEDY}"
        return CheckResult(check="workers", status=Status.FAIL, summary=describe_error(error), remedy=remedy)
    hostnames = {rank: heartbeat.hostname for rank, heartbeat in sorted(group.heartbeats.items())}
    device_name = "GPU" if group.allocation.use_gpu else "CPU"
    summary = f"{device_name} workers: {len(hostnames)}; nodes with a worker: {len(set(hostnames.values()))}"
    return CheckResult(check="workers", status=Status.PASS, summary=summary, details={"hostnames": hostnames})


def _check_storage(group_manager: WorkerGroupManager, output_directory: StoragePath | None) -> list[CheckResult]:
    if output_directory is None:
        return run_check(group_manager, replace(STORAGE_CHECK, arguments={"probe_directory": None}))
    results = []
    try:
        with create_probe_directory(output_directory) as probe_directory:
            results += run_check(group_manager, replace(STORAGE_CHECK, arguments={"probe_directory": probe_directory}))
    except (OSError, ValueError) as error:  # Arrow raises `ValueError` for an invalid bucket name
        results.append(
            CheckResult(check=STORAGE_CHECK.name, node="driver", **dict(STORAGE_CHECK.describe_failure(error)))
        )
    return results


def run_check(group_manager: WorkerGroupManager, check: WorkerCheck) -> list[CheckResult]:
    """Run `check` on the workers of `group_manager`. An exception, a crash or a timeout becomes a failed result."""
    results: list[CheckResult] = []
    try:
        group = _get_group(group_manager)
        group.submit_job(check)
        _collect_results(group, results)
    except Exception as error:
        results.append(CheckResult(check=check.name, **dict(check.describe_failure(error))))
    return results


def flag_slow_gpus(results: list[CheckResult]) -> None:
    """Turn each of the throughput `results` into a warning if a GPU of the same model was much faster."""
    measured = [result for result in results if result.details.get("gpu")]
    for result in measured:
        peers = [peer for peer in measured if peer.details["gpu"] == result.details["gpu"]]
        ratio = result.details["tokens_per_second"] / max(peer.details["tokens_per_second"] for peer in peers)
        if result.status == Status.PASS and ratio < SLOW_GPU_RATIO:
            result.status, result.remedy = Status.WARN, SLOW_GPU_REMEDY
            result.summary += f", which is {ratio:.0%} of the fastest GPU of this model"


def _get_group(group_manager: WorkerGroupManager) -> WorkerGroup:
    try:
        group = group_manager.get_or_create_group(is_stop_requested=lambda: False)
    finally:
        group_manager.allocator.release_reservations()
    if group is None:
        raise KeyboardInterrupt
    return group


def _collect_results(group: WorkerGroup, results: list[CheckResult]) -> None:
    """Append what `group` reports to `results`, in rank order, until its job ends. Raise the cause if it fails."""
    deadline = time.monotonic() + CHECK_TIMEOUT_SECONDS
    try:
        while True:
            has_exited = bool(wait([group.outcome], POLL_INTERVAL_SECONDS).done)
            results += [CheckResult.model_validate_json(str(event)) for event in group.collect_events(False)]
            results.sort(key=lambda result: result.rank or 0)
            if group.is_idle:
                return
            if has_exited:
                raise find_root_cause(group.outcome.exception() or RuntimeError("exited early"), group.heartbeats)
            if time.monotonic() > deadline:
                ranks = sorted(set(range(group.allocation.worker_count)) - group.finished_ranks)
                raise WorkersLostError(f"timed out after {CHECK_TIMEOUT_SECONDS} s waiting for ranks {ranks}")
    except BaseException:
        group.kill_workers()
        raise
