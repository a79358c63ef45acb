"""The result type of the benchmark table, and helpers that all benchmarks share."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stillroom.common.processor import has_native_bf16, read_cpu_info
from stillroom.common.storage import StoragePath
from stillroom.training.malloc_tuning import CPU_WORKER_ENVIRONMENT
from stillroom.training.metrics import read_metrics

WARMUP_STEPS = 3
VECTOR_EXTENSIONS = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2"}


@dataclass(frozen=True)
class BenchmarkContext:
    """The command-line arguments of `python -m benchmarks`."""

    data_directory: Path
    output_directory: Path
    """Caches results that are not timed, such as teachers."""
    peers_python: str
    batch_tokens: int = 2048
    """The size of a pretraining step."""
    timed_steps: int = 20
    """The number of pretraining steps that are timed, for Stillroom and for each mode of the Trainer."""


class BenchmarkResult(NamedTuple):
    """One row of the table in docs/performance.md."""

    metric_name: str
    measured: str
    baseline: str
    ratio: str
    target: str
    is_target_met: bool

    @classmethod
    def from_rates(cls, metric_name, rate, peer_rate, peer_name, target_speedup):
        """Compare Stillroom's `rate` with `peer_rate`. Higher is better."""
        speedup = rate / peer_rate
        cells = (f"{rate:,.0f}", f"{peer_rate:,.0f}, {peer_name}", f"{speedup:.1f}x", f"{target_speedup}x")
        return cls(metric_name, *cells, speedup >= target_speedup)

    @classmethod
    def from_durations(cls, metric_name, seconds, peer_seconds, peer_name, target_speedup):
        """Compare Stillroom's `seconds` with `peer_seconds`. Lower is better."""
        speedup = peer_seconds / seconds
        cells = (f"{seconds:,.1f} s", f"{peer_seconds:,.1f} s, {peer_name}", f"{speedup:.1f}x", f"{target_speedup}x")
        return cls(metric_name, *cells, speedup >= target_speedup)

    def format_row(self):
        """Return the result as a Markdown table row."""
        return f"| {self.metric_name} | {self.measured} | {self.baseline} | {self.ratio} |"

    def format_with_target(self):
        """Return the table row, followed by the target and whether it is met."""
        return f"{self.format_row()} target {self.target}: {'met' if self.is_target_met else 'missed'}"


def describe_processor():
    """Return this machine's processor, its vector instructions and the precision that `auto` selects on it."""
    cpu_info = read_cpu_info()
    flags = cpu_info.get("flags", "").split()
    extension = next((name for flag, name in VECTOR_EXTENSIONS.items() if flag in flags), platform.machine())
    return f"{cpu_info.get('model name', platform.processor())}, {extension}, {'bf16' if has_native_bf16() else 'fp32'}"


def write_recipe(recipe):
    """Write the dict `recipe` beside its output directory, and return the file's path."""
    path = Path(f"{recipe['output']}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(recipe))
    return path


def run_recipe(recipe, *options):
    """Run the dict `recipe` with `stillroom run OPTIONS` in a subprocess."""
    command = [sys.executable, "-m", "stillroom", "run", write_recipe(recipe), *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def measure_in_subprocess(module, tune_malloc=True, **arguments):
    """Return `benchmarks.MODULE.run_measurement(**arguments)`, computed in a new process.

    `tune_malloc` gives that process Stillroom's allocator settings, which also speed up peers on a CPU.
    """
    script = (
        f"import json, sys; from benchmarks.{module} import run_measurement; "
        "print(json.dumps(run_measurement(**json.loads(sys.argv[1]))))"
    )
    environment = os.environ | (CPU_WORKER_ENVIRONMENT if tune_malloc else {})
    command = [sys.executable, "-c", script, json.dumps(arguments, default=str)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr[-3000:])
    return json.loads(process.stdout.splitlines()[-1])


def read_metric_rows(stage_directory):
    """Return the rows of metrics.jsonl in `stage_directory`."""
    return list(read_metrics(StoragePath.parse(str(stage_directory))))


def compute_tokens_per_second(stage_directory):
    """Return the real tokens per second of `stage_directory`, without the warmup and the last step, which evaluates."""
    rows = read_metric_rows(stage_directory)
    first, last = rows[WARMUP_STEPS], rows[-2]
    return (last["train/tokens"] - first["train/tokens"]) / (last["time"] - first["time"])
