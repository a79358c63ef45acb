import json
import os
import socket
from dataclasses import replace

import pytest
import torch.distributed as dist

from stillroom.cluster.remote_command import RESULT_PREFIX, ResultLineFilter
from stillroom.common.storage import StoragePath
from stillroom.models import attention
from stillroom.pipeline.doctor import network, runner
from stillroom.pipeline.doctor.checks import COMPUTE_CHECKS, STORAGE_CHECK, WorkerCheck
from stillroom.pipeline.doctor.environment import evaluate_node, find_duplicate_hostnames, read_node_facts
from stillroom.pipeline.doctor.results import CheckResult, DoctorReport, format_results
from stillroom.pipeline.doctor.storage import check_storage, create_probe_directory
from stillroom.training.deepspeed_backend import DeepSpeedBackend
from testing.launcher import RecordingChannel, run_distributed
from testing.ray_head import start_ray_head
from tests.command_helpers import call_main
from tests.source_tree import CHECKOUT

CHECKS = {check.name: check for check in COMPUTE_CHECKS}
H100 = {"name": "NVIDIA H100", "memory": "81559 MiB", "driver": "550.1"}
NCCL_SOCKET_LOG = """\
a:7:9 [0] NCCL INFO NET/IB : No device found.
a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
a:7:9 [0] NCCL INFO Channel 00/0 : 3[1] -> 0[0] [receive] via NET/Socket/0
"""
NCCL_INFINIBAND_LOG = """\
a:7:9 [0] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0>
a:7:9 [0] NCCL INFO Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/1/GDRDMA
"""


def run_checks(checks):
    channel = RecordingChannel()
    for check in checks:
        assert check(channel)
    return {result.check: result for result in map(CheckResult.model_validate_json, channel.events)}


def run_checks_with_injected_faults():
    """Rank 1 is on a second node, where attention is mis-scaled. ZeRO 2 doubles the learning rate on every rank."""
    if dist.get_rank() == 1:
        socket.gethostname = lambda: "faulty"
        attend = attention._attend_by_bucket
        attention._attend_by_bucket = lambda query, *arguments: attend(2 * query, *arguments)
    step = DeepSpeedBackend.backward_and_step
    DeepSpeedBackend.backward_and_step = lambda backend, loss, learning_rate: step(
        backend, loss, 2 * learning_rate if backend._plan.zero_stage == 2 else learning_rate
    )
    raising_check = replace(STORAGE_CHECK, arguments={"probe_directory": StoragePath("s4://bucket")})
    names = ["attention", "step", "network", "zero-1", "zero-2", "zero-3", "scaling"]
    return run_checks([raising_check, *(CHECKS[name] for name in names)])


def test_worker_checks_report_only_the_injected_faults():
    healthy, faulty = run_distributed(2, run_checks_with_injected_faults)
    assert {name for name, result in healthy.items() if result.status != "pass"} == {"storage", "zero-2"}
    assert {name for name, result in faulty.items() if result.status != "pass"} == {
        "storage", "attention", "step", "zero-2",
    }  # fmt: skip
    assert (faulty["attention"].node, faulty["attention"].rank) == ("faulty", 1)
    assert "compute.fast_path=false" in faulty["attention"].remedy
    assert "Traceback" in faulty["storage"].details["traceback"]
    assert healthy["network"].details["between_nodes_bytes_per_second"] > 0
    assert "within_node_bytes_per_second" not in healthy["network"].details
    assert healthy["scaling"].details["tokens_per_second"] > 0


def test_storage_check_leaves_no_files(tmp_path):
    with create_probe_directory(StoragePath.parse(tmp_path / "run")) as probe_directory:
        assert check_storage(None, probe_directory).details["read_bytes_per_second"] > 0
    assert list(tmp_path.iterdir()) == []


def test_storage_check_fails_without_the_drivers_marker(tmp_path):
    finding = check_storage(None, StoragePath.parse(tmp_path / "run/.doctor"))
    assert finding.status == "fail" and "is not shared" in finding.summary
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("log_text", "expected"), [(NCCL_SOCKET_LOG, ["NET/Socket", "P2P"]), (NCCL_INFINIBAND_LOG, ["NET/IB"]), ("", [])]
)
def test_nccl_transports_are_those_of_the_channels(log_text, expected):
    assert network.parse_nccl_transports(log_text) == expected


@pytest.mark.parametrize(
    ("changes", "gpu_count", "expected_status", "expected_remedy"),
    [
        ({"gpus": [], "driver_problem": "no driver"}, 0, "pass", ""),
        ({"gpus": [H100], "driver_problem": None}, 1, "pass", ""),
        ({"gpus": [H100], "driver_problem": None}, 0, "warn", "CUDA_VISIBLE_DEVICES"),
        ({"gpus": [H100], "driver_problem": "Install driver 580"}, 1, "fail", "Install driver 580"),
        ({"gpus": [], "versions": {"torch": "1.0"}}, 0, "fail", "torch is 1.0 here"),
    ],
)
def test_node_evaluation_names_the_remedy(changes, gpu_count, expected_status, expected_remedy):
    facts = read_node_facts()
    result = evaluate_node("node", facts | changes, {"CPU": 8, "GPU": gpu_count}, facts["versions"])
    assert result.status == expected_status and expected_remedy in (result.remedy or "")


def test_hostname_at_several_addresses_is_reported():
    pairs = [("a", "192.0.2.1"), ("a", "192.0.2.1"), ("b", "192.0.2.2"), ("b", "192.0.2.3")]
    [result] = find_duplicate_hostnames(
        [{"NodeManagerHostname": name, "NodeManagerAddress": address} for name, address in pairs]
    )
    assert (result.status, result.node) == ("warn", "192.0.2.2, 192.0.2.3")


def test_slow_gpu_is_flagged_and_represents_its_node():
    results = [
        CheckResult(
            check="throughput", node="a", rank=rank, status="pass", summary=f"{speed} tokens/s",
            details={"gpu": gpu, "tokens_per_second": speed},
        )
        for rank, (gpu, speed) in enumerate([("H100", 100), ("H100", 50), ("L4", 10)])
    ]  # fmt: skip
    runner.flag_slow_gpus(results)
    assert [result.status for result in results] == ["pass", "warn", "pass"]
    line, remedy = format_results(results).splitlines()
    assert line.startswith("WARN") and "a, rank 1: 50 tokens/s" in line and "nvidia-smi" in remedy


def test_result_line_is_filtered_wherever_the_log_is_split():
    log_text = f"first\n{RESULT_PREFIX}{{}}\nlast\n"
    for index in range(len(log_text)):
        assert "".join(map(ResultLineFilter(), [log_text[:index], log_text[index:]])) == "first\nlast\n"


@pytest.mark.parametrize(("status", "expected_exit_status"), [("warn", 0), ("fail", 1)])
def test_command_writes_json_and_exits_with_1_on_failure(status, expected_exit_status, tmp_path, monkeypatch):
    report = DoctorReport(results=[CheckResult(check="network", status=status, summary="slow", remedy="Fix it.")])
    monkeypatch.setattr(runner, "run_doctor", lambda *_: report)
    assert call_main("doctor", "--json", tmp_path / "report.json") == expected_exit_status
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["passed"] == (status != "fail") and stored["results"][0]["remedy"] == "Fix it."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--address=unused", "--cluster=unused.yaml"], "only one of"),
        (["--address=unused", "--output=runs/a"], "relative path"),
        (["--json=."], "is a directory"),
    ],
)
def test_command_rejects_invalid_options(options, message, capsys):
    assert call_main("doctor", *options) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_worker_crash_does_not_hide_later_checks(ray_cluster, bucket):
    class CrashingCheck(WorkerCheck):
        def __call__(self, channel):
            if dist.get_rank() == 1:
                os._exit(1)
            dist.barrier()

    report = runner.run_doctor(str(bucket), checks=[CrashingCheck("crash", "", "Fix it."), CHECKS["network"]])
    results = {result.check: result for result in report.results}
    assert not report.passed and results["storage"].status in ("pass", "warn")
    assert "rank 1" in results["crash"].summary and results["crash"].remedy == "Fix it."
    assert results["network"].details["within_node_bytes_per_second"] > 0


@pytest.mark.slow
def test_submitted_checks_pass_on_cpu_workers_although_the_output_is_unwritable(tmp_path):
    (tmp_path / "file").touch()
    with start_ray_head("--num-cpus=2", PYTHONPATH="") as head:
        command = f"python -m stillroom doctor --address $JOBS --output {tmp_path}/file/run --json {tmp_path}/out.json"
        output = head.run_command(command, expected_status=1, PYTHONPATH=str(CHECKOUT))
    assert "Failed: storage." in output and "tokens/s" in output and RESULT_PREFIX not in output
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert {(result["check"], result["status"]) for result in results} == {
        ("storage", "fail"),
        *((name, "pass") for name in ("environment", "workers", *CHECKS)),
    }
