"""Runs the worker function in plain `torch.distributed` processes, without Ray."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from stillroom.training.metrics import read_metrics
from stillroom.training.settings import ComputeSettings
from stillroom.training.worker import run_worker

RANK_TIMEOUT_SECONDS = 400


class RankDiedError(Exception):
    """A rank's process exited without a result."""


@dataclass
class RecordingChannel:
    """A `DriverChannel` that records events. It stops after step `stop_after`, or exits after `exit_after`."""

    stop_after: int | None = None
    exit_after: int | None = None
    events: list = field(default_factory=list)
    step: int = 0

    def send_event(self, event):
        """Record `event`, and exit the process if it is the metrics of step `exit_after`."""
        self.events.append(event)
        if isinstance(event, dict):
            self.step = event["step"]
            if self.step == self.exit_after:
                os._exit(1)

    def send_heartbeat(self):
        """Do nothing, as there is no supervisor."""
        pass

    def is_stop_requested(self):
        """Return whether the last recorded step is `stop_after`."""
        return self.step == self.stop_after


def run_distributed(world_size, function, *arguments, backend="gloo", threads=1):
    """Call `function(*arguments)` on `world_size` ranks and return the results by rank. Raise the first exception."""
    # CPU ranks fork from a server that has already done the slow imports. CUDA cannot be used after a fork.
    context = multiprocessing.get_context("forkserver" if backend == "gloo" else "spawn")
    context.set_forkserver_preload(["testing.fork_server"])
    os.environ["DS_ACCELERATOR"] = "cpu" if backend == "gloo" else "cuda"
    results, processes, ranks_by_reader = {}, [], {}
    with tempfile.TemporaryDirectory() as store_directory:
        try:
            for rank in range(world_size):
                reader, writer = context.Pipe(duplex=False)
                rank_arguments = (function, arguments, rank, world_size, store_directory, backend, threads, writer)
                process = context.Process(target=_run_rank, args=(*rank_arguments, dict(os.environ)))
                process.start()
                processes.append(process)
                writer.close()
                ranks_by_reader[reader] = rank
            while ranks_by_reader:
                ready_readers = wait(list(ranks_by_reader), RANK_TIMEOUT_SECONDS)
                if not ready_readers:
                    raise TimeoutError(f"No rank finished within {RANK_TIMEOUT_SECONDS} s")
                rank = ranks_by_reader.pop(ready_readers[0])
                try:
                    results[rank] = ready_readers[0].recv()
                except EOFError:
                    raise RankDiedError(f"Rank {rank} exited without a result") from None
                if isinstance(results[rank], Exception):
                    raise results[rank]
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(world_size)]


def _run_rank(function, arguments, rank, world_size, store_directory, backend, threads, result_pipe, environment):
    gc.freeze()  # garbage collection would otherwise copy every page that is shared with the fork server
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(world_size))  # the fork server's may be stale
    if threads != torch.get_num_threads():  # the call itself slows MKL down
        torch.set_num_threads(threads)
    dist.init_process_group(backend, f"file://{store_directory}/store", rank=rank, world_size=world_size)
    try:
        result = function(*arguments)
        dist.barrier()
        result_pipe.send(result)
    except Exception as error:
        error.add_note(traceback.format_exc())
        result_pipe.send(error)


def train_job(job, world_size=1, channel=None, backend="gloo", threads=1, **compute):
    """Run or resume `job` on `world_size` ranks with the `compute` settings, and return rank 0's events."""
    job = replace(job, compute=ComputeSettings(**compute), attempt_id=os.urandom(4).hex())
    channel = channel or RecordingChannel()
    return run_distributed(world_size, _run_worker_and_get_events, job, channel, backend=backend, threads=threads)[0]


def _run_worker_and_get_events(job, channel):
    run_worker(job, channel)
    return channel.events


def read_step_metrics(job):
    """Return the rows of `job`'s `metrics.jsonl`."""
    return [row for row in read_metrics(job.directory) if row["step"] > 0]


def read_metric_curve(job, key="train/loss"):
    """Return the value of `key` at each step of `job`."""
    return [row[key] for row in read_step_metrics(job)]
