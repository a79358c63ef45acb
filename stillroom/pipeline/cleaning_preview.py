"""Shows how cleaning changes a sample of documents, for `stillroom init`."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import takewhile

from stillroom.common.terminal import make_printable
from stillroom.common.writing_systems import WORD
from stillroom.data.cleaning.cleaner import CleaningResult

EXAMPLE_COUNT = 3
MAX_CHANGES_PER_EXAMPLE = 3
CONTEXT_WORDS = 6
MAX_COMPARED_WORDS = 1500
"""From the first change on. The comparison takes quadratic time."""
MAX_EXCERPT_CHARACTERS = 240


def describe_cleaning(results: Sequence[tuple[str, CleaningResult]]) -> Iterator[str]:
    """Yield a paragraph for a few of the (original text, result) pairs in `results`, which show the most rules."""
    remaining, shown_rules = list(results), set[str]()
    for _ in range(min(EXAMPLE_COUNT, len(results))):
        original, result = max(
            remaining, key=lambda pair: (len(pair[1].changes.keys() - shown_rules), bool(pair[1].changes))
        )
        remaining.remove((original, result))
        shown_rules.update(result.changes)
        if not result.changes:
            yield f"Unchanged: {make_printable(result.text, MAX_EXCERPT_CHARACTERS)}"
            continue
        changes = [f"Before: {before}\nAfter:  {after}" for before, after in find_changes(original, result.text)]
        yield "\n".join([f"Changed ({', '.join(result.changes)}):", *changes])


def find_changes(original: str, cleaned: str) -> list[tuple[str, str]]:
    """Return excerpts of `original` and of `cleaned` around each of their first differences."""
    texts = (original, cleaned)
    matches = [list(WORD.finditer(text)) for text in texts]
    before, after = ([match[0] for match in text_matches] for text_matches in matches)
    common_count = sum(takewhile(bool, map(str.__eq__, before, after)))
    start = max(0, common_count - CONTEXT_WORDS)
    stop = start + MAX_COMPARED_WORDS
    matcher = SequenceMatcher(None, before[start:stop], after[start:stop], autojunk=False)
    groups = list(matcher.get_grouped_opcodes(CONTEXT_WORDS))
    if len(groups) > 1 and min(len(before), len(after)) > stop:
        groups.pop()  # the two ranges end at different words

    def format_excerpt(side: int, first_word: int, stop_word: int) -> str:
        words, text = matches[side][start + first_word : start + stop_word], texts[side]
        excerpt = make_printable(text[words[0].start() : words[-1].end()]) if words else ""
        if len(excerpt) > MAX_EXCERPT_CHARACTERS:
            excerpt = f"{excerpt[: 2 * MAX_EXCERPT_CHARACTERS // 3]} ... {excerpt[-MAX_EXCERPT_CHARACTERS // 3 :]}"
        return (
            f"{'...' if start + first_word else ''}{excerpt}{'...' if start + stop_word < len(matches[side]) else ''}"
        )

    return [
        (format_excerpt(0, group[0][1], group[-1][2]), format_excerpt(1, group[0][3], group[-1][4]))
        for group in groups[:MAX_CHANGES_PER_EXAMPLE]
    ]
