"""The rows of `stillroom predict`: their types, their columns, and how an input becomes one."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stillroom.common.errors import UserError
from stillroom.inference.predictor import Predictor
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Task

type Record = dict[str, Any]
type InputItem = tuple[Record, Any]
"""The input fields that the output row repeats, and the model input, which is None if the fields include `error`."""


@dataclass(frozen=True)
class ColumnSelection:
    """The values of `--text`, `--pair` and `--keep`."""

    text: list[str] | None
    pair: list[str] | None
    keep: list[str]

    @property
    def is_specified(self) -> bool:
        """Whether any of the three options was given."""
        return bool(self.text or self.pair or self.keep)


def get_prediction_keys(task: Task, top: int) -> list[str]:
    """Return the keys of a prediction of `task` with `top` alternatives."""
    return [*task.prediction_keys, task.top_k_key] if top and task.top_k_key else list(task.prediction_keys)


def predict_rows(predictor: Predictor, items: Iterable[InputItem], top: int) -> Iterator[Record]:
    """Yield a row for each of `items`, in order, with an `error` or `predictor`'s prediction and `top` alternatives."""
    pending_rows: deque[Record] = deque()

    def select_valid_examples() -> Iterator[Example]:
        for row, model_input in items:
            pending_rows.append(row)
            try:
                if "error" not in row:
                    example = predictor.parse_input(model_input)
                    if not any(map(str.strip, example.texts)):
                        raise UserError("There is no text")
                    yield example
            except UserError as error:
                row["error"] = str(error)

    for prediction in predictor.stream_examples(select_valid_examples(), top):
        while "error" in pending_rows[0]:
            yield pending_rows.popleft()
        yield pending_rows.popleft() | prediction
    yield from pending_rows
