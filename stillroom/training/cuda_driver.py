"""Checks that each GPU node's NVIDIA driver can run its build of torch, before any worker starts there."""

import ctypes
import logging
import runpy
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import ray

from stillroom.common.errors import UserError

logger = logging.getLogger(__name__)

MIN_DRIVER_BY_CUDA_MAJOR = {12: 525, 13: 580}
CHECK_TIMEOUT_SECONDS = 120


def describe_driver_problem(
    torch_version: str, torch_cuda: str | None, driver_cuda: tuple[int, int] | None
) -> str | None:
    """Return why a driver cannot run a torch build, or `None` if it can.

    Args:
        torch_version: The version of torch.
        torch_cuda: The CUDA version that torch was built for, or `None` for a CPU build.
        driver_cuda: The newest (major, minor) CUDA version of the driver, or `None` if its library is missing.
    """
    if torch_cuda is None:
        return f"torch {torch_version} is a CPU build. Install a CUDA build"
    if driver_cuda is None:
        return (
            "libcuda.so.1 cannot be loaded. Install the NVIDIA driver or, in a container, add its directory "
            "(/usr/local/nvidia/lib64 on GKE) to LD_LIBRARY_PATH"
        )
    required_major = int(torch_cuda.partition(".")[0])
    if driver_cuda[0] >= required_major:  # a driver runs every minor version of its major version
        return None
    min_driver = MIN_DRIVER_BY_CUDA_MAJOR.get(required_major)
    upgrade = f"driver {min_driver} or later" if min_driver else f"a driver for CUDA {required_major}"
    return (
        f"the NVIDIA driver supports CUDA {driver_cuda[0]}.{driver_cuda[1]}, but torch {torch_version} is built for "
        f"CUDA {torch_cuda}. Install {upgrade}, or a torch build for CUDA {driver_cuda[0]}"
    )


def read_driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest (major, minor) CUDA version that this node's driver supports, or `None` without a driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def find_local_driver_problem() -> str | None:
    """Return why this node cannot run torch on an NVIDIA GPU, or `None` if it can."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return "torch is not installed"
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))  # importing torch takes seconds
    if build.get("hip"):
        return None
    return describe_driver_problem(build["__version__"], build["cuda"], read_driver_cuda_version())


def check_gpu_nodes(worker_count: int) -> None:
    """Raise `UserError` if nodes with a driver problem leave fewer than `worker_count` GPUs, and warn otherwise."""
    check_node = ray.remote(find_local_driver_problem)
    nodes = {
        check_node.options(num_cpus=0, label_selector={"ray.io/node-id": node["NodeID"]}).remote(): node
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("GPU")
    }
    finished, unfinished = ray.wait(list(nodes), num_returns=len(nodes), timeout=CHECK_TIMEOUT_SECONDS)
    for reference in unfinished:
        ray.cancel(reference)
    usable_gpus = sum(node["Resources"]["GPU"] for node in nodes.values())
    problems = []
    for reference in finished:
        with suppress(ray.exceptions.RayError):  # the supervisor handles lost nodes
            if problem := ray.get(reference):
                problems.append(f"On {nodes[reference]['NodeManagerHostname']}, {problem}.")
                usable_gpus -= nodes[reference]["Resources"]["GPU"]
    if problems and usable_gpus < worker_count:
        raise UserError("\n".join(problems))
    for problem in problems:
        logger.warning(problem)
