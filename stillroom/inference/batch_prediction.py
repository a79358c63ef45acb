"""Implements `stillroom predict` for one output stream: one row per input, in input order."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from stillroom.common.errors import UserError
from stillroom.common.output_file import FileReference, is_same_file
from stillroom.common.progress import track_progress
from stillroom.inference.line_inputs import parse_lines, read_available_lines
from stillroom.inference.prediction_output import list_local_inputs, open_prediction_file
from stillroom.inference.prediction_request import PredictionRequest
from stillroom.inference.prediction_rows import InputItem, Record, get_prediction_keys, predict_rows
from stillroom.inference.prediction_summary import PredictionSummary
from stillroom.inference.prediction_writers import select_writer
from stillroom.inference.predictor import Predictor

if TYPE_CHECKING:
    from stillroom.data.readers.input_file import InputFile


@dataclass(frozen=True)
class _Inputs:
    read_groups: Callable[[Predictor], Iterable[Iterable[InputItem]]]
    """Each group's rows are written before the next group is read."""
    files: "list[InputFile]" = field(default_factory=list)
    streams: list[FileReference] = field(default_factory=list)


def write_predictions(request: PredictionRequest) -> PredictionSummary:
    """Write a row for each input of `request`. Its arguments are validated, and its output is locked, first."""
    output, summary = request.output, PredictionSummary()
    writer = select_writer(Path(output) if output else None, request.output_format)
    with ExitStack() as stack:
        inputs = _open_inputs(request, stack)
        if output:
            stream = stack.enter_context(open_prediction_file(output, request.model, inputs.files, inputs.streams))
        else:
            stream, sources = sys.stdout.buffer, [*list_local_inputs(request.model, inputs.files), *inputs.streams]
            if any(is_same_file(sys.stdout, source) for source in sources):
                raise UserError("Standard output is redirected to an input file. Choose another output")
        if inputs.files:
            from stillroom.inference.input_files import keep_column_types

            writer = keep_column_types(writer, inputs.files, request.columns)
        predictor = request.load_model()

        def generate_rows() -> Iterator[Record]:
            for items in inputs.read_groups(predictor):
                yield from summary.count_rows(predict_rows(predictor, items, request.top))
                stream.flush()
            summary.require_predictions()

        shows_progress = output or not (request.texts or sys.stdout.isatty())
        rows = track_progress(generate_rows(), "predict") if shows_progress else generate_rows()
        writer(rows, stream, get_prediction_keys(predictor.task, request.top))
    return summary


def _open_inputs(request: PredictionRequest, stack: ExitStack) -> _Inputs:
    """`stack` closes an opened pipe."""
    is_pipe = len(request.files) == 1 and _is_special_file(Path(request.files[0]))
    if request.files and not is_pipe:
        from stillroom.inference.input_files import find_input_files, read_input_items

        files = find_input_files(request.files, request.encoding, request.output)
        return _Inputs(lambda model: [read_input_items(files, model.task, model.cleaner, request.columns)], files)
    if request.columns.is_specified:
        raise UserError("--text, --pair and --keep name the columns of a file. Save the input to a file first")
    if request.texts:
        return _Inputs(lambda model: [parse_lines(request.texts, model.task)])
    source = stack.enter_context(Path(request.files[0]).open("rb")) if is_pipe else sys.stdin.buffer  # noqa: SIM115
    line_groups = read_available_lines(source, request.encoding or "utf-8-sig")
    return _Inputs(lambda model: (parse_lines(lines, model.task) for lines in line_groups), streams=[source])


def _is_special_file(path: Path) -> bool:
    return path.exists() and not (path.is_file() or path.is_dir())
