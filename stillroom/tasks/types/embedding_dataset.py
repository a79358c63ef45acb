"""Reading the examples of an embedding task."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, override

from stillroom.common.errors import UserError
from stillroom.tasks.config import EmbeddingConfig, TaskConfig
from stillroom.tasks.dataset_builder import DatasetBuilder, Splits
from stillroom.tasks.examples import Example
from stillroom.tasks.pairing import build_pairs, make_excerpt_pair
from stillroom.tasks.prompts import Prompts
from stillroom.tasks.unpairing import infer_group_names, restore_labelled_texts

if TYPE_CHECKING:
    from stillroom.data.readers.input_file import InputFile
    from stillroom.data.readers.rows import MalformedRow
    from stillroom.tasks.labels import LabelParser


def has_similarity_scores(examples: Sequence[Example]) -> bool:
    """Return whether the labels of `examples` are similarity scores, which are floats, and not group indices."""
    return bool(examples) and isinstance(examples[0].label, float)


class EmbeddingDatasetBuilder(DatasetBuilder):
    """Reads pairs, scored pairs, labelled texts or plain texts from tables, and turns all of them into pairs."""

    setting_keys = ("pair", "pooling", "hard_negatives")
    _has_labelled_texts = False

    @override
    def read_file(self, file: "InputFile") -> "Iterable[Example | MalformedRow]":
        from stillroom.tasks.readers.tables import read_table_examples

        return read_table_examples(file, self.settings, self.cleaner, requires_labels=False)

    @override
    def create_label_parser(self) -> "LabelParser":
        from stillroom.tasks.table_labels import GroupLabelParser

        return GroupLabelParser(self.settings, self.model_config, self.notes)

    @override
    def separate_unlabelled(self, name: str, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        labels = {example.label for example in examples}
        if len(labels) > 1 or (self.has_earlier_labels and labels != {None}):
            return super().separate_unlabelled(name, examples)
        if name == "train" and examples and not self.settings.pair:
            self.notes.append("With no `pair` and no `label`, each text learns to be found by an excerpt of itself")
        return [example._replace(label=None) for example in examples], []  # a constant label carries no information

    @override
    def finalize_splits(self, splits: Splits) -> Splits:
        self._has_labelled_texts = not self.settings.pair and any(example.label for example in splits["train"])
        unlabelled = [
            example if example.pair else make_excerpt_pair(example.text, Random(index))
            for index, example in enumerate(splits.pop("unlabelled"))
        ]
        pairs = {
            name: examples if has_similarity_scores(examples) else build_pairs(examples, splits["train"])
            for name, examples in splits.items()
        }
        if self._has_labelled_texts:
            self.group_names = {
                pair.label: text.label for pair, text in zip(pairs["train"], splits["train"], strict=True)
            }
        return pairs | {"unlabelled": unlabelled}

    @override
    def restore_splits(
        self, splits: Splits, is_plain: bool, group_names: dict[int, str], new_examples: list[Example]
    ) -> Splits:
        if self.settings.pair:
            return {
                name: examples if has_similarity_scores(examples) else [pair._replace(label=None) for pair in examples]
                for name, examples in splits.items()
            }
        texts = {name: [Example(pair.passage) for pair in examples] for name, examples in splits.items()}
        if is_plain:
            return texts
        from stillroom.tasks.labels import format_truncated_list

        if not group_names:
            group_names = infer_group_names(splits["train"], new_examples)
            self.notes.append(
                "The earlier run stored no label names, so its groups of texts are matched to these labels by "
                f"similarity: {format_truncated_list(map(repr, group_names.values())) or 'none'}"
            )
        return restore_labelled_texts(splits, group_names) | {"unlabelled": texts["unlabelled"]}

    @override
    def get_config_fields(self, splits: Splits) -> dict[str, Any]:
        model = self.model_config or TaskConfig(kind=self.settings.kind, max_length=0)
        pooling, embedding = self.settings.pooling or model.pooling, model.embedding
        if self.settings.pooling and len(model.pooling_modes) > 1 and embedding.layers:
            raise UserError(
                f"task.pooling is {pooling}, but the model's {embedding.layers[0].type} layer reads the concatenation "
                f"of {', '.join(model.pooling_modes)}. Remove task.pooling"
            )
        if embedding.prompts and self.settings.finetune:
            embedding = embedding.model_copy(update={"is_symmetric": self._has_labelled_texts})
        if embedding.layers or embedding.prompts:
            self.notes.append(_describe_embedding_config(embedding))
        label_type = "number" if has_similarity_scores(splits["train"]) else "one"
        return {"label_type": label_type, "pooling": pooling, "embedding": embedding}

    @classmethod
    @override
    def get_source_texts(cls, example: Example, config: TaskConfig, is_plain: bool) -> tuple[str, ...]:
        if config.pair:
            return example.texts
        is_excerpt_pair = is_plain or example.label is None
        return (example.passage,) if is_excerpt_pair else (example.text,)


def _describe_embedding_config(embedding: EmbeddingConfig) -> str:
    parts = [
        f"a Dense layer to {layer.out_features} dimensions" if layer.out_features else f"a {layer.type} layer"
        for layer in embedding.layers
    ]
    if embedding.prompts:
        text_prompt, pair_prompt = Prompts(embedding).get_example_prompts(Example("", ""))
        parts.append(f"its prompts ({text_prompt!r} before `text` and {pair_prompt!r} before `pair`)")
    return f"The sentence-transformers model keeps {', '.join(parts)}"
