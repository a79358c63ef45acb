"""Reading tags and character spans."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillroom.tasks.readers.spans import SpanRecord, build_span_examples
from tests.synthetic_data import write_jsonl, write_table
from tests.tasks.dataset_helpers import read_unsplit

pytestmark = pytest.mark.usefixtures("in_tmp_path")


CONLLU = (
    "# text = New York's\n1\tNew\t_\tB-LOC"
    + "\t_" * 6
    + "\n2\tYork\t_\tI-LOC"
    + "\t_" * 6
    + "\n3\tsleeps\t_\tO"
    + "\t_" * 6
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "-DOCSTART- -X- O\n\nNew NNP B-LOC\nYork NNP I-LOC\nsleeps VB O\n"),
        ("a.txt", "New\tI-LOC\r\nYork\tI-LOC\r\nsleeps\tO\r\n \r\n"),
        ("a.tsv", "\ufeffNew\tB-LOC\nYork\tE-LOC\nsleeps\to\n"),
        ("a.conllu", CONLLU),
        ("a.tsv", "1\tNew\tB-LOC\n2\tYork\tI-LOC\n3\tsleeps\tO\n"),
        ("a.csv", "tokens,tags\n\"['New', 'York', 'sleeps']\",\"['B-LOC', 'I-LOC', 'O']\"\n"),
        ("a.jsonl", '{"tokens": ["New", "York", "sleeps"], "ner_tags": ["LOC", "LOC", "O"]}'),
        ("a.jsonl", '{"text": "New York sleeps", "label": [[0, 9, "LOC"]]}'),
        ("a.json", '[{"text": "New York sleeps", "spans": [{"start": 0, "end": 8, "label": "LOC"}]}]'),
    ],
)
def test_every_tagged_layout_gives_same_example(name, content):
    Path(name).write_text(content, newline="")
    dataset = read_unsplit(name, "tag")
    assert [example[:3] for example in dataset.train] == [("New York sleeps", None, [(0, 8, "LOC")])]
    assert dataset.config.labels == ["O", "B-LOC", "I-LOC"]


def test_spans_stay_aligned_with_redaction_hash_sign_and_unspaced_script():
    Path("a.conll").write_text("# O\nann@corp.org O\nOslo B-LOC\n\n北 B-LOC\n京 I-LOC\n好 O\n")
    entities = [
        (example.text, [example.text[start:end] for start, end, _ in example.label])
        for example in read_unsplit("a.conll", "tag").train
    ]
    assert entities == [("# [EMAIL] Oslo", ["Oslo"]), ("北京好", ["北京"])]


def test_tags_are_read_from_space_separated_string():
    rows = [{"tokens": ["Ann", "ran"], "labels": "B-PER O"}] * 2
    assert read_unsplit(write_jsonl(Path("a.jsonl"), rows), "tag").train[0].label == [(0, 3, "PER")]


def get_entities(dataset):
    return [[example.text[start:end] for start, end, _ in example.label] for example in dataset.train]


@given(
    st.lists(st.sampled_from(["😡", "👨🏻‍🚒", "é", "printer", "in", "北"]), max_size=6),
    st.sampled_from([("utf-32-le", 4), ("utf-16-le", 2), ("utf-8", 1)]),
)
def test_span_with_stored_text_is_located_for_any_offset_unit(words, unit):
    encoding, unit_size = unit
    prefix = " ".join([*words, ""])
    start = len(prefix.encode(encoding)) // unit_size
    record = SpanRecord(1, f"{prefix}Leeds today", [{"start": start, "end": start + 5, "label": "X", "text": "Leeds"}])
    notes = []
    [example] = build_span_examples([record], "a.jsonl", notes)
    assert example.label == [(len(prefix), len(prefix) + 5, "X")]
    assert bool(notes) == (start != len(prefix))


@pytest.mark.parametrize(("emoji_length", "is_converted"), [(1, False), (2, True)], ids=["code-points", "utf-16"])
def test_offset_unit_without_stored_text_is_inferred_from_word_boundaries(emoji_length, is_converted):
    # The second text has no word boundaries, so the first one decides for it.
    records = [
        {"text": "😡 Rain in Leeds today", "label": [[emoji_length + 9, emoji_length + 14, "LOC"]]},
        {"text": "😡我在北京工作", "label": [[emoji_length + 2, emoji_length + 4, "LOC"]]},
    ]
    dataset = read_unsplit(write_jsonl(Path("a.jsonl"), records), "tag")
    assert get_entities(dataset) == [["Leeds"], ["北京"]]
    assert ("UTF-16" in "".join(dataset.notes)) == is_converted


def test_invalid_and_overlapping_spans_are_reported():
    spans = [
        [[0, 8, "LOC"], [4, 8, "CITY"]],
        [[0, 99, "LOC"]],
        [{"start": 0, "end": 3, "label": "LOC", "text": "Oslo"}],
        [{"start": 0, "label": "LOC"}],
    ]
    dataset = read_unsplit(write_jsonl(Path("a.jsonl"), [{"text": "New York", "spans": item} for item in spans]), "tag")
    notes = "".join(dataset.notes)
    assert get_entities(dataset) == [["New York", "York"]]
    assert all(message in notes for message in ("overlapping", "outside its text", "does not occur", "neither"))


def test_spans_are_read_from_csv_and_parquet():
    spans = [{"start": 5, "end": 9, "label": "LOC"}]
    write_table(Path("a.csv"), ["text", "entities"], [(" New York", spans), ("Nothing", [])])
    pq.write_table(pa.table({"text": [" New York", "Nothing"], "entities": [spans, []]}), "a.parquet")
    for name in ("a.csv", "a.parquet"):
        assert get_entities(read_unsplit(name, "tag")) == [["York"], []]


def test_conll_header_is_not_a_word():
    Path("a.tsv").write_text("Word\tTag\nOslo\tB-LOC\nsleeps\tO\n")
    assert [example.text for example in read_unsplit("a.tsv", "tag").train] == ["Oslo sleeps"]
