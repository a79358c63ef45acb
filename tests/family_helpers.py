"""Configurations of the model families that differ from those of `make_hf_model`."""

import pytest

DEBERTA_V2 = {"conv_kernel_size": 3, "conv_act": "gelu", "attention_head_size": 8, "position_buckets": -1}
PACKED_VARIANTS = [
    pytest.param("deberta-v2", DEBERTA_V2, id="deberta-convolution"),
    pytest.param("deberta-v2", DEBERTA_V2 | {"layers": 1, "pos_att_type": ["p2c"]}, id="deberta-one-layer"),
    pytest.param(
        "deberta-v2",
        {"share_att_key": False, "max_relative_positions": 20, "norm_rel_ebd": "none", "pooler_hidden_act": "tanh"},
        id="deberta-own-position-projections",
    ),
    pytest.param(
        "deberta-v2",
        {"relative_attention": False, "position_biased_input": True, "type_vocab_size": 2, "embedding_size": 16}
        | {"norm_rel_ebd": "none"},
        id="deberta-absolute",
    ),
    pytest.param("electra", {"embedding_size": 16}, id="electra-small"),
]
GENERAL_MODEL_TYPES = ["albert", "camembert", "esm", "eurobert", "gte", "nomic_bert"]
