"""Masked-token prediction with a pretrained masked language model. It is not fine-tuned."""

from collections.abc import Sequence
from random import Random
from typing import cast, override

import numpy as np

from stillroom.common.errors import UserError
from stillroom.common.writing_systems import SPACED_WORD
from stillroom.models.architectures import TASK_ARCHITECTURES
from stillroom.models.architectures.electra import ELECTRA_DISCRIMINATOR_CLASS
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, Prediction, Task, TruncationSide, Window, softmax

MASK_PLACEHOLDER = "[MASK]"
"""Accepted in the input of every masked language model, besides the model's mask token."""
DEFAULT_TOP_K = 5
MAX_GENERATED_EXAMPLE_WORDS = 48


class FillMaskTask(Task):
    """Predicts the most probable tokens at each mask."""

    kind = "fill"
    auto_model_class = "AutoModelForMaskedLM"
    hf_class_suffixes = ("ForMaskedLM", "ForPreTraining")
    pipeline_tag = "fill-mask"
    output_level = "mask"
    prediction_keys = ("masks",)
    routes = ("/fill_mask",)
    accepts_pair = False

    @classmethod
    @override
    def matches_hf_class(cls, class_name: str) -> bool:
        return super().matches_hf_class(class_name) and class_name != ELECTRA_DISCRIMINATOR_CLASS

    @classmethod
    @override
    def get_head_paths(cls, model_type: str) -> tuple[str, ...] | None:
        return TASK_ARCHITECTURES[model_type].lm_head_paths if model_type in TASK_ARCHITECTURES else None

    @property
    def mask_token(self) -> str:
        """The tokenizer's mask token."""
        return self.config.mask_token or MASK_PLACEHOLDER

    @property
    @override
    def mask_id(self) -> int:
        return cast(int, self.tokenizer.token_to_id(self.mask_token))

    @override
    def validate_example(self, example: Example) -> None:
        if MASK_PLACEHOLDER not in example.text and self.mask_token not in example.text:
            raise UserError(f"This model fills in masks, and the text has no {MASK_PLACEHOLDER}")
        super().validate_example(example)

    @override
    def make_unlabelled_example(self, text: str, rng: Random) -> Example:
        words = SPACED_WORD.findall(text.replace(MASK_PLACEHOLDER, ""))[:MAX_GENERATED_EXAMPLE_WORDS] or [""]
        words[rng.randrange(len(words))] = f" {MASK_PLACEHOLDER}"
        return Example("".join(words).strip())

    @override
    def encode(self, examples: Sequence[Example], side: TruncationSide = "right") -> list[list[Window]]:
        masked = [Example.from_texts(map(self.replace_mask_placeholders, example.texts)) for example in examples]
        return super().encode(masked, side)

    def replace_mask_placeholders(self, text: str) -> str:
        """Replace each `MASK_PLACEHOLDER` in `text` with the tokenizer's mask token."""
        return text.replace(MASK_PLACEHOLDER, self.mask_token)

    @override
    def decode(
        self, examples: Sequence[Example], windows: list[list[Window]], outputs: list[list[Array]], top: int = 0
    ) -> list[Prediction]:
        return [
            {"masks": [self._get_top_tokens(row, top or DEFAULT_TOP_K) for row in softmax(logits)]}
            for (logits,) in outputs
        ]

    def _get_top_tokens(self, probabilities: Array, count: int) -> list[Prediction]:
        top_ids = np.argpartition(-probabilities, min(count, len(probabilities) - 1))[:count]
        return [
            {
                "token": self.tokenizer.decode([token_id], skip_special_tokens=False).strip(),
                "id": token_id,
                "score": float(probabilities[token_id]),
            }
            for token_id in top_ids[np.argsort(-probabilities[top_ids])].tolist()
        ]

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        masks = list(zip(first["masks"], second["masks"], strict=True))
        return sum(first_tokens[0]["id"] == second_tokens[0]["id"] for first_tokens, second_tokens in masks), len(masks)
