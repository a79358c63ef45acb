"""Run the corpus passes in this process, in plain Ray tasks or on Ray Data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from stillroom.training.ray_data import (
    apply_flat_map,
    apply_producer,
    create_dataset,
    find_cpu_limit,
    get_cpu_count,
    iterate_results,
)

PENDING_TASKS_PER_CPU = 2


@dataclass(frozen=True)
class ParallelExecutor:
    """Maps functions over items. Results arrive in any order."""

    should_use_ray: bool
    should_use_ray_data: bool = True
    """Whether Ray Data runs the tasks, and the producers too. Otherwise this process is the only producer."""

    @cached_property
    def _max_cpus(self) -> int | None:
        return find_cpu_limit()

    @cached_property
    def _is_parallel(self) -> bool:
        return self.should_use_ray and (self._max_cpus is None or self._max_cpus >= 1)

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Apply `function` to each of `items`."""
        if not self._is_parallel or len(items) < 2:
            return map(function, items)
        if not self.should_use_ray_data:
            return self._map_in_tasks(function, items)
        dataset = create_dataset(items, self._max_cpus)
        return iterate_results(apply_flat_map(dataset, lambda item: [function(item)], num_cpus=1))

    def map_parts[Item, Part, Result](
        self, produce: Callable[[Item], Iterable[Part]], function: Callable[[Part], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Apply `function` to each part that `produce` yields for `items`. One item's parts spread over all workers."""
        local_parts = (part for item in items for part in produce(item))
        if not self._is_parallel:
            return map(function, local_parts)
        if not self.should_use_ray_data:
            return self._map_in_tasks(function, local_parts)
        parts = apply_producer(create_dataset(items, self._max_cpus), produce)
        return iterate_results(apply_flat_map(parts, lambda part: [function(part)], num_cpus=1))

    def _map_in_tasks[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        from stillroom.training.ray_tasks import map_in_tasks

        pending_count = PENDING_TASKS_PER_CPU * get_cpu_count()
        return map_in_tasks(function, items, min(pending_count, self._max_cpus or pending_count))
