"""Compute everything that is shown for one model, as plain data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

from stillroom.common.errors import UserError
from stillroom.inference.loading import load_predictor
from stillroom.inspection import word_senses
from stillroom.inspection.activations import ActivationExtractor, OnnxActivationExtractor, TorchActivationExtractor
from stillroom.inspection.attribution import attribute_prediction
from stillroom.inspection.word_senses import WordOccurrence
from stillroom.models.source import ModelSource
from stillroom.tasks.examples import Example
from stillroom.tasks.task import Array, Prediction, TrainableTask, Window, softmax

type ModelView = dict[str, Any]
VIEW_LIST_KEYS = ("tokens", "guesses", "attributions", "attention", "nearest", "senses", "notes")
BYTE_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class ModelInspector:
    """Runs one model on a text and on the occurrences of a word."""

    def __init__(self, name: str, top_k: int) -> None:
        """Load the model directory, bundle or Hub model `name`. Each list in a view has up to `top_k` entries."""
        self._name = name
        self._top_k = top_k
        self._predictor = load_predictor(name)
        self._task = self._predictor.task
        self._tokenizer = self._task.tokenizer
        self._is_bundle = bool(self._predictor.bundle_metadata)
        self._activations: ActivationExtractor
        with ModelSource.from_name(name).open_directory(include_weights=True) as directory:
            if self._is_bundle:
                self._activations = OnnxActivationExtractor(directory)
            else:
                self._activations = TorchActivationExtractor(directory, self._task, name)

    def build_view(
        self, example: Example | None, target: WordOccurrence | None, occurrences: list[WordOccurrence]
    ) -> ModelView:
        """Return the view of `example`, and of the corpus `occurrences` of a word relative to its `target` in there."""
        view: ModelView = {key: [] for key in VIEW_LIST_KEYS}
        view |= {"name": self._name, "kind": self._predictor.kind, "is_causal": self._task.is_causal}
        if example:
            view |= self._inspect_text(example)
        if occurrences:
            view |= self._inspect_word(target, occurrences)
            if self._is_bundle and isinstance(self._task, TrainableTask) and self._task.is_first_token_classifier:
                view["notes"].append(
                    "A classifier's bundle runs its last layer for one token, so word embeddings are the layer's input."
                )
        return view

    def _inspect_text(self, example: Example) -> ModelView:
        if example.pair is not None and self._task.is_causal:
            raise UserError(f"{self._name} is a decoder, which takes one text")
        [cleaned_example] = self._predictor.prepare_batch([example]).examples
        window = self._task.encode_first_window(cleaned_example)
        view: ModelView = {"tokens": [{"id": id_, "token": self._format_token(id_)} for id_ in window.ids]}
        notes = []
        if example.pair is not None and self._task.is_bi_encoder:
            notes.append("This model encodes each text separately. The tokens and attention are those of the first.")
        if window.is_truncated:
            notes.append(f"The text is truncated to the model's {len(window.ids)} tokens.")
        if len(window.ids) <= self._activations.max_attention_tokens:
            view["attention"] = self._activations.compute_attention(window)
        else:
            notes.append(f"Attention is shown for up to {self._activations.max_attention_tokens} tokens.")
        try:
            view["guesses"] = self._compute_top_predictions(example, window)
            view["attributions"] = attribute_prediction(self._predictor, cleaned_example, window, self._top_k)
        except UserError as error:  # For example, the text has no mask token. The other parts can still be shown.
            notes.append(f"{error}.")
        return view | {"notes": notes}

    def _format_token(self, token_id: int) -> str:
        """Return the token's text, or its bytes if it is an incomplete UTF-8 character."""
        text = self._tokenizer.decode([token_id], skip_special_tokens=False)
        token = self._tokenizer.id_to_token(token_id) or ""
        if "\ufffd" in text and set(token) <= BYTE_BY_CHARACTER.keys():
            return "".join(f"<0x{BYTE_BY_CHARACTER[character]:02X}>" for character in token)
        return str(token if token.startswith("▁") or not text else text)

    def _compute_top_predictions(self, example: Example, window: Window) -> list[dict[str, Any]]:
        if isinstance(self._activations, TorchActivationExtractor) and self._task.is_causal:
            scores = softmax(self._activations.compute_next_token_logits(window))
            top_ids = np.argsort(-scores)[: self._top_k].tolist()
            return [_build_table("Next token", ((self._format_token(id_), scores[id_]) for id_ in top_ids))]
        if self._task.output_level == "mask" and example.pair is not None:  # `predict` would reject the pair.
            [logits] = self._predictor.backend.run_windows([window])
            return self._tabulate_prediction(self._task.decode([example], [[window]], [[logits]], self._top_k)[0])
        return self._tabulate_prediction(self._predictor.predict(example, self._top_k))

    def _tabulate_prediction(self, prediction: Prediction) -> list[dict[str, Any]]:
        if "masks" in prediction:
            return [
                _build_table(f"Mask {index + 1}", ((self._format_token(row["id"]), row["score"]) for row in candidates))
                for index, candidates in enumerate(prediction["masks"])
            ]
        if "scores" in prediction and "value" not in prediction:
            return [_build_table("Labels", prediction["scores"].items())]
        if "entities" in prediction:
            rows = ((f"{entity['text']}: {entity['label']}", entity["score"]) for entity in prediction["entities"])
            return [_build_table("Tags", rows)]
        if "answer" in prediction:
            return [_build_table("Answer", [(prediction["answer"], prediction["score"])])]
        return [
            _build_table("Output", [(key, prediction[key])]) for key in ("value", "similarity") if key in prediction
        ]

    def _inspect_word(self, target: WordOccurrence | None, occurrences: list[WordOccurrence]) -> ModelView:
        embedded = [*occurrences, target] if target else occurrences
        vectors = np.stack([self._embed_occurrence(occurrence) for occurrence in embedded])
        vectors = word_senses.normalize_embeddings(vectors, len(occurrences))
        corpus_vectors = vectors[: len(occurrences)]
        view = {"senses": word_senses.cluster_word_senses(occurrences, corpus_vectors, self._top_k)}
        if target:
            view["nearest"] = word_senses.find_nearest_occurrences(
                occurrences, corpus_vectors, vectors[-1], self._top_k
            )
        return view

    def _embed_occurrence(self, occurrence: WordOccurrence) -> Array:
        """Return the mean hidden state of the word's tokens, halving the context until it fits `max_length`."""
        before, word, after = occurrence
        max_length = self._task.config.max_length
        encoding = self._tokenizer.encode(before + word + after)
        while len(encoding) > max_length and (before or after):
            before, after = before[(len(before) + 1) // 2 :], after[: len(after) // 2]
            encoding = self._tokenizer.encode(before + word + after)
        ids = encoding.ids[:max_length]
        starts, ends = np.array(encoding.offsets[:max_length]).reshape(-1, 2).T
        is_word_token = (ends > len(before)) & (starts < len(before) + len(word))
        if not is_word_token.any():
            raise UserError(f"The tokenizer of {self._name} produces no token for {word!r}")
        return np.asarray(self._activations.compute_hidden_states(Window(ids, len(ids)))[is_word_token].mean(0))


def _build_table(title: str, rows: Iterable[tuple[Any, float]]) -> dict[str, Any]:
    return {"title": title, "rows": [{"answer": str(answer), "score": float(score)} for answer, score in rows]}
