"""Splits an input file into parts. A part's rows depend on that file alone, so every attempt gets the same parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.readers.input_file import InputFile
from stillroom.inference.input_files import read_file_items
from stillroom.inference.prediction_rows import ColumnSelection, InputItem
from stillroom.tasks.task import Task

MAX_PART_ROWS = 8192
MAX_PART_CHARACTERS = 2_000_000


class Part(NamedTuple):
    """Consecutive rows of one file. Sorting parts by `name` restores the order of the input."""

    name: str
    items: list[InputItem]


@dataclass(frozen=True)
class PartReader:
    """Reads `columns` for `task`, and leaves out the parts in `finished_names`. It is sent to Ray's workers."""

    task: Task
    cleaner: Cleaner | None
    columns: ColumnSelection
    has_several_files: bool
    finished_names: frozenset[str]

    def __call__(self, indexed_file: tuple[int, InputFile]) -> Iterator[Part]:
        """Yield the unfinished parts of `indexed_file`, which is a file's index among the inputs, and the file."""
        file_index, file = indexed_file
        items = read_file_items(file, self.task, self.cleaner, self.columns, self.has_several_files)
        for part_index, part_items in enumerate(_group_items(items)):
            if (name := f"part-{file_index:06d}-{part_index:06d}") not in self.finished_names:
                yield Part(name, part_items)


def _group_items(items: Iterator[InputItem]) -> Iterator[list[InputItem]]:
    group, character_count = [], 0
    for item in items:
        group.append(item)
        if (example := item[1]) is not None:
            character_count += len(example.text) + len(example.pair or "")
        if len(group) == MAX_PART_ROWS or character_count >= MAX_PART_CHARACTERS:
            yield group
            group, character_count = [], 0
    if group:
        yield group
