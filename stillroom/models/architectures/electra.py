"""ELECTRA: BERT's layers, with embeddings that may be narrower than the hidden states."""

from dataclasses import replace
from typing import Any

from stillroom.models.architectures.bert import BERT
from stillroom.models.architectures.spec import ModelSizes, PackedArchitectureSpec

ELECTRA_DISCRIMINATOR_CLASS = "ElectraForPreTraining"
"""Unlike the other classes with this suffix, it has no masked-language-model head."""


class ElectraSpec(PackedArchitectureSpec):
    """ELECTRA, whose config has an `embedding_size`."""

    def build_config_entries(self, sizes: ModelSizes) -> dict[str, Any]:
        """Return the entries of a new model with `sizes`, whose embeddings need no projection."""
        return super().build_config_entries(sizes) | {"embedding_size": sizes.hidden}

    def is_discriminator(self, config: dict[str, Any]) -> bool:
        """Return whether `config` describes anything but a masked language model, which is a generator."""
        return "ElectraForMaskedLM" not in (config.get("architectures") or ())


ELECTRA = replace(
    ElectraSpec(**vars(BERT)),
    lm_head_paths=("generator_predictions.dense", "gelu", "generator_predictions.LayerNorm"),
    task_head_paths=BERT.task_head_paths
    | {
        "AutoModelForSequenceClassification": (
            "classifier.dropout",
            "classifier.dense",
            "classifier.activation",
            "classifier.dropout",
            "classifier.out_proj",
        )
    },
    discriminator_class_path="transformers:AutoModelForPreTraining",
)
