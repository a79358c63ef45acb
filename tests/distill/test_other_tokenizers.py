"""Students whose tokenizer differs from their teacher's, and students that share their teacher's vector space."""

from itertools import chain, compress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import stillroom
from stillroom.common.errors import UserError
from stillroom.distill.tasks.alignment import align_tokens
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.types import create_task
from testing.in_process import run_stages_in_process
from tests import distributed_helpers, synthetic_data
from tests.synthetic_data import make_pipeline

WORDS = ["ab", "abc", "c", "cab"]


def make_tokenizer(pieces, pre_tokenizer=None):
    """Return a WordPiece tokenizer of `pieces`, with the special tokens of the test models."""
    tokens = [*distributed_helpers.SPECIAL_TOKENS.values(), *pieces]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.Whitespace()
    framing = [(token, tokens.index(token)) for token in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", framing)
    return tokenizer


def write_character_model(directory):
    """Write a model whose tokenizer splits the test words into characters."""
    distributed_helpers.write_model(directory, distributed_helpers.make_hf_model("bert", initializer_range=0.05))
    make_tokenizer(["w", *(f"##{digit}" for digit in range(10))]).save(str(directory / "tokenizer.json"))
    return str(directory)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=30), min_size=1, max_size=3), st.booleans())
def test_aligned_teacher_tokens_cover_the_first_and_last_character(word_lists, is_teacher_finer):
    characters = ["a", "b", "c", "##a", "##b", "##c"]
    tokenizers = [make_tokenizer(WORDS), make_tokenizer(["▁", *characters], pre_tokenizers.Metaspace())]
    teacher, student = (
        create_task(TaskConfig(kind="answer", max_length=16), tokenizer)
        for tokenizer in tokenizers[:: -1 if is_teacher_finer else 1]
    )
    examples = [Example("c", " ".join(words)) for words in word_lists]

    def list_tokens(task):
        pairs = zip(examples, task.encode(examples), strict=True)
        return [
            (index, *span) for index, (_, windows) in enumerate(pairs) for window in windows for span in window.offsets
        ]

    teacher_tokens, alignment = list_tokens(teacher), align_tokens(student, teacher, examples)
    for (index, start, end), (first, last, *_) in zip(list_tokens(student), alignment, strict=True):
        if start >= 0 and examples[index].pair[start:end].strip() and first >= 0:
            assert teacher_tokens[first][0] == teacher_tokens[last][0] == index
            assert teacher_tokens[first][1] <= start < teacher_tokens[first][2]
            assert teacher_tokens[last][1] < end <= teacher_tokens[last][2]
        else:
            assert start < 0 or not examples[index].pair[start:end].strip()


@pytest.mark.parametrize("variant", ["one", "embed", "tag", "answer"])
def test_teacher_outputs_reach_a_student_with_another_tokenizer(tmp_path, variant):
    task = synthetic_data.make_task_section(variant, tmp_path, size=60) | {"steps": 2}
    distill = {"student": write_character_model(tmp_path / "characters"), "steps": 2, "augment": 1}
    pipeline = make_pipeline(tmp_path, task, distill=distill)
    run_stages_in_process(pipeline, "distill")
    teacher, student = (stillroom.load(tmp_path / f"run/{name}/model") for name in ("finetune", "distill"))
    assert student.task.tokenizer.encode("w12", add_special_tokens=False).tokens == ["w", "##1", "##2"]

    stage = make_pipeline(tmp_path, task, distill=distill).training_stages["distill"]
    examples = stage.validation_examples
    windows = student.task.encode(examples)
    indices = np.arange(sum(map(len, windows)))
    batch = stage.build_job(stage.resolve_config()).workload.data.build_batch_source().build_batch(indices, indices)
    rows = iter(student.task.split_outputs(batch.teacher_outputs[:, :-128], [*chain(*windows)]))
    outputs = [[next(rows) for _ in example_windows] for example_windows in windows]
    decoded = student.task.decode(examples, windows, outputs)
    if variant == "answer":  # A random teacher's best span can be longer than the student's windows.
        has_one_window = [len(example_windows) == 1 for example_windows in windows]
        decoded, examples = ([*compress(values, has_one_window)] for values in (decoded, examples))
    assert student.task.compute_agreement(decoded, teacher.predict_cleaned(examples)) > 0.97


def test_narrow_student_learns_the_vector_space_of_its_teacher(tmp_path):
    task = synthetic_data.make_task_section("embed", tmp_path) | {"steps": 2}
    distill = {"student": {"layers": 1, "hidden": 16}, "steps": 30, "augment": 1, "learning_rate": 0.01}
    run_stages_in_process(make_pipeline(tmp_path, task, distill=distill | {"shared_space": True}), "distill")
    texts = ["w11 w0 w25", "w40 w2", "w1 w33 w34 w18"]
    teacher, student = (
        np.array([row["embedding"] for row in stillroom.load(tmp_path / f"run/{name}/model")(texts)])
        for name in ("finetune", "distill")
    )
    assert (teacher * student).sum(1).min() > 0.8


def test_shared_space_is_rejected_for_a_classifier(tmp_path):
    task = synthetic_data.make_task_section("one", tmp_path)
    with pytest.raises(UserError, match="shared_space is for an `embed` task"):
        make_pipeline(tmp_path, task, distill={"shared_space": True}).stages["distill"].check_inputs()
