"""The peer of a finished fine-tuning stage: the Hugging Face Trainer with the same examples and hyperparameters.

python -m benchmarks.finetune_peer RUN MODEL

It is configured like transformers' example scripts, with length grouping, and scored on the run's test examples.
"""

import argparse
import tempfile

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

import stillroom
from benchmarks.trainer_peer import build_training_arguments, measure_training_rate
from stillroom.common.storage import StoragePath
from stillroom.models.optimized_modules import patch_optimized_modules
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.task_model_io import get_auto_model_class
from stillroom.tasks.types import create_task

IGNORE_INDEX = -100


def build_features(task, examples):
    """Return the Trainer's dataset rows for `examples`."""
    windows = task.encode(examples)
    if task.is_bi_encoder:
        return [{"input_ids": text.ids + pair.ids, "text_length": len(text.ids)} for text, pair in windows]
    flat_windows = [window for example_windows in windows for window in example_windows]
    window_targets = task.split_outputs(task.build_targets(examples, windows), flat_windows)
    rows = []
    for window, targets in zip(flat_windows, window_targets, strict=True):
        token_type_ids = [int(index >= window.pair_start) for index in range(len(window.ids))]
        row = {"input_ids": window.ids, "token_type_ids": token_type_ids}
        if task.has_query_and_passage:
            row["start_positions"], row["end_positions"] = targets.argmax(0).tolist()
        else:
            row["labels"] = np.nan_to_num(targets[..., 0], nan=IGNORE_INDEX).astype(int).tolist()
        rows.append(row)
    return rows


def pad_rows(rows, padding_value=0):
    """Return the lists in `rows` as one tensor, padded with `padding_value`."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=padding_value)


def collate_features(rows):
    """Return the padded batch for `rows` from `build_features`."""
    if "text_length" in rows[0]:
        return {
            "texts": pad_rows(row["input_ids"][: row["text_length"]] for row in rows),
            "pairs": pad_rows(row["input_ids"][row["text_length"] :] for row in rows),
        }
    batch = {"attention_mask": pad_rows([1] * len(row["input_ids"]) for row in rows)}
    for key, value in rows[0].items():
        column = [row[key] for row in rows]
        padding_value = IGNORE_INDEX if key == "labels" else 0
        batch[key] = pad_rows(column, padding_value) if isinstance(value, list) else torch.tensor(column)
    return batch


class RankingTrainer(transformers.Trainer):
    """A Trainer with sentence-transformers' MultipleNegativesRankingLoss."""

    def compute_loss(self, model, inputs, **_):
        """Return the in-batch ranking loss of `model` on the texts and pairs in `inputs`."""
        texts, pairs = (
            F.normalize(model(ids, ids != 0)[0].masked_fill((ids == 0)[..., None], 0).sum(1)) for ids in inputs.values()
        )
        return F.cross_entropy(20 * texts @ pairs.T, torch.arange(len(texts), device=texts.device))


def load_task(run_directory):
    """Return the dataset, the tokenizer and the task of the fine-tuning stage in `run_directory`."""
    dataset = TaskDataset.load(StoragePath.parse(f"{run_directory}/finetune/examples"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{run_directory}/finetune/model")
    return dataset, tokenizer, create_task(dataset.config, tokenizer.backend_tokenizer)


def make_trainer(run_directory, model, mode, output_directory, **overrides):
    """Return a Trainer for `model` with the resolved settings of `run_directory`, except for `overrides`."""
    dataset, _, task = load_task(run_directory)
    resolved = StoragePath.parse(f"{run_directory}/finetune/fingerprint.json").read_json()["resolved"]
    rows = build_features(task, dataset.train)
    options = {key: resolved[key] for key in ("warmup_steps", "learning_rate")} | {"max_steps": resolved["steps"]}
    batch_size = resolved["batch_tokens"] / np.mean([len(row["input_ids"]) for row in rows])
    trainer_class = RankingTrainer if task.is_bi_encoder else transformers.Trainer
    training_arguments = build_training_arguments(output_directory, mode, batch_size, **options | overrides)
    return trainer_class(model, training_arguments, collate_features, rows)


def count_real_tokens(batch):
    """Return the number of tokens in `batch` that are not padding."""
    return sum(batch[key].count_nonzero() for key in ("input_ids", "texts", "pairs") if key in batch)


def run_measurement(run_directory, mode):
    """Return the Trainer's real tokens per second in `mode`."""
    *_, task = load_task(run_directory)
    model = get_auto_model_class(task).from_pretrained(f"{run_directory}/finetune/model")
    with tempfile.TemporaryDirectory() as directory:
        return measure_training_rate(make_trainer(run_directory, model, mode, directory), count_real_tokens)


def main():
    """Fine-tune with the Trainer on a run's examples, and print its test metrics."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("model")
    arguments = parser.parse_args()
    dataset, tokenizer, task = load_task(arguments.run)
    config = transformers.AutoConfig.from_pretrained(f"{arguments.run}/finetune/model")
    model = get_auto_model_class(task).from_pretrained(arguments.model, config=config)
    patch_optimized_modules(model, model.device)  # faster, with the same results; only the score is compared here
    with tempfile.TemporaryDirectory() as directory:
        make_trainer(arguments.run, model, "length-grouped", directory).train()
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        predictions = stillroom.load(directory).predict_cleaned(dataset.test)
        print("Trainer:", task.compute_metrics(dataset.test, predictions).metrics)


if __name__ == "__main__":
    main()
