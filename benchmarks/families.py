"""Pretraining throughput of DeBERTa-v3, ELECTRA, MPNet and the general path against the Trainer.

Each model has 4 layers of width 256, random weights and MPNet's vocabulary.
"""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer

from benchmarks.results import (
    WARMUP_STEPS,
    BenchmarkResult,
    compute_tokens_per_second,
    measure_in_subprocess,
    run_recipe,
)
from benchmarks.trainer_peer import count_unpadded_tokens, make_trainer, measure_training_rate
from stillroom.models.architectures.deberta import V3_CONFIG_ENTRIES
from stillroom.pretrain.objectives.token_detection import DETECTION_LOSS_WEIGHT

CASES = ["deberta-v2,rtd", "electra,rtd", "mpnet,mlm", "eurobert,mlm"]
TOKENIZER = "sentence-transformers/all-mpnet-base-v2"
SIZES = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
CONFIG_ENTRIES = {"deberta-v2": V3_CONFIG_ENTRIES, "electra": {"embedding_size": 256}}
BATCH_TOKENS, MASK_RATE = 2048, 0.15
TIMED_STEPS, PEER_TIMED_STEPS = 8, 3
PEER_MODES = ("length-grouped", "concatenated")


class DetectionPeer(torch.nn.Module):
    """Replaced-token detection with unmodified transformers models of `config`, and a generator of half the depth."""

    def __init__(self, config):
        super().__init__()
        generator_config = type(config).from_dict(config.to_dict(), num_hidden_layers=config.num_hidden_layers // 2)
        self.generator, self.discriminator = (
            AutoModelForMaskedLM.from_config(generator_config),
            AutoModel.from_config(config),
        )
        size = config.hidden_size
        self.head = torch.nn.Sequential(torch.nn.Linear(size, size), torch.nn.GELU(), torch.nn.Linear(size, 1))

    def forward(self, input_ids, labels, attention_mask=None):
        """Return the sum of both losses for the masked `input_ids`."""
        output, is_masked = self.generator(input_ids, attention_mask=attention_mask, labels=labels), labels >= 0
        samples = output.logits.detach()[is_masked].softmax(-1).multinomial(1)
        input_ids = input_ids.masked_scatter(is_masked, samples)
        logits = self.head(self.discriminator(input_ids, attention_mask=attention_mask).last_hidden_state)[..., 0]
        is_replaced = is_masked & (input_ids != labels)
        weights = None if attention_mask is None else attention_mask.float()
        detection_loss = F.binary_cross_entropy_with_logits(logits, is_replaced.float(), weights)
        return {"loss": output.loss + DETECTION_LOSS_WEIGHT * detection_loss}


def run_measurement(corpus, model, objective):
    """Return the Trainer's tokens per second in its fastest mode, and that mode, for `objective` on `corpus`."""
    config, rates = AutoConfig.from_pretrained(model), []
    for mode in PEER_MODES:
        peer = DetectionPeer(config) if objective == "rtd" else AutoModelForMaskedLM.from_config(config)
        with tempfile.TemporaryDirectory() as directory:
            trainer = make_trainer(
                peer, corpus, mode, BATCH_TOKENS, MASK_RATE, directory, max_steps=PEER_TIMED_STEPS + 2
            )
            rates.append((measure_training_rate(trainer, count_unpadded_tokens, warmup_steps=1), mode))
    return max(rates)


def write_random_model(directory, model_type):
    """Write a masked language model of `model_type`, with its tokenizer, to `directory`."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    token_ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos", "mask")}
    entries = SIZES | token_ids | CONFIG_ENTRIES.get(model_type, {})
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **entries)
    AutoModelForMaskedLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def generate_results(context, case):
    """Yield the throughput for `case`, which is MODEL_TYPE,OBJECTIVE."""
    model_type, objective = case.split(",")
    corpus = {"files": str(context.data_directory / "chemprot/train.txt"), "format": "jsonl", "max_length": 128}
    pretrain = {"objective": objective, "batch_tokens": BATCH_TOKENS, "mask_rate": MASK_RATE}
    pretrain |= {"steps": WARMUP_STEPS + TIMED_STEPS + 1, "eval_tokens": 1, "eval_every": 1000}
    with tempfile.TemporaryDirectory() as directory:
        model, output = Path(directory, "model"), Path(directory, "run")
        write_random_model(model, model_type)
        recipe = {"output": str(output), "model": str(model), "corpus": corpus, "pretrain": pretrain}
        run_recipe(recipe, "--until", "pretrain")
        rate = compute_tokens_per_second(output / "pretrain")
        peer_rate, mode = measure_in_subprocess("families", corpus=output / "corpus", model=model, objective=objective)
    title = f"Pretraining {model_type} 4x256 by {objective} on chemprot, tokens/s"
    yield BenchmarkResult.from_rates(title, rate, peer_rate, f"Trainer, {mode}", 1.5)
