"""Generates token shards, tokenizers and pretraining jobs without a network, for `stillroom doctor` and the tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from stillroom.common.storage import StoragePath
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import ModelSource
from stillroom.pretrain.batching.shards import Sequences, ShardIndex, SourceShards, write_shard
from stillroom.pretrain.objectives.defaults import resolve_pretrain_defaults
from stillroom.pretrain.objectives.detection_workload import DetectionWorkload
from stillroom.pretrain.objectives.settings import PretrainSettings
from stillroom.pretrain.objectives.workload import MlmDataSpec, PretrainWorkload
from stillroom.training.config import TrainingConfig
from stillroom.training.job import Job, Workload
from stillroom.training.schedule import Schedule
from stillroom.training.settings import ComputeSettings

SPECIAL_TOKENS = {
    "cls_token": "[CLS]",
    "pad_token": "[PAD]",
    "sep_token": "[SEP]",
    "unk_token": "[UNK]",
    "mask_token": "[MASK]",
}
CLS, PAD, SEP, UNK, MASK = range(5)
UNEVEN_LENGTHS = [3, 4, 4, 5, 7, 9, 12, 20, 31, 60]


def write_tokenizer(directory: Path, size: int = 64, order: int = 1) -> None:
    """Write a WordPiece tokenizer of `size` tokens: the special ones, then `w0`, `w1`, ... (reversed if `order=-1`)."""
    words = [f"w{index}" for index in range(size - len(SPECIAL_TOKENS))]
    vocabulary = {token: token_id for token_id, token in enumerate([*SPECIAL_TOKENS.values(), *words[::order]])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL_TOKENS).save_pretrained(directory)


def make_sequences(lengths: Sequence[int], vocab_size: int = 64, seed: int = 0) -> Sequences:
    """Return sequences of `lengths` whose ids count up from a random start, so that a masked token is predictable."""
    rng = np.random.default_rng(seed)
    word_count = vocab_size - len(SPECIAL_TOKENS)
    sequences = []
    for length in lengths:
        word_indices = (rng.integers(word_count) + np.arange(length - 2)) % word_count
        sequences.append([CLS, *(len(SPECIAL_TOKENS) + word_indices), SEP])
    return Sequences(np.concatenate(sequences), np.cumsum([0, *lengths]))


def write_corpus(
    directory: Path,
    train: Sequence[int] = UNEVEN_LENGTHS * 4,
    heldout: Sequence[int] = (5, 9, 17, 30, 44, 7, 3),
    vocab_size: int = 64,
    shards: int = 2,
) -> StoragePath:
    """Write a tokenized corpus whose splits have the sequence lengths `train` and `heldout`, and return its path."""
    corpus = StoragePath.parse(directory)
    write_tokenizer(directory / "tokenizer", vocab_size)
    train_shards = [
        write_shard(corpus, f"train-{index}", make_sequences(train[index::shards], vocab_size, seed=index))
        for index in range(shards)
    ]
    heldout_shard = write_shard(corpus, "heldout", make_sequences(heldout, vocab_size, seed=shards))
    source = SourceShards(weight=1, train=train_shards, heldout=[heldout_shard])
    ShardIndex(max_length=max(train), sources={"domain": source}).save(corpus)
    return corpus


def make_pretrain_job(
    directory: Path | StoragePath, corpus: StoragePath, model: ModelSource | ModelDimensions, **settings: Any
) -> Job:
    """Return a pretraining job. `model` is a `ModelSource` to continue from, or `ModelDimensions` for a new model."""
    if isinstance(model, ModelDimensions):
        source, dimensions = None, model
    else:
        source, dimensions = model, ModelDimensions.from_source(model)
    shard_index = ShardIndex.load(corpus)
    config = resolve_pretrain_defaults(PretrainSettings(**settings), dimensions, shard_index, source is None)
    data = MlmDataSpec.from_corpus(corpus, shard_index, config, 0)
    workload_class = DetectionWorkload if config.objective == "rtd" else PretrainWorkload
    return make_job(directory, workload_class(data, source, dimensions), config)


def make_job(directory: Path | StoragePath, workload: Workload, config: TrainingConfig) -> Job:
    """Return a job that trains `workload` with `config` in `directory`."""
    stage_directory = directory if isinstance(directory, StoragePath) else StoragePath.parse(directory)
    (stage_directory / "fingerprint.json").write_json({})
    return Job(stage_directory, workload, Schedule.from_config(config), 0, ComputeSettings())
