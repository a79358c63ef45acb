"""`stillroom export`: exports any model directory, and selects the examples that validate the bundle."""

import logging
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any

from stillroom.common.errors import UserError
from stillroom.common.output_file import create_output_directory
from stillroom.common.storage import StoragePath
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.export.bundle_writer import MAX_PARITY_EXAMPLES, build_examples_from_texts, write_bundle
from stillroom.export.settings import ExportSettings
from stillroom.inference.loading import load_predictor
from stillroom.inference.predictor import Predictor
from stillroom.inference.torch_backend import TorchBackend
from stillroom.models.architectures import TASK_ARCHITECTURES, is_general_path, require_architecture
from stillroom.pipeline.docstrings import iter_docstrings
from stillroom.tasks.examples import Example
from stillroom.tasks.settings import TaskSettings
from stillroom.tasks.task import TrainableTask
from stillroom.tasks.types.sequence_classification import ClassificationDatasetBuilder

logger = logging.getLogger(__name__)

NO_CLEANING = CleaningSettings(html=False, mail=False, redact=False)
CALIBRATION_STRIDE = 5


def export_model(
    model_name: str, bundle_directory: str, data_files: list[str], columns: dict[str, Any], settings: ExportSettings
) -> None:
    """Export a model as a bundle.

    Args:
        model_name: A model directory or a Hub name.
        bundle_directory: The directory to create. It must be missing or empty.
        data_files: Held-out examples for the parity check. If empty, Python's docstrings are used.
        columns: The `text`, `pair` and `label` columns and the `encoding` of `data_files`; None selects the default.
        settings: The precision and the parity thresholds.
    """
    with _create_bundle_directory(bundle_directory) as directory:
        model = load_predictor(model_name)
        if model.task.is_causal:
            raise UserError(f"{model_name} is a decoder, and only encoders can be exported")
        if not isinstance(model.backend, TorchBackend):
            raise UserError(f"{model_name} is a bundle already")
        if not is_general_path(model.backend.model_type):
            require_architecture(model.backend.model_type, TASK_ARCHITECTURES, "Export")
        examples = _read_examples(model, data_files, columns) if data_files else build_fallback_examples(model)
        parity_examples, calibration_examples = split_calibration_examples(examples)
        write_bundle(model, parity_examples, calibration_examples, settings, directory, uses_docstrings=not data_files)
    logger.info(f"The bundle is in {bundle_directory}. Next: stillroom serve {bundle_directory}")


def _create_bundle_directory(name: str) -> AbstractContextManager[Path]:
    target = StoragePath.parse(name)
    if target.is_local:
        return create_output_directory(Path(name).expanduser())
    if target.get_info().is_file or target.list_children():
        raise UserError(f"{name} already exists and is not an empty directory. Choose another one")
    return target.stage_for_write()


def split_calibration_examples(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Split `examples` into parity and calibration examples. Files are often sorted, so both are strided samples."""
    sample = examples[:: len(examples) // MAX_PARITY_EXAMPLES + 1]
    parity_examples = [example for position, example in enumerate(sample, 1) if position % CALIBRATION_STRIDE]
    return parity_examples, sample[CALIBRATION_STRIDE - 1 :: CALIBRATION_STRIDE] or sample


def build_fallback_examples(model: Predictor) -> list[Example]:
    """Return examples for `model` made from Python's docstrings, for use when the user supplied no text."""
    logger.info("No text was given for the parity check, so it uses Python's docstrings. To use your text, give --data")
    texts = [text[:300] for text in islice(iter_docstrings(), 0, 3000, 4)]
    return build_examples_from_texts(texts, model.task)


def _read_examples(model: Predictor, data_files: list[str], columns: dict[str, Any]) -> list[Example]:
    """Read the files of a token-level task as in training, unless --text names a column of plain text."""
    task, config, is_token_level = model.task, model.task.config, model.task.output_level == "token"
    given = {key: value for key, value in columns.items() if value}
    is_plain_text = not isinstance(task, TrainableTask) or (is_token_level and "text" in given and "label" not in given)
    if "pair" in given and not task.accepts_pair:
        raise UserError("This model takes one text, not a pair")
    if is_token_level and task.reads_pairs and given.keys() - {"encoding"} and not is_plain_text:
        raise UserError("For questions, give --text and --pair, or no columns at all")
    keys = {"kind": config.kind, "train": data_files, "finetune": False} | given
    cleaner = model.cleaner or Cleaner(NO_CLEANING)
    if isinstance(task, TrainableTask) and not is_plain_text:
        settings = TaskSettings.model_validate({"text": config.text, "pair": config.pair} | keys)
        builder = task.dataset_builder(settings, cleaner, config)
    else:  # it reads any table or text file
        builder = ClassificationDatasetBuilder(TaskSettings.model_validate(keys), cleaner, None)
    try:
        examples = builder.read_splits()["train"]
    except UserError as error:
        if is_token_level and not is_plain_text:
            raise UserError(f"{error} If the file is plain text, give --text COLUMN.") from None
        raise
    for note in builder.notes:
        logger.info(note)
    if not examples:
        raise UserError(f"There is no text in {', '.join(data_files)}")
    if is_plain_text and examples[0].pair is None:
        return build_examples_from_texts([example.text for example in examples], task)
    if is_plain_text or task.is_bi_encoder:
        return [example._replace(label=None) for example in examples]
    return examples
