"""Ray Data pipelines over arbitrary Python values, in which each value is a separate task."""

import logging
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from stillroom.common.errors import UserError

logger = logging.getLogger(__name__)

QUEUED_BYTES_PER_CPU = 128 << 20


def find_cpu_limit() -> int | None:
    """Return the CPU limit that keeps Ray Data from making the autoscaler start GPU nodes, or None if none is needed.

    Below 1, the caller must do the work in its own process.
    """
    from stillroom.training.scaling_limits import find_scaling_limits

    limits = find_scaling_limits()
    if limits is None or limits.max_gpus == 0:
        return None
    # When its tasks are at the limit, Ray Data requests one more CPU.
    max_cpus = limits.max_cpus_without_new_gpu_nodes - 1
    if max_cpus < 1:
        logger.warning("Running in one process, since the cluster has no CPU nodes. Add a worker group without GPUs.")
    return max_cpus


def get_cpu_count() -> int:
    """Return the number of CPUs that the cluster has now, and at least 1."""
    import ray

    return max(1, int(ray.cluster_resources().get("CPU", 1)))


def create_dataset(items: Sequence[Any], max_cpus: int | None) -> Any:
    """Return a dataset of `items`, whose transformations use at most `max_cpus`."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.target_max_block_size = 1  # Each value becomes a separate block, and thus a separate task.
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        cpu=max_cpus, object_store_memory=QUEUED_BYTES_PER_CPU * max(get_cpu_count(), max_cpus or 0)
    )
    return ray.data.from_items([{"value": pickle.dumps(item)} for item in items], override_num_blocks=len(items))


def apply_flat_map(dataset: Any, function: Callable[[Any], Iterable[Any]], **options: Any) -> Any:
    """Replace each value of `dataset` with those that `function` yields, in tasks with the `map_batches` `options`."""

    def process_block(block: pa.Table) -> Iterator[pa.Table]:
        return _process_block(block, function)

    return _map_blocks(dataset, process_block, options)


def apply_flat_map_in_actors(dataset: Any, function: Callable[[Any], Iterable[Any]], **options: Any) -> Any:
    """Like `apply_flat_map` on `dataset` with `options`, but each actor keeps its copy of `function` and its state."""

    class BlockProcessor:
        def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
            yield from _process_block(block, function)

    return _map_blocks(dataset, BlockProcessor, options)


def apply_producer(dataset: Any, produce: Callable[[Any], Iterable[Any]]) -> Any:
    """Like `apply_flat_map` on `dataset`, for a `produce` that mostly waits for its consumers and reserves no CPU."""
    from ray.data import TaskPoolStrategy

    return apply_flat_map(dataset, produce, num_cpus=0, compute=TaskPoolStrategy(size=max(1, get_cpu_count() // 3)))


def iterate_results(dataset: Any) -> Iterator[Any]:
    """Execute `dataset` and yield its values in any order. Raise the first `UserError` that a function raised."""
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for value in _deserialize_block(block):
            if isinstance(value, UserError):
                raise value
            yield value


def _map_blocks(dataset: Any, processor: Any, options: dict[str, Any]) -> Any:
    batch_size = 1 if options.get("num_gpus") else None  # Ray requires a size for GPU tasks. A block has one value.
    # Without `memory=0`, tasks request memory, and the autoscaler skips every node type that does not declare any.
    return dataset.map_batches(processor, batch_size=batch_size, batch_format="pyarrow", memory=0, **options)


def _process_block(block: pa.Table, function: Callable[[Any], Iterable[Any]]) -> Iterator[pa.Table]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A task has one CPU.
    for value in _deserialize_block(block):
        try:
            yield from map(_serialize_block, [value] if isinstance(value, UserError) else function(value))
        except UserError as error:  # Passed as a value, it reaches the caller unwrapped and Ray logs no traceback.
            yield _serialize_block(error)


def _serialize_block(value: Any) -> pa.Table:
    return pa.table({"value": pa.array([pickle.dumps(value)], pa.large_binary())})


def _deserialize_block(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(value) for value in block["value"].to_pylist())
