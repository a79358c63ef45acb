"""Vendor specifications of common GPUs."""

import re
from typing import NamedTuple


class GpuSpec(NamedTuple):
    """The capacity and cost of one GPU."""

    memory_bytes: float
    peak_flops: float
    """Dense bf16 operations per second."""
    hourly_price: float
    """An approximate price in US dollars, for `plan`."""


GPU_SPECS = {
    "B200": GpuSpec(180e9, 2250e12, 6),
    "H200": GpuSpec(141e9, 989e12, 4),
    "H100-PCIE": GpuSpec(80e9, 756e12, 2.5),
    "H100-NVL": GpuSpec(94e9, 835e12, 3),
    "H100": GpuSpec(80e9, 989e12, 3),
    "A100-40GB": GpuSpec(40e9, 312e12, 1.5),
    "A100": GpuSpec(80e9, 312e12, 2),
    "L40S": GpuSpec(48e9, 362e12, 1.5),
    "L4": GpuSpec(24e9, 121e12, 0.8),
    "A10G": GpuSpec(24e9, 70e12, 1),
}


def find_gpu(name: str) -> GpuSpec | None:
    """Look up `name`: a key of `GPU_SPECS`, or a device name such as `NVIDIA A100-SXM4-40GB`."""
    name_parts = set(re.split(r"[ -]", name.upper()))
    return next((spec for key, spec in GPU_SPECS.items() if name_parts.issuperset(key.split("-"))), None)
