"""Reading delimited text, workbooks, JSON, Parquet and Arrow as rows."""

import bz2
import csv
import gzip
import io
import json
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillroom.common.errors import UserError
from stillroom.data.readers import records
from stillroom.data.readers.discovery import find_files
from stillroom.data.readers.documents import read_documents
from stillroom.data.readers.rows import MAX_DOCUMENT_CHARACTERS, MalformedRow, Row, SkippedRow
from stillroom.data.readers.settings import InputSettings
from stillroom.data.readers.tables import read_table, read_table_columns

HEADER = ["id", "Ticket Text", "team"]
ROWS = [
    ["1", 'The café’s printer says "no", again;\nsee below', "hardware"],
    ["2", "NA", "null"],
    ["3", "007", ""],
    ["4", "Größe: 5 € – too much", "billing"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def format_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def build_workbook(*sheets):
    workbook, data = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(data)
    return data.getvalue()


def build_arrow_file(write):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(RECORDS), sink)
    return sink.getvalue().to_pybytes()


def build_ipc_file(open_writer):
    def write(table, sink):
        with open_writer(sink, table.schema) as writer:
            writer.write(table)

    return build_arrow_file(write)


def write_input_file(directory, name, content):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return find_files(str(directory / name)).files[0]


JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
CONTENT_BY_NAME = {
    "plain.csv": format_csv(),
    "semicolons.csv": format_csv(delimiter=";"),
    "tabs.csv": format_csv(delimiter="\t"),
    "tabs.tsv": format_csv(delimiter="\t"),
    "pipes.csv": format_csv(delimiter="|"),
    "declared.csv": "sep=;\n" + format_csv(delimiter=";"),
    "all-quoted.csv": format_csv(quoting=csv.QUOTE_ALL),
    "crlf.csv": format_csv().replace("\n", "\r\n"),
    "cr.csv": format_csv().replace("\n", "\r"),
    "bom.csv": format_csv().encode("utf-8-sig"),
    "upper-case.CSV": format_csv(),
    "empty-rows.csv": format_csv([[], HEADER, ["", "", ""], *ROWS[:2], [], *ROWS[2:], [" "]]),
    "title.csv": format_csv([["Tickets, March"], ["Exported", "today"], [], HEADER, *ROWS], delimiter=";"),
    "padded-title.csv": format_csv([["Tickets", "", ""], HEADER, *ROWS]),
    "other-case.csv": format_csv([[" ID", "ticket_text ", "TEAM"], *ROWS]),
    "joined-bom.csv": format_csv([HEADER, *ROWS[:2]]) + "\ufeff" + format_csv([HEADER, *ROWS[2:]]),
    "joined.csv": format_csv([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "packed.csv.gz": gzip.compress(format_csv().encode()),
    "packed.csv.bz2": bz2.compress(format_csv().encode()),
    "packed.jsonl.zst": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "commas.jsonl": JSON_LINES.replace("\n", ",\n"),
    "lines.txt": JSON_LINES,
    "list.json": json.dumps(RECORDS, indent=2),
    "list.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"count": 4, "result": {"tickets": RECORDS}}),
    "table.parquet": build_arrow_file(pq.write_table),
    "stream.arrow": build_ipc_file(pa.ipc.new_stream),
    "file.arrow": build_ipc_file(pa.ipc.new_file),
    "book.xlsx": build_workbook([["Title"], [], HEADER, *ROWS[:2]], [HEADER, *ROWS[2:]]),
}


@pytest.mark.parametrize("name", CONTENT_BY_NAME)
def test_every_format_gives_same_cells(tmp_path, name):
    _, rows = read_documents(
        write_input_file(tmp_path, name, CONTENT_BY_NAME[name]), InputSettings(files=name, text=HEADER)
    )
    assert [row.cells for row in rows] == ROWS


@pytest.mark.parametrize("name", ["title.csv", "padded-title.csv", "declared.csv", "wrapped.json"])
def test_header_is_found_without_required_columns(tmp_path, name):
    assert read_table_columns(write_input_file(tmp_path, name, CONTENT_BY_NAME[name])) == HEADER


def test_csv_spectrum_files_match_expected_records(shared_data):
    paths = sorted((shared_data / "csv_spectrum/csvs").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((path.parents[1] / f"json/{path.stem}.json").read_text())
        file = find_files(str(path)).files[0]
        header = read_table_columns(file)
        assert [dict(zip(header, row.cells, strict=True)) for row in read_table(file, header)] == expected, path.name


CELLS = st.text(st.sampled_from('ab é,;\t|"\n'), max_size=8).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=8), st.sampled_from(",;\t|"))
def test_csv_module_output_round_trips(tmp_path_factory, rows, delimiter):
    file = write_input_file(tmp_path_factory.mktemp("csv"), "t.csv", format_csv([HEADER, *rows], delimiter=delimiter))
    assert [tuple(row.cells) for row in read_table(file, HEADER)] == rows


def test_single_column_keeps_commas(tmp_path):
    file = write_input_file(tmp_path, "t.csv", "text\nHello, world\nOne, two\nplain\n")
    assert [row.cells for row in read_table(file, ["text"])] == [["Hello, world"], ["One, two"], ["plain"]]


def test_header_is_found_with_unnamed_index_column(tmp_path):
    assert read_table_columns(write_input_file(tmp_path, "t.csv", ",body\n0,hello\n1,there\n")) == ["", "body"]
    file = write_input_file(tmp_path, "t.csv", ",text,kind\n0,hello,text\n1,there,image\n")
    assert [row.cells for row in read_table(file, ["text"])] == [["hello"], ["there"]]


def test_unquoted_tsv_keeps_quote_characters(tmp_path):
    file = write_input_file(tmp_path, "t.tsv", 'text\tlabel\n"Hi" he said\ta\n"open\tb\nplain\tc\n')
    assert [row.cells[0] for row in read_table(file, ["text"])] == ['"Hi" he said', '"open', "plain"]


def test_malformed_csv_rows_are_reported_without_losing_adjacent_rows(tmp_path):
    content = 'id,text\n1,"two\nlines"\n2,one,too many\n3\n4,"never closed\n5,good\n6,"also good"\n'
    rows = list(read_table(write_input_file(tmp_path, "t.csv", content), ["text"]))
    assert [row.line for row in rows if isinstance(row, MalformedRow)] == [4, 5, 6]
    assert [row for row in rows if isinstance(row, Row)] == [(2, ["two\nlines"]), (7, ["good"]), (8, ["also good"])]


def test_malformed_json_lines_are_reported_without_their_content(tmp_path):
    content = '{"text": "a"}\n\n{"text": "secret\n["secret"]\n{"other": 1}\n{"text": "\\ud800"}\n{"Text": 1.50}\n'
    rows = list(read_table(write_input_file(tmp_path, "t.jsonl", content), ["text"]))
    assert [row.line for row in rows if isinstance(row, MalformedRow)] == [3, 4, 5, 6]
    assert [row.cells for row in rows if isinstance(row, Row)] == [["a"], ["1.50"]]
    assert "secret" not in str(rows)


def test_too_many_malformed_rows_raise_error(tmp_path):
    file = write_input_file(tmp_path, "t.csv", "id,text\n" + "1,good\n" * 100 + "2,too,many\n" * 11)
    with pytest.raises(UserError, match=r"11 of the 111 rows .*t\.csv, line 102"):
        list(read_table(file, ["text"]))


def test_nested_fields_have_dotted_names(tmp_path):
    nested = [{"fields": {"summary": "a", "notes": ["b", "c"]}}, {"fields": {"summary": None, "notes": ["d"]}}]
    pq.write_table(pa.Table.from_pylist(nested), tmp_path / "t.parquet")
    for file in (
        find_files(str(tmp_path / "t.parquet")).files[0],
        write_input_file(tmp_path, "t.json", json.dumps(nested)),
    ):
        assert [row.cells for row in read_table(file, ["fields.summary", "fields.notes"])] == [["a", "b\nc"], ["", "d"]]


def test_workbook_integers_have_no_decimal_point(tmp_path):
    file = write_input_file(tmp_path, "t.xlsx", build_workbook([["a", "b"], [7, 1.5]]))
    assert list(read_table(file, ["a", "b"])) == [(2, ["7", "1.5"])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "id,Texts\n1,a\n", "no column 'text'. Did you mean 'Texts'"),
        ("t.csv", "text,id,text\na,1,b\n", "2 columns named 'text'"),
        ("t.csv", 'id,text\n1,"' + "a" * (MAX_DOCUMENT_CHARACTERS + 1), "line 2: a document may have 5,000,000"),
        ("t.jsonl", json.dumps({"text": "a" * (MAX_DOCUMENT_CHARACTERS + 1)}), "line 1: a document may have"),
        ("t.json", '[{"text": "a"},\n{"text": }]', "line 2: it is not valid JSON"),
        ("t.json", '[{"text": "a"},', "not closed"),
        ("t.json", '{"a":' * 100_000, "nested too deeply"),
        ("t.parquet", "not parquet", "cannot be read"),
        ("t.xlsx", "not a workbook", "cannot be read"),
        ("t.csv.gz", gzip.compress(format_csv().encode())[:-20], "cannot be read"),
        ("t.csv", bytes(range(256)), "`encoding`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_files_raise_user_error(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        list(read_table(write_input_file(tmp_path, name, content), ["text"]))


def test_oversized_json_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_JSON_CHARACTERS", 100)
    with pytest.raises(UserError, match="JSON Lines"):
        read_table_columns(write_input_file(tmp_path, "t.json", CONTENT_BY_NAME["list.json"]))


@pytest.mark.parametrize(
    "footer", ["Total,,3", ',Grand Total:,"1,234.5"', "Summe,12 Tickets,", "Total: 2 rows,,", "Total,,3\nNote,,"]
)
def test_totals_row_is_reported_only_below_the_data(tmp_path, footer):
    content = f"text,team,count\nTotal,,1\nSubtotal,,1\ntotal,billing,2\n{footer}\n"
    rows = sorted(read_table(write_input_file(tmp_path, "t.csv", content), ["text"]), key=lambda row: row.line)
    assert [type(row) for row in rows[:4]] == [Row, SkippedRow, Row, SkippedRow]


def test_repeated_columns_renamed_by_pandas_are_joined(tmp_path):
    file = write_input_file(tmp_path, "t.csv", "Labels,Labels.1,Labels.2,id\na,,c,1\n")
    assert [row.cells for row in read_table(file, ["labels"])] == [["a\n\nc"]]


def test_unread_json_list_is_reported(tmp_path):
    file = write_input_file(tmp_path, "t.json", json.dumps({"open": RECORDS, "closed": RECORDS[:1]}))
    *rows, skipped = read_table(file, HEADER)
    assert len(rows) == len(RECORDS) and "'closed' (1 records) is not read" in skipped.reason


def test_unread_sheets_are_reported(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported today"])
    for name, column in {"Jan": "Body", "Feb": "Details", "Mar": "body", "Old": "Body"}.items():
        sheet = workbook.create_sheet(name)
        sheet.append(["Summary", column])
        sheet.append([name, "text"])
    workbook["Old"].sheet_state = "hidden"
    workbook.save(tmp_path / "t.xlsx")
    [file] = find_files(str(tmp_path)).files
    assert read_table_columns(file) == ["Summary", "Body"]
    january, march, *skipped = read_table(file, ["Summary", "Body"])
    assert (january.cells[0], march.cells[0]) == ("Jan", "Mar")
    assert [row.reason for row in skipped] == [
        "sheet 'Sheet' (1 rows) is not read: it has no column 'Summary' or 'Body'",
        "sheet 'Feb' (2 rows) is not read: it has no column 'Body'",
        "sheet 'Old' (2 rows) is not read: it is hidden",
    ]


MEMORY_PROBE = """
import json, resource, sys
from stillroom.common.errors import UserError
from stillroom.data.readers.discovery import find_files
from stillroom.data.readers.tables import read_table

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
results = {}
for file in find_files(sys.argv[1]).files:
    try:
        results[file.location.name] = [row.cells[0] for row in read_table(file, ["text"])]
    except UserError as error:
        results[file.location.name] = str(error)
with open("/proc/self/status") as status:
    results["peak_kilobytes"] = int(status.read().split("VmHWM:")[1].split()[0])
print(json.dumps(results))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these resource limits")
def test_small_workbooks_are_read_or_rejected_in_bounded_memory(tmp_path):
    for coordinate in ("Z1048576", "XFD50000"):
        workbook = openpyxl.Workbook()
        workbook.active["A1"], workbook.active["A2"], workbook.active[coordinate] = "text", "late_x000D_", "stray"
        workbook.save(tmp_path / f"{coordinate}.xlsx")
    with (
        zipfile.ZipFile(io.BytesIO(build_workbook([["text"]]))) as source,
        zipfile.ZipFile(tmp_path / "inflated.xlsx", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, content.replace(b">text<", b">" + b"a" * 100_000_000 + b"<"))

    results = json.loads(subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, tmp_path]))
    assert results["Z1048576.xlsx"] == results["XFD50000.xlsx"] == ["late\r", ""]
    assert "MB of memory, the limit for a workbook of its size" in results["inflated.xlsx"]
    assert results["peak_kilobytes"] < 300_000
