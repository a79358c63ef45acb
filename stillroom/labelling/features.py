"""Fixed vectors for texts, from a frozen encoder and from TF-IDF."""

from collections.abc import Sequence

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.preprocessing import normalize

from stillroom.common.progress import track_progress
from stillroom.inference.bundle import is_bundle
from stillroom.inference.predictor import Predictor
from stillroom.models.source import ModelSource
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.config_io import read_task_config
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array
from stillroom.tasks.tfidf import build_vectorizer
from stillroom.tasks.types import create_task, get_configured_task_class
from stillroom.tasks.types.embedding import EmbeddingTask

MAX_TOKENS = 256
MAX_LEXICAL_CHARACTERS = 2000
LEXICAL_DIMENSIONS = 384
MAX_LEXICAL_FIT_TEXTS = 20_000


def load_encoder(source: ModelSource) -> Predictor | None:
    """Return an embedding model of the encoder in `source`, without its head. A bundle or a decoder gives None."""
    with source.open_directory(include_weights=True) as directory:
        config = read_task_config(directory, source.name)
        task_class = get_configured_task_class(config)
        if is_bundle(directory) or task_class.is_causal:
            return None
        from stillroom.inference.torch_backend import TorchBackend
        from stillroom.pretrain.tokenization.tokenizer_io import TokenizerFiles

        if not task_class.is_bi_encoder:
            config = TaskConfig(
                kind=EmbeddingTask.kind, max_length=config.max_length, tail_fraction=config.tail_fraction
            )
        config.max_length = min(config.max_length, MAX_TOKENS)
        task = create_task(config, TokenizerFiles.from_directory(directory, source.name, False).tokenizer)
        return Predictor(task, TorchBackend(directory, task, source.name))


def compute_embedding_features(encoder: Predictor, examples: Sequence[Example]) -> Array:
    """Return a centered unit vector for each of the cleaned `examples`, from the embedding model `encoder`."""
    inputs = (Example(text) for example in examples for text in example.texts)
    predictions = track_progress(encoder.stream_examples(inputs, top=0), "embed")
    return _combine_pairs(np.array([prediction["embedding"] for prediction in predictions]), len(examples))


def compute_lexical_features(examples: Sequence[Example]) -> Array:
    """Return a centered unit vector for each of `examples`, from the leading components of its TF-IDF vector."""
    texts = [text[:MAX_LEXICAL_CHARACTERS] for example in examples for text in example.texts]
    vectorizer = build_vectorizer()
    sample = vectorizer.fit_transform(texts[:: len(texts) // MAX_LEXICAL_FIT_TEXTS + 1])
    projection = TruncatedSVD(min(LEXICAL_DIMENSIONS, *sample.shape), n_iter=2, random_state=0)
    with np.errstate(invalid="ignore", divide="ignore"):  # the explained variance of equal texts is undefined
        projection.fit(sample)
    starts = range(0, len(texts), MAX_LEXICAL_FIT_TEXTS)
    chunks = (
        [sample]
        if len(texts) == sample.shape[0]
        else (vectorizer.transform(texts[start : start + MAX_LEXICAL_FIT_TEXTS]) for start in starts)
    )
    return _combine_pairs(normalize(np.concatenate([projection.transform(chunk) for chunk in chunks])), len(examples))


def join_features(blocks: Sequence[Array]) -> Array:
    """Concatenate the rows of `blocks` with equal weight, into unit vectors."""
    joined: Array = normalize(np.hstack([normalize(block) for block in blocks])).astype(np.float32)
    return joined


def _combine_pairs(vectors: Array, example_count: int) -> Array:
    """If there are two `vectors` for each example, add their difference and product, which relate the texts."""
    vectors = normalize(vectors - vectors.mean(0))
    if len(vectors) == example_count:
        return join_features([vectors])
    first, second = vectors[::2], vectors[1::2]
    return join_features([first, second, np.abs(first - second), first * second])
