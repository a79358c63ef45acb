"""The text that a teacher labels: substitutes, unseen tokens, passages and cloze questions."""

from itertools import chain
from random import Random

import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import stillroom
from stillroom.distill.tasks.substitutes import find_substitutes
from stillroom.distill.tasks.transfer import Substitutes, augment_examples, split_passages, split_word
from stillroom.tasks.cloze import make_cloze_question
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.types import create_task
from tests import distributed_helpers
from tests.distill.test_other_tokenizers import make_tokenizer

PASSAGE = "The bridge was opened in 1932 by the governor. It carries eight lanes from Dawes Point to the north shore."


def test_substitutes_are_the_nearest_embeddings_and_unseen_words_go_to_their_nearest_word():
    words = [f"{topic}{index}" for topic in ("cat", "dog") for index in range(8)]
    tokenizer = make_tokenizer(words)
    embeddings = 0.1 * torch.randn(tokenizer.get_vocab_size(), 2, generator=torch.Generator().manual_seed(0))
    embeddings[-8:, 0] += 1
    substitutes = find_substitutes(["cat0, dog1 234567"], tokenizer, embeddings, None)
    assert {word[:3] for word in substitutes.similar["dog1"]} == {"dog"} and "dog1" not in substitutes.similar["dog1"]
    assert sorted(chain(*substitutes.unseen.values())) == sorted(set(words) - {"cat0", "dog1"})
    assert {word[:3] for word in substitutes.unseen["dog1"]} == {"dog"}


def test_suggestions_are_those_of_the_transformers_pipeline(tmp_path):
    model = distributed_helpers.make_hf_model("bert")
    distributed_helpers.write_model(tmp_path, model)
    predictor, texts = stillroom.load(tmp_path), ["w10 w23 w45 w67 w89"]
    arguments = (texts, predictor.task.tokenizer, model.get_input_embeddings().weight)
    neighbors, combined = (find_substitutes(*arguments, masked_model).similar for masked_model in (None, predictor))
    expected = [
        row["token_str"] for row in transformers.pipeline("fill-mask", str(tmp_path))("[MASK] w23 w45 w67 w89", top_k=6)
    ]
    expected = [word for word in expected if word.isalnum() and word != "w10"]
    assert expected and combined["w10"] == neighbors["w10"] + expected


def test_augmentation_uses_each_unseen_word_once_and_more_copies_only_append():
    task = create_task(TaskConfig(kind="classify", max_length=16), make_tokenizer([]))
    substitutes = Substitutes({"card": ["account"]}, {"lost": ["mislaid", "stolen"]})
    examples = [Example("I lost my (card)!")] * 20
    texts = [example.text for example in augment_examples(examples, task, 5, 0, substitutes)]
    joined = " ".join(texts)
    assert joined.count("mislaid") == joined.count("stolen") == 1 and "(account)!" in joined
    fewer = [example.text for example in augment_examples(examples, task, 2, 0, substitutes)]
    assert texts[: len(fewer)] == fewer


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.text("ab .\n。語", max_size=300))
def test_passages_hold_all_the_text_within_the_size_limit(text):
    passages = split_passages(text, create_task(TaskConfig(kind="answer", max_length=16), make_tokenizer([])))
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < len(passage) <= 50 for passage in passages)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.text(max_size=60), st.integers(0, 100))
def test_any_text_has_a_cloze_question_and_splits_into_word_parts(text, seed):
    assert make_cloze_question(text, Random(seed)).strip() or not text.strip()
    assert "".join(split_word(text)) == text


def test_cloze_question_omits_its_answer_and_asks_for_its_type():
    questions = [make_cloze_question(PASSAGE, Random(seed)) for seed in range(100)]
    year_questions = [question for question in questions if question.startswith(("When", "In what year"))]
    place_questions = [question for question in questions if question.startswith("Where")]
    assert year_questions and not any("1932" in question or "lanes" in question for question in year_questions)
    assert place_questions and not any("Dawes" in question for question in place_questions)
