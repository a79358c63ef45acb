"""CoNLL and CoNLL-U files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice

from stillroom.common.errors import UserError
from stillroom.common.writing_systems import UNSPACED_CHARACTERS
from stillroom.data.cells import normalize_column_name
from stillroom.data.readers.input_file import InputFile
from stillroom.data.readers.rows import MalformedRow, SkippedRow, enumerate_lines
from stillroom.tasks.examples import Example, Location

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
WORD_HEADERS = {"word", "words", "token", "tokens", "form", "text"}
TAG_HEADERS = {"tag", "tags", "label", "labels", "ner", "nertag", "nertags"}
COMMENT_LINE = re.compile(r"\ufeff?(-DOCSTART-|#\s*[\w.: ]+=|# (newdoc|newpar)\b)")
UNSPACED_PAIR = re.compile(f"[{UNSPACED_CHARACTERS}]{{2}}")
SAMPLE_LINE_COUNT = 1000


def join_words(words: Sequence[str], tags: list[str] | None, has_no_space_after: Sequence[bool] = ()) -> Example:
    """Return the example with `words` as its text and `tags` as its label.

    By default words are separated by a space, except within scripts that use none. `has_no_space_after` overrides that.
    """
    parts, offsets, length = [], [], 0
    for index, word in enumerate(words):
        if index == 0:
            is_attached = True
        elif has_no_space_after:
            is_attached = has_no_space_after[index - 1]
        else:
            is_attached = bool(UNSPACED_PAIR.match(words[index - 1][-1:] + word[:1]))
        parts.append(word if is_attached else f" {word}")
        length += len(parts[-1])
        offsets.append((length - len(word), length))
    return Example("".join(parts), None, tags, offsets)


def read_conll(file: InputFile, tag_column: str | None) -> Iterator[Example | MalformedRow]:
    """Yield the sentences of `file`. `tag_column` is a 1-based number or a CoNLL-U name; default: last, or `upos`."""
    with file.open_text() as stream:
        numbered_lines = enumerate_lines(file, stream)
        lines = ((line_number, line.strip()) for line_number, line in numbered_lines if not COMMENT_LINE.match(line))
        sample = list(islice(lines, SAMPLE_LINE_COUNT))
        filled_lines = [line for _, line in sample if line]
        if not filled_lines:
            return
        separator = "\t" if 2 * sum("\t" in line for line in filled_lines) > len(filled_lines) else None
        [(width, line_count)] = Counter(len(line.split(separator)) for line in filled_lines).most_common(1)
        if width < 2 or 2 * line_count < len(filled_lines):
            raise UserError(f"{file.name} is not CoNLL: a word and its tags on each line, with spaces or tabs between")
        is_numbered = width > 2 and 2 * sum(line[0].isdigit() for line in filled_lines) > len(filled_lines)
        is_conllu = is_numbered and width == len(CONLLU_COLUMNS)
        word_index = 1 if is_numbered else 0
        tag_index = _get_tag_index(file, (tag_column or ("upos" if is_conllu else str(width))).lower(), width)
        first_keys = [normalize_column_name(cell) for cell in sample[0][1].split(separator)]
        if len(first_keys) == width and first_keys[word_index] in WORD_HEADERS and first_keys[tag_index] in TAG_HEADERS:
            yield SkippedRow(sample.pop(0)[0], "it is a header")

        for is_filled, sentence_lines in groupby(chain(sample, lines), key=lambda item: bool(item[1])):
            if not is_filled:
                continue
            rows = [
                (line_number, [cell.strip() for cell in line.split(separator)]) for line_number, line in sentence_lines
            ]
            rows = [
                (line_number, cells)
                for line_number, cells in rows
                if len(cells) == width or not cells[0].startswith("#")
            ]
            sentence = [cells for _, cells in rows]
            if irregular := [(line_number, len(cells)) for line_number, cells in rows if len(cells) != width]:
                line_number, cell_count = irregular[0]
                yield MalformedRow(line_number, f"it has {cell_count} columns where the others have {width}")
            elif sentence:
                if is_conllu:
                    example = _join_conllu_sentence(sentence, tag_index)
                else:
                    example = join_words(
                        [cells[word_index] for cells in sentence], [cells[tag_index] for cells in sentence]
                    )
                yield example._replace(location=Location(file.name, rows[0][0]))


def _get_tag_index(file: InputFile, column: str, width: int) -> int:
    if column in CONLLU_COLUMNS and width == len(CONLLU_COLUMNS):
        return CONLLU_COLUMNS.index(column)
    if not column.isdecimal() or not 2 <= int(column) <= width:
        raise UserError(f"{file.name} has {width} columns, so `label` must be a number from 2 to {width}, not {column}")
    return int(column) - 1


def _join_conllu_sentence(rows: list[list[str]], tag_index: int) -> Example:
    """The words of a multiword token stay separate, since its surface form need not contain them."""
    misc_by_last_word_id = {cells[0].partition("-")[2]: cells[-1] for cells in rows if "-" in cells[0]}
    words = [cells for cells in rows if cells[0].isdecimal()]
    has_no_space_after = ["SpaceAfter=No" in misc_by_last_word_id.get(cells[0], cells[-1]) for cells in words]
    return join_words([cells[1] for cells in words], [cells[tag_index] for cells in words], has_no_space_after)
