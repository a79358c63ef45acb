"""Head-and-tail truncation, and the choice of a classifier's input length."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import stillroom
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.types import create_task
from testing.synthetic import CLS, SEP, make_hf_model, write_model, write_tokenizer
from tests.synthetic_data import make_pipeline, make_words, run_driver_stage, train_stage, write_table


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(directory)
    return Tokenizer.from_file(str(directory / "tokenizer.json"))


@given(st.one_of(st.integers(1, 40), st.integers(300, 3000)))
def test_truncation_keeps_head_and_tail_of_any_text(tokenizer, word_count):
    task = create_task(TaskConfig(kind="classify", max_length=18, tail_fraction=0.25), tokenizer)
    text = " ".join(make_words(random.Random(word_count), word_count))
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    [[window]], [[left_window]] = task.encode([Example(text)]), task.encode([Example(text)], "left")
    assert window.ids == [CLS, *(ids if word_count <= 16 else ids[:12] + ids[-4:]), SEP]
    assert window.is_truncated == (word_count > 16)
    assert left_window.ids == [CLS, *ids[-16:], SEP]


def make_long_text_pipeline(directory, evidence_index, sections=None, **task):
    """Each text has 400 words, and only the three from `evidence_index` reveal its label."""
    if not (directory / "bert").exists():
        write_model(directory / "bert", make_hf_model("bert", max_position_embeddings=512))
    rng, rows = random.Random(0), []
    for index in range(80):
        words = make_words(rng, 400)
        words[evidence_index : evidence_index + 3] = [f"w{index % 2}"] * 3
        rows.append((" ".join(words), f"label {index % 2}"))
    task |= {"kind": "classify", "train": write_table(directory / "long.csv", ["text", "label"], rows)}
    return make_pipeline(directory, task, **sections or {})


@pytest.mark.parametrize(
    ("evidence_index", "task", "expected"),
    [
        (5, {}, (128, 0.25)),
        (390, {}, (128, 0.25)),
        (150, {}, (256, 0.25)),
        (250, {}, (512, 0.25)),
        (390, {"truncation": "end"}, (512, 0)),
        (5, {"max_length": 300}, (300, 0.25)),
    ],
)
def test_default_length_is_shortest_that_keeps_evidence(tmp_path, evidence_index, task, expected):
    config = make_long_text_pipeline(tmp_path, evidence_index, **task).task_data.dataset.config
    assert (config.max_length, config.tail_fraction) == expected


def test_bundle_and_further_training_truncate_as_training_did(tmp_path):
    pipeline = make_long_text_pipeline(tmp_path, 390, {"export": {"precision": "fp32"}}, steps=2)
    job, _ = train_stage(pipeline, "finetune")
    run_driver_stage(pipeline, "export")
    example, windows = pipeline.task_data.dataset.validation[0], job.workload.data.windows
    [[window]] = stillroom.load(tmp_path / "run/export").task.encode([example])
    assert window.ids == windows.ids[: windows.offsets[1]].tolist()
    continued = make_long_text_pipeline(tmp_path, 150, {"output": "next", "model_type": "run/finetune/model"})
    config = continued.task_data.dataset.config
    assert (config.max_length, config.tail_fraction) == (128, 0.25)
