import csv
import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx
from typer.testing import CliRunner

import stillroom
from stillroom.cli.main import app
from tests.command_helpers import call_main
from tests.synthetic_data import write_jsonl, write_table


@pytest.fixture
def run_predict(bundles, tmp_path, monkeypatch):
    """A function that runs the command in an empty directory and returns the rows on standard output."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(model, *arguments, **options):
        command = ["predict", str(bundles / model), *arguments]
        result = CliRunner().invoke(app, command, catch_exceptions=False, **options)
        return [json.loads(line) for line in result.stdout.splitlines()]

    return invoke_command


@pytest.fixture
def input_path(run_predict):
    """A table of two rows in the directory `data`."""
    Path("data").mkdir()
    return Path(write_table(Path("data/a.csv"), ["id", "text"], [("007", "w1"), ("-5", "w2")]))


def read_output(path):
    readers = {
        ".csv": lambda: pd.read_csv(path, dtype={"id": str}),
        ".tsv": lambda: pd.read_csv(path, dtype={"id": str}, sep="\t"),
        ".jsonl": lambda: pd.read_json(path, lines=True, dtype={"id": str}),
        ".parquet": lambda: pd.read_parquet(path),
        ".xlsx": lambda: pd.read_excel(path, dtype={"id": str}, engine="openpyxl"),
    }
    return readers[Path(path).suffix]()


def test_long_file_keeps_order_and_every_row(run_predict, bundles):
    texts = [f"w{index % 59} " * (1 + index % 13) for index in range(5000)]
    texts[7] = texts[-1] = ""
    rows = run_predict("classify", write_table(Path("a.csv"), ["id", "Text"], enumerate(texts)), "--keep", "id")
    assert [row["id"] for row in rows] == list(map(str, range(5000)))
    assert [index for index, row in enumerate(rows) if "error" in row] == [7, 4999]
    expected = stillroom.load(bundles / "classify-model")(texts[8::97])
    assert [row["score"] for row in rows[8::97]] == approx([row["score"] for row in expected], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "contents", "expected_texts"),
    [
        ("a.csv", "text\ncard is late\n\nfine\ntext\nlast\n", ["card is late", "", "fine", "text", "last"]),
        ("a.csv", "card is late\ntransfer failed\nfine\n", ["card is late", "transfer failed", "fine"]),
        ("a.csv", "text\nHello, it is late\nHi, it failed\nfine\n", ["Hello, it is late", "Hi, it failed", "fine"]),
        ("a.csv", "id,text\n1,w1\n,\nid,text\n2,w1\n3,w1,extra\nTotal,\n", ["w1", "", "text", "w1", None, ""]),
        ("a.txt", "w1\n\nw1\n   \nw2", ["w1", "", "w1", "", "w2"]),
        (
            "a.jsonl",
            '{"text": "w1"}\n{"text": null}\n{"id": 1}\n{"text": \n{"text": "w1"}\n',
            ["w1", "", None, None, "w1"],
        ),
    ],
    ids=["blank-rows", "no-header", "unquoted-commas", "repeated-header", "blank-lines", "missing-values"],
)
def test_each_input_row_gets_one_output_row(run_predict, name, contents, expected_texts):
    Path(name).write_text(contents)
    rows = run_predict("classify", name)
    assert [None if row["text"] is None else row["text"].strip() for row in rows] == expected_texts
    assert ["error" in row for row in rows] == [not text for text in expected_texts]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_blank_row_of_binary_table_gets_output_row(run_predict, suffix):
    table = pd.DataFrame({"text": ["w1", None, "text", "w1"]})
    if suffix == ".xlsx":
        table.to_excel("a.xlsx", index=False)
    else:
        table.to_parquet("a.parquet")
    assert [row["text"] for row in run_predict("classify", f"a{suffix}")] == ["w1", "", "text", "w1"]


def test_texts_standard_input_and_files_agree(run_predict):
    Path("a.txt").write_text("w1 w2\nw3\n")
    expected = [row["embedding"][0] for row in run_predict("embed", "w1 w2", "w3")]
    for rows in (
        run_predict("embed", input="w1 w2\r\nw3\r\n"),
        run_predict("embed-model", "a.txt"),
        run_predict("embed", input='{"text": "w1 w2"}\n{"text": "w3"}'),
    ):
        assert [row["embedding"][0] for row in rows] == approx(expected, abs=1e-5)
    path = write_jsonl(Path("a.jsonl"), [{"question": "w1", "context": "w2 w3"}])
    assert run_predict("answer", path)[0]["answer"] == run_predict("answer", input="w1\tw2 w3")[0]["answer"]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_encoding_option_decodes_files_and_standard_input(run_predict, encoding):
    Path("a.csv").write_text("text\nПринтер\nw1\n", encoding)
    from_file = run_predict("classify", "a.csv", "--encoding", encoding)
    from_stream = run_predict("classify", "--encoding", encoding, input="Принтер\nw1\n".encode(encoding))
    assert [row["text"] for row in from_file] == [row["text"] for row in from_stream] == ["Принтер", "w1"]


def test_undecodable_line_gets_error_that_names_encoding(run_predict):
    first_row, second_row = run_predict("classify", input=b"\xcf\xf0\nw1\n")
    assert "--encoding" in first_row["error"] and "label" in second_row


def test_csv_has_prediction_columns_and_no_formula(run_predict):
    run_predict("classify", "=w1", "w2", "--top", "3", "-o", "out.csv")
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["text", "label", "score", "scores", "error"] and rows[0]["text"] == "'=w1"
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
@pytest.mark.parametrize("pattern", ["data/", "data/*"])
def test_repeated_command_replaces_its_output_in_input_directory(run_predict, input_path, pattern, suffix):
    expected = run_predict("classify", "w1", "w2")
    for _ in range(2):
        run_predict("classify", "-i", pattern, "--keep", "id", "--top", "2", "-o", f"data/out{suffix}")
        table = read_output(f"data/out{suffix}")
        assert list(table["id"]) == ["007", "-5"]
        assert list(table["score"]) == approx([row["score"] for row in expected], abs=1e-5)


@pytest.mark.parametrize(("model", "key"), [("tag", "entities"), ("embed", "embedding")])
def test_parquet_output_keeps_nested_predictions(run_predict, input_path, model, key):
    [expected, _] = run_predict(model, str(input_path))
    run_predict(model, str(input_path), "-o", "out.parquet")
    assert list(read_output("out.parquet")[key][0]) == (approx(expected[key]) if model == "embed" else expected[key])


@pytest.mark.parametrize("output", ["data/a.csv", "link.csv"])
@pytest.mark.parametrize("arguments", [["data/"], ["-i", "data/*.csv"], ["data/a.csv"], ["link.csv"]])
def test_output_that_is_an_input_is_rejected(run_predict, input_path, arguments, output):
    Path("link.csv").symlink_to(input_path)
    contents = input_path.read_bytes()
    with pytest.raises(stillroom.UserError, match="is an input"):
        run_predict("classify", *arguments, "-o", output)
    assert input_path.read_bytes() == contents


def test_labelled_table_and_explicitly_named_predictions_are_inputs(run_predict, input_path):
    write_table(Path("data/labelled.csv"), ["line", "text", "label", "score"], [(1, "w1", "a", 5)])
    run_predict("classify", str(input_path), "-o", "out.csv")
    for source, output in (("data/", "data/labelled.csv"), ("out.csv", "out.csv")):
        with pytest.raises(stillroom.UserError, match="is an input"):
            run_predict("classify", source, "-o", output)


def test_redirected_standard_stream_that_is_an_input_is_rejected(bundles, input_path, monkeypatch):
    contents = input_path.read_bytes()
    with input_path.open() as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", stream)
        assert call_main("predict", bundles / "classify", "-o", input_path) == 2
    with input_path.open("a") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        assert call_main("predict", bundles / "classify", input_path) == 2
    assert input_path.read_bytes() == contents


def test_output_that_is_a_model_file_is_rejected(run_predict, bundles, tmp_path):
    bundle = shutil.copytree(bundles / "classify", tmp_path / "bundle")
    for path in bundle.iterdir():
        with pytest.raises(stillroom.UserError, match="is an input"):
            run_predict(bundle, "w1", "-o", str(path))


def test_failed_command_keeps_existing_output(run_predict):
    Path("real.csv").write_text("earlier")
    Path("link.csv").symlink_to("real.csv")
    for model, source in (("classify", "missing.csv"), ("answer", "w1")):
        with pytest.raises(stillroom.UserError):
            run_predict(model, source, "-o", "link.csv")
    assert Path("real.csv").read_text() == "earlier" and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("classify", ["tikcets.csv"], "does not exist"),
        ("classify", ["a.csv"], "Set `text`"),
        ("classify", ["a.csv", "--encoding", "base64"], "not a known text encoding"),
        ("answer", ["w1"], "needs a question and a context"),
        ("nothing", ["w1"], "does not exist"),
    ],
)
def test_invalid_arguments_are_rejected(run_predict, model, arguments, message):
    write_table(Path("a.csv"), ["a", "b"], [("w1", "w2")])
    with pytest.raises(stillroom.UserError, match=message):
        run_predict(model, *arguments)


def test_export_command_accepts_any_model_directory(bundles, tmp_path):
    data = write_table(tmp_path / "a.csv", ["text"], [[f"w{index % 50} w{index % 7}"] for index in range(60)])
    command = ["export", str(bundles / "embed-model"), str(tmp_path / "bundle"), "--data", data]
    assert "int8 agrees on 100.0%" in CliRunner().invoke(app, command, catch_exceptions=False).stdout
    exported, original = (stillroom.load(model)("w1") for model in (tmp_path / "bundle", bundles / "embed-model"))
    assert exported["embedding"] @ original["embedding"] > 0.99
    with pytest.raises(stillroom.UserError, match="already exists"):
        CliRunner().invoke(app, command, catch_exceptions=False)


def test_data_frame_is_predicted_by_row_and_missing_value_is_rejected(bundles):
    model, frame = stillroom.load(bundles / "classify"), pd.DataFrame({"id": [1, 2, 3], "text": ["w1", "w2", "w3"]})
    assert model(frame) == model(frame["text"]) == model(["w1", "w2", "w3"])
    with pytest.raises(stillroom.UserError, match="Input 1: "):
        model(["w1", float("nan")])


def test_several_file_arguments_are_read_and_dangling_link_is_written_through(run_predict):
    paths = [write_table(Path(name), ["id", "text"], [("-5", "w1")]) for name in ("a.csv", "b.csv")]
    assert [row["file"] for row in run_predict("classify", *paths)] == paths
    Path("link").symlink_to("real.csv")
    run_predict("classify", "a.csv", "--keep", "id", "--format", "csv", "-o", "link")
    assert Path("link").is_symlink() and ",-5," in Path("real.csv").read_text()
