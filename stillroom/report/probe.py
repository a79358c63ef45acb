"""Runs a saved language model as a user would: through transformers, on a CPU."""

import re
import statistics
import time
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from transformers import AutoTokenizer

from stillroom.common.hashing import derive_key
from stillroom.common.storage import StoragePath
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.model_io import get_language_model_class, read_config
from stillroom.models.source import ModelSource
from stillroom.pretrain.corpus.texts import read_corpus_texts
from stillroom.tasks.types.fill_mask import MASK_PLACEHOLDER

MAX_MASK_EXAMPLES = 5
MAX_SCANNED_DOCUMENTS = 200
MAX_EXAMPLE_CHARACTERS = 400
MAX_EXAMPLE_WORDS = 24
MASKABLE_WORD = re.compile(r"[^\W\d_]{4,12}")
TOP_K = 3
LATENCY_TOKENS = 64
LATENCY_REPEATS = 15


@dataclass(frozen=True)
class MaskExample:
    """A text with a mask, and the masked word if it is known."""

    text: str
    answer: str | None = None


@dataclass(frozen=True)
class ProbeResult:
    """A model's size and encoder latency, and its top tokens for each example."""

    parameter_count: int
    latency_ms: float
    top_tokens: list[list[str]]


def build_held_out_examples(corpus_directory: StoragePath) -> list[MaskExample]:
    """Return the beginnings of a few held-out documents in `corpus_directory`, each with one word masked."""
    examples = []
    for text in islice(read_corpus_texts(corpus_directory, split="heldout"), MAX_SCANNED_DOCUMENTS):
        words = text[:MAX_EXAMPLE_CHARACTERS].replace(MASK_PLACEHOLDER, "").split()[:MAX_EXAMPLE_WORDS]
        if candidate_indices := [index for index in range(1, len(words)) if MASKABLE_WORD.fullmatch(words[index])]:
            masked_index = candidate_indices[derive_key(text) % len(candidate_indices)]
            answer, words[masked_index] = words[masked_index], MASK_PLACEHOLDER
            examples.append(MaskExample(" ".join(words), answer))
    return examples[:MAX_MASK_EXAMPLES]


@torch.inference_mode()
def probe_model(source: ModelSource, examples: list[MaskExample], max_length: int) -> ProbeResult:
    """Load the model `source`, time it, and fill the mask of each of `examples`, truncated to `max_length` tokens."""
    config, dimensions = read_config(source), ModelDimensions.from_source(source)
    with source.open_directory(include_weights=True) as directory:
        model = get_language_model_class(config).from_pretrained(directory, dtype=torch.float32).eval()
        tokenizer = AutoTokenizer.from_pretrained(directory)
    top_tokens = [
        []
        if dimensions.is_discriminator
        else _predict_top_tokens(model, tokenizer, example.text, max_length, dimensions.causal)
        for example in examples
    ]
    input_ids = torch.full((1, min(LATENCY_TOKENS, max_length)), len(tokenizer) - 1)
    durations = []
    for _ in range(LATENCY_REPEATS):
        start_time = time.perf_counter()
        model.base_model(input_ids)
        durations.append(time.perf_counter() - start_time)
    return ProbeResult(model.num_parameters(), 1000 * statistics.median(durations), top_tokens)


def _predict_top_tokens(model: Any, tokenizer: Any, text: str, max_length: int, is_causal: bool) -> list[str]:
    if is_causal:  # a decoder reads only the text before the mask
        prompt_ids = tokenizer(text.partition(MASK_PLACEHOLDER)[0].removesuffix(" ")).input_ids
        logits = model(torch.tensor([prompt_ids[-max_length:] or [tokenizer.eos_token_id]])).logits[:, -1]
    else:
        text = text.replace(MASK_PLACEHOLDER, tokenizer.mask_token)
        input_ids = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt")["input_ids"]
        logits = model(input_ids).logits[input_ids == tokenizer.mask_token_id][:1]
    return [str(tokenizer.decode([token_id])).strip() for token_id in logits.topk(TOP_K).indices.flatten()]
