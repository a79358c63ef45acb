"""Reading questions and answers."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stillroom.common.errors import UserError
from tests.synthetic_data import write_jsonl, write_table
from tests.tasks.dataset_helpers import read_unsplit

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_every_question_layout_gives_same_example():
    passage, question = (
        "Ann met Bo. Bo left.",
        {"question": "Who left?", "answers": [{"text": "Bo", "answer_start": 13}]},
    )
    Path("a.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": passage, "qas": [question]}]}]}))
    record = {"question": "Who left?", "context": passage, "answers": {"text": ["Bo"], "answer_start": [12]}}
    rows = write_table(
        Path("a.csv"), ["Question", "Context", "Answer", "answer_start"], [("Who left?", passage, "Bo", 12)]
    )
    for name in ("a.json", write_jsonl(Path("a.jsonl"), [record]), rows):
        assert [example[:3] for example in read_unsplit(name, "answer").train] == [
            ("Who left?", passage, [(12, 14, "")])
        ]
    record["answers"]["text"] = ["Cy"]
    with pytest.raises(UserError, match="does not occur in its passage"):
        read_unsplit(write_jsonl(Path("a.jsonl"), [record]), "answer")


def test_parquet_answer_can_contain_line_break():
    row = {"question": "Where?", "context": "In New\nYork.", "answers": {"text": ["New\nYork"], "answer_start": [3]}}
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    assert read_unsplit("a.parquet", "answer").train[0].label == [(3, 11, "")]


def test_answers_object_is_read_from_csv_cell():
    rows = [("Who?", "Ann met Bo.", {"text": ["Bo"], "answer_start": [8]}), ("Why?", "Ann met Bo.", {"text": []})]
    name = write_table(Path("a.csv"), ["question", "context", "answers"], rows)
    assert [example.label for example in read_unsplit(name, "answer").train] == [[(8, 10, "")], []]
