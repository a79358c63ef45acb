"""Validate the input files of a corpus before Ray starts, and identify them for the fingerprint."""

from collections import defaultdict

from stillroom.common.errors import UserError
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.input_identity import compute_file_identity
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.documents import resolve_text_columns
from stillroom.data.readers.input_file import NON_PROSE_FORMATS, InputFile, get_format_from_name
from stillroom.data.readers.settings import InputSettings
from stillroom.data.readers.tables import TABLE_FORMATS
from stillroom.pretrain.corpus.settings import DOMAIN_SOURCE, CorpusSettings

MAX_CHECKED_LOCAL_FILES = 200
MAX_CHECKED_REMOTE_FILES = 3


def check_inputs(settings: CorpusSettings) -> dict[str, str]:
    """Validate the sources in `settings`, and return `compute_corpus_identities(settings)`."""
    for source in settings.get_sources().values():
        files = find_source_files(source).files
        if not any(file.size for file in files):
            raise UserError(f"There is no text in {', '.join(source.files)}")
        check_columns(files, source)
    return compute_corpus_identities(settings)


def compute_corpus_identities(settings: CorpusSettings) -> dict[str, str]:
    """Return the identity of each file in `settings` by source and base name, so that the files may be moved."""
    identities: dict[str, list[str]] = defaultdict(list)
    for source_name, source in settings.get_sources().items():
        for file in find_source_files(source).files:
            name = file.location.name if source_name == DOMAIN_SOURCE else f"{file.location.name} of {source_name}"
            identities[name].append(compute_file_identity(file))
    return {name: " ".join(sorted(file_identities)) for name, file_identities in identities.items()}


def check_columns(files: list[InputFile], source: InputSettings) -> None:
    """Check that the first `files` have the text columns of `source`. The others are checked when they are read."""
    local_files = [file for file in files if file.location.is_local][:MAX_CHECKED_LOCAL_FILES]
    remote_files = [file for file in files if not file.location.is_local][:MAX_CHECKED_REMOTE_FILES]
    for file in local_files + remote_files:
        if file.format in TABLE_FORMATS:
            resolve_text_columns(file, source.text)


def build_default_cleaner(settings: CorpusSettings) -> Cleaner:
    """Return the cleaner to store with models trained on `settings`.

    If all files are source code, or all are sequences, the model's inputs are assumed to have that format too.
    """
    files = find_source_files(settings).files
    formats = {file.explicit_format or get_format_from_name(file.name) for file in files}
    is_non_prose = len(formats) == 1 and formats.issubset(NON_PROSE_FORMATS)
    return Cleaner(settings.adapt_to_format(files[0].format if is_non_prose else None))
