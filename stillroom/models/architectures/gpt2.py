"""GPT-2."""

from typing import Any

from stillroom.models.architectures.spec import PackedArchitectureSpec


class Gpt2Spec(PackedArchitectureSpec):
    """GPT-2, whose config may omit the MLP size."""

    def read_sizes(self, config: dict[str, Any]) -> dict[str, int]:
        """Return the sizes in `config`, where `n_inner` defaults to 4 * `n_embd`."""
        return super().read_sizes(config | {"n_inner": config.get("n_inner") or 4 * config["n_embd"]})


GPT2 = Gpt2Spec(
    layers_path="h",
    lm_head_paths=(),
    query_key_value_paths=("attn.c_attn",),
    attention_output_path="attn.c_proj",
    mlp_input_path="mlp.c_fc",
    mlp_output_path="mlp.c_proj",
    norm_paths=("ln_1", "ln_2"),
    position_embeddings_path="wpe",
    size_keys={"layers": "n_layer", "hidden": "n_embd", "heads": "n_head", "intermediate": "n_inner"},
    length_key="n_positions",
    dropout_keys=("embd_pdrop", "attn_pdrop", "resid_pdrop"),
    causal_modes=(True,),
    can_train_from_scratch=True,
    min_position_count=1024,
)
