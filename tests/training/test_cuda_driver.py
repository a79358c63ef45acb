import shutil
import subprocess

import pytest
import torch

from stillroom.common.errors import UserError
from stillroom.training.cuda_driver import describe_driver_problem
from stillroom.training.ray_session import start_private_ray
from stillroom.training.settings import ComputeSettings
from stillroom.training.worker_group_manager import WorkerGroupManager

OLD_DRIVER_SOURCE = "int cuDriverGetVersion(int *version) { *version = 11040; return 0; }"


@pytest.mark.parametrize("driver_cuda", [(13, 0), (13, 2), (14, 0)])
def test_driver_of_same_or_later_major_version_is_accepted(driver_cuda):
    assert describe_driver_problem("2.16.0", "13.2", driver_cuda) is None


@pytest.mark.parametrize(
    ("torch_cuda", "driver_cuda", "expected"),
    [("13.2", (12, 8), "Install driver 580 or later"), ("13.2", None, "LD_LIBRARY_PATH"), (None, (13, 0), "CPU build")],
)
def test_driver_problem_names_remedy(torch_cuda, driver_cuda, expected):
    assert expected in describe_driver_problem("2.16.0", torch_cuda, driver_cuda)


@pytest.mark.skipif(not (shutil.which("cc") and torch.version.cuda), reason="needs a C compiler and a CUDA build")
def test_old_driver_is_reported_before_workers_start(tmp_path, monkeypatch):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=OLD_DRIVER_SOURCE, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with start_private_ray(num_cpus=1, num_gpus=1, log_to_driver=False):
        manager = WorkerGroupManager(ComputeSettings(), is_cluster=True)
        with pytest.raises(UserError, match=rf"supports CUDA 11\.4, but torch .* CUDA {torch.version.cuda}"):
            manager.get_or_create_group(lambda: False)
