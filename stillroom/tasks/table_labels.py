"""The label parsers for table rows, which infer from the cells whether labels are classes, lists or numbers."""

from typing import Any, override

from stillroom.common.errors import UserError
from stillroom.tasks.examples import Example
from stillroom.tasks.label_cells import (
    INTEGRAL_DECIMAL,
    NUMBER,
    VERSION,
    has_version_numbers,
    is_probability_vector,
    parse_boolean,
    parse_indicator_vector,
    parse_number,
    reject_thousands_separators,
    split_cell,
    split_into_known_labels,
)
from stillroom.tasks.labels import NamedLabelParser
from stillroom.tasks.readers.lists import is_list_literal
from stillroom.tasks.settings import LabelType

MAX_NUMERIC_CLASSES = 20
MISSING_NUMBER_CELLS = {"na", "n/a", "#n/a", "nan", "null", "none"}
SEPARATORS = "|;,#"


class TableLabelParser(NamedLabelParser):
    """Parses the label cells of a table row into one label, several labels or a number."""

    _separator: str | None = None
    _vector_size: int | None = None
    """The length of each cell, if the cells are one-hot or multi-hot vectors."""
    _has_multi_hot_vectors = False

    @override
    def parse_splits(self, splits: dict[str, list[Example]]) -> None:
        cells = [example.label[0].strip() for examples in splits.values() for example in examples if example.label]
        super().parse_splits(splits)
        if self.label_type == "number":
            reject_thousands_separators(cells)

    @override
    def get_label_names(self, example: Example) -> list[str]:
        if example.label is None or self.label_type == "number":
            return []
        return [example.label] if self.label_type == "one" else example.label

    @override
    def _infer_format(self, examples: list[Example]) -> None:
        settings = self.settings
        cells = [cell for example in examples if (cell := example.label[0].strip())]
        distinct = set(cells)
        self._detect_vectors(distinct)
        # A real list arrives with one item per line, and its items are not split again.
        has_lists = any("\n" in cell or is_list_literal(cell) for cell in distinct)
        candidates = "" if has_lists or self._vector_size else SEPARATORS
        evidence = {mark: split_into_known_labels(distinct, mark) for mark in candidates}
        likely_separators = (mark for mark, lists in evidence.items() if 2 * sum(map(all, lists)) > len(lists))
        self._separator = settings.separator or next(likely_separators, None)
        self.label_type = self._infer_label_type(cells, has_lists)
        if self.label_type == "several" and settings.label_type and not self._separator:
            self._separator = next((mark for mark, lists in evidence.items() if lists), None)
        possible_separator = next((mark for mark, lists in evidence.items() if any(map(any, lists))), None)
        if possible_separator and self.label_type == "one" and settings.finetune and not settings.label_type:
            self.notes.append(f"A cell with {possible_separator!r} is read as one label. For lists, set task.separator")
        if len(settings.label or []) > 1 and self.label_type != "several":
            raise UserError("task.label names several columns, which needs `classify` with label_type `several`")
        items = (item for cell in distinct for item in split_cell(cell, self._separator))
        self._has_decimal_names = any(
            VERSION.fullmatch(item) and not INTEGRAL_DECIMAL.fullmatch(item) for item in items
        )

    def _detect_vectors(self, cells: set[str]) -> None:
        if cells and all(is_probability_vector(cell) or parse_indicator_vector(cell) for cell in cells):
            if any(map(is_probability_vector, cells)):
                raise UserError("The labels are lists of probabilities. Give each example its most probable label")
            vectors = [parse_indicator_vector(cell) or [] for cell in cells]
            sizes = sorted({len(vector) for vector in vectors})
            if len(sizes) > 1:
                raise UserError(f"The labels are lists of 0 and 1, but some have {sizes[0]} items and some {sizes[-1]}")
            self._vector_size, self._has_multi_hot_vectors = sizes[0], any(sum(vector) != 1 for vector in vectors)
            hint = "" if self.settings.names or self._fixed_labels else ". task.names gives the positions names"
            self.notes.append(f"Labels are read as 0/1 vectors with a position for each of {sizes[0]} labels{hint}")

    def _infer_label_type(self, cells: list[str], has_lists: bool) -> LabelType:
        settings = self.settings
        if settings.label_type:
            return settings.label_type
        if self.model_config and not settings.finetune:
            return self.model_config.label_type
        if self._vector_size:
            return "several" if self._has_multi_hot_vectors else "one"
        if len(settings.label or []) > 1 or settings.separator or has_lists:
            return "several"
        numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
        present_count = sum(cell.casefold() not in MISSING_NUMBER_CELLS for cell in cells)
        if not settings.names and _is_numeric_column(numbers, present_count):
            return self._infer_numeric_label_type(cells, numbers)
        if self._separator:
            self.notes.append(f"Labels are read as lists with {self._separator!r} between. If not, set label_type: one")
            return "several"
        return "one"

    def _infer_numeric_label_type(self, cells: list[str], numbers: list[str]) -> LabelType:
        distinct = set(cells)
        if has_version_numbers(distinct) and len(distinct) <= max(MAX_NUMERIC_CLASSES, len(cells) / 2):
            self.notes.append("Labels such as 1.10 are read as names. If they are amounts, set label_type: number")
            return "several" if self._separator else "one"
        if self._separator == ",":
            raise UserError("Labels such as 1,2 may be lists or decimals. Set task.label_type to `several` or `number`")
        values = set(map(parse_number, numbers))
        if not all(value.is_integer() for value in values):
            if len(values) <= MAX_NUMERIC_CLASSES:
                self.notes.append("The labels are read as amounts. If they name classes, set label_type: one")
            return "number"
        is_consecutive = min(values) in (0, 1) and max(values) - min(values) + 1 == len(values)
        if len(values) <= MAX_NUMERIC_CLASSES or is_consecutive:
            return "several" if self._separator else "one"
        raise UserError(
            f"The labels are {len(values):,} different integers. "
            "Set task.label_type to `number` if they are amounts, or to `one` if they name classes"
        )

    @override
    def _parse_label(self, example: Example) -> Any:
        cells, columns = [cell.strip() for cell in example.label], self.settings.label or []
        if len(cells) > 1:
            return [column for column, cell in zip(columns, cells, strict=True) if parse_boolean(column, cell)]
        [cell] = cells
        if self.label_type == "number":
            return None if not cell or cell.casefold() in MISSING_NUMBER_CELLS else parse_number(cell)
        if self._vector_size and (vector := parse_indicator_vector(cell)):
            if len(vector) != self._vector_size:
                raise UserError(f"The label vectors have {self._vector_size} items, but one has {len(vector)}")
            items = [str(index) for index, is_set in enumerate(vector) if is_set]
        else:
            items = split_cell(cell, self._separator if self.label_type == "several" else None)
        if self.label_type == "several":
            return [self._resolve_name(item) for item in items]
        if len(items) > 1:
            raise UserError(
                f"An example has {len(items)} labels, and the task has one per text. Set label_type: several"
            )
        if not items or (self.settings.names and items == ["-1"]):  # Hub datasets mark unlabelled rows with -1.
            return None
        return self._resolve_name(items[0])

    @override
    def _build_model_labels(self, names: list[str], example_count: int) -> list[str]:
        self._check_label_count(names)
        if example_count >= 20 and len(names) > 0.9 * example_count:
            raise UserError("Nearly every example has a label of its own. Does task.label name the right column?")
        return names


class GroupLabelParser(TableLabelParser):
    """Parses the label cell for an embedding model: a pair's similarity score, or a single text's group."""

    @override
    def _infer_format(self, examples: list[Example]) -> None:
        if len(self.settings.label or []) > 1:
            raise UserError("task.label names several columns, which needs `classify` with label_type `several`")
        has_labels = any(example.label[0].strip() for example in examples)
        self.label_type = "number" if self.settings.pair and has_labels else "one"
        self._has_decimal_names = has_version_numbers({example.label[0].strip() for example in examples})

    @override
    def _parse_label(self, example: Example) -> Any:
        """Texts with the same set of labels form a group."""
        if self.label_type == "number":
            return super()._parse_label(example)
        cell = example.label[0].strip()
        names = [cell] if parse_indicator_vector(cell) else sorted(split_cell(cell, None))
        return ", ".join(map(self._resolve_name, names)) or None

    @override
    def get_model_labels(self, train: list[Example]) -> list[str]:
        return []


def _is_numeric_column(numbers: list[str], cell_count: int) -> bool:
    """Among decimals, a non-numeric cell is an error to report. Integers may be classes beside named ones."""
    has_decimals = any(not parse_number(cell).is_integer() for cell in numbers)
    return len(numbers) > (0.5 if has_decimals else 0.9) * cell_count
