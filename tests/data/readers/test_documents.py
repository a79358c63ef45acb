"""Reading text files, HTML and mail as documents, and decoding them."""

import mailbox
from email.message import EmailMessage

import pytest
from pydantic import ValidationError

from stillroom.common.errors import UserError
from stillroom.data.readers.discovery import find_source_files
from stillroom.data.readers.documents import read_documents
from stillroom.data.readers.rows import MAX_DOCUMENT_CHARACTERS, MalformedRow
from stillroom.data.readers.settings import InputSettings

PROSE = "It was a dark\nand stormy night.\n\n \nThe rain fell\nin torrents.\n"
PARAGRAPHS = ["It was a dark\nand stormy night.", "The rain fell\nin torrents."]
QUERIES = [f"query {index}" for index in range(60)]
THREAD = "It fails.\n\n> An earlier reply\n" * 1000
LETTER = "Hi Sam,\n" + "It fails.\n" * 20 + "Regards,\nAnn\n"


def read_texts(path, keep_all_rows=False, **settings):
    source = InputSettings(files=str(path), **settings)
    files = find_source_files(source).files
    rows = [row for file in files for row in read_documents(file, source, keep_all_rows=keep_all_rows)[1]]
    return [row if isinstance(row, MalformedRow) else row.cells[0] for row in rows]


def make_message(plain=None, html=None):
    message = EmailMessage()
    message["From"], message["Subject"] = "ann@example.com", "Help"
    if plain is not None:
        message.set_content(plain, charset="latin-1", cte="quoted-printable")
    if html:
        message.add_alternative(html, subtype="html", cte="base64")
    message.add_attachment("an attached log", filename="log.txt")
    return message


@pytest.mark.parametrize("file_count", [1, 9, 10])
@pytest.mark.parametrize(
    ("suffix", "content", "expected"),
    [
        ("txt", "\n".join([*QUERIES[:30], "", *QUERIES[30:]]), QUERIES),
        ("txt", "\n".join(["From: Leeds", *QUERIES]), ["From: Leeds", *QUERIES]),
        ("txt", f"{PROSE}\n" * 30, PARAGRAPHS * 30),
        ("txt", PROSE, [PROSE]),
        ("txt", "It fails.\nPlease help\n", ["It fails.\nPlease help\n"]),
        ("txt", LETTER, [LETTER]),
        ("txt", THREAD, [THREAD]),
        ("md", PROSE, [PROSE]),
        ("md", f"{PROSE}\n" * 1000, PARAGRAPHS * 1000),
        ("html", PROSE, [PROSE]),
    ],
    ids=["list", "chat", "book", "article", "note", "letter", "thread", "short-markdown", "long-markdown", "html"],
)
def test_document_unit_depends_on_content_and_not_on_file_count(tmp_path, suffix, content, expected, file_count):
    for index in range(file_count):
        (tmp_path / f"{index}.{suffix}").write_text(content)
    assert read_texts(tmp_path) == expected * file_count


def test_document_setting_overrides_inferred_unit(tmp_path):
    (tmp_path / "t.txt").write_text(PROSE)
    assert read_texts(tmp_path, document="paragraph") == PARAGRAPHS
    assert len(read_texts(tmp_path, document="line")) == 4
    assert len(read_texts(tmp_path, document="line", keep_all_rows=True)) == 6


@pytest.mark.parametrize("unit", ["line", "paragraph", "file"])
def test_oversized_document_is_rejected(tmp_path, unit):
    (tmp_path / "t.txt").write_text("a" * (MAX_DOCUMENT_CHARACTERS + 1))
    with pytest.raises(UserError, match=r"t\.txt, line 1: a document may have"):
        read_texts(tmp_path, document=unit)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Größe", "cp1252"),
        ("działa", "cp1250"),
        ("Привет", "cp1251"),
        ("動く", "cp932"),
        ("é", "utf-16"),
        ("ok", "utf-16-le"),
    ],
)
@pytest.mark.parametrize(
    ("name", "template"),
    [("t.txt", "%s"), ("t.csv", "id,text\n1,%s\n"), ("t.json", '[{"text": "%s"}]'), ("t.md", "%s")],
)
def test_other_encoding_is_rejected_until_it_is_set(tmp_path, name, template, text, encoding):
    (tmp_path / name).write_bytes((template % (text * 3)).encode(encoding))
    with pytest.raises(UserError, match=r"line \d: the file is not utf-8 text. Set `encoding`"):
        read_texts(tmp_path)
    assert read_texts(tmp_path, encoding=encoding) == [text * 3]


def test_invalid_byte_after_megabytes_of_text_is_reported_with_its_line(tmp_path):
    (tmp_path / "t.txt").write_bytes((b"plain " * 1000 + b"\n") * 800 + "Grüße\n".encode() + b"Gr\xfc\xdfe")
    with pytest.raises(UserError, match=r"line 802: .*`encoding`"):
        read_texts(tmp_path)
    *_, valid, invalid = read_texts(tmp_path, encoding="utf8")
    assert (valid, invalid.line) == ("Grüße", 802) and "`encoding`" in invalid.reason


def test_wrong_or_invalid_explicit_encoding_is_rejected(tmp_path):
    (tmp_path / "t.txt").write_text("odd")
    with pytest.raises(UserError, match="is not utf-16 text"):
        read_texts(tmp_path, encoding="utf-16")
    with pytest.raises(ValidationError, match="not a known encoding"):
        read_texts(tmp_path, encoding="base64")


@pytest.mark.parametrize(
    ("declaration", "text", "encoding"),
    [
        ('<meta charset="windows-1251">', "Принтер", "cp1251"),
        ('<META HTTP-EQUIV="Content-Type" CONTENT="text/html; charset=Shift_JIS">', "動きません①", "cp932"),
        (f"<!-- {'licence ' * 500} --><meta charset=koi8-r>", "Принтер", "koi8-r"),
        ("<meta charset=iso-8859-1>", "5 € – café", "cp1252"),
        ('<meta charset="windows-1251">', "Принтер", "utf-8-sig"),
    ],
)
def test_html_is_decoded_as_it_declares(tmp_path, declaration, text, encoding):
    page = f"<html><head>{declaration}</head><body>{text}</body></html>"
    (tmp_path / "t.html").write_bytes(page.encode(encoding))
    assert read_texts(tmp_path) == [page]


def test_html_without_declaration_must_be_utf8(tmp_path):
    (tmp_path / "t.html").write_bytes("<p>Принтер</p>".encode("cp1251"))
    with pytest.raises(UserError, match="`encoding`"):
        read_texts(tmp_path)


def test_maildir_message_is_recognized_by_its_headers(tmp_path):
    (tmp_path / "1700.M1.host").write_bytes(b"Return-Path: <ann@example.com>\n" + bytes(make_message("Grüße\n")))
    assert read_texts(tmp_path / "*") == ["Grüße\n"]


def test_mail_gives_plain_body_or_else_html(tmp_path):
    messages = [
        make_message("Grüße\nFrom here on\n", "<p>no</p>"),
        make_message(html="<p>é</p>\n"),
        make_message(" ", "<p>b</p>\n"),
    ]
    inbox = mailbox.mbox(tmp_path / "Inbox")
    for index, message in enumerate(messages):
        inbox.add(message)
        (tmp_path / f"{index}.eml").write_bytes(bytes(message).replace(b"\n", b"\r\n"))
    inbox.close()
    (tmp_path / "cr.mbox").write_bytes((tmp_path / "Inbox").read_bytes().replace(b"\n", b"\r"))
    expected = ["Grüße\nFrom here on\n", "<p>é</p>\n", "<p>b</p>\n"]
    assert read_texts(tmp_path / "*.eml") == read_texts(tmp_path / "Inbox") == expected
    assert [text.strip() for text in read_texts(tmp_path / "cr.mbox")] == [text.strip() for text in expected]


def test_undecodable_messages_are_reported(tmp_path):
    (tmp_path / "t.mbox").write_bytes(
        b"From a Mon Jan 1 10:00:00 2024\nSubject: a\n\nvalid\0\n"
        b"From b Mon Jan 1 10:00:00 2024\nContent-Type: text/plain; charset=nonsense\n\ninvalid\n"
        b"From c Mon Jan 1 10:00:00 2024\nSubject: c\n\ncaf\xe9\n"
    )
    valid, unknown_charset, undeclared = read_texts(tmp_path)
    assert (valid, unknown_charset.line) == ("valid\0\n", 5) and "`encoding`" in undeclared.reason
    assert read_texts(tmp_path, encoding="cp1252")[2] == "café\n"


def test_default_text_column_must_be_unambiguous(tmp_path):
    for name, header in {"single": "Body", "named": "id,TEXT", "ambiguous": "title,body"}.items():
        (tmp_path / f"{name}.csv").write_text(f"{header}\n{'1,' * header.count(',')}hello\n")
    assert read_texts(tmp_path / "single.csv") == read_texts(tmp_path / "named.csv") == ["hello"]
    with pytest.raises(UserError, match=r"Set `text`.*'title', 'body'"):
        read_texts(tmp_path / "ambiguous.csv")


@pytest.mark.parametrize("preamble", ["", "text\n", "Customer Message\n", "msg_raw\n", "March export\n\ntext\n"])
def test_single_column_keeps_every_row_with_or_without_header(tmp_path, preamble):
    texts = ["card is late", "Hello, my card is late", "fine", "it failed", "no refund"]
    (tmp_path / "t.csv").write_text(preamble + "\n".join(texts))
    assert read_texts(tmp_path) == texts


def test_single_column_keeps_commas_in_most_rows(tmp_path):
    texts = ["Hello, my card is late", "Hi, the transfer failed", "fine"]
    (tmp_path / "t.csv").write_text("\n".join(["text", *texts]))
    assert read_texts(tmp_path) == texts


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\nlate\n\nfine\ntext\nlast\n\n", ["late", "", "fine", "text", "last", ""]),
        ("text,count\nlate,1\n,\n\ntext,count\nTotal,1\n,\n", ["late", "", "text", "Total"]),
    ],
)
def test_keep_all_rows_gives_one_document_per_input_row(tmp_path, content, expected):
    (tmp_path / "t.csv").write_text(content)
    assert read_texts(tmp_path, keep_all_rows=True) == expected
