"""The peer: the Hugging Face Trainer, set up as in run_mlm.py and run_clm.py, on the sequences of a prepared corpus."""

import tempfile
import time

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainingArguments

from benchmarks.results import WARMUP_STEPS
from stillroom.common.processor import has_native_bf16
from stillroom.common.storage import StoragePath
from stillroom.models.model_io import get_language_model_class
from stillroom.pretrain.batching.shards import ShardIndex, map_shard
from stillroom.training.memory import get_peak_memory_bytes

ON_GPU = torch.cuda.is_available()


def build_training_arguments(output_directory, mode, batch_size, **options):
    """Return the Trainer's fastest arguments for `mode`, with `batch_size` sequences a step and further `options`."""
    return TrainingArguments(
        output_directory,
        per_device_train_batch_size=max(1, round(batch_size)),
        train_sampling_strategy="group_by_length" if "length-grouped" in mode else "random",
        torch_compile="compiled" in mode,
        torch_compile_mode="reduce-overhead" if "CUDA graphs" in mode else None,
        optim="adamw_torch_fused",
        bf16=ON_GPU or has_native_bf16(),  # what `precision: auto` selects
        use_cpu=not ON_GPU,
        dataloader_num_workers=4 if ON_GPU else 0,
        dataloader_persistent_workers=ON_GPU,
        dataloader_pin_memory=ON_GPU,
        accelerator_config={"non_blocking": ON_GPU},
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,  # The filter waits for the GPU in every step.
        report_to=[],
        disable_tqdm=True,
        **options,
    )


def measure_training_rate(trainer, count_tokens, warmup_steps=WARMUP_STEPS, wait_at_barrier=lambda: None):
    """Run `trainer` and return its real tokens per second after `warmup_steps`.

    `count_tokens` counts them in a step's inputs. `wait_at_barrier` is called once, before the timing starts.
    """
    token_counts, times, run_training_step = [], [], trainer.training_step

    def run_timed_step(model, inputs, *arguments):
        if len(token_counts) == warmup_steps:
            wait_at_barrier()
        if len(token_counts) in (warmup_steps, trainer.state.max_steps - 1):
            if ON_GPU:
                torch.cuda.synchronize()
            times.append(time.perf_counter())
        token_counts.append(count_tokens(inputs))
        return run_training_step(model, inputs, *arguments)

    trainer.training_step = run_timed_step
    trainer.train()
    return int(sum(token_counts[warmup_steps:-1])) / (times[1] - times[0])


def count_unpadded_tokens(inputs):
    """Return the number of real tokens in a step's `inputs`, without waiting for the GPU."""
    return inputs["attention_mask"].sum() if "attention_mask" in inputs else inputs["input_ids"].numel()


def read_sequences(corpus, is_concatenated):
    """Return the training sequences of `corpus`, or with `is_concatenated` their tokens cut into equal blocks."""
    index = ShardIndex.load(corpus)
    shards = [map_shard(corpus, shard) for shard in index.sources["domain"].train]
    if not is_concatenated:
        return [row for shard in shards for row in np.split(shard.ids, shard.offsets[1:-1])]
    ids = np.concatenate([shard.ids for shard in shards])
    return list(ids[: len(ids) // index.max_length * index.max_length].reshape(-1, index.max_length))


class UnpaddedCollator(DataCollatorForLanguageModeling):
    """Omits the attention mask of concatenated blocks, so that the compiled model can use a fused kernel."""

    def torch_call(self, examples):
        """Return the batch for `examples` without its attention mask."""
        return {name: tensor for name, tensor in super().torch_call(examples).items() if name != "attention_mask"}


def make_trainer(model, corpus, mode, batch_tokens, mask_rate, output_directory, **options):
    """Return a Trainer for `model` on `corpus` in `mode`, with about `batch_tokens` a step and further `options`."""
    is_concatenated = "concatenated" in mode
    sequences = read_sequences(StoragePath(corpus), is_concatenated)
    tokenizer = AutoTokenizer.from_pretrained(f"{corpus}/tokenizer")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch_size = batch_tokens / np.mean([len(sequence) for sequence in sequences])
    collator_class = UnpaddedCollator if is_concatenated else DataCollatorForLanguageModeling
    return Trainer(
        model,
        build_training_arguments(output_directory, mode, batch_size, dataloader_drop_last=True, **options),
        collator_class(tokenizer, mlm=bool(mask_rate), mlm_probability=mask_rate),
        [{"input_ids": sequence.astype(np.int64)} for sequence in sequences],
    )


def run_measurement(corpus, model, mode, steps, batch_tokens, mask_rate, **timing_options):
    """Return tokens per second and peak GB. `model` is a directory whose config.json describes the model."""
    config = AutoConfig.from_pretrained(model)
    config.sparse_prediction = "compiled" not in mode  # ModernBERT's option to skip unmasked positions
    config.use_cache = False
    with tempfile.TemporaryDirectory() as output_directory:
        hf_model = get_language_model_class(config).from_config(config)
        trainer = make_trainer(hf_model, corpus, mode, batch_tokens, mask_rate, output_directory, max_steps=steps)
        rate = measure_training_rate(trainer, count_unpadded_tokens, **timing_options)
    return rate, get_peak_memory_bytes("cuda" if ON_GPU else "cpu") / 1e9
