"""Each output format is read back with an independent reader."""

import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from stillroom.common.errors import UserError
from stillroom.inference import prediction_writers
from stillroom.inference.prediction_writers import select_writer

FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", "\n=1", " =1", "\uff1d1+1", "-1+1"]
TEXTS = st.lists(st.text(st.characters(exclude_categories=["Cs"]), min_size=1), min_size=1, max_size=5)


def write_rows(name, rows, prediction_keys=("label",), output_format=None):
    stream = io.BytesIO()
    select_writer(Path(name), output_format)(rows, stream, list(prediction_keys))
    return io.BytesIO(stream.getvalue())


def read_delimited(stream, delimiter):
    return list(csv.reader(io.StringIO(stream.read().decode(), newline=""), delimiter=delimiter))


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t")])
@given(texts=TEXTS)
def test_delimited_file_round_trips_any_text(name, delimiter, texts):
    header, *rows = read_delimited(write_rows(name, [{"text": text, "label": "x"} for text in texts]), delimiter)
    assert header == ["text", "label", "error"]
    for row, text in zip(rows, texts, strict=True):
        assert row in ([text, "x", ""], [f"'{text}", "x", ""])


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_delimited_file_escapes_formulas_but_not_numbers(name, delimiter):
    rows = [{"=id": text, "label": text} for text in [*FORMULAS, "-5", "a=b"]]
    header, *cells = read_delimited(write_rows(name, rows), delimiter)
    assert header[0] == "'=id"
    assert [row[:2] for row in cells] == [[f"'{text}"] * 2 for text in FORMULAS] + [["-5"] * 2, ["a=b"] * 2]


@given(texts=TEXTS)
@example(texts=["<r><t>markup</t></r>", "_x0041_", "\x00\x1b", " padded "])
def test_workbook_round_trips_any_text(texts):
    stream = write_rows("a.xlsx", [{"text": text, "label": "x"} for text in texts])
    sheet = CalamineWorkbook.from_filelike(stream).get_sheet_by_index(0, load_merged_cells=False)
    assert [row[0] for row in sheet.to_python()[1:]] == texts


def test_workbook_stores_text_as_strings_and_scores_as_numbers():
    texts = ["=1+1", "{=1+1}", "007", "1e3", "https://example.invalid", "#N/A"]
    stream = write_rows("a.xlsx", [{"text": text, "score": 0.5} for text in texts], ["score"])
    rows = list(openpyxl.load_workbook(stream).active.iter_rows(min_row=2))
    assert [(row[0].value, row[0].data_type, row[0].hyperlink) for row in rows] == [(text, "s", None) for text in texts]
    assert {row[1].value for row in rows} == {0.5}


def test_workbook_limits_are_reported(monkeypatch, capsys):
    long_text = "😀" * 20_000
    cell = openpyxl.load_workbook(write_rows("a.xlsx", [{"text": long_text, "label": "x"}])).active["A2"]
    assert cell.value == "😀" * 16_383 + "…" and "1 input texts are shortened" in capsys.readouterr().err
    with pytest.raises(UserError, match="`label` of row 1 exceeds"):
        write_rows("a.xlsx", [{"text": "a", "label": long_text}])
    monkeypatch.setattr(prediction_writers, "MAX_XLSX_ROWS", 3)
    write_rows("a.xlsx", [{"text": "a"}] * 2)
    with pytest.raises(UserError, match="at most 2 predictions"):
        write_rows("a.xlsx", [{"text": "a"}] * 3)


def test_parquet_infers_types_that_first_row_groups_do_not_show(monkeypatch):
    monkeypatch.setattr(prediction_writers, "PARQUET_ROW_GROUP_SIZE", 1)
    entities = [{"label": "CITY", "start": 0, "score": 0.5}]
    rows = [
        {"text": None, "error": "malformed"},
        {"text": "=a", "entities": [], "score": 1},
        {"text": "b", "entities": entities, "score": 0.5, "vector": np.float32([1, 2]), "scores": {"x": 1.0}},
    ]
    table = pq.read_table(write_rows("a.parquet", rows, ["entities", "score", "vector", "scores"]))
    assert table.to_pydict() == {
        "text": [None, "=a", "b"],
        "entities": [None, [], entities],
        "score": [None, 1.0, 0.5],
        "vector": [None, None, [1.0, 2.0]],
        "scores": [None, None, '{"x":1.0}'],
        "error": ["malformed", None, None],
    }


def test_no_rows_give_valid_file_with_header():
    header = ["text", "label", "error"]
    assert read_delimited(write_rows("a.csv", []), ",") == [header]
    assert pq.read_table(write_rows("a.parquet", [])).column_names == header
    assert list(openpyxl.load_workbook(write_rows("a.xlsx", [])).active.values) == [tuple(header)]


def test_compression_suffix_and_explicit_format_are_respected():
    rows = [{"text": "a", "label": "x"}]
    assert gzip.decompress(write_rows("a.csv.gz", rows).read()) == b"text,label,error\r\na,x,\r\n"
    assert json.loads(gzip.decompress(write_rows("a.gz", rows).read())) == rows[0]
    assert json.load(write_rows("a.xls", rows, output_format="jsonl")) == rows[0]


@pytest.mark.parametrize("name", ["a.xls", "a.ods", "a.csv.zip", "a.parquet.gz"])
def test_suffix_of_unsupported_format_is_rejected(name):
    with pytest.raises(UserError, match=name):
        select_writer(Path(name), None)
