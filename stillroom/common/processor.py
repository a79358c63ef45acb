"""The vendor and instruction sets of this machine's CPU."""

import os
from functools import cache
from pathlib import Path

CPU_INFO_PATH = Path("/proc/cpuinfo")
NATIVE_BF16_FLAGS = frozenset({"avx512_bf16", "amx_bf16", "bf16"})
"""x86's two extensions, and Arm's."""
ISA_LIMIT_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
BF16_ISA_NAME_PARTS = ("BF16", "FP16", "AMX", "AVX10", "DEFAULT", "ALL")
"""The name of each oneDNN instruction-set limit that permits bf16 instructions contains one of these."""


@cache
def read_cpu_info() -> dict[str, str]:
    """Return the first processor's entries in /proc/cpuinfo, or no entries on a system without that file."""
    if not CPU_INFO_PATH.exists():
        return {}
    entries = (line.partition(":") for line in CPU_INFO_PATH.read_text().partition("\n\n")[0].splitlines())
    return {key.strip(): value.strip() for key, _, value in entries}


def has_native_bf16() -> bool:
    """Return whether oneDNN can use bf16 instructions on this CPU. Emulated bf16 is slower than fp32."""
    isa_limit = next(filter(None, map(os.environ.get, ISA_LIMIT_VARIABLES)), "DEFAULT").upper()
    cpu_info = read_cpu_info()
    flags = cpu_info.get("flags", cpu_info.get("Features", "")).split()
    return not NATIVE_BF16_FLAGS.isdisjoint(flags) and any(part in isa_limit for part in BF16_ISA_NAME_PARTS)
