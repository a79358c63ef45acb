"""Writes suggestions in a form that, once labelled, can be a recipe's `task.train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from stillroom.common.errors import UserError
from stillroom.common.output_file import check_output_path, open_output_file
from stillroom.data.readers.discovery import find_files
from stillroom.data.readers.header_detection import has_columns
from stillroom.data.readers.records import Record as FileRecord
from stillroom.data.readers.tables import read_table_columns, read_table_records
from stillroom.inference.prediction_rows import ColumnSelection, Record
from stillroom.inference.records import JoinedCells
from stillroom.labelling import label_studio
from stillroom.labelling.pool import Candidate
from stillroom.labelling.tables import check_suffix, write_rows
from stillroom.tasks.task import Prediction, Task, TrainableTask


class Suggestion(NamedTuple):
    """A text to label."""

    candidate: Candidate
    prediction: Prediction | None
    """None for a model that predicts no labels."""


@dataclass(frozen=True)
class SuggestionWriter:
    """Writes a table with an empty `label_column` to `path`, or for a .json file a Label Studio import."""

    path: Path | None
    label_column: str
    model_name: str

    def check_output(self, input_paths: list[Path]) -> None:
        """Raise `UserError` if writing would replace one of `input_paths`, or labels that someone has entered."""
        if self.path is None:
            return
        check_suffix(self.path)
        for path in filter(None, (self.path, self._interface_path)):
            check_output_path(path, input_paths)
        if self.path.is_file() and self.path.stat().st_size and self._has_entered_labels():
            raise UserError(f"{self.path} has labels, and writing it would destroy them. Choose another output")

    def write(self, suggestions: list[Suggestion], task: Task, columns: ColumnSelection) -> dict[str, Any]:
        """Write `suggestions` for `task`, which were read from `columns`. Return their rows and the files written."""
        inputs = [_format_inputs(suggestion.candidate, task, columns) for suggestion in suggestions]
        rows = [
            self._format_row(suggestion, cells, task) for suggestion, cells in zip(suggestions, inputs, strict=True)
        ]
        if self.path and self._interface_path:
            tasks = [
                self._format_task(suggestion, cells, task)
                for suggestion, cells in zip(suggestions, inputs, strict=True)
            ]
            write_rows(self.path, (), tasks)
            with open_output_file(self._interface_path) as stream:
                stream.write(label_studio.build_interface(task, list(inputs[0]), self.label_column).encode())
        elif self.path:
            write_rows(self.path, dict.fromkeys(column for row in rows for column in row), rows)
        return {"files": [str(path) for path in (self.path, self._interface_path) if path], "suggestions": rows}

    @property
    def _interface_path(self) -> Path | None:
        is_import = self.path and self.path.suffix.lower() == ".json"
        return self.path.with_suffix(".interface.xml") if self.path and is_import else None

    def _has_entered_labels(self) -> bool:
        [file] = find_files(str(self.path)).files
        header = read_table_columns(file)
        columns = [name for name in header if has_columns([self.label_column, "annotations"], [name])]
        records = read_table_records(file, columns) if columns else ()
        return any(row.fields.get(name) for row in records if isinstance(row, FileRecord) for name in columns)

    def _format_row(self, suggestion: Suggestion, inputs: Record, task: Task) -> Record:
        """The guess is not put in the label column, where it would be trained on without review."""
        row = inputs | {self.label_column: None}
        if prediction := suggestion.prediction:
            row["guess"] = cast(TrainableTask, task).format_prediction(prediction)
            row |= {"score": round(prediction["score"], 4)} if "score" in prediction else {}
        return row | {
            f"input_{key}" if key in row else key: value for key, value in suggestion.candidate.fields.items()
        }

    def _format_task(self, suggestion: Suggestion, inputs: Record, task: Task) -> Record:
        candidate, prediction = suggestion
        record: Record = {"data": candidate.fields | inputs}
        if prediction:
            converted = label_studio.build_prediction(
                cast(TrainableTask, task), candidate.example, prediction, self.label_column, list(inputs)[-1]
            )
            record["predictions"] = [{"model_version": self.model_name} | converted]
        return record


def _format_inputs(candidate: Candidate, task: Task, columns: ColumnSelection) -> Record:
    """Return the candidate's cells under the names of the training columns, if it has a cell for each."""
    inputs: Record = {}
    for text, default_name, training_names, given_names in zip(
        candidate.example.texts, ("text", "pair"), task.input_columns, (columns.text, columns.pair), strict=False
    ):
        cells = text.cells if isinstance(text, JoinedCells) and task.output_level != "token" else [text]
        names = next((names for names in (training_names, given_names) if len(names or ()) == len(cells)), None)
        inputs |= zip(names or [default_name], map(str, cells), strict=True)
    return inputs
