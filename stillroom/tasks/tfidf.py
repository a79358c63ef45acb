"""The report's baselines without a neural network: TF-IDF features, mostly with a linear model."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_union

from stillroom.common.writing_systems import WORD
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.linear_classifier import classify_multi_label, classify_single_label
from stillroom.tasks.tagging import build_span_prediction, get_word_offsets, is_entity_scheme, spans_to_tags
from stillroom.tasks.task import Prediction

MAX_TRAINING_CHARACTERS = 10_000_000
MAX_FEATURES = 200_000
SENTENCE_PATTERN = re.compile(r"\S.*?(?:[.!?](?=\s)|[。！？]|$)", re.DOTALL)
ANSWER_WORD_COUNT = 3
CONTEXT_WORD_COUNT = 2

type Examples = Sequence[Example]
type Baseline = Callable[[TaskConfig, Examples, Examples], list[Prediction]]


def _limit_training_text(baseline: Baseline) -> Baseline:
    """Fit `baseline` on a random sample of about `MAX_TRAINING_CHARACTERS`, without convergence warnings."""

    @functools.wraps(baseline)
    def predict(config: TaskConfig, train: Examples, test: Examples) -> list[Prediction]:
        character_count = sum(len(text) for example in train for text in example.texts)
        if character_count > MAX_TRAINING_CHARACTERS:
            train = Random(0).sample(train, max(1, len(train) * MAX_TRAINING_CHARACTERS // character_count))
        with warnings.catch_warnings(action="ignore"):
            return baseline(config, train, test)

    return predict


def build_vectorizer() -> Any:
    """Return an unfitted TF-IDF vectorizer of word and character n-grams."""
    options = {"sublinear_tf": True, "max_features": MAX_FEATURES, "dtype": np.float32}
    words = TfidfVectorizer(tokenizer=WORD.findall, token_pattern=None, ngram_range=(1, 2), **options)
    return make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), **options))


@_limit_training_text
def predict_labels(config: TaskConfig, train: Examples, test: Examples) -> list[Prediction]:
    """Fit a linear model for the label type of `config` on `train`, and predict `test`."""
    vectorizer = build_vectorizer()
    train_features = _vectorize_examples(vectorizer.fit_transform, train)
    test_features = _vectorize_examples(vectorizer.transform, test)
    labels = [example.label for example in train]
    if config.label_type == "number":
        return [{"value": value} for value in Ridge().fit(train_features, labels).predict(test_features).tolist()]
    if config.label_type == "one":
        names, scores = classify_single_label(train_features, labels, test_features)
        return [{"label": name, "score": score} for name, score in zip(names, scores.tolist(), strict=True)]
    return [{"labels": names, "score": 1.0} for names in classify_multi_label(train_features, labels, test_features)]


def _vectorize_examples(vectorize: Callable[[list[str]], Any], examples: Examples) -> Any:
    """A pair has the features of each text, and the geometric mean of both."""
    rows = vectorize([text for example in examples for text in example.texts]).tocsr()
    if examples[0].pair is None:
        return rows
    return sparse.hstack([rows[::2], rows[1::2], rows[::2].multiply(rows[1::2]).sqrt()]).tocsr()


def extract_word_features(examples: Examples) -> Iterator[list[str]]:
    """Yield for each word of `examples` its neighbours, its affixes, and its pattern of letter case and digits."""
    padding = [""] * CONTEXT_WORD_COUNT
    shifts = range(-CONTEXT_WORD_COUNT, CONTEXT_WORD_COUNT + 1)
    for example in examples:
        words = [*padding, *(example.text[start:end] for start, end in get_word_offsets(example).tolist()), *padding]
        for index in range(CONTEXT_WORD_COUNT, len(words) - CONTEXT_WORD_COUNT):
            word, shape = words[index].lower(), re.sub(r"\d", "0", re.sub("[a-z]", "a", words[index]))
            shape = re.sub("[A-Z]+", "A", re.sub(r"(.)\1+", r"\1", shape))
            context = [f"{shift} {words[index + shift].lower()}" for shift in shifts]
            yield [*context, f"end {word[-3:]}", f"end {word[-2:]}", f"start {word[:3]}", shape]


@_limit_training_text
def predict_tags(config: TaskConfig, train: Examples, test: Examples) -> list[Prediction]:
    """Fit a linear word classifier for the tags of `config` on `train`, and predict `test`."""
    has_entity_labels = is_entity_scheme(config.labels)
    labels = [
        tag for example in train for tag in spans_to_tags(get_word_offsets(example), example.label, has_entity_labels)
    ]
    vectorizer = TfidfVectorizer(analyzer=list)
    train_features = vectorizer.fit_transform(extract_word_features(train))
    tags, scores = classify_single_label(train_features, labels, vectorizer.transform(extract_word_features(test)))
    predictions, start = [], 0
    for example in test:
        offsets = get_word_offsets(example)
        words = slice(start, start + len(offsets))
        predictions.append(build_span_prediction(example.text, offsets, tags[words], scores[words], has_entity_labels))
        start = words.stop
    return predictions


@_limit_training_text
def predict_embeddings(config: TaskConfig, train: Examples, test: Examples) -> list[Prediction]:
    """Embed the pairs of `test` as sparse vectors, with the vocabulary of `train`. `config` is not used."""
    vectorizer = build_vectorizer().fit([text for example in train for text in example.texts])
    texts = vectorizer.transform([example.text for example in test]).tocsr()
    pairs = vectorizer.transform([example.pair for example in test]).tocsr()
    cosines = np.asarray(texts.multiply(pairs).sum(1)).flatten() / 2  # each half of a vector has length 1
    return [
        {"embedding": texts[index], "pair_embedding": pairs[index], "similarity": cosine}
        for index, cosine in enumerate(cosines)
    ]


@_limit_training_text
def predict_answers(config: TaskConfig, train: Examples, test: Examples) -> list[Prediction]:
    """Answer each question of `test` with the rarest new words of the sentence that is most similar to it.

    Word frequencies come from the passages of `train` and `test`. `config` is not used.
    """
    passages = {example.passage for example in [*train, *test]}
    vectorizer = TfidfVectorizer(tokenizer=WORD.findall, token_pattern=None).fit(passages)
    idf, predictions = dict(zip(vectorizer.get_feature_names_out(), vectorizer.idf_, strict=True)), []
    for example in test:
        sentences = SENTENCE_PATTERN.findall(example.passage) or [example.passage]
        rows = vectorizer.transform([example.text, *sentences])
        similarities = (rows[1:] @ rows[0].T).toarray().flatten()
        sentence, question_words = sentences[similarities.argmax()], set(WORD.findall(example.text.lower()))
        words = list(WORD.finditer(sentence))
        weights = [0 if word[0].lower() in question_words else idf.get(word[0].lower(), 0) for word in words]
        first = max(range(len(words)), key=lambda index: sum(weights[index : index + ANSWER_WORD_COUNT]))
        answer_words = words[first : first + ANSWER_WORD_COUNT]
        answer = sentence[answer_words[0].start() : answer_words[-1].end()]
        predictions.append({"answer": answer, "score": similarities.max()})
    return predictions
