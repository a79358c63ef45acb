"""The implementation of `stillroom.inspect`: validate the request, and find the texts to search for a word."""

from collections.abc import Iterator

from pydantic import ValidationError

from stillroom.common.errors import UserError
from stillroom.common.run_layout import OUTPUT_MARKER
from stillroom.common.storage import StoragePath
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.documents import read_documents
from stillroom.data.readers.hub import is_hub_dataset
from stillroom.data.readers.rows import Row
from stillroom.data.row_blocks import clean_block, group_rows
from stillroom.inspection.page import Inspection
from stillroom.inspection.word_senses import WordOccurrence, find_occurrences
from stillroom.pretrain.corpus.settings import CorpusSettings
from stillroom.pretrain.corpus.texts import read_corpus_texts
from stillroom.tasks.dataset import load_examples
from stillroom.tasks.examples import Example

MAX_TEXT_CHARACTERS = 100_000
MAX_TOP_K = 100


def inspect_models(
    models: list[str],
    text: str | None,
    pair: str | None,
    word: str | None,
    corpus: list[str],
    columns: list[str] | None,
    top_k: int,
    encoding: str | None = None,
) -> Inspection:
    """Run `models` on `text` and `pair`, and on the occurrences of `word`, listing `top_k` entries of each result.

    `corpus` names runs or files to search for `word`; `columns` and `encoding` specify how to read those files.
    """
    if not all(isinstance(value, str | None) for value in (text, pair, word)):
        raise UserError("`text`, `pair` and `word` must each be one string")
    word = (word or "").strip() or None
    example = Example(text, pair or None) if text and text.strip() else None
    texts = example.texts if example else ()
    if not (example or word):
        raise UserError("Give a text, a --word or both")
    if (corpus or columns) and not word:
        raise UserError("--corpus and --column need --word, the word to search for")
    if sum(map(len, texts)) > MAX_TEXT_CHARACTERS:
        raise UserError(f"The text must have at most {MAX_TEXT_CHARACTERS:,} characters")
    if not 1 <= top_k <= MAX_TOP_K:
        raise UserError(f"--top is {top_k}, but it must be from 1 to {MAX_TOP_K}")
    if any(value.encode(errors="ignore").decode() != value for value in (*texts, word or "")):
        raise UserError("A text is not valid Unicode")

    target: WordOccurrence | None = None
    occurrences = []
    if word:
        target = next(iter(find_occurrences(word, texts)), None)
        if texts and not target:
            raise UserError(f"The text does not contain the word {word!r}")
        corpus_texts = _iterate_corpus_texts(corpus or [_find_run_directory(models)], columns, encoding, word)
        occurrences = find_occurrences(word, corpus_texts)
        if not occurrences:
            raise UserError(f"The corpus does not contain the word {word!r}")

    from stillroom.inspection.views import ModelInspector

    views = [ModelInspector(model, top_k).build_view(example, target, occurrences) for model in models]
    return Inspection(texts, word, len(occurrences), views)


def _find_run_directory(models: list[str]) -> str:
    """A run keeps its bundle one level below its output directory, and its other models two levels below."""
    for path in map(StoragePath.parse, models):
        for directory in (path.parent, path.parent.parent):
            if path.exists() and _is_run_directory(directory):
                return directory.uri
    raise UserError("Give --corpus: the files, or the output directory of a run, to search for the word")


def _iterate_corpus_texts(
    names: list[str], columns: list[str] | None, encoding: str | None, word: str
) -> Iterator[str]:
    """The page quotes these texts, so they are always cleaned."""
    for name in names:
        if not is_hub_dataset(name) and _is_run_directory(StoragePath.parse(name)):
            yield from _read_run_texts(StoragePath.parse(name))
            continue
        try:
            source = CorpusSettings(files=[name], text=columns, encoding=encoding)
        except ValidationError as error:
            raise UserError(f"Invalid --column or --encoding: {error.errors()[0]['msg']}") from None
        yield from _read_file_texts(source, word.casefold())


def _is_run_directory(path: StoragePath) -> bool:
    return not path.get_info().is_file and (path / OUTPUT_MARKER).exists()


def _read_run_texts(run: StoragePath) -> Iterator[str]:
    if (run / "corpus/manifest.json").exists():
        yield from read_corpus_texts(run / "corpus")
    elif (examples := run / "finetune/examples/train.jsonl").exists():
        yield from (text for example in load_examples(examples) for text in example.texts)


def _read_file_texts(source: CorpusSettings, folded_word: str) -> Iterator[str]:
    for file in find_source_files(source).files:
        cleaner = Cleaner(source.adapt_to_format(file.format))
        _, rows = read_documents(file, source, split_short_files=True)
        for block in group_rows(file, (row for row in rows if isinstance(row, Row))):
            if any(folded_word in cell.casefold() for row in block.rows for cell in row.cells):
                yield from (document.text for document in clean_block(cleaner, block))
