"""Text generation with a pretrained causal language model. It is not fine-tuned."""

from collections.abc import Sequence
from typing import override

from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, Prediction, Task, TruncationSide, Window


class TextGenerationTask(Task):
    """Continues a prompt. The model's outputs are the ids of the generated tokens."""

    kind = "generate"
    auto_model_class = "AutoModelForCausalLM"
    hf_class_suffixes = ("GPT2LMHeadModel", "ReformerModelWithLMHead")
    pipeline_tag = "text-generation"
    is_causal = True
    prediction_keys = ("continuation",)
    accepts_pair = False
    preserves_layout = True

    @override
    def encode(self, examples: Sequence[Example], side: TruncationSide = "left") -> list[list[Window]]:
        """A long prompt is truncated on the left whatever `side` is, because generation continues its end."""
        return super().encode(examples, "left")

    @override
    def decode(
        self, examples: Sequence[Example], windows: list[list[Window]], outputs: list[list[Array]], top: int = 0
    ) -> list[Prediction]:
        return [
            {"continuation": self._decode_continuation(window.ids[-1:], generated_ids.tolist())}
            for (window,), (generated_ids,) in zip(windows, outputs, strict=True)
        ]

    def _decode_continuation(self, context_ids: list[int], generated_ids: list[int]) -> str:
        """Whether the first generated token starts with a space can depend on the token before it, `context_ids`."""
        context: str = self.tokenizer.decode(context_ids)
        text: str = self.tokenizer.decode(context_ids + generated_ids)
        return text[len(context) :] if text.startswith(context) else self.tokenizer.decode(generated_ids)

    @override
    def count_agreement(self, first: Prediction, second: Prediction) -> tuple[int, int]:
        return int(first == second), 1
