"""ModernBERT."""

from stillroom.models.architectures.spec import PackedArchitectureSpec

MODERNBERT = PackedArchitectureSpec(
    layers_path="layers",
    lm_head_paths=("head",),
    task_head_paths=dict.fromkeys(
        ("AutoModelForSequenceClassification", "AutoModelForTokenClassification", "AutoModelForQuestionAnswering"),
        ("head", "drop", "classifier"),
    ),
    query_key_value_paths=("attn.Wqkv",),
    attention_output_path="attn.Wo",
    mlp_input_path="mlp.Wi",
    mlp_output_path="mlp.Wo",
    norm_paths=("attn_norm", "mlp_norm"),
    dropout_keys=("embedding_dropout", "attention_dropout", "mlp_dropout"),
    has_rotary_positions=True,
    has_gated_mlp=True,
    can_remove_heads=True,
    can_train_from_scratch=True,
    mlp_ratio=1.5,
    max_default_layers=22,
    min_position_count=8192,
)
