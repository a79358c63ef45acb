"""DistilBERT."""

from stillroom.models.architectures.spec import PackedArchitectureSpec

DISTILBERT = PackedArchitectureSpec(
    layers_path="transformer.layer",
    lm_head_paths=("vocab_transform", "activation", "vocab_layer_norm"),
    task_head_paths={
        "AutoModelForSequenceClassification": ("pre_classifier", "relu", "dropout", "classifier"),
        "AutoModelForTokenClassification": ("dropout", "classifier"),
        "AutoModelForQuestionAnswering": ("dropout", "qa_outputs"),
    },
    query_key_value_paths=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output_path="attention.out_lin",
    mlp_input_path="ffn.lin1",
    mlp_output_path="ffn.lin2",
    norm_paths=("sa_layer_norm", "output_layer_norm"),
    post_attention_path="sa_layer_norm",
    can_remove_heads=True,
    position_embeddings_path="embeddings.position_embeddings",
    dropout_keys=("dropout", "attention_dropout", "seq_classif_dropout", "qa_dropout"),
    size_keys={"layers": "n_layers", "hidden": "dim", "heads": "n_heads", "intermediate": "hidden_dim"},
)
