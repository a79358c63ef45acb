"""The registry of supported architectures, keyed by transformers' `model_type`."""

from collections.abc import Collection

from stillroom.common.errors import UserError
from stillroom.models.architectures.bert import BERT, ROBERTA
from stillroom.models.architectures.deberta import DEBERTA
from stillroom.models.architectures.distilbert import DISTILBERT
from stillroom.models.architectures.electra import ELECTRA
from stillroom.models.architectures.gpt2 import GPT2
from stillroom.models.architectures.modernbert import MODERNBERT
from stillroom.models.architectures.mpnet import MPNET
from stillroom.models.architectures.reformer import REFORMER
from stillroom.models.architectures.spec import ArchitectureSpec, PackedArchitectureSpec

ARCHITECTURES: dict[str, ArchitectureSpec] = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "distilbert": DISTILBERT,
    "modernbert": MODERNBERT,
    "deberta-v2": DEBERTA,
    "electra": ELECTRA,
    "mpnet": MPNET,
    "gpt2": GPT2,
    "reformer": REFORMER,
}
PACKED_ARCHITECTURES = {name: spec for name, spec in ARCHITECTURES.items() if isinstance(spec, PackedArchitectureSpec)}
"""Architectures that run on packed sequences. Unregistered ones take the general path, which is padded."""
TASK_ARCHITECTURES = {name: spec for name, spec in PACKED_ARCHITECTURES.items() if spec.task_head_paths}
"""Packed architectures that also have task heads, and an ONNX graph that is built without tracing."""
PADDING_OFFSET_MODEL_TYPES = {
    "camembert",
    "data2vec-text",
    "esm",
    "ibert",
    "longformer",
    "luke",
    "roberta-prelayernorm",
    "xlm-roberta-xl",
    "xmod",
}
"""Unregistered architectures whose position ids start after the padding id, as RoBERTa's do."""
GATED_MLP_MODEL_TYPES = {"esmc", "eurobert", "gte", "nomic_bert"}
"""Unregistered architectures with three matrices in each MLP."""
TRACEABLE_MODEL_TYPES = {"albert", "camembert", "esm", "eurobert", "gte", "nomic_bert"}
"""Unregistered architectures whose export is tested. Any other is traced once before a run that would export it."""
GENERAL_DROPOUT_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "attention_dropout", "dropout")


def get_architecture(model_type: str) -> ArchitectureSpec:
    """Return the spec registered for `model_type`, or a spec with BERT's defaults if there is none."""
    return ARCHITECTURES.get(model_type) or ArchitectureSpec(
        dropout_keys=GENERAL_DROPOUT_KEYS,
        has_padding_offset_positions=model_type in PADDING_OFFSET_MODEL_TYPES,
        has_gated_mlp=model_type in GATED_MLP_MODEL_TYPES,
    )


def is_general_path(model_type: str) -> bool:
    """Return whether `model_type` is unregistered, so that it trains padded and is exported by tracing."""
    return model_type not in ARCHITECTURES


def require_architecture(model_type: str, supported: Collection[str], feature: str) -> None:
    """Raise `UserError`, naming `feature`, unless `model_type` is in `supported`."""
    if model_type not in supported:
        raise UserError(f"{feature} takes {', '.join(supported)} models, not {model_type}")
