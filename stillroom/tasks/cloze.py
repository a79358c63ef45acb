"""Cloze questions: a sentence without its likely answer, reordered and noised to resemble a question."""

from random import Random

import regex

from stillroom.common.writing_systems import SPACED_WORD

SENTENCE_BOUNDARY = regex.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n+")
ENGLISH_FUNCTION_WORD = regex.compile(r"\b(?:the|and|with|that|from)\b")
YEAR = regex.compile(r"\W*(?:1\d|20)\d\ds?\W*")
PLACE_PREPOSITIONS = {"in", "at", "from", "near"}
AUXILIARIES = ("", "", " is", " was", " did", " does", " are", " were")
MAX_CONTEXT_WORDS = 8
"""On each side of the answer."""
MAX_ANSWER_WORDS = 4
ENTITY_PROBABILITY = 0.6
MAX_DROP_PROBABILITY = 0.5


def make_cloze_question(passage: str, rng: Random) -> str:
    """Return a question that a span of `passage`, sampled with `rng`, answers. Only English gets a question word."""
    sentences = [
        words for text in SENTENCE_BOUNDARY.split(passage) if (words := SPACED_WORD.findall(f" {text}".rstrip()))
    ]
    if not sentences:
        return passage
    [words] = rng.choices(sentences, [len(sentence) for sentence in sentences])
    start, stop = _sample_answer(words, rng)
    before = words[max(0, start - rng.randint(2, MAX_CONTEXT_WORDS)) : start]
    after = words[stop : stop + rng.randint(2, MAX_CONTEXT_WORDS)]
    # Real questions paraphrase the passage, so some words are dropped and the clauses may be swapped.
    drop_probability = rng.uniform(0, MAX_DROP_PROBABILITY)
    context = before + after if rng.random() < 0.5 else after + before
    kept = [word for word in context if rng.random() >= drop_probability] or context or words
    question = "".join(word.rstrip(".,;:!?。！？，") for word in kept)
    if ENGLISH_FUNCTION_WORD.search(passage):
        previous_word = words[start - 1].strip() if start else ""
        question = _choose_question_word(words[start].strip(), previous_word, rng) + rng.choice(AUXILIARIES) + question
    return f"{question.strip()}?"


def _is_entity_word(word: str) -> bool:
    first_character = word.lstrip(" \t(\"'$")[:1]
    return first_character.isupper() or first_character.isdigit()


def _sample_answer(words: list[str], rng: Random) -> tuple[int, int]:
    """Return the range of a name or a number, or else of a few words that start with a long one."""
    is_entity = [index > 0 and _is_entity_word(word) for index, word in enumerate(words)]
    entity_starts = [index for index in range(1, len(words)) if is_entity[index] and not is_entity[index - 1]]
    if entity_starts and rng.random() < ENTITY_PROBABILITY:
        start = rng.choice(entity_starts)
        return start, [*is_entity, False].index(False, start)
    [start] = rng.choices(range(len(words)), [len(word) ** 2 for word in words])
    return start, start + rng.randint(1, MAX_ANSWER_WORDS)


def _choose_question_word(answer_word: str, previous_word: str, rng: Random) -> str:
    if YEAR.fullmatch(answer_word):
        return rng.choice(["When", "In what year"])
    if any(map(str.isdigit, answer_word)):
        return rng.choice(["How many", "How many", "How much", "When"])
    if _is_entity_word(answer_word):
        return rng.choice(["Where", "What"] if previous_word in PLACE_PREPOSITIONS else ["Who", "What", "Which"])
    return rng.choice(["What", "What", "What", "What type of", "Which", "How", "Why"])
