"""Runs an ONNX graph on windows of varying length."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from stillroom.tasks.task import Array, Task, Window

MAX_BATCH_TOKENS = 512
"""A larger forward pass is slower per token, because its activations leave the cache."""
MAX_BATCH_PADDING_TOKENS = 10
"""The overhead of one more forward pass is about the cost of this many tokens."""


class OnnxBackend:
    """Runs the serialized `graph` for `task` in ONNX Runtime, on the CPU."""

    def __init__(self, graph: bytes, task: Task) -> None:
        self._graph = graph
        self._task = task
        self.thread_count = int(os.environ.get("STILLROOM_THREADS", 0)) or _count_usable_cores()
        self.graph_size_bytes = len(graph)

    @cached_property
    def _multithreaded_session(self) -> Any:
        return self._create_session(self.thread_count)

    @cached_property
    def _single_threaded_session(self) -> Any:
        return self._create_session(1)

    def _create_session(self, thread_count: int) -> Any:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3  # errors only
        options.enable_mem_pattern = False  # otherwise a memory plan is cached for every input shape
        return onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])

    def run_windows(self, windows: list[Window], use_all_threads: bool = True) -> list[Array]:
        """Return the model outputs for each of `windows`. Concurrent calls are fastest without `use_all_threads`."""
        session = self._multithreaded_session if use_all_threads else self._single_threaded_session
        has_token_types = len(session.get_inputs()) > 2
        outputs: dict[int, Array] = {}
        for indices in _group_by_length([len(window.ids) for window in windows]):
            batch = [windows[index] for index in indices]
            inputs = _pad_windows(batch, has_token_types)
            [rows] = session.run(None, inputs)
            if self._task.output_level == "token":
                rows = rows[inputs["attention_mask"] == 1]
            outputs.update(zip(indices, self._task.split_outputs(rows, batch), strict=True))
        return [outputs[index] for index in range(len(windows))]


def _pad_windows(windows: list[Window], has_token_types: bool) -> dict[str, Array]:
    """Return the graph inputs for `windows`, of which the first is the longest."""
    input_ids, attention_mask, token_type_ids = np.zeros((3, len(windows), len(windows[0].ids)), np.int64)
    for row, window in enumerate(windows):
        length = len(window.ids)
        input_ids[row, :length] = window.ids
        attention_mask[row, :length] = 1
        if window.pair_start < length:
            token_type_ids[row, window.pair_start : length] = 1
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    if has_token_types:
        inputs["token_type_ids"] = token_type_ids
    return inputs


def _count_usable_cores() -> int:
    """A container's CPU quota can be far below the number of visible cores."""
    core_count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(core_count, round(quota / period)))
    return core_count


def _group_by_length(lengths: list[int]) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths` that need little padding, in descending order of length."""
    indices: list[int] = []
    padding_count = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if indices:
            padded_length = lengths[indices[0]]
            padding_count += padded_length - lengths[index]
            if padding_count > MAX_BATCH_PADDING_TOKENS or (len(indices) + 1) * padded_length > MAX_BATCH_TOKENS:
                yield indices
                indices, padding_count = [], 0
        indices.append(index)
    if indices:
        yield indices
