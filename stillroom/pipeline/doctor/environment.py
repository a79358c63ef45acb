"""Reports each node's versions, driver and GPUs. It uses Ray tasks, so it works even if no worker can start."""

import platform
import shutil
import subprocess
from collections import defaultdict
from contextlib import suppress
from importlib import metadata
from typing import Any

import ray

from stillroom.common.version import VERSION
from stillroom.pipeline.doctor.results import CheckResult, Status
from stillroom.training.cuda_driver import CHECK_TIMEOUT_SECONDS, find_local_driver_problem, read_driver_cuda_version
from stillroom.training.failures import describe_error

REQUIRED_PACKAGES = ("torch", "ray", "deepspeed", "transformers")
NVIDIA_SMI_TIMEOUT_SECONDS = 30
HOSTNAME_REMEDY = (
    "Give each node its own hostname. Until then they count as one node: the checks below merge them, and ZeRO's "
    "shards span them, which sends several times the bytes over the network."
)
INSTALL_REMEDY = "Install the same versions on every node, from constraints.txt or from one image."


def read_node_facts() -> dict[str, Any]:
    """Return this node's versions, NVIDIA driver and GPUs."""
    versions = {"python": platform.python_version(), "stillroom": VERSION}
    for package in REQUIRED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpus = []
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        process = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_TIMEOUT_SECONDS)
        if process.returncode == 0:
            keys = ("name", "memory", "driver")
            gpus = [dict(zip(keys, line.rsplit(", ", 2), strict=True)) for line in process.stdout.splitlines()]
    return {
        "versions": versions,
        "platform": platform.platform(),
        "gpus": gpus,
        "driver_cuda": read_driver_cuda_version(),
        "driver_problem": find_local_driver_problem(),
    }


def check_environment() -> list[CheckResult]:
    """Return a result for each live node of the connected cluster."""
    read_on_node = ray.remote(read_node_facts)
    nodes = {
        read_on_node.options(num_cpus=0, label_selector={"ray.io/node-id": node["NodeID"]}).remote(): node
        for node in ray.nodes()
        if node["Alive"]
    }
    driver_versions = read_node_facts()["versions"]
    ray.wait(list(nodes), num_returns=len(nodes), timeout=CHECK_TIMEOUT_SECONDS)
    results = []
    for reference, node in nodes.items():
        hostname = node["NodeManagerHostname"]
        try:
            facts = ray.get(reference, timeout=0)
        except ray.exceptions.RayError as error:
            summary = describe_error(getattr(error, "cause", error))
            remedy = f"Check that the node is up, and that `nvidia-smi` responds if it has GPUs. {INSTALL_REMEDY}"
            results.append(
                CheckResult(check="environment", node=hostname, status=Status.FAIL, summary=summary, remedy=remedy)
            )
        else:
            results.append(evaluate_node(hostname, facts, node["Resources"], driver_versions))
    return results + find_duplicate_hostnames(list(nodes.values()))


def find_duplicate_hostnames(nodes: list[dict[str, Any]]) -> list[CheckResult]:
    """Return a warning for each hostname that Ray's `nodes` have at several addresses."""
    addresses_by_hostname = defaultdict(set)
    for node in nodes:
        addresses_by_hostname[node["NodeManagerHostname"]].add(node["NodeManagerAddress"])
    return [
        CheckResult(
            check="environment",
            node=", ".join(sorted(addresses)),
            status=Status.WARN,
            summary=f"these nodes are all named {hostname}",
            remedy=HOSTNAME_REMEDY,
        )
        for hostname, addresses in addresses_by_hostname.items()
        if len(addresses) > 1
    ]


def evaluate_node(
    hostname: str, facts: dict[str, Any], resources: dict[str, float], driver_versions: dict[str, str]
) -> CheckResult:
    """Judge the `facts` and Ray `resources` of the node `hostname`, against the `driver_versions` of this process."""
    versions, gpus = facts["versions"], facts["gpus"]
    hardware = f"{resources.get('CPU', 0):g} CPUs, "
    if gpus:
        hardware += f"{len(gpus)} x {gpus[0]['name']} ({gpus[0]['memory']}), driver {gpus[0]['driver']}"
    else:
        hardware += f"{resources.get('GPU', 0):g} GPUs"
    # A local version label is ignored, because a node without a GPU may have torch's CPU build.
    mismatches = [
        f"{package} is {versions.get(package, 'missing')} here "
        f"and {driver_versions.get(package, 'missing')} on the driver"
        for package in REQUIRED_PACKAGES
        if package not in versions or versions[package].split("+")[0] != driver_versions.get(package, "").split("+")[0]
    ]
    status, remedies = Status.PASS, []
    if gpus and not resources.get("GPU"):
        status = Status.WARN
        remedies.append("Ray sees none of this node's GPUs. Check CUDA_VISIBLE_DEVICES and `ray start --num-gpus`.")
    if resources.get("GPU") and facts["driver_problem"]:
        status = Status.FAIL
        remedies.append(f"On this node, {facts['driver_problem']}.")
    if mismatches:
        status = Status.FAIL
        remedies.append(f"{'; '.join(mismatches)}. {INSTALL_REMEDY}")
    return CheckResult(
        check="environment",
        node=hostname,
        status=status,
        summary=f"{hardware}; {', '.join(f'{package} {version}' for package, version in versions.items())}",
        remedy=" ".join(remedies) or None,
        details=facts | {"resources": resources},
    )
