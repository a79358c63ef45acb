import gc
import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from stillroom.training.ray_session import start_private_ray

pytest_plugins = ["tests.s3", "tests.browser", "tests.bundle_fixtures", "tests.wandb_fixtures"]

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    RAY_ADDRESS="local",  # never join a cluster that is running on this machine
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="nowhere",  # `ray start` would still report that reporting is off
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_WAIT_POLICY="passive",  # test processes share the cores, and spinning threads would waste most of them
    ONEDNN_MAX_CPU_ISA="AVX512_CORE_VNNI",  # `precision: auto` is then fp32 on every CPU, as the tolerances assume
)
logging.getLogger("stillroom").setLevel(logging.INFO)  # so that `caplog` records progress messages
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Give a parallel worker one thread, and keep garbage collection from scanning the libraries' million objects."""
    import torch

    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    gc.freeze()


def pytest_sessionfinish():
    """Triton's bindings report leaks at exit if its objects are still frozen."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the public data sets."""
    if "STILLROOM_DATA" not in os.environ:
        pytest.skip("STILLROOM_DATA is not set")
    return Path(os.environ["STILLROOM_DATA"])


@pytest.fixture(scope="module")
def ray_cluster(s3_server):
    """One Ray instance for a module's tests. It declares 4 CPUs on any machine, so that 3 workers fit."""
    with start_private_ray(num_cpus=4, log_to_driver=False):
        yield
