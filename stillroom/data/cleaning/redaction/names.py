"""Finds people's names in Latin, Greek and Cyrillic text.

A candidate is a run of capitalized words. The lexicon determines how much it resembles a name, and that determines how
strong a cue its context must have. A name that is found is also redacted where it is repeated nearby.
"""

import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import compress, pairwise
from typing import NamedTuple

from stillroom.data.cleaning.redaction.lexicon import WordFlag, get_word_flags, load_lexicon
from stillroom.data.cleaning.redaction.name_cues import (
    TITLES,
    Cue,
    get_following_cue,
    get_preceding_cue,
    has_person_predicate,
    is_correspondence,
    is_german,
)
from stillroom.data.cleaning.redaction.spans import (
    PREFILTER_UPPERCASE,
    SPACED_LETTERS,
    UPPERCASE_LETTERS,
    RedactionRule,
    Spans,
    get_preceding_text,
)
from stillroom.data.cleaning.redaction.word_lists import (
    AMBIGUOUS_NAMES,
    BRAND_WORDS,
    FUNCTION_WORDS,
    NON_NAME_WORDS,
    NON_PERSON_NOUNS,
    NON_PERSON_PHRASES,
)

MAX_NAME_WORDS = 5
MAX_REPETITION_DISTANCE = 3000
"""A name's words are also redacted within this many characters of it."""

_LETTER = f"[{SPACED_LETTERS}]"
_WORD_TAIL = rf"(?:\.(?= ?[{UPPERCASE_LETTERS}])|{_LETTER}*+(?:(?:-|'(?=[{UPPERCASE_LETTERS}])){_LETTER}++){{0,3}})"
_WORD_END = r"(?![0-9_/@\\=]|\.[a-z]|::|'t\b|\((?![\w.+-]+@))"
_PARTICLES = (
    r"(?:(?:van|von|de|del|della|der|den|da|das|do|dos|di|du|la|le|ten|ter|bin|ibn|al|el|zu) ){0,2}(?:d'|al-|el-)?"
)
_CAPITALIZED_WORD = re.compile(f"[{UPPERCASE_LETTERS}]{_WORD_TAIL}")
_CAPITALIZED_RUN = re.compile(
    rf"[{UPPERCASE_LETTERS}](?<![{SPACED_LETTERS}0-9_/\\$#%&].)(?<![a-z0-9]{{3}}[.@-].)(?<!::.){_WORD_TAIL}{_WORD_END}"
    rf"(?:(?: |(?<=\.)){_PARTICLES}[{UPPERCASE_LETTERS}]{_WORD_TAIL}{_WORD_END}){{0,11}}"
)
_PREFIXED_SURNAME = re.compile(r"(?:Ma?c|[OD]'|De|Di|Da|Du|La|Le|Van|Fitz)[A-Z][a-z]+")
_GERMAN_NOUN = re.compile(r"\w{12}|(?:ung|eit|ion|en|e|er)\b")
_PARTICLE_SURNAME = re.compile(rf" (?:Le|La|De|Du|Da|Di|Del|Von|El|Al) [{UPPERCASE_LETTERS}]{_LETTER}++")
_FOLLOWING_WORD = re.compile(rf" ([{UPPERCASE_LETTERS}][a-z]{{2,}})(?![\w-]| [A-Z]|:)")
_LIST_SEPARATOR = re.compile(r"(?:, |; |,? (?:and|&|or|und|et|y) | ?/ ?)")
_TERMINATOR = re.compile(r" ?(?:[\n,.;:!?|<(\"'*—-]|\Z)|\t")


class Word(NamedTuple):
    """What the lexicon and the word lists record about one capitalized word."""

    is_given_name: bool = False
    is_surname: bool = False
    is_common: bool = False
    is_proper_noun: bool = False
    is_initial: bool = False
    is_uppercase: bool = False
    can_start_name: bool = False
    can_continue_name: bool = False

    @property
    def is_listed_name(self) -> bool:
        """Whether the lexicon has it as a given name or a surname."""
        return self.is_given_name or self.is_surname


@lru_cache(1 << 16)
def _classify_word(word: str) -> Word:
    word = unicodedata.normalize("NFC", word)
    key = word.lower()
    if len(word.rstrip(".")) == 1:
        return Word(is_initial=True, can_start_name=word.endswith("."), can_continue_name=word != "I")
    parts = word.split("-")
    is_mixed_case = not all(part.istitle() or part.isupper() or _PREFIXED_SURNAME.fullmatch(part) for part in parts)
    part_flags = [get_word_flags(part) for part in parts]
    flags = 0
    for part_flag in part_flags:
        flags |= part_flag
    is_listed = bool(flags & (WordFlag.GIVEN_NAME | WordFlag.SURNAME))
    if is_mixed_case and not (
        len(parts) > 1 and len(word) < 12 and not any(flag == WordFlag.COMMON for flag in part_flags)
    ):
        return Word()
    is_common = all(flag & WordFlag.COMMON for flag in part_flags) or key in AMBIGUOUS_NAMES
    is_excluded = (
        key in FUNCTION_WORDS or key in NON_NAME_WORDS or key in TITLES or not BRAND_WORDS.isdisjoint(key.split("-"))
    )
    is_name_like = is_listed or not is_common
    return Word(
        is_given_name=bool(flags & WordFlag.GIVEN_NAME),
        is_surname=bool(flags & WordFlag.SURNAME),
        is_common=is_common,
        is_proper_noun=bool(flags & WordFlag.PROPER_NOUN),
        is_uppercase=word.isupper(),
        can_start_name=is_name_like and not is_excluded and (is_listed or key not in NON_PERSON_NOUNS),
        can_continue_name=(is_name_like and not is_excluded and (is_listed or key not in NON_PERSON_NOUNS))
        or (bool(flags & WordFlag.SURNAME) and key not in FUNCTION_WORDS),
    )


def _score_full_name(words: tuple[Word, ...]) -> int:
    """Return from 0 (unlikely) to 4 (a listed given name and a listed surname) for two or more `words`."""
    first, last = words[0], words[-1]
    if first.is_given_name:
        first_score = 1 if first.is_common else 2
    else:
        first_score = 0 if first.is_common or (first.is_proper_noun and not first.is_surname) else 1
    last_score = 2 if last.is_listed_name and not last.is_common else 1
    if all(word.is_common or word.is_initial for word in words):
        return min(1, first_score) if not (first.is_given_name and last.is_surname and first.is_proper_noun) else 2
    if not any(word.is_given_name for word in words) and all(word.is_surname for word in words):
        return 1  # often an eponym, such as "Kaplan Meier"
    if last.is_common and not (first.is_given_name or last.is_surname):
        return first_score
    return first_score + last_score


@lru_cache(1 << 12)
def _get_required_cue(words: tuple[Word, ...]) -> Cue:
    """Return the weakest cue with which `words` are taken as a name."""
    first = words[0]
    if any(word.is_uppercase and not (word.is_listed_name and not word.is_common) for word in words):
        has_given_name = any(word.is_given_name and not word.is_common for word in words) and len(words) > 1
        if has_given_name:
            return Cue.PERSON
        return Cue.ADDRESSED if len(words) > 1 else Cue.EXPLICIT
    if len(words) > 1:
        return (Cue.ADDRESSED, Cue.PERSON, Cue.NONE, Cue.LOCATION, Cue.LOCATION)[_score_full_name(words)]
    if first.is_uppercase:
        return Cue.ADDRESSED
    if first.is_given_name and not first.is_common:
        return Cue.WEAK if first.is_proper_noun else Cue.PERSON
    if first.is_common:
        if not first.is_given_name:
            return Cue.EXPLICIT
        return Cue.PERSON if first.is_proper_noun else Cue.ADDRESSED
    return Cue.ADDRESSED if first.is_proper_noun and not first.is_surname else Cue.PERSON


class _Candidate(NamedTuple):
    start: int
    end: int
    words: tuple[Word, ...]


def _iter_candidates(text: str, start: int, end: int) -> Iterator[_Candidate]:
    """Yield the maximal sequences of name-like words in the capitalized runs of `text[start:end]`."""
    for run in _CAPITALIZED_RUN.finditer(text, start, end):
        phrase = run[0]
        if " " not in phrase and "." not in phrase:
            word = _classify_word(phrase)
            if word.can_start_name:
                yield _Candidate(*run.span(), (word,))
            continue
        matches = list(_CAPITALIZED_WORD.finditer(text, run.start(), run.end() + 2))
        matches = [match for match in matches if match.start() < run.end()]
        words = tuple(_classify_word(match[0]) for match in matches)
        index = 0
        while index < len(words):
            stop = index + 1
            if words[index].can_start_name or _is_leading_initial(matches[index]):
                while stop < min(len(words), index + MAX_NAME_WORDS) and words[stop].can_continue_name:
                    stop += 1
                if not all(word.is_initial for word in words[index:stop]):
                    yield _Candidate(matches[index].start(), matches[stop - 1].end(), words[index:stop])
            index = stop


def _is_leading_initial(word: re.Match[str]) -> bool:
    """Return whether `word` is an initial without a period that starts a name, as in "Cardholder: J HARTLEY"."""
    is_initial = len(word[0]) == 1 and word[0] not in "AI"
    return is_initial and get_preceding_cue(word.string, word.start()) >= Cue.ADDRESSED


def _combine_cues(text: str, candidate: _Candidate, before: Cue, is_list_item: bool) -> Cue:
    """Return the overall cue, given the preceding cue `before` and whether `candidate` follows a name in a list."""
    start, end, words = candidate
    after = get_following_cue(text, end)
    if before == Cue.EXPLICIT:
        return before
    is_given_name = words[0].is_given_name and not words[0].is_common
    is_terminated = bool(_TERMINATOR.match(text, end))
    if before == Cue.ADDRESSED and words[0].is_given_name and words[0].is_proper_noun:
        is_terminated = bool(_TERMINATOR.match(text, _extend_over_common_word(text, candidate)))
    if after == Cue.NON_PERSON and not (is_given_name and before >= Cue.PERSON):
        return after
    # In "Hi,\nZentriq is slow", the word after the greeting starts a sentence.
    is_detached = not get_preceding_text(text, start, 2)[:1].isalpha()
    if before == Cue.ADDRESSED and is_detached and not (is_terminated or is_given_name):
        before = Cue.NONE
    if before <= Cue.LOCATION:
        is_overruled = after >= Cue.PERSON or (before == Cue.LOCATION and text.startswith("'s", end))
        return after if is_overruled else before
    if is_list_item and (is_terminated or is_given_name):
        before = max(before, Cue.PERSON)
    if (
        is_given_name
        and re.search(r"(?:^|\n|[.!?] )[-—~]* ?\Z", get_preceding_text(text, start, 5))
        and text[end : end + 1] in ",\n"
    ):
        before = max(before, Cue.WEAK)  # a vocative or a signature
    return max(before, after)


def _extend_over_common_word(text: str, candidate: _Candidate) -> int:
    """Return the end of `candidate`, including a following surname that the lexicon has only as a common word."""
    if particle_surname := _PARTICLE_SURNAME.match(text, candidate.end):
        return particle_surname.end()
    match = _FOLLOWING_WORD.match(text, candidate.end)
    if match is None or (len(candidate.words) > 1 and not candidate.words[-1].is_given_name):
        return candidate.end
    key = match[1].lower()
    is_excluded = any(key in words for words in (FUNCTION_WORDS, NON_NAME_WORDS, NON_PERSON_NOUNS, BRAND_WORDS))
    return candidate.end if is_excluded else match.end()


def find_capitalized_names(text: str, start: int, end: int) -> Spans:
    """Yield the capitalized names in `text[start:end]`."""
    offsets_by_word: dict[str, list[int]] = defaultdict(list)
    rejected = []
    previous_name_end = 0
    for candidate in _iter_candidates(text, start, end):
        if _is_name(text, candidate, previous_name_end):
            previous_name_end = _extend_over_common_word(text, candidate)
            yield candidate.start, previous_name_end
            for word in text[candidate.start : candidate.end].split():
                offsets_by_word[word].append(candidate.start)
        else:
            rejected.append(candidate)
    if offsets_by_word:
        yield from (candidate[:2] for candidate in rejected if _is_repetition(text, candidate, offsets_by_word))


def _is_name(text: str, candidate: _Candidate, previous_name_end: int) -> bool:
    start, end, words = candidate
    if words[-1].is_uppercase and _is_technical_phrase(text, candidate):
        return False
    required_cue, before = _get_required_cue(words), get_preceding_cue(text, start)
    if len(words) == 1 and words[0].is_given_name and not words[0].is_common and not words[0].is_uppercase:
        has_surname = _extend_over_common_word(text, candidate) > end
        required_cue = Cue.NONE if has_surname else required_cue
    is_mention = text[start - 1] == "@" and get_preceding_text(text, start, 2).lstrip() == "@"
    if is_mention and words[0].is_given_name and not words[0].is_common:  # Any other word may be a decorator.
        before = Cue.PERSON
    is_list_item = previous_name_end > 0 and bool(_LIST_SEPARATOR.fullmatch(text, previous_name_end, start))
    if before < required_cue and required_cue >= Cue.PERSON and not (is_list_item or has_person_predicate(text, end)):
        return False
    cue = _combine_cues(text, candidate, before, is_list_item)
    if cue < required_cue:
        return False
    if cue >= Cue.ADDRESSED:
        return text[max(0, start - 4) : end].lower().replace(".", "").strip() not in NON_PERSON_PHRASES
    if cue < Cue.PERSON and text[start:end].lower() in NON_PERSON_PHRASES:
        return False
    if not is_correspondence(text, start, end):
        return False
    if cue == Cue.PERSON or any(word.is_listed_name and not word.is_common for word in words):
        return True
    # Without a listed name or a cue, a phrase in quotes is usually an interface label, and a long German word a noun.
    is_quoted = re.search(r'(?<![:=])[ (\[]"\Z', get_preceding_text(text, start, 3))
    return not (is_quoted or (_GERMAN_NOUN.search(text, start, end) and is_german(text, start, end)))


def _is_technical_phrase(text: str, candidate: _Candidate) -> bool:
    """Return whether `candidate` is a product such as "Anjuta IDE", with no person cue."""
    start, end, words = candidate
    if len(words) < 2 or words[-1].is_initial:
        return False
    has_acronym = words[-1].is_uppercase and not words[0].is_uppercase and len(text[start:end].split()[-1]) <= 3
    return has_acronym and not words[0].is_given_name and get_preceding_cue(text, start) < Cue.PERSON


def _is_repetition(text: str, candidate: _Candidate, offsets_by_word: dict[str, list[int]]) -> bool:
    for word in text[candidate.start : candidate.end].split():
        offsets = offsets_by_word.get(word, [])
        index = bisect_left(offsets, candidate.start - MAX_REPETITION_DISTANCE)
        is_nearby = index < len(offsets) and offsets[index] <= candidate.start + MAX_REPETITION_DISTANCE
        if is_nearby and len(word) > 2 and word.lower() not in ("will", "may", "van", "der"):
            return get_following_cue(text, candidate.end) != Cue.NON_PERSON
    return False


_LOWERCASE_CUES = (
    r"name is|name:|hi|hello|hey|dear|thanks|thank you|regards|cheers|this is|i am|i'm|im|mrs?|ms|customer|contact|ask"
    r"|ask for|colleague|manager|my (?:m[uo]m|dad|mother|father|wife|husband|son|daughter|sister|brother|friend)"
    r"|(?:spoke|speak|talked|talk) (?:to|with)|behalf of|ich bin|m'appelle|me llamo"
)
_NAMING_CUE = re.compile(r"[NnMm](?:ame[ :]|rs?\b|s\b|'appelle|e llamo)")
_LOWERCASE_WORD = re.compile(r"[a-z]{3,}")
_LOWERCASE_PAIR = re.compile(r"(?<!\S)([a-z]{3,20}) (?=([a-z]{3,20})(?![\w@/-]|\.\w))")
_LOWERCASE_NAME = re.compile(
    rf"\b(?i:{_LOWERCASE_CUES})[,.]?[ \n](?=(?P<first>{_LETTER}{{2,20}}+)(?![\w@/-]|\.\w"
    rf"|'[^s])(?: (?P<last>{_LETTER}{{2,20}}+)\b)?)"
)


def find_lowercase_names(text: str, start: int, end: int) -> Spans:
    """Yield the lowercase names that follow a greeting or an introduction in `text[start:end]`."""
    end = min(len(text), end + 42)  # The name may be on the line after a sign-off.
    if not _NAMING_CUE.search(text, start, end) and _get_distinctive_given_names().isdisjoint(
        _LOWERCASE_WORD.findall(text, start, end)
    ):
        return
    for match in _LOWERCASE_NAME.finditer(text, start, end):
        if not match["first"].islower():
            continue
        first = _classify_word(match["first"].title())
        if not first.can_start_name:
            continue
        last = _classify_word(match["last"].title()) if match["last"] else Word()
        has_surname = last.can_continue_name and (
            not last.is_common
            or (last.is_surname and last.is_proper_noun and _TERMINATOR.match(text, match.end("last")))
        )
        is_explicit = get_preceding_cue(text, match.start("first")) == Cue.EXPLICIT and match[0].lower() != "ms "
        is_known = (
            first.is_given_name and not first.is_common and (first.is_proper_noun or (has_surname and last.is_surname))
        )
        if is_known or (is_explicit and (first.is_given_name or not first.is_common)):
            yield match.start("first"), match.end("last" if has_surname else "first")


@cache
def _get_distinctive_given_names() -> frozenset[str]:
    required_flags = WordFlag.GIVEN_NAME | WordFlag.PROPER_NOUN
    names = (
        word for word, flags in load_lexicon().items() if flags & (required_flags | WordFlag.COMMON) == required_flags
    )
    return (
        frozenset(name for name in names if len(name) > 2)
        - AMBIGUOUS_NAMES
        - BRAND_WORDS
        - NON_NAME_WORDS
        - FUNCTION_WORDS
    )


def find_lowercase_full_names(text: str, start: int, end: int) -> Spans:
    """Yield each lowercase given name that is followed by a listed surname in `text[start:end]`."""
    given_names = _get_distinctive_given_names()
    words = text[start:end].split()
    if given_names.isdisjoint(words):
        return
    named_pairs = compress(pairwise(words), map(given_names.__contains__, words))
    pairs = {(first, last.rstrip(".,;:!?)")) for first, last in named_pairs}
    full_names = {
        pair for pair in pairs if _is_distinctive_surname(pair[1]) and " ".join(pair) not in NON_PERSON_PHRASES
    }
    if full_names:
        matches = _LOWERCASE_PAIR.finditer(text, start, end)
        yield from ((match.start(), match.end(2)) for match in matches if match.groups() in full_names)


def _is_distinctive_surname(word: str) -> bool:
    properties = _classify_word(word.title())
    return properties.can_start_name and properties.is_surname and not properties.is_common


RULES = [
    RedactionRule("NAME", PREFILTER_UPPERCASE, find_capitalized_names, is_per_line=False),
    RedactionRule("NAME", rf"\b(?i:{_LOWERCASE_CUES})[,.]?(?: [^A-Z]|$|\n)", find_lowercase_names),
    RedactionRule("NAME", r"[a-z]{3} [a-z]{3}", find_lowercase_full_names, is_per_line=False),
]
