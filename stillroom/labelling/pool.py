"""Reads the unlabelled texts of `stillroom labels suggest`, without duplicates and without those already labelled."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stillroom.common.errors import UserError
from stillroom.data.readers.input_file import InputFile
from stillroom.evaluation.run_examples import hash_run_examples, hash_texts
from stillroom.inference.input_files import read_file_items
from stillroom.inference.prediction_rows import ColumnSelection, Record
from stillroom.inference.predictor import Predictor
from stillroom.inference.records import JoinedCells, join_cells
from stillroom.tasks.examples import Example
from stillroom.tasks.settings import SPLITS


class Candidate(NamedTuple):
    """A text that could be labelled."""

    fields: Record
    """Its file and line, and the columns of `--keep`."""
    example: Example
    """It is cleaned. A text of several columns keeps its cleaned cells."""


@dataclass
class TextPool:
    """Reads `columns` of files as inputs of `predictor`, which must have a cleaner."""

    predictor: Predictor
    columns: ColumnSelection
    counts: Counter[str] = field(default_factory=Counter)
    """The number of rows that were `read`, and of those that were `unusable`, `labelled` or `duplicate`."""
    _labelled_keys: set[int] = field(default_factory=set)

    def exclude_files(self, files: Iterable[InputFile]) -> None:
        """Never offer the texts in `files`."""
        columns = ColumnSelection(self.columns.text, self.columns.pair, [])
        self._labelled_keys.update(hash_texts(row.example.texts) for row in self._read_rows(files, columns) if row)

    def exclude_run(self, run_directory: Path) -> None:
        """Never offer the training, validation and test texts of the run in `run_directory`."""
        self._labelled_keys |= hash_run_examples(run_directory, SPLITS, self.predictor.task)

    def read_candidates(self, files: Iterable[InputFile]) -> Iterator[Candidate]:
        """Yield each distinct text in `files` that is not excluded. Only a hash of each is kept in memory."""
        seen_keys: set[int] = set()
        for candidate in self._read_rows(files, self.columns):
            self.counts["read"] += 1
            if candidate is None:
                self.counts["unusable"] += 1
            elif (key := hash_texts(candidate.example.texts)) in self._labelled_keys:
                self.counts["labelled"] += 1
            elif key in seen_keys:
                self.counts["duplicate"] += 1
            else:
                seen_keys.add(key)
                yield candidate

    def _read_rows(self, files: Iterable[InputFile], columns: ColumnSelection) -> Iterator[Candidate | None]:
        task = self.predictor.task
        for file in files:
            for fields, example in read_file_items(
                file, task, self.predictor.cleaner, columns, includes_file_name=True
            ):
                if example is None:
                    yield None
                    continue
                if task.reads_pairs and example.pair is None:
                    raise UserError(f"The model reads pairs of texts. Set --pair to a column of {file.name}")
                location = {"line": example.location.line} if example.location else {}
                kept_fields = {
                    key: value for key, value in fields.items() if key not in ("text", "pair", task.text_key)
                }
                cleaned = self._clean_example(example)
                yield Candidate(kept_fields | location, cleaned) if any(map(str.strip, cleaned.texts)) else None

    def _clean_example(self, example: Example) -> Example:
        cleaner = self.predictor.cleaner
        if cleaner is None or self.predictor.task.output_level == "token":
            return self.predictor.clean_examples([example])[0][0]
        cell_lists = (text.cells if isinstance(text, JoinedCells) else [text] for text in example.texts)
        return Example.from_texts(
            join_cells([cell.text for cell in cleaner.clean_cells(cells)]) for cells in cell_lists
        )
