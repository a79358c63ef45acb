"""The workload of replaced-token detection. The driver imports this module, so torch is imported lazily."""

import logging
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from stillroom.common.errors import UserError
from stillroom.common.node_cache import open_local_copy
from stillroom.common.resource_estimate import ModelResourceEstimate
from stillroom.common.storage import StoragePath
from stillroom.models.dimensions import ModelDimensions
from stillroom.models.source import GENERATOR_DIRECTORY, ModelSource
from stillroom.pretrain.objectives.workload import PretrainWorkload

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from stillroom.training.objective import BuildContext, Objective

logger = logging.getLogger(__name__)

FREQUENCY_SAMPLE_TOKENS = 1 << 18
SHARED_CONFIG_KEYS = ("model_type", "vocab_size", "max_position_embeddings")


def find_generator(
    name: str | None, model: ModelSource, find_model: Callable[[str], ModelSource]
) -> ModelSource | None:
    """Return the generator called `name`, else the one that was trained with `model`, else None for a new one.

    `find_model` resolves a name. Raises `UserError` if the generator cannot share its embeddings with `model`.
    """
    if name is None and model.revision is None:
        directory = StoragePath.parse(model.name) / GENERATOR_DIRECTORY
        name = directory.uri if (directory / "config.json").exists() else None
    elif name is None and model.name.startswith("google/electra-") and model.name.endswith("-discriminator"):
        name = model.name.removesuffix("discriminator") + "generator"
    if name is None:
        return None
    generator = find_model(name)
    actual, expected = map(_describe_embeddings, (generator, model))
    for key, value in expected.items():
        if actual[key] != value:
            raise UserError(
                f"The generator {generator.name} must share its embeddings with {model.name}, but its {key} differs. "
                "Name another one in pretrain.generator"
            )
    return generator


def _describe_embeddings(source: ModelSource) -> dict[str, Any]:
    from transformers import AutoTokenizer

    from stillroom.models.model_io import read_config

    config = read_config(source)
    with source.open_directory() as directory:
        vocabulary = AutoTokenizer.from_pretrained(directory).get_vocab()
    description = {key: getattr(config, key, None) for key in SHARED_CONFIG_KEYS}
    return description | {
        "embedding_size": getattr(config, "embedding_size", config.hidden_size),
        "vocabulary": vocabulary,
    }


@dataclass(frozen=True)
class DetectionWorkload(PretrainWorkload):
    """Pretrains the model as a discriminator, with `generator`, or if that is None with a new one of half its depth."""

    generator: ModelSource | None = None

    @property
    def generator_dimensions(self) -> ModelDimensions:
        """The generator's sizes, with the discriminator's vocabulary and length."""
        dimensions = self.dimensions
        if self.generator is None:
            return replace(dimensions, layers=math.ceil(dimensions.layers / 2))
        stored = ModelDimensions.from_source(self.generator)
        return replace(stored, vocab_size=dimensions.vocab_size, max_length=dimensions.max_length)

    @property
    def resource_estimate(self) -> ModelResourceEstimate:
        """The requirements of both models. Each layer of the generator counts as one of the discriminator."""
        length = self.data.typical_length
        discriminator = self.dimensions.estimate_resources(0, length)
        generator = self.generator_dimensions.estimate_resources(self.data.predicted_fraction, length)
        return replace(
            discriminator,
            parameter_count=discriminator.parameter_count + generator.parameter_count,
            layer_count=discriminator.layer_count + generator.layer_count,
            scratch_element_count=2 * generator.scratch_element_count,  # the logits and their noise
            flops_per_token=discriminator.flops_per_token + generator.flops_per_token,
        )

    def build_objective(self, context: "BuildContext") -> "Objective[Any]":
        """Create both initial models and their objective for the worker that `context` describes."""
        from stillroom.models.model_io import build_config
        from stillroom.pretrain.objectives.initialization import create_initial_model
        from stillroom.pretrain.objectives.token_detection import TokenDetectionObjective

        model_class = pkgutil.resolve_name(cast(str, self.dimensions.architecture.discriminator_class_path))
        with open_local_copy(self.data.tokenizer) as tokenizer_directory:
            config = build_config(self.source, self.dimensions, tokenizer_directory, self.dropout)
            discriminator, _ = create_initial_model(
                self.source, config, tokenizer_directory, context, model_class, head_name="detection head"
            )
            generator = self._create_generator(discriminator, tokenizer_directory, context)
        return TokenDetectionObjective(discriminator, generator, self.data.tokenizer, context)

    def _create_generator(
        self, discriminator: "PreTrainedModel", tokenizer_directory: Path, context: "BuildContext"
    ) -> "PreTrainedModel":
        import torch

        from stillroom.models.model_io import build_config
        from stillroom.pretrain.objectives.initialization import create_initial_model

        dimensions = self.generator_dimensions
        config = build_config(self.generator or self.source, dimensions, tokenizer_directory, self.dropout)
        generator, _ = create_initial_model(self.generator, config, tokenizer_directory, context)
        if self.generator is None and context.should_load_weights:
            if self.source:
                logger.info(
                    f"{self.source.name} has no generator, so one starts from its lowest {dimensions.layers} layers"
                )
            generator.base_model.load_state_dict(discriminator.base_model.state_dict(), strict=False)
            # Uniform samples are easy to detect and teach nothing, so the new head starts at the tokens' frequencies.
            generator.get_output_embeddings().bias.data.copy_(torch.from_numpy(self._compute_log_frequencies()))
        return generator

    def _compute_log_frequencies(self) -> np.ndarray:
        batch_tokens = max(FREQUENCY_SAMPLE_TOKENS, self.data.max_sequence_length)
        labels = replace(self.data, batch_tokens=batch_tokens).build_batch_source().get_training_batch(1, 0, 1).labels
        counts = np.bincount(labels, minlength=self.dimensions.vocab_size) + 0.1
        return cast(np.ndarray, np.log(counts / counts.mean()))
