"""One import for what a training test needs: generated data and models, the launcher, and padded reference inputs."""

import numpy as np
import torch

from stillroom.training.worker import run_worker
from testing.launcher import (
    RankDiedError,
    RecordingChannel,
    read_metric_curve,
    read_step_metrics,
    run_distributed,
    train_job,
)
from testing.synthetic import (
    CLS,
    MASK,
    PAD,
    SEP,
    SPECIAL_TOKENS,
    UNEVEN_LENGTHS,
    UNK,
    make_distill_job,
    make_hf_model,
    make_pretrain_job,
    make_sequences,
    write_corpus,
    write_model,
    write_repeated_corpus,
    write_tokenizer,
)

__all__ = [
    "CLS", "MASK", "PAD", "SEP", "SPECIAL_TOKENS", "UNEVEN_LENGTHS", "UNK", "RankDiedError", "RecordingChannel",
    "make_distill_job", "make_hf_model", "make_pretrain_job", "make_sequences", "pad_sequences", "read_metric_curve",
    "read_step_metrics", "run_distributed", "run_worker", "train_job", "write_corpus", "write_model",
    "write_repeated_corpus", "write_tokenizer",
]  # fmt: skip


def pad_sequences(input_ids, lengths, device="cpu"):
    """Return the padded Hugging Face inputs for the packed `input_ids`, and the mask of non-padding positions."""
    token_mask = torch.from_numpy(np.arange(max(lengths)) < np.array(lengths)[:, None])
    padded_ids = torch.full(token_mask.shape, PAD).masked_scatter(token_mask, torch.as_tensor(input_ids))
    inputs = {"input_ids": padded_ids.to(device), "attention_mask": token_mask.long().to(device)}
    return inputs, token_mask.to(device)
