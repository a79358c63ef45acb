"""Redaction of a task's examples, and of the input of its model."""

import json

import pytest

import stillroom
from stillroom.common.storage import StoragePath
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.pipeline.stage_directory import StageDirectory
from tests import synthetic_data

TEXT = "Hi Maria Lopez, w1 failed for ann@example.com"


def write_tagged_examples(directory, labelled_text):
    start = TEXT.index(labelled_text)
    entities = [{"start": start, "end": start + len(labelled_text), "label": "X"}]
    records = [{"text": f"{TEXT} w{index}", "entities": entities} for index in range(30)]
    (directory / "tagged.jsonl").write_text("\n".join(map(json.dumps, records)))
    return {"kind": "tag", "train": str(directory / "tagged.jsonl"), "steps": 1}


def test_names_are_kept_in_training_and_inference_when_labelled(tmp_path):
    pipeline = synthetic_data.make_pipeline(tmp_path, write_tagged_examples(tmp_path, "Maria Lopez"))
    dataset, expected = pipeline.task_data.dataset, "Hi Maria Lopez, w1 failed for [EMAIL]"
    assert all(example.text.startswith(expected) for example in dataset.train)
    assert any("keep names unredacted" in note for note in dataset.notes)
    synthetic_data.train_stage(pipeline, "finetune")
    assert stillroom.load(tmp_path / "run/finetune/model").cleaner.clean_text(TEXT).text == expected


def test_names_are_redacted_when_labels_point_elsewhere(tmp_path):
    task_data = synthetic_data.make_pipeline(tmp_path, write_tagged_examples(tmp_path, "w1")).task_data
    assert all(example.text.startswith("Hi [NAME], w1") for example in task_data.dataset.train)
    assert task_data.model_cleaner.clean_text(TEXT).text.startswith("Hi [NAME], w1")


@pytest.mark.parametrize("cleaning", [None, {"mail": False}, {"redact": None}, {"redact": {"patterns": {"A": "zz"}}}])
def test_task_cleaning_keeps_corpus_patterns(tmp_path, cleaning):
    (tmp_path / "text.txt").write_text("w1 w2")
    corpus = {"files": str(tmp_path / "text.txt"), "redact": {"patterns": {"CODE": "Bluebird"}}}
    task = write_tagged_examples(tmp_path, "w1") | {"cleaning": cleaning}
    synthetic_data.make_pipeline(tmp_path, task, corpus=corpus).task_data.model_cleaner.save(tmp_path)
    assert Cleaner.load(tmp_path).clean_text("bad Bluebird, ann@example.com").text == "bad [CODE], [EMAIL]"


def test_stored_null_redact_matches_only_false(tmp_path):
    fingerprint = {"format_version": 1, "given": {"corpus.redact": None}, "resolved": {"redact": None}}
    (tmp_path / "fingerprint.json").write_text(json.dumps(fingerprint))
    assert StageDirectory(StoragePath.parse(tmp_path), {"corpus.redact": False}, "corpus").is_current
    assert not StageDirectory(StoragePath.parse(tmp_path), {}, "corpus").is_current
