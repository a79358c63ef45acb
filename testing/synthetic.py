"""Extends `stillroom.pretrain.synthetic` with randomly initialized models, large corpora and distillation jobs."""

import torch
from transformers import AutoConfig

from stillroom.distill.settings import DistillSettings
from stillroom.distill.student import resolve_distill_defaults, resolve_student_dimensions
from stillroom.distill.workload import DistillWorkload
from stillroom.models.architectures import get_architecture
from stillroom.models.architectures.deberta import V3_CONFIG_ENTRIES
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.model_io import get_language_model_class
from stillroom.models.source import ModelSource
from stillroom.pretrain.batching.shards import ShardIndex
from stillroom.pretrain.objectives.workload import MlmDataSpec
from stillroom.pretrain.synthetic import (
    CLS,
    MASK,
    PAD,
    SEP,
    SPECIAL_TOKENS,
    UNEVEN_LENGTHS,
    UNK,
    make_job,
    make_pretrain_job,
    make_sequences,
    write_corpus,
    write_tokenizer,
)

__all__ = [
    "CLS", "MASK", "PAD", "SEP", "SPECIAL_TOKENS", "UNEVEN_LENGTHS", "UNK", "make_distill_job", "make_hf_model",
    "make_pretrain_job", "make_sequences", "write_corpus", "write_model", "write_repeated_corpus", "write_tokenizer",
]  # fmt: skip


def write_repeated_corpus(directory, document_count):
    """Write an index of `document_count` documents, in which every shard is a symlink to one file of 50,000."""
    corpus = write_corpus(directory, UNEVEN_LENGTHS * 5000, shards=1)
    shard_index = ShardIndex.load(corpus)
    shards = shard_index.sources["domain"].train
    [first_shard] = shards
    for index in range(1, document_count // first_shard.sequences):
        (directory / f"tokens/train-{index}.arrow").symlink_to("train-0.arrow")
        shards.append(first_shard.model_copy(update={"name": f"train-{index}"}))
    shard_index.save(corpus)
    return corpus


def make_hf_model(model_type, layers=2, hidden=32, heads=4, intermediate=48, vocab_size=64, dropout=0.0, **options):
    """Return a seeded Hugging Face language model of `model_type`. `options` are further entries of its config.

    The initializer range is larger than the default, so that attention is far from uniform and errors are visible.
    """
    architecture = get_architecture(model_type)
    sizes = {"layers": layers, "hidden": hidden, "heads": heads, "intermediate": intermediate}
    options = {architecture.length_key: 80, "initializer_range": 0.2} | options
    if model_type == "reformer":
        dimensions = ModelDimensions(
            model_type, layers, hidden, heads, intermediate, vocab_size, 256, False, options.pop("causal", False)
        )
        options |= architecture.build_config_entries(dimensions) | {"axial_norm_std": 0.2}
    if model_type == "modernbert":
        options = {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": CLS} | options
    if model_type == "deberta-v2":
        options = V3_CONFIG_ENTRIES | {"position_buckets": 16} | options
    if model_type == "electra":
        options = {"embedding_size": hidden} | options
    if model_type == "esm":
        options = {"position_embedding_type": "rotary", "token_dropout": True} | options
    if model_type in ("esm", "eurobert"):
        options |= {"mask_token_id": MASK}
    config = AutoConfig.for_model(
        model_type,
        **{key: sizes[size_name] for size_name, key in architecture.size_keys.items()},
        **dict.fromkeys(architecture.dropout_keys, dropout),
        **{"pad_token_id": PAD, "sep_token_id": SEP, "bos_token_id": CLS, "eos_token_id": SEP},
        vocab_size=vocab_size,
        **options,
    )
    torch.manual_seed(0)
    return get_language_model_class(config).from_config(config)


def write_model(directory, model):
    """Save `model` with a matching tokenizer to `directory`, and return its `ModelSource`."""
    model.save_pretrained(directory)
    write_tokenizer(directory, model.config.vocab_size)
    return ModelSource(str(directory))


def make_distill_job(directory, corpus, teacher, **settings):
    """Return a job that distills the `ModelSource` `teacher` on `corpus`. `settings` are the `distill:` section."""
    distill_settings = DistillSettings(**settings)
    shard_index = ShardIndex.load(corpus)
    student = distill_settings.student
    if isinstance(student, str):
        student = ModelSource(student)
    teacher_dimensions = ModelDimensions.from_source(teacher)
    student_dimensions = resolve_student_dimensions(student, teacher_dimensions)
    config = resolve_distill_defaults(distill_settings, student_dimensions, teacher_dimensions, shard_index)
    data = MlmDataSpec.from_corpus(corpus, shard_index, config, 0)
    return make_job(
        directory, DistillWorkload(data, config, teacher, teacher_dimensions, student, student_dimensions), config
    )
