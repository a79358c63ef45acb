"""Text embedding. A training example is a pair, whose two texts are consecutive windows."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, override

import numpy as np
from tokenizers import Tokenizer, normalizers

from stillroom.models.architectures import TASK_ARCHITECTURES
from stillroom.models.architectures.electra import ELECTRA_DISCRIMINATOR_CLASS
from stillroom.tasks import metrics
from stillroom.tasks.config import CONFIG_KEY, PoolingMode, TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.model_spec import PROJECTION_HEAD_NAME
from stillroom.tasks.prompts import Prompts
from stillroom.tasks.sentence_transformers_io import (
    list_modules,
    read_embedding_config,
    write_sentence_transformers_files,
)
from stillroom.tasks.task import Array, EvaluationResult, Prediction, TrainableTask, TruncationSide, Window
from stillroom.tasks.types.embedding_dataset import EmbeddingDatasetBuilder, has_similarity_scores

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel

    from stillroom.models.source import ModelSource

SIMILARITY_SCALE = 20
"""The inverse temperature of cosine similarities in the losses."""
MASKED_LOGIT = -1e4
MIN_AGREEMENT_COSINE = 0.99
RECALL_CUTOFFS = (1, 5, 10)
QUERY_CHUNK_SIZE = 1000


def normalize_vectors(vectors: Array) -> Array:
    """Scale `vectors` to unit length along the last axis."""
    normalized: Array = vectors / np.maximum(np.sqrt(np.square(vectors).sum(-1, keepdims=True)), 1e-12)
    return normalized


def _normalize_tensor(vectors: "Tensor") -> "Tensor":
    from torch.nn.functional import normalize

    return normalize(vectors, dim=-1)


class EmbeddingTask(TrainableTask):
    """Trained with in-batch negatives. A label is a group index, and pairs of one group are not mutual negatives."""

    kind = "embed"
    auto_model_class = "AutoModel"
    pipeline_tag = "sentence-similarity"
    output_name = "embedding"
    has_output_layer = False
    is_bi_encoder = True
    prediction_keys = ("embedding", "pair_embedding", "similarity")
    routes = ("/embed", "/v1/embeddings", "/embeddings", "/similarity", "/rerank")
    has_query_and_passage = True
    windows_per_example = 2
    dataset_builder = EmbeddingDatasetBuilder
    has_contrastive_loss = True
    default_hard_negatives = 3
    base_learning_rate = 3e-5

    def __init__(self, config: TaskConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.prompts = Prompts(config.embedding)
        if config.embedding.do_lower_case:
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
            )

    @classmethod
    @override
    def matches_directory(cls, directory: Path) -> bool:
        return len(list_modules(directory)) > 1

    @classmethod
    @override
    def matches_hf_class(cls, class_name: str) -> bool:
        return (
            class_name.endswith("Model") and "LMHead" not in class_name
        ) or class_name == ELECTRA_DISCRIMINATOR_CLASS

    @classmethod
    @override
    def read_config_fields(cls, hf_config: dict[str, Any], directory: Path, name: str) -> dict[str, Any]:
        """Prefer sentence-transformers' files in `directory` to `hf_config`: that library may have edited the model."""
        if not cls.matches_directory(directory):
            return {}
        pooling, embedding = read_embedding_config(directory, name)
        embedding.is_symmetric = hf_config.get(CONFIG_KEY, {}).get("embedding", {}).get("is_symmetric", False)
        return {"pooling": pooling, "embedding": embedding}

    @classmethod
    @override
    def get_head_paths(cls, model_type: str) -> tuple[str, ...] | None:
        return () if model_type in TASK_ARCHITECTURES else None

    @override
    def get_pooling_modes(self, hf_config: "PreTrainedConfig") -> tuple[PoolingMode, ...]:
        return self.config.pooling_modes

    @property
    @override
    def pools_second_segment(self) -> bool:
        return not self.config.embedding.include_prompt

    @override
    def attach_head(self, model: "PreTrainedModel", sources: "Sequence[ModelSource]") -> bool:
        from stillroom.tasks.projection_head import build_projection_head, load_projection_head

        head = build_projection_head(self.config, model.config.hidden_size)
        if len(head) == 0:
            return True
        model.add_module(PROJECTION_HEAD_NAME, head)
        for source in sources:
            with source.open_directory(include_weights=True) as directory:
                if load_projection_head(head, self.config, directory, source.name):
                    return True
        return False

    @classmethod
    @override
    def save_model(cls, model: "PreTrainedModel", config: TaskConfig, directory: Path) -> None:
        from stillroom.tasks.projection_head import save_projection_head

        weights = {name: tensor for name, tensor in model.state_dict().items() if PROJECTION_HEAD_NAME not in name}
        model.save_pretrained(directory, state_dict=weights)
        layer_directories = write_sentence_transformers_files(config, model.config.hidden_size, directory)
        if layer_directories:
            save_projection_head(cast(Any, model.get_submodule(PROJECTION_HEAD_NAME)), layer_directories)

    @property
    @override
    def input_columns(self) -> tuple[list[str] | None, list[str] | None]:
        return self.config.text, None

    @property
    @override
    def tei_model_type(self) -> str:
        return "embedding"

    @property
    @override
    def pair_prompt_names(self) -> tuple[str | None, str | None]:
        return self.prompts.pair_prompt_names

    @override
    def validate_example(self, example: Example) -> None:
        self.prompts.get_prompt(example.prompt_name)

    @override
    def select_prompt(self, prompt_name: str) -> None:
        self.prompts.select_default(prompt_name)

    @override
    def list_prompt_token_ids(self) -> list[int]:
        encodings = self.tokenizer.encode_batch_fast(list(self.config.embedding.prompts.values()))
        return [token_id for encoding in encodings for token_id in encoding.ids]

    @override
    def encode(self, examples: Sequence[Example], side: TruncationSide = "right") -> list[list[Window]]:
        prompts = [prompt for example in examples for prompt in self.prompts.get_example_prompts(example)]
        texts = (text for example in examples for text in example.texts)
        windows = self.tokenize_and_truncate(
            [(prompt + text,) for prompt, text in zip(prompts, texts, strict=True)], side
        )
        if self.pools_second_segment:
            # As in sentence-transformers, a prompt's length counts the leading special token but not the trailing one.
            lengths = {prompt: len(self.tokenizer.encode(prompt)) - 1 if prompt else 0 for prompt in set(prompts)}
            windows = [
                window._replace(pair_start=min(lengths[prompt], len(window.ids) - 1))
                for prompt, window in zip(prompts, windows, strict=True)
            ]
        remaining = iter(windows)
        return [[next(remaining) for _ in example.texts] for example in examples]

    @override
    def decode(
        self, examples: Sequence[Example], windows: list[list[Window]], outputs: list[list[Array]], top: int = 0
    ) -> list[Prediction]:
        vectors = iter(
            normalize_vectors(np.array([vector for example_outputs in outputs for vector in example_outputs]))
        )
        predictions = []
        for example_outputs in outputs:
            prediction: Prediction = {"embedding": next(vectors)}
            if len(example_outputs) > 1:
                prediction["pair_embedding"] = next(vectors)
                prediction["similarity"] = float(prediction["embedding"] @ prediction["pair_embedding"])
            predictions.append(prediction)
        return predictions

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        keys = [key for key in first if key.endswith("embedding")]
        return sum(bool(first[key] @ second[key] >= MIN_AGREEMENT_COSINE) for key in keys), len(keys)

    @override
    def build_targets(self, examples: Sequence[Example], windows: list[list[Window]]) -> Array:
        return np.array([[example.label] for example in examples], float).repeat(2, axis=0)

    @override
    def to_choice_logits(self, outputs: "Tensor", lengths: Array) -> "Tensor":
        vectors = _normalize_tensor(outputs)
        return (SIMILARITY_SCALE * vectors @ vectors.T).fill_diagonal_(MASKED_LOGIT)

    @override
    def compute_loss(self, outputs: "Tensor", targets: "Tensor", lengths: Array) -> "Tensor":
        """Return the symmetric InfoNCE loss of `outputs`: each text must select its pair, and each pair its text."""
        vectors, groups = _normalize_tensor(outputs), targets[::2]
        logits = SIMILARITY_SCALE * vectors[::2] @ vectors[1::2].T
        logits = logits.masked_fill((groups == groups.T).fill_diagonal_(False), MASKED_LOGIT)
        log_likelihoods = logits.log_softmax(0).diagonal() + logits.log_softmax(1).diagonal()
        return -log_likelihoods.where(groups[:, 0].isfinite(), 0).sum()

    @override
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        return float(np.log(max(1, batch_windows / 2)))

    @override
    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> EvaluationResult:
        if has_similarity_scores(examples):
            similarities = [prediction["similarity"] for prediction in predictions]
            pairs = np.column_stack([[example.label for example in examples], similarities])
            correlations = {"spearman": metrics.compute_spearman(pairs), "pearson": metrics.compute_pearson(pairs)}
            return EvaluationResult(correlations, pairs, metrics.compute_spearman)
        ranks = _rank_relevant_pairs(np.array([example.label for example in examples]), predictions)
        recalls = {f"recall@{cutoff}": float((ranks <= cutoff).mean()) for cutoff in RECALL_CUTOFFS}
        return EvaluationResult(recalls | {"mrr": float((1 / ranks).mean())}, ranks == 1)

    @override
    def list_metric_names(self, examples: Sequence[Example]) -> tuple[str, ...]:
        if has_similarity_scores(examples):
            return "spearman", "pearson"
        return *(f"recall@{cutoff}" for cutoff in RECALL_CUTOFFS), "mrr"

    @override
    def predict_baseline(self, train: Sequence[Example], test: Sequence[Example]) -> list[Prediction]:
        from stillroom.tasks.tfidf import predict_embeddings

        return predict_embeddings(self.config, train, test)

    @override
    def format_label(self, example: Example) -> str:
        return str(example.label) if has_similarity_scores([example]) else ""

    @override
    def format_prediction(self, prediction: Prediction) -> str:
        return f"{prediction['similarity']:.4g}"


def _rank_relevant_pairs(groups: Array, predictions: Sequence[Prediction]) -> Array:
    """Each text retrieves among all `pair` texts. Return the rank of the first of its group; ties count against it."""
    from scipy import sparse
    from sklearn.metrics.pairwise import cosine_similarity

    stack: Any = sparse.vstack if sparse.issparse(predictions[0]["embedding"]) else np.stack
    queries = stack([prediction["embedding"] for prediction in predictions])
    documents = stack([prediction["pair_embedding"] for prediction in predictions])
    ranks = []
    for start in range(0, len(groups), QUERY_CHUNK_SIZE):
        chunk = slice(start, start + QUERY_CHUNK_SIZE)
        similarities, is_relevant = cosine_similarity(queries[chunk], documents), groups[chunk, None] == groups
        best_relevant = np.where(is_relevant, similarities, -np.inf).max(1, keepdims=True)
        ranks.append(1 + ((similarities >= best_relevant) & ~is_relevant).sum(1))
    return np.concatenate(ranks)


class ScoredEmbeddingTask(EmbeddingTask):
    """A label is a similarity score. With the CoSENT loss, of any two pairs the higher-scored one must be closer."""

    label_type = "number"
    default_hard_negatives = 0

    @override
    def compute_loss(self, outputs: "Tensor", targets: "Tensor", lengths: Array) -> "Tensor":
        from torch.nn.functional import softplus

        vectors, scores = _normalize_tensor(outputs), targets[::2]
        similarities = SIMILARITY_SCALE * (vectors[::2] * vectors[1::2]).sum(1, keepdim=True)
        violations = (similarities - similarities.T).masked_fill(~(scores < scores.T), MASKED_LOGIT)
        return softplus(violations.flatten().logsumexp(0)) * targets.isfinite().sum()

    @override
    def compute_chance_level_loss(self, targets: Array, batch_windows: float) -> float:
        return float("inf")  # a few misordered pairs keep this loss high, even for a good model
