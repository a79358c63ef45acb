"""Runs or resumes `stillroom predict` for an output directory or a Ray job."""

import hashlib
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillroom.common.errors import UserError
from stillroom.common.progress import track_progress
from stillroom.common.run_layout import find_owning_run
from stillroom.common.storage import SCHEMES, StoragePath
from stillroom.common.version import VERSION
from stillroom.data.input_identity import compute_file_identity
from stillroom.data.readers.input_file import InputFile
from stillroom.inference.bulk import parts
from stillroom.inference.bulk.executors import write_parts_locally, write_parts_on_ray
from stillroom.inference.bulk.merging import concatenate_parts, unify_parquet_parts
from stillroom.inference.bulk.part_directory import STATE_DIRECTORY, PartDirectory
from stillroom.inference.input_files import find_input_files, keep_column_types
from stillroom.inference.prediction_output import open_prediction_file
from stillroom.inference.prediction_request import PredictionRequest
from stillroom.inference.prediction_rows import get_prediction_keys
from stillroom.inference.prediction_summary import PredictionSummary
from stillroom.inference.prediction_writers import select_writer
from stillroom.inference.predictor import Predictor
from stillroom.models.source import ModelSource

logger = logging.getLogger(__name__)


def run_bulk_job(request: PredictionRequest, output: str) -> PredictionSummary:
    """Write the predictions of `request` to `output`, skipping the parts that an earlier attempt finished.

    The parts of a single file are kept in a hidden directory beside it until they have been concatenated.
    """
    target, is_directory = StoragePath.parse(output), request.writes_directory
    if is_directory:
        writer = select_writer(Path(output, "part"), request.output_format or "parquet")
        if target.is_local and (run_directory := find_owning_run(Path(target.uri, "part"))):
            raise UserError(f"{output} is among the files that the run in {run_directory} manages. Choose another one")
    else:
        writer = select_writer(Path(output), request.output_format)
    parts_path = target if is_directory else target.parent / f".{target.name}.parts"
    files = _find_files(request, parts_path)
    writer = keep_column_types(writer, files, request.columns)
    is_final_format = is_directory or writer.output_format == "parquet"
    part_writer = writer if is_final_format else select_writer(Path("part.jsonl"), None)

    with ExitStack() as stack:
        stream = None if is_directory else stack.enter_context(open_prediction_file(output, request.model, files))
        source = ModelSource.from_name(request.model)
        request = replace(request, model=f"{source.name}@{source.revision}" if source.revision else source.name)
        predictor = request.load_model()
        if request.device == "cuda" and predictor.bundle_metadata:
            raise UserError("A bundle runs on CPUs. For --device cuda, give its model, such as RUN/distill/model")
        files_hash = _hash_files(files)
        fingerprint = _describe_options(request, source, part_writer.output_format) | {"the input files": files_hash}
        keys = get_prediction_keys(predictor.task, request.top)
        directory = PartDirectory(parts_path, fingerprint, part_writer, keys)
        stack.enter_context(directory.open_for_job(request.overwrite))
        summaries = _write_missing_parts(request, predictor, files, directory)

        summary = PredictionSummary()
        for part_summary in summaries.values():
            summary.merge(part_summary)
        if _hash_files(_refresh_files(files)) != files_hash:
            raise UserError("An input changed during the job. Run it with --overwrite when nothing is writing to them")
        summary.require_predictions()
        paths = list(map(directory.get_part_path, summaries))
        if part_writer.output_format == "parquet":
            unify_parquet_parts(paths)
        if stream:
            concatenate_parts(paths, writer, stream, keys)
        else:
            directory.mark_complete()
    if not is_directory:
        for path in [*paths, parts_path]:  # the state goes last, so that a rerun still recognizes the directory
            path.delete()
    return summary


def _write_missing_parts(
    request: PredictionRequest, predictor: Predictor, files: list[InputFile], directory: PartDirectory
) -> dict[str, PredictionSummary]:
    """Return the summaries of all parts by name, in the order of the input."""
    summaries = directory.read_finished_parts()
    for summary in summaries.values():
        summary.resumed_row_count = summary.row_count
    if summaries:
        row_count = sum(summary.row_count for summary in summaries.values())
        logger.info(f"Resuming: {row_count:,} rows are already in {directory.path}")
    reader = parts.PartReader(predictor.task, predictor.cleaner, request.columns, len(files) > 1, frozenset(summaries))
    if request.uses_ray:
        results = write_parts_on_ray(request, bool(predictor.bundle_metadata), files, reader, directory)
    else:
        results = write_parts_locally(predictor, request.top, files, reader, directory)
    with closing(results):
        summaries.update(track_progress(results, "predict", lambda part: part.summary.row_count))
    return dict(sorted(summaries.items()))


def _find_files(request: PredictionRequest, parts_path: StoragePath) -> list[InputFile]:
    """An output directory may be inside an input directory, but its parts are never inputs."""
    files = find_input_files(request.files, request.encoding, request.output)
    if (parts_path / STATE_DIRECTORY).exists():
        files = [file for file in files if file.location.parent != parts_path]
    if not files:
        raise UserError(f"{', '.join(request.files)} matches no file outside the output directory")
    return files


def _describe_options(request: PredictionRequest, source: ModelSource, part_format: str) -> dict[str, Any]:
    return {
        "the version of Stillroom": [VERSION, parts.MAX_PART_ROWS, parts.MAX_PART_CHARACTERS],
        "the model": source.get_inference_identity(),
        "--text": request.columns.text,
        "--pair": request.columns.pair,
        "--keep": request.columns.keep,
        "--format": part_format,
        "--encoding": request.encoding,
        "--top": request.top,
        "--prompt-name": request.prompt_name,
        "the sampling options": request.sampling and request.sampling.model_dump(),
    }


def _refresh_files(files: list[InputFile]) -> list[InputFile]:
    """A file in a bucket is identified by its size and time."""
    return [
        replace(file, size=(info := file.location.get_info()).size, mtime_ns=info.mtime_ns)
        if file.location.uri.startswith(SCHEMES)
        else file
        for file in files
    ]


def _hash_files(files: list[InputFile]) -> str:
    """Every part is checked against the fingerprint, so it holds a hash instead of a list that grows with `files`."""
    return hashlib.sha256(ascii([(file.name, compute_file_identity(file)) for file in files]).encode()).hexdigest()
