"""Predicts and writes parts, in this process or on Ray Data."""

import logging
import math
import os
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from stillroom.common.errors import UserError
from stillroom.data.readers.input_file import InputFile
from stillroom.inference.bulk.part_directory import FinishedPart, PartDirectory
from stillroom.inference.bulk.parts import Part, PartReader
from stillroom.inference.prediction_request import PredictionRequest
from stillroom.inference.prediction_rows import InputItem, predict_rows
from stillroom.inference.predictor import Predictor
from stillroom.training import ray_data
from stillroom.training.ray_session import connect_to_ray

logger = logging.getLogger(__name__)

INPUT_BYTES_PER_INITIAL_WORKER = 250_000
"""A small input starts fewer workers. Ray Data adds more while parts are waiting."""


def write_parts_locally(
    predictor: Predictor, top: int, files: list[InputFile], reader: PartReader, directory: PartDirectory
) -> Generator[FinishedPart, None, None]:
    """Write the parts that `reader` yields for `files` to `directory`, and yield each once it is written.

    All parts pass through `predictor`, with `top` alternatives, as one stream, so that no thread idles between parts.
    """
    started_parts: deque[tuple[str, int]] = deque()

    def read_items() -> Iterator[InputItem]:
        for part in chain.from_iterable(map(reader, enumerate(files))):
            started_parts.append((part.name, len(part.items)))
            yield from part.items

    rows = predict_rows(predictor, read_items(), top)
    for first_row in rows:
        name, row_count = started_parts.popleft()
        yield directory.write_part(name, chain([first_row], islice(rows, row_count - 1)))


@dataclass
class _PartWorker:
    """Runs in a Ray actor, which loads the model once."""

    request: PredictionRequest
    directory: PartDirectory
    uses_gpu: bool

    @cached_property
    def _predictor(self) -> Predictor:
        os.environ["STILLROOM_THREADS"] = "1"
        if not self.uses_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return self.request.load_model()

    def __call__(self, part: Part) -> list[FinishedPart]:
        return [self.directory.write_part(part.name, predict_rows(self._predictor, part.items, self.request.top))]


def write_parts_on_ray(
    request: PredictionRequest, is_bundle: bool, files: list[InputFile], reader: PartReader, directory: PartDirectory
) -> Generator[FinishedPart, None, None]:
    """Like `write_parts_locally` with `files`, `reader` and `directory`, on the workers that `request` selects.

    If the model `is_bundle`, they are CPU workers. Ray Data repeats the parts of a worker or a node that dies.
    """
    with connect_to_ray():
        import ray
        from ray.data import ActorPoolStrategy

        from stillroom.training.scaling_limits import find_scaling_limits

        limits, gpu_count = find_scaling_limits(), int(ray.cluster_resources().get("GPU", 0))
        max_gpus = max(gpu_count, limits.max_gpus or 0) if limits else gpu_count
        if request.device == "cuda" and not max_gpus:
            raise UserError("--device is cuda, but the cluster has no GPU and cannot add one")
        uses_gpu = bool(max_gpus) and request.device != "cpu" and not is_bundle
        max_cpus = None if uses_gpu or request.workers else ray_data.find_cpu_limit()
        if max_cpus is not None and max_cpus < 1:
            yield from write_parts_locally(request.load_model(), request.top, files, reader, directory)
            return

        available_count = max(gpu_count, 1) if uses_gpu else ray_data.get_cpu_count()
        if limits is None:
            max_workers: int | None = min(request.workers or available_count, available_count)
        else:  # as in training, only an explicit count makes the autoscaler start more than one node of GPUs
            max_workers = request.workers or (max(available_count, limits.default_gpus or 0) if uses_gpu else max_cpus)
        useful_count = max(len(files), math.ceil(sum(file.size for file in files) / INPUT_BYTES_PER_INITIAL_WORKER))
        pool = ActorPoolStrategy(
            min_size=1,
            max_size=max_workers,
            initial_size=min(useful_count, available_count, max_workers or available_count),
            max_tasks_in_flight_per_actor=2,
        )
        size = f"up to {max_workers}" if max_workers else "autoscaled"
        logger.info(f"Predicting with Ray Data on {size} {'GPU' if uses_gpu else 'CPU'} workers")
        parts = ray_data.apply_producer(ray_data.create_dataset(list(enumerate(files)), max_cpus), reader)
        worker = _PartWorker(request, directory, uses_gpu)
        yield from ray_data.iterate_results(
            ray_data.apply_flat_map_in_actors(parts, worker, compute=pool, num_cpus=1, num_gpus=int(uses_gpu))
        )
