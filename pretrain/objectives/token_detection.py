"""Replaced-token detection: a generator fills in masked tokens, and the model finds the ones that it changed."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from stillroom.common.fast_path_config import FastPathConfig
from stillroom.common.hashing import derive_key, generate_random_bits
from stillroom.common.node_cache import open_local_copy
from stillroom.common.storage import StoragePath
from stillroom.models.activation_checkpointing import enable_activation_checkpointing
from stillroom.models.batch import MaskedBatch
from stillroom.models.discriminators import compute_detection_logits, disentangle_embeddings, list_shared_embeddings
from stillroom.models.encoder import PackedEncoder
from stillroom.models.model_io import log_dropout_rates, save_model
from stillroom.models.packing import to_device
from stillroom.models.source import GENERATOR_DIRECTORY
from stillroom.models.vocabulary_loss import VOCABULARY_MULTIPLE, LogitScorer, compute_cross_entropy_
from stillroom.training.objective import BuildContext, Objective

DETECTION_LOSS_WEIGHT = 50.0
"""As in ELECTRA and DeBERTa-v3. A binary loss is much smaller than one over the vocabulary."""
NOISE_WINDOW_COUNT = 1 << 21


class TokenSampler:
    """Samples from logits over `vocab_size` tokens on `device`, as a function of each row's own random bits.

    It takes the maximum after adding Gumbel noise, which is a window of one fixed table. A rounding error in the logits
    then almost never changes a sample, so samples do not depend on the world size. With a search in the cumulative
    probabilities, about one in a thousand would.
    """

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        bits = generate_random_bits(
            derive_key("noise"), np.arange(NOISE_WINDOW_COUNT + vocab_size + VOCABULARY_MULTIPLE)
        )
        uniform = ((bits >> np.uint64(12)) + 0.5) / (1 << 52)
        self._noise = to_device(-np.log(-np.log(uniform)).astype(np.float32), device)

    def select_windows(self, random_bits: np.ndarray) -> Tensor:
        """Return the start of the noise window for each of `random_bits`."""
        starts = generate_random_bits(derive_key("window"), random_bits) % np.uint64(NOISE_WINDOW_COUNT)
        return to_device(starts.astype(np.int64), self._noise.device)

    def sample_tokens(self, logits: Tensor, window_starts: Tensor) -> Tensor:
        """Return a token id for each row of `logits`, with the noise at `window_starts`."""
        return self._noise.unfold(0, logits.shape[1], 1)[window_starts].add_(logits).max(-1).indices


class TokenDetectionObjective(Objective[MaskedBatch]):
    """Trains `generator` on masked tokens and `discriminator` on its samples. Both are saved with `tokenizer_path`."""

    def __init__(
        self,
        discriminator: PreTrainedModel,
        generator: PreTrainedModel,
        tokenizer_path: StoragePath,
        context: BuildContext,
    ) -> None:
        super().__init__()
        self.loss_weights = {"generator_loss": 1.0, "detection": DETECTION_LOSS_WEIGHT}
        self.device = context.device
        self._tokenizer_path = tokenizer_path
        self._sampler = TokenSampler(generator.config.vocab_size, context.device)
        if context.activation_checkpointing:
            for model in (generator, discriminator):
                enable_activation_checkpointing(model)
        log_dropout_rates(discriminator.config)
        self.generator = PackedEncoder.from_model(generator, context.device)
        self.discriminator = PackedEncoder.from_model(discriminator, context.device)
        disentangle_embeddings(discriminator, generator)

    def count_loss_items(self, batch: MaskedBatch) -> dict[str, int]:
        """Count the masked tokens of `batch` for the generator's loss, and all its tokens for the other terms."""
        names = ["detection"] if self.training else ["loss", "replaced", "flagged", "detected"]
        return {"generator_loss": len(batch.target_positions)} | dict.fromkeys(names, batch.token_count)

    def forward(self, batch: MaskedBatch) -> dict[str, Tensor]:
        """Return both losses summed over `batch`, and in evaluation the counts that `compute_metrics` needs."""
        generator_loss, samples = self._run_generator(batch)
        logits, is_replaced = self._run_discriminator(batch, samples)
        loss = F.binary_cross_entropy_with_logits(logits, is_replaced.float(), reduction="sum")
        if self.training:
            return {"generator_loss": generator_loss, "detection": loss}
        is_flagged = logits > 0
        counts = {"replaced": is_replaced, "flagged": is_flagged, "detected": is_flagged & is_replaced}
        return {"loss": loss, "generator_loss": generator_loss} | {name: mask.sum() for name, mask in counts.items()}

    def _run_generator(self, batch: MaskedBatch) -> tuple[Tensor, Tensor]:
        labels = to_device(batch.labels, self.device)
        samples = torch.zeros_like(labels)
        scorer = LogitScorer(self._score_chunk, (labels, self._sampler.select_windows(batch.target_bits), samples))
        return self.generator.score_batch(batch, scorer)[0], samples

    def _score_chunk(self, logits: Tensor, labels: Tensor, window_starts: Tensor, samples: Tensor) -> Tensor:
        samples.copy_(self._sampler.sample_tokens(logits, window_starts))
        return compute_cross_entropy_(logits, labels)[None]

    def _run_discriminator(self, batch: MaskedBatch, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's logit, and whether it was replaced. A sample that equals the original is not."""
        input_ids, is_replaced = batch.input_ids.copy(), np.zeros(len(batch.input_ids), bool)
        input_ids[batch.target_positions] = samples.cpu().numpy()
        is_replaced[batch.target_positions] = input_ids[batch.target_positions] != batch.labels
        hidden_states, _ = self.discriminator.encode_tokens(input_ids, batch.lengths)
        first_rows = to_device(np.repeat(np.cumsum(batch.lengths) - batch.lengths, batch.lengths), self.device)
        logits = compute_detection_logits(self.discriminator.model, hidden_states, first_rows)
        return logits.float(), to_device(is_replaced, self.device)

    def compute_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Return the F1 score of the detection, from the fractions of tokens in `means`."""
        total = means.get("replaced", 0) + means.get("flagged", 0)
        return {"detection_f1": 2 * means["detected"] / total if total else 0.0}

    def set_fast_path(self, config: FastPathConfig | None) -> bool:
        """Run both models on the fast path with `config`, or on the plain path with None."""
        return all([encoder.set_fast_path(config) for encoder in (self.generator, self.discriminator)])  # noqa: C419

    def compute_check_outputs(self, batch: MaskedBatch) -> Tensor:
        """Return the loss for fixed replacements in `batch`, because bf16 rounding may change a sample."""
        generator_loss, _ = self._run_generator(batch)
        logits, is_replaced = self._run_discriminator(batch, torch.from_numpy(np.roll(batch.labels, 1)))
        return generator_loss + F.binary_cross_entropy_with_logits(logits, is_replaced.float(), reduction="sum")

    def export_model(self, weights: dict[str, Tensor], directory: Path) -> None:
        """Write the discriminator with `weights` to `directory`, and the generator to a subdirectory."""
        weights, names = dict(weights), {parameter: name for name, parameter in self.named_parameters()}
        for embedding, shared_embedding in list_shared_embeddings(self.discriminator.model, self.generator.model):
            name = names[embedding.weight]
            weights[name] = weights[name] + weights[names[shared_embedding.weight]]
        outputs = {directory: self.discriminator.model, directory / GENERATOR_DIRECTORY: self.generator.model}
        with open_local_copy(self._tokenizer_path) as tokenizer_directory:
            for output_directory, model in outputs.items():
                model_weights = {name: weights[names[parameter]] for name, parameter in model.named_parameters()}
                save_model(model, model_weights, tokenizer_directory, output_directory)
