"""`stillroom init`: samples the input files and writes a short recipe that runs."""

import json
import logging
import math
import re
import textwrap
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from stillroom.common.errors import UserError
from stillroom.common.output_file import open_output_file
from stillroom.common.storage import StoragePath
from stillroom.common.terminal import make_printable
from stillroom.data.cleaning.cleaner import Cleaner, CleaningResult
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.documents import read_documents
from stillroom.data.readers.hub import is_hub_dataset
from stillroom.data.readers.input_file import COMPRESSIONS, NON_PROSE_FORMATS, InputFile, get_format_from_name
from stillroom.data.readers.rows import Row, format_column_names
from stillroom.data.readers.settings import FileFormat
from stillroom.data.readers.tables import TABLE_FORMATS, read_table_columns
from stillroom.data.row_blocks import clean_block, group_rows
from stillroom.pipeline.cleaning_preview import describe_cleaning
from stillroom.pipeline.column_detection import detect_columns, find_partial_label_column
from stillroom.pipeline.task_detection import DetectedTask, detect_task
from stillroom.pretrain.corpus.inputs import check_columns
from stillroom.pretrain.corpus.removal_stats import RemovalStatistics, describe_removals
from stillroom.pretrain.corpus.settings import CorpusSettings

logger = logging.getLogger(__name__)

MAX_SAMPLED_FILES = 20
MAX_SAMPLED_ROWS = 1000
MAX_PREVIEW_CHARACTERS = 400
REMOVAL_EXAMPLE_COUNT = 2
MAX_LABELLED_FRACTION_FOR_PRETRAINING = 0.5
ENGLISH_WORDS = {"the", "to", "and", "of", "is", "it", "my", "not", "for", "that", "with", "how", "can", "you", "this"}
ENGLISH_MODEL = "google-bert/bert-base-uncased"
MULTILINGUAL_MODEL = "google-bert/bert-base-multilingual-cased"
CODE_MODEL = "answerdotai/ModernBERT-base"

RECIPE_TEMPLATE = """\
# Run it with: stillroom run {path}
output: {output}
model: {model}

corpus:  # quoted replies, personal data and duplicates are removed by default
  files: {files}
{source_keys}  # replay: general/*.txt  # general text to mix in, so that the model does not forget it

{pretrain}

{task}distill: {{}}  # the student's size follows from the teacher and the task; or {{student: {{speedup: 10}}}}

export: {{}}  # a bundle for `stillroom serve`
"""

PRETRAIN_SECTION = "pretrain: {}  # length and learning rate follow from the corpus; for a quick trial: {steps: 100}"
DISABLED_PRETRAIN_SECTION = (
    "# pretrain: {}  # adapts the model first; worthwhile once the corpus has much unlabelled text"
)


def write_recipe(patterns: Sequence[str], path: Path, encoding: str | None = None) -> None:
    """Write a recipe for `patterns` (files, directories or globs) to `path`, and log a preview of the cleaning.

    The files are decoded with `encoding`, which the recipe repeats.
    """
    if path.exists():
        raise UserError(f"{path} exists already. Remove it, or choose another name for the recipe")
    patterns = _expand_code_directories(list(patterns))
    files, skipped_names = find_source_files(CorpusSettings(files=patterns, encoding=encoding))
    sampled_files = files[:: math.ceil(len(files) / MAX_SAMPLED_FILES)]
    tables = [file for file in sampled_files if file.format in TABLE_FORMATS and read_table_columns(file)]
    text_columns, label_column = detect_columns(tables) if tables else (None, None)
    if text_columns and not label_column and len(tables) > 1:
        label_column = find_partial_label_column(tables, text_columns)
    settings = CorpusSettings(files=patterns, text=text_columns, encoding=encoding)
    check_columns(files, settings)
    results, removals = _clean_sample(sampled_files, settings)
    kept_results = [(original, result) for original, result in results if not result.drop_reason]
    if not kept_results:
        raise UserError(f"There is no text in {', '.join(patterns)}")
    if len(files) == len(results) == 1:
        raise UserError(f"{files[0].name} is one document, and a corpus needs at least two. Add files or text")

    logger.info(f"Found {len(files):,} {'file' if len(files) == 1 else 'files'}")
    if skipped_names:
        logger.info(f"Not read: {_format_preview(', '.join(skipped_names))}")
    if text_columns:
        label_description = repr(label_column) if label_column else "none found"
        logger.info(f"Text: {format_column_names(text_columns)}. Label: {label_description}")
    task = detect_task(patterns, files, text_columns, label_column) if text_columns and label_column else None
    if task and task.problem:
        logger.info(f"The recipe's task is commented out: {_format_preview(task.problem)}")
    for paragraph in describe_cleaning(kept_results):
        logger.info(f"\n{paragraph}")
    _log_removals(removals, len(results))

    model = _select_model({file.format for file in sampled_files}, [result.text for _, result in kept_results])
    recipe = _render_recipe(path, settings, task, model)
    with open_output_file(path) as stream:
        stream.write(recipe.encode())
    logger.info(f"\nWrote {path}. Next: stillroom run {path}")


def _clean_sample(
    files: list[InputFile], settings: CorpusSettings
) -> tuple[list[tuple[str, CleaningResult]], RemovalStatistics]:
    """Clean the first rows of `files`, and return (original text, result) pairs and the totals of each rule."""
    results, removals = [], RemovalStatistics()
    for file in files:
        cleaner = Cleaner(settings.adapt_to_format(file.format))
        _, rows = read_documents(file, settings, split_short_files=len(files) == 1)
        rows = islice(rows, MAX_SAMPLED_ROWS // len(files))
        for block in group_rows(file, (row for row in rows if isinstance(row, Row))):
            for row, result in zip(block.rows, clean_block(cleaner, block), strict=True):
                results.append((" ".join(row.cells), result))
                removals.add_document(result, file, row.line)
    return results, removals


def _log_removals(removals: RemovalStatistics, document_count: int) -> None:
    lines = list(describe_removals(removals.to_dict(), REMOVAL_EXAMPLE_COUNT))
    if lines:
        logger.info(f"\nRemoved from a sample of {document_count:,} documents, with each rule's largest removals:")
    for line in lines:
        indent = "    " if line.startswith(" ") else "  "
        logger.info(indent + _format_preview(line))


def _render_recipe(path: Path, settings: CorpusSettings, task: DetectedTask | None, model: str) -> str:
    encoding_key = f"  encoding: {settings.encoding}\n" if settings.encoding else ""
    text_key = f"  text: {_quote_yaml(settings.text)}\n" if settings.text else ""
    is_mostly_labelled = task and not task.problem and task.labelled_fraction > MAX_LABELLED_FRACTION_FOR_PRETRAINING
    return RECIPE_TEMPLATE.format(
        path=_format_preview(str(path)),
        output=_quote_yaml(f"runs/{path.stem}"),
        model=model,
        files=_quote_yaml(settings.files),
        source_keys=text_key + encoding_key,
        pretrain=DISABLED_PRETRAIN_SECTION if is_mostly_labelled else PRETRAIN_SECTION,
        task=f"{_render_task(task, encoding_key)}\n" if task else "",
    )


def _render_task(task: DetectedTask, encoding_key: str) -> str:
    keys = "".join(f"  {key}: {_quote_yaml(value)}\n" for key, value in task.section.items())
    section = f"task:  # a classifier; check that `label` is the column to predict\n{keys}{encoding_key}"
    return textwrap.indent(f"{_format_preview(task.problem)}\n{section}", "# ") if task.problem else section


def _expand_code_directories(patterns: list[str]) -> list[str]:
    """Replace directories with globs for their code or sequence files, if those are most of their bytes.

    File discovery skips such files in a directory that also contains prose.
    """
    files, skipped_names = find_source_files(CorpusSettings(files=patterns))
    code_names = [
        name for name in skipped_names if get_format_from_name(name) in NON_PROSE_FORMATS and not is_hub_dataset(name)
    ]
    if sum(StoragePath.parse(name).get_info().size for name in code_names) <= sum(file.size for file in files):
        return patterns
    directories = [pattern.rstrip("/") for pattern in patterns]
    globs = {
        f"{directory}/**/*{_get_extension(name)}"
        for name in code_names
        for directory in directories
        if name.startswith(directory)
    }
    return sorted(globs) or patterns


def _get_extension(name: str) -> str:
    """Return the format's suffix, followed by the compression's if there is one."""
    suffix_count = 2 if name.endswith(tuple(COMPRESSIONS)) else 1
    return "".join(Path(name).suffixes[-suffix_count:])


def _select_model(formats: set[FileFormat], texts: list[str]) -> str:
    """Return the YAML that follows `model:`."""
    if formats == {"fasta"}:
        is_protein = len(set("".join(text[:1000] for text in texts).upper())) > 15
        tokenizer_type = "characters" if is_protein else "kmer"
        return f"{{architecture: modernbert}}  # from scratch\nvocabulary: {{kind: {tokenizer_type}}}"
    prose_model = ENGLISH_MODEL if _is_english(texts) else MULTILINGUAL_MODEL
    name = CODE_MODEL if formats == {"code"} else prose_model
    return f"{name}  # a Hub name or a directory"


def _is_english(texts: list[str]) -> bool:
    words = re.findall(r"[^\W\d_]+", " ".join(text[:1000] for text in texts).lower())
    return sum(word in ENGLISH_WORDS for word in words) > 0.04 * len(words)


def _format_preview(text: str) -> str:
    return make_printable(text, MAX_PREVIEW_CHARACTERS)


def _quote_yaml(value: str | list[str]) -> str:
    """Return `value` as JSON, which is valid YAML once non-printable characters are escaped."""
    serialized = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in serialized)
