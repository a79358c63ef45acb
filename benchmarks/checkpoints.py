"""Times saving and resuming a checkpoint of a large model on a local S3 server.

python -m benchmarks.checkpoints [--parameters 1e9] [--parts 8] [--ranks 2]

It needs `minio` on the PATH, and free disk space for twice the checkpoint (12 bytes per parameter). The state is
random, and each rank writes its parts one after another, so that memory holds only `--ranks` parts at a time.
"""

import argparse
import itertools
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import torch
import torch.distributed as dist
from pyarrow import fs

from stillroom.common.storage import StoragePath
from stillroom.training.backend import MOMENTS, WEIGHT
from stillroom.training.checkpoint_format import CheckpointPart, get_tensor_key, write_part
from stillroom.training.checkpoint_reader import open_latest_checkpoint
from stillroom.training.checkpoints import CheckpointStore
from stillroom.training.distributed import DistributedContext
from testing.launcher import run_distributed
from testing.ray_head import find_free_port
from testing.s3_server import CREDENTIALS, START_TIMEOUT_SECONDS

TENSOR_ELEMENTS = 5_000_000
STATE_NAMES = (WEIGHT, *MOMENTS)


@contextmanager
def serve_bucket(directory):
    """Run MinIO in `directory` and yield an empty bucket. moto reads an entire object for each range request."""
    address = f"127.0.0.1:{find_free_port()}"
    os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL=f"http://{address}")
    environment = os.environ | {
        "HOME": str(directory),
        "MINIO_ROOT_USER": CREDENTIALS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    process = subprocess.Popen(["minio", "server", "--quiet", "--address", address, directory / "s3"], env=environment)
    try:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not is_server_ready(address):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"MinIO did not start on {address}")
            time.sleep(0.1)
        fs.FileSystem.from_uri("s3://benchmark?allow_bucket_creation=true&region=us-east-1")[0].create_dir("benchmark")
        yield StoragePath("s3://benchmark")
    finally:
        process.kill()
        process.wait()


def is_server_ready(address):
    """Return whether the MinIO server at `address` passes its health check."""
    with suppress(requests.ConnectionError):
        return requests.get(f"http://{address}/minio/health/cluster", timeout=10).ok
    return False


def save_parts(checkpoint, parameter_names):
    """Save `parameter_names` to `checkpoint`. Return this rank's seconds without and with the uploads."""
    values = torch.randn(TENSOR_ELEMENTS)
    write_seconds = total_seconds = 0
    for index in range(dist.get_rank(), checkpoint.part_count, dist.get_world_size()):
        names = parameter_names[index :: checkpoint.part_count]
        tensors = {get_tensor_key(name, state_name): values.clone() for name in names for state_name in STATE_NAMES}
        start_time = time.perf_counter()
        with checkpoint.get_part_path(index).stage_for_write() as path:
            write_part(path, CheckpointPart(tensors, token_count=0, reference_loss=0.0))
            tensors.clear()
            write_seconds += time.perf_counter() - start_time
        total_seconds += time.perf_counter() - start_time
    return write_seconds, total_seconds


def resume_checkpoint(stage_directory, parameter_names):
    """Read `parameter_names` from `stage_directory`. Return download seconds, broadcast seconds and heartbeat times."""
    start_time = time.monotonic()
    heartbeat_times = [start_time]
    reader = open_latest_checkpoint(
        stage_directory, DistributedContext(), lambda: heartbeat_times.append(time.monotonic())
    )
    opened_time = time.monotonic()
    for name, state_name in itertools.product(parameter_names, STATE_NAMES):
        reader.read_tensor(name, state_name)
    return opened_time - start_time, time.monotonic() - opened_time, heartbeat_times


def download_sequentially(checkpoint, directory):
    """Return the seconds in which one node copies every part of `checkpoint` to `directory` on one stream."""
    local_path = StoragePath.parse(directory / "part")
    seconds = 0
    for index in range(checkpoint.part_count):
        start_time = time.perf_counter()
        checkpoint.get_part_path(index).copy_to(local_path)
        seconds += time.perf_counter() - start_time
        local_path.delete()
    return seconds


def main():
    """Print the time and throughput of each phase of saving and resuming."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parameters", type=float, default=1e9)
    parser.add_argument("--parts", type=int, default=8)
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    parameter_names = [f"layer.{index}" for index in range(round(arguments.parameters / TENSOR_ELEMENTS))]
    gigabytes = len(parameter_names) * len(STATE_NAMES) * TENSOR_ELEMENTS * 4 / 1e9

    def print_row(label, seconds):
        print(f"| {label} | {seconds:.1f} | {gigabytes / seconds:.2f} |", flush=True)

    with tempfile.TemporaryDirectory() as directory, serve_bucket(Path(directory)) as bucket:
        os.environ["STILLROOM_CACHE"] = f"{directory}/cache"
        checkpoint = CheckpointStore(bucket).create_checkpoint(1, "benchmark", arguments.parts)
        print(f"| {gigabytes:.1f} GB in {arguments.parts} parts, {arguments.ranks} ranks | Seconds | GB/s |")
        print("|---|---|---|")
        write_seconds, total_seconds = zip(
            *run_distributed(arguments.ranks, save_parts, checkpoint, parameter_names), strict=True
        )
        print_row("Save: checksum and local write", max(write_seconds))
        print_row("Save: including the upload", max(total_seconds))
        download_seconds, broadcast_seconds, heartbeat_times = zip(
            *run_distributed(arguments.ranks, resume_checkpoint, bucket, parameter_names), strict=True
        )
        print_row("Resume: download and verify", max(download_seconds))
        print_row("Resume: broadcast to every rank", max(broadcast_seconds))
        print_row("For comparison: one stream, unverified", download_sequentially(checkpoint, Path(directory)))
        all_times = sorted(itertools.chain(*heartbeat_times))
        max_gap_seconds = max(later - earlier for earlier, later in itertools.pairwise(all_times))
        print(f"\nLongest time without a heartbeat while resuming: {max_gap_seconds:.1f} s")


if __name__ == "__main__":
    main()
