"""Writes a bundle: the ONNX graph, tokenizer, configuration and model card."""

import json
import logging
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from random import Random

from stillroom.common.writing_systems import SPACED_WORD
from stillroom.distill.tasks.transfer import augment_examples
from stillroom.export.settings import ExportSettings
from stillroom.export.validation import ParityResult, select_quantization
from stillroom.inference.bundle import BUNDLE_CONFIG_KEY, FORMAT_VERSION, compute_checksums
from stillroom.inference.predictor import Predictor
from stillroom.inference.torch_backend import get_torch_backend
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Task

logger = logging.getLogger(__name__)

MIN_PARITY_EXAMPLES = 400
MAX_PARITY_EXAMPLES = 2000
MAX_CALIBRATION_EXAMPLES = 256
MAX_PARITY_TEXT_CHARACTERS = 1000

DOCSTRING_NOTE = "These texts are Python's docstrings. The bundle has not been checked on text from its own domain.\n"
MODEL_CARD_TEMPLATE = """\
---
library_name: onnx
pipeline_tag: {pipeline_tag}
tags: [stillroom]
---

# A {model_type} model for {pipeline_tag}, as an ONNX bundle

Compared with the torch model, {parity_summary}.
{parity_source}
```bash
stillroom serve path/to/bundle
```

## Without Stillroom

Tokenize with `tokenizer.json`, up to {max_length} tokens, pad on the right, and run `model.onnx` in ONNX Runtime.
`config.json` has the labels. `cleaning.json`, if present, has the text cleaning settings that were used in training.
{prompt_usage}
## Limits

The model can reproduce parts of its training text, so share it only as you would share that text. The licence of any
model that it was derived from applies to it.
"""


def build_examples_from_texts(texts: list[str], task: Task) -> list[Example]:
    """Convert plain `texts` to valid inputs for `task`."""
    rng, prefixes = Random(0), (text[:MAX_PARITY_TEXT_CHARACTERS] for text in texts)
    return [task.make_unlabelled_example(prefix, rng) for prefix in prefixes if prefix.strip()]


def write_bundle(
    reference_model: Predictor,
    held_out_examples: list[Example],
    calibration_examples: list[Example],
    settings: ExportSettings,
    output_directory: Path,
    uses_docstrings: bool = False,
) -> ParityResult:
    """Export `reference_model` to `output_directory`, and return the result of the parity check.

    Quantization is calibrated on `calibration_examples`, and must meet `settings` on `held_out_examples`.
    `uses_docstrings` notes on the model card that those are Python's docstrings, not the user's text.
    """
    task, backend = reference_model.task, get_torch_backend(reference_model)
    held_out_sample = held_out_examples[:MAX_PARITY_EXAMPLES]
    augmented_examples = _build_augmented_examples(task, held_out_sample, calibration_examples)
    calibration_sample = calibration_examples[:: len(calibration_examples) // MAX_CALIBRATION_EXAMPLES + 1]
    calibration_sample += _truncate_to_first_words(calibration_sample[::2])
    graph, parity = select_quantization(
        reference_model, held_out_sample, augmented_examples, calibration_sample, settings
    )

    output_directory.mkdir(exist_ok=True)
    (output_directory / "model.onnx").write_bytes(graph)
    task.tokenizer.save(str(output_directory / "tokenizer.json"), pretty=False)
    if reference_model.cleaner:
        reference_model.cleaner.save(output_directory)
    config = {"model_type": backend.model_type, **task.build_config_entries(task.config)}
    config[BUNDLE_CONFIG_KEY] = {
        "format_version": FORMAT_VERSION,
        "parameters": backend.parameter_count,
        **asdict(parity),
        "sha256": compute_checksums(output_directory, config),
    }
    (output_directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    model_card = MODEL_CARD_TEMPLATE.format(
        pipeline_tag=task.pipeline_tag,
        model_type=backend.model_type,
        max_length=task.config.max_length,
        prompt_usage=_describe_prompt_usage(task),
        parity_source=DOCSTRING_NOTE if uses_docstrings else "",
        parity_summary=parity.format_summary(),
    )
    (output_directory / "README.md").write_text(model_card)
    logger.info(parity.format_summary())
    return parity


def _describe_prompt_usage(task: Task) -> str:
    if not task.config.embedding.prompts and not task.pools_second_segment:
        return ""
    usage = "Put the prompt, from `stillroom.embedding.prompts` in `config.json`, before each text.\n"
    if task.pools_second_segment:
        usage += "Set `token_type_ids` to 1 for the tokens after the prompt; without a prompt, for all tokens.\n"
    return usage


def _build_augmented_examples(
    task: Task, held_out_examples: list[Example], calibration_examples: list[Example]
) -> list[Example]:
    """A small sample can miss a quantization fault, so augmented copies extend it to `MIN_PARITY_EXAMPLES`."""
    examples: list[Example] = []
    if (missing_count := MIN_PARITY_EXAMPLES - len(held_out_examples)) > 0:
        sources = held_out_examples + calibration_examples[:MIN_PARITY_EXAMPLES]
        copy_count = MIN_PARITY_EXAMPLES // len(held_out_examples) + 1
        examples += islice(augment_examples(sources, task, copy_count, seed=-1), missing_count)
    if task.is_bi_encoder:
        examples += _truncate_to_first_words((held_out_examples + examples)[::20])
    return examples


def _truncate_to_first_words(examples: list[Example]) -> list[Example]:
    """Inputs of one to five words produce extreme activations that longer texts do not reach."""
    truncated = []
    for index, example in enumerate(examples):
        words = SPACED_WORD.findall(example.text[:200])
        truncated.append(Example("".join(words[: 1 + index % 5]), example.pair))
    return truncated
