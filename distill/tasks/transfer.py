"""The transfer set on which a student imitates its teacher: task examples, corpus texts and augmented examples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from random import Random

import regex

from stillroom.common.errors import UserError
from stillroom.common.hashing import derive_key
from stillroom.common.storage import StoragePath
from stillroom.common.writing_systems import SPACED_WORD
from stillroom.pretrain.corpus.texts import read_corpus_texts
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Task

SPLICE_PROBABILITY = 0.4
DROP_PROBABILITY = 0.1
REPLACE_PROBABILITY = 0.1
"""By a word of another text. With substitutes, half of that."""
SIMILAR_WORD_PROBABILITY = 0.15
UNSEEN_WORD_PROBABILITY = 0.3
NEW_QUERY_PROBABILITY = {"window": 0.5, "token": 0.75}
PASSAGE_CHARACTERS_PER_TOKEN = 3
WORD_PARTS = regex.compile(r"(\W*)([\w\p{M}]*)(.*)", regex.DOTALL)
MAX_CHARACTERS_PER_TOKEN = 8
PSEUDO_WORD_LENGTH = 6
MAX_UNLABELLED_CHARACTERS = {"window": 100_000_000, "token": 20_000_000}
"""By the task's `output_level`, which determines the size of the teacher's cached outputs."""


@dataclass(frozen=True)
class Substitutes:
    """The replacements for the words of the training texts."""

    similar: dict[str, list[str]]
    """Words with a similar meaning, or that fit the same contexts."""
    unseen: dict[str, list[str]]
    """Common words that the texts lack, by their nearest word in the texts. Each is used once."""


def split_word(word: str) -> tuple[str, str, str]:
    """Split a match of `SPACED_WORD` into its leading space and punctuation, its letters and digits, and the rest."""
    parts: tuple[str, str, str] = WORD_PARTS.findall(word)[0]
    return parts


def collect_unlabelled_examples(
    task: Task, dataset: TaskDataset, corpus: StoragePath | None, max_examples: int | None, seed: int
) -> list[Example]:
    """Return `dataset`'s unlabelled examples followed by the texts of `corpus`, without held-out or repeated texts.

    If `max_examples` is None, `MAX_UNLABELLED_CHARACTERS` is the limit. `task` makes an example of each
    text, and `seed` selects the excerpts for pairs.
    """
    rng = Random(seed)
    held_out = dataset.build_text_set(dataset.validation + dataset.test)
    task_texts = dataset.build_text_set(dataset.train + dataset.unlabelled)

    def generate_corpus_examples() -> Iterator[Example]:
        for text in read_corpus_texts(corpus) if corpus else ():
            if not (held_out.find_matches(text) or task_texts.find_matches(text)):
                yield from (task.make_unlabelled_example(passage, rng) for passage in split_passages(text, task))

    task_examples = [example for example in dataset.unlabelled if not any(map(held_out.find_matches, example.texts))]
    remaining_characters = math.inf
    if max_examples is None:
        remaining_characters = MAX_UNLABELLED_CHARACTERS[task.output_level]
    examples = []
    for example in islice(chain(task_examples, generate_corpus_examples()), max_examples):
        remaining_characters -= len(example.passage)
        if remaining_characters < 0:
            break
        examples.append(example)
    return examples


def split_passages(text: str, task: Task) -> list[str]:
    """Return the start of `text` or, if `task` has token outputs, all of it in passages of about one window."""
    if task.output_level != "token":
        return [text[: MAX_CHARACTERS_PER_TOKEN * task.config.max_length]]
    size = PASSAGE_CHARACTERS_PER_TOKEN * task.config.max_length
    pattern = rf"\S(?:.{{0,{size}}}\Z|.{{{size // 2},{size}}}[.!?。\n]|.{{0,{size}}}\s|.{{{size}}})"
    return [passage.strip() for passage in regex.findall(pattern, text, regex.DOTALL)]


def augment_examples(
    examples: Sequence[Example], task: Task, copy_count: int, seed: int, substitutes: Substitutes | None = None
) -> Iterator[Example]:
    """Yield up to `copy_count` unlabelled augmentations of each of `examples`, all valid inputs of `task`.

    Words are replaced by their `substitutes` and by words of other texts. For a fixed `seed`, a larger `copy_count`
    only appends to the output, so cached teacher outputs remain valid.
    """
    if not copy_count:
        return
    augmenter = _TextAugmenter(substitutes or Substitutes({}, {}))
    words_by_example = [[_split_words(text) for text in example.texts] for example in examples]
    for copy_index in range(copy_count):
        rng = Random(derive_key(seed, "altered", copy_index))
        for example, words_by_text in zip(examples, words_by_example, strict=True):
            if task.has_query_and_passage and rng.random() < NEW_QUERY_PROBABILITY[task.output_level]:
                donor_words = rng.choice(words_by_example)[-1]
                passage = augmenter.augment_text(words_by_text[-1], donor_words, rng, can_splice=task.is_bi_encoder)
                augmented = task.make_unlabelled_example(passage or example.passage, rng)
            else:
                augmented = Example.from_texts(
                    augmenter.augment_text(words, donor_words, rng, can_splice=len(words_by_text) == 1)
                    for words, donor_words in zip(words_by_text, rng.choice(words_by_example), strict=True)
                )
            if all(augmented.texts) and augmented.texts != example.texts and _is_valid(augmented, task):
                yield augmented


def _is_valid(example: Example, task: Task) -> bool:
    try:
        task.validate_example(example)
    except UserError:
        return False
    return True


def _split_words(text: str) -> list[str]:
    """Split into words with their leading spaces, or into fixed-length chunks if there is one long word, as in DNA."""
    words: list[str] = SPACED_WORD.findall(f" {text}")
    if len(words) == 1 and len(text) > 4 * PSEUDO_WORD_LENGTH:
        return [text[start : start + PSEUDO_WORD_LENGTH] for start in range(0, len(text), PSEUDO_WORD_LENGTH)]
    return words


class _TextAugmenter:
    """Alters texts, and tracks which of the unseen words of `substitutes` are still unused."""

    def __init__(self, substitutes: Substitutes) -> None:
        self._similar = substitutes.similar
        self._unseen = {word: unseen_words[::-1] for word, unseen_words in substitutes.unseen.items()}

    def augment_text(self, words: list[str], donor_words: list[str], rng: Random, can_splice: bool) -> str:
        """Join a prefix of `words` to a suffix of `donor_words` if `can_splice`, or drop and replace words by `rng`."""
        if can_splice and rng.random() < SPLICE_PROBABILITY:
            prefix = words[: rng.randint(1, len(words) or 1)]
            suffix = donor_words[rng.randrange(len(donor_words) or 1) :]
            return "".join(prefix + suffix).strip()
        kept_words = (word for word in words if rng.random() > DROP_PROBABILITY)
        return "".join(self._replace_word(word, donor_words, rng) for word in kept_words).strip()

    def _replace_word(self, word: str, donor_words: list[str], rng: Random) -> str:
        sample = rng.random()
        if sample > 1 - (REPLACE_PROBABILITY / 2 if self._similar else REPLACE_PROBABILITY) and donor_words:
            return rng.choice(donor_words)
        if sample < UNSEEN_WORD_PROBABILITY:
            prefix, core, suffix = split_word(word)
            if self._unseen.get(core):
                return f"{prefix}{self._unseen[core].pop()}{suffix}"
            if sample < SIMILAR_WORD_PROBABILITY and core in self._similar:
                return f"{prefix}{rng.choice(self._similar[core])}{suffix}"
        return word
