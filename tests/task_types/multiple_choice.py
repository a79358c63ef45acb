"""Multiple choice: a complete task type in one file. Copy it into stillroom/tasks/types to use `task.kind: choose`.

A record is {"question": ..., "choices": [four texts], "answer": the index of the correct choice}. An example holds the
question as `text`, and the choices, one per line, as `pair`. Each (question, choice) is a window with one logit.
"""

import math
from typing import override

import numpy as np

from stillroom.common.errors import UserError
from stillroom.tasks.dataset_builder import DatasetBuilder
from stillroom.tasks.examples import Example, redact_example
from stillroom.tasks.pairing import sample_excerpt
from stillroom.tasks.task import EvaluationResult, TrainableTask, softmax

CHOICE_COUNT = 4
RECORD_FORMAT = f"a record needs a `question` and {CHOICE_COUNT} `choices`, and any `answer` must index them"


def parse_question(record):
    """Return the example for `record`, or None if it is malformed."""
    question, choices, answer = record.get("question"), record.get("choices"), record.get("answer")
    if not isinstance(choices, list) or len(choices) != CHOICE_COUNT:
        return None
    if not all(isinstance(text, str) for text in (question, *choices)):
        return None
    if answer is not None and str(answer) not in map(str, range(CHOICE_COUNT)):  # the file reader keeps numbers as text
        return None
    label = None if answer is None else int(answer)
    return Example(question, "\n".join(" ".join(choice.split()) for choice in choices), label)


def read_questions(file):
    """Yield an example or a malformed row for each JSON record in `file`."""
    from stillroom.data.readers.records import read_json_records  # the server's install has no file readers
    from stillroom.data.readers.rows import MalformedRow

    for row in read_json_records(file):
        if isinstance(row, MalformedRow):
            yield row
        else:
            line, record = row
            yield parse_question(record) or MalformedRow(line, RECORD_FORMAT)


class MultipleChoiceDatasetBuilder(DatasetBuilder):
    @override
    def read_file(self, file):
        return read_questions(file)

    @override
    def clean_example(self, example):
        return redact_example(self.cleaner, example)[0]


class MultipleChoiceTask(TrainableTask):
    kind = "choose"
    dataset_builder = MultipleChoiceDatasetBuilder
    auto_model_class = "AutoModelForMultipleChoice"
    hf_class_suffixes = ("ForMultipleChoice",)
    pipeline_tag = "multiple-choice"
    prediction_keys = ("choice", "index", "score")
    routes = ("/choose",)
    windows_per_example = CHOICE_COUNT
    preserves_layout = True

    # The head

    @classmethod
    @override
    def get_head_paths(cls, model_type):
        return ("bert.pooler", "dropout", "classifier") if model_type == "bert" else None

    @override
    def run_padded(self, model, inputs):
        return model(**{name: tensor[:, None] for name, tensor in inputs.items()}).logits

    # Inputs and predictions

    @override
    def parse_record(self, record):
        return parse_question(record)

    @override
    def read_input_file(self, file):
        return read_questions(file)

    @override
    def validate_example(self, example):
        if example.pair is None or example.pair.count("\n") != CHOICE_COUNT - 1:
            raise UserError(RECORD_FORMAT.capitalize())

    @override
    def make_unlabelled_example(self, text, rng):
        return parse_question({"question": text, "choices": [sample_excerpt(text, rng) for _ in range(CHOICE_COUNT)]})

    @override
    def encode(self, examples, side="right"):
        return [
            self.tokenize_and_truncate([(example.text, choice) for choice in example.pair.split("\n")], side)
            for example in examples
        ]

    @override
    def decode(self, examples, windows, outputs, top=0):
        predictions = []
        for example, probabilities in zip(examples, softmax(np.array(outputs)[..., 0]), strict=True):
            index = int(probabilities.argmax())
            choice = example.pair.split("\n")[index]
            predictions.append({"choice": choice, "index": index, "score": float(probabilities[index])})
        return predictions

    @override
    def count_agreement(self, first, second):
        return first["index"] == second["index"], 1

    # The losses

    @override
    def build_targets(self, examples, windows):
        """An example's first window has its answer, and the others have no target."""
        targets = np.full((len(examples), CHOICE_COUNT), np.nan)
        targets[:, 0] = np.array([example.label for example in examples], float)
        return targets.reshape(-1, 1)

    @override
    def to_choice_logits(self, outputs, lengths):
        return outputs.view(-1, CHOICE_COUNT)

    @override
    def compute_loss(self, outputs, targets, lengths):
        return super().compute_loss(self.to_choice_logits(outputs, lengths), targets[::CHOICE_COUNT], lengths)

    @override
    def count_distillation_items(self, lengths):
        return len(lengths) // CHOICE_COUNT

    @override
    def compute_chance_level_loss(self, targets, batch_windows):
        return math.log(CHOICE_COUNT)

    # The report

    @override
    def compute_metrics(self, examples, predictions):
        is_correct = np.array([example.label for example in examples]) == [row["index"] for row in predictions]
        confidence = np.array([row["score"] for row in predictions])
        metrics = {"accuracy": float(is_correct.mean())}
        return EvaluationResult(metrics, is_correct, confidence=confidence, is_correct=is_correct)

    @override
    def predict_baseline(self, train, test):
        """Select the choice that shares the most words with the question."""
        outputs = [
            [[float(len({*choice.split()} & {*example.text.split()}))] for choice in example.pair.split("\n")]
            for example in test
        ]
        return self.decode(test, [], outputs)

    @override
    def format_label(self, example):
        return example.pair.split("\n")[example.label]
