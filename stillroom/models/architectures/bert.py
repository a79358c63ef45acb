"""BERT, and RoBERTa, which differs in its heads and its position ids."""

from dataclasses import replace

from stillroom.models.architectures.spec import PackedArchitectureSpec

BERT = PackedArchitectureSpec(
    layers_path="encoder.layer",
    lm_head_paths=("cls.predictions.transform",),
    task_head_paths={
        "AutoModelForSequenceClassification": ("bert.pooler", "dropout", "classifier"),
        "AutoModelForTokenClassification": ("dropout", "classifier"),
        "AutoModelForQuestionAnswering": ("qa_outputs",),
    },
    query_key_value_paths=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output_path="attention.output.dense",
    mlp_input_path="intermediate.dense",
    mlp_output_path="output.dense",
    norm_paths=("attention.output.LayerNorm", "output.LayerNorm"),
    post_attention_path="attention.output",
    can_remove_heads=True,
    position_embeddings_path="embeddings.position_embeddings",
    can_train_from_scratch=True,
    default_tokenizer_type="wordpiece",
)
ROBERTA = replace(
    BERT,
    lm_head_paths=("lm_head.dense", "gelu", "lm_head.layer_norm"),
    task_head_paths=BERT.task_head_paths
    | {
        "AutoModelForSequenceClassification": (
            "classifier.dropout",
            "classifier.dense",
            "tanh",
            "classifier.dropout",
            "classifier.out_proj",
        )
    },
    has_padding_offset_positions=True,
    can_train_from_scratch=False,
)
