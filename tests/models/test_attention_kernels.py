"""The Triton attention kernels, without a GPU."""

import os
import subprocess
import sys

import pytest

from tests.source_tree import CHECKOUT


def test_interpreted_kernels_match_torch():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.models.attention_kernel_checks"]
    # Triton reads this variable when a kernel is defined.
    subprocess.run(command, cwd=CHECKOUT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
