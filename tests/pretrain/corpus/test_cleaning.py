"""Cleaning within the corpus stage: split files, and the record of what was removed."""

import base64
import csv
import json
import random

import pytest

from stillroom.data import row_blocks
from stillroom.pipeline.recipe_generation import write_recipe
from tests import synthetic_data
from tests.log_capture import capture_messages
from tests.pretrain.corpus.corpus_helpers import BuiltCorpus, generate_sentences, write_lines

KEY_BODY = [base64.b64encode(random.Random(index).randbytes(48)).decode() for index in range(6)]
PRIVATE_KEY = ["-----BEGIN RSA PRIVATE KEY-----", *KEY_BODY, "-----END RSA PRIVATE KEY-----"]
HEADER = "From: Zorbalina Quexworth <zq@corp.org>\nSent: 5 March 2024 09:12\nTo: Bo\nSubject: RE: export"
SIGNATURE = "Kind regards,\nIna Vexmoor\nHead of Design\nTel: 0113 496 0000"


@pytest.mark.parametrize("block_characters", [*range(1000, 2000, 125), row_blocks.BLOCK_CHARACTERS])
@pytest.mark.parametrize(("unit", "separator"), [("line", "\n"), ("paragraph", "\n\n")])
def test_secret_is_redacted_wherever_file_is_split(tmp_path, base, monkeypatch, block_characters, unit, separator):
    monkeypatch.setattr(row_blocks, "BLOCK_CHARACTERS", block_characters)
    sentences = generate_sentences(4, length=110)
    parts = [*sentences[:2], *PRIVATE_KEY, "Password:\nXk7!mq29Lp", *sentences[2:]]
    (tmp_path / "a.txt").write_text(separator.join(parts))
    built = BuiltCorpus(tmp_path / "out", base, files=str(tmp_path / "a.txt"), document=unit)
    remaining_words = {word for text in set(built.read_texts()) - set(sentences) for word in text.split()}
    assert remaining_words == {"Password:", "[SECRET]"}
    assert set(sentences) < set(built.read_texts())


def test_task_text_file_is_redacted_before_it_is_split(tmp_path):
    path = write_lines(tmp_path / "a.txt", [*generate_sentences(40), *PRIVATE_KEY])
    dataset = synthetic_data.make_pipeline(tmp_path, {"kind": "embed", "train": path}).task_data.dataset
    text = str([dataset.train, dataset.validation, dataset.test])
    assert "[SECRET]" in text and not any(line[:20] in text for line in KEY_BODY)


def test_documents_do_not_depend_on_file_count(tmp_path, base):
    questions = [f"question number {index} about the printer" for index in range(200)]
    files = [
        write_lines(
            tmp_path / "chat.txt", ["printer is jammed", "From: Leeds", "To: York", "Sent: Monday", *questions]
        ),
        write_lines(tmp_path / "note.txt", ["VPN is down", "Password:", "Xk7!mq29Lp", "Regards", "Ann Lee"]),
        write_lines(tmp_path / "key.txt", ["the key is rejected", *PRIVATE_KEY]),
        write_lines(tmp_path / "guide.md", ["# Guide", "", "open the tray", "", "close the tray"]),
    ]
    padding = [write_lines(tmp_path / f"{index}.txt", ["padding"]) for index in range(6)]
    nine, ten = (BuiltCorpus(tmp_path / "out", base, files=files + padding[:count]).read_texts() for count in (5, 6))
    assert nine == ten
    text = "\n".join(ten)
    assert all(question in text for question in questions)
    assert not any(secret in text for secret in ["Xk7!mq29Lp", *KEY_BODY])


def test_html_file_is_converted_whatever_its_layout(tmp_path, base):
    (tmp_path / "a.html").write_text("HTML guide:\n\n<p>Open the tray.</p>\n\nDone<script>var a;</script>")
    files = [str(tmp_path / "a.html"), write_lines(tmp_path / "b.txt", generate_sentences(2))]
    assert "HTML guide:\n\nOpen the tray.\n\nDone" in BuiltCorpus(tmp_path / "out", base, files=files).read_texts()


@pytest.fixture
def tickets(tmp_path):
    """A table with one row per line number, and the history that was appended to each message."""
    histories = [f"{HEADER}\n\nthe printer {'still ' * count}jams, password: Xk7!mq29Lp" for count in range(7)]
    rows = [f"it works in room {index}\n\n{SIGNATURE}\n\n{history}" for index, history in enumerate(histories)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in [*rows, "-----"]))
    return str(tmp_path / "a.jsonl"), histories


def assert_has_no_personal_data(text):
    for value in ("Zorbalina", "Quexworth", "zq@", "Vexmoor", "0113", "Xk7"):
        assert value not in text


@pytest.mark.parametrize("redact", [True, False])
def test_stats_list_totals_and_largest_removals_of_each_rule(tmp_path, base, tickets, redact):
    path, histories = tickets
    built = BuiltCorpus(tmp_path / "out", base, files=path, redact=redact)
    removed = built.stats["removed"]
    assert {rule: (totals["documents"], totals["characters"]) for rule, totals in removed.items()} == {
        "quoted reply": (7, sum(map(len, histories))),
        "signature": (7, 7 * len(SIGNATURE)),
        "junk: no words": (1, 5),
    }
    largest = removed["quoted reply"]["largest"]
    assert [(item["characters"], item["location"]) for item in largest] == [
        (len(histories[line - 1]), f"{path}, line {line}") for line in (7, 6, 5, 4, 3)
    ]
    assert "the printer still still" in largest[0]["excerpt"]
    assert_has_no_personal_data(json.dumps([built.stats, built.messages]))


def test_init_lists_totals_and_largest_removals_of_each_rule(tmp_path, tickets):
    path, histories = tickets
    with capture_messages() as messages:
        write_recipe([path], tmp_path / "recipe.yaml")
    _, _, summary = "\n".join(messages).partition("Removed from a sample of 8 documents")
    assert f"quoted reply: {sum(map(len, histories)):,} characters in 7 documents" in summary
    assert f"{len(histories[-1])} characters at {path}, line 7: " in summary
    assert_has_no_personal_data(summary)


def test_cells_are_cleaned_separately_and_redacted_values_are_not_stored(tmp_path, base):
    thread = "It is broken\n\nOn Mon, 1 Jan 2024 at 10:00, Ann <ann@example.com> wrote:\n> old words"
    rows = [["a", "b"], [thread, "write to bob@corp.org"], ["", "ban cel"], ["", ""], ["too", "many", "eve@corp.org"]]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    built = BuiltCorpus(tmp_path / "out", base, files=str(tmp_path / "a.csv"), text=["a", "b"])
    assert sorted(built.read_texts()) == ["It is broken\n\nwrite to [EMAIL]", "ban cel"]
    [message] = built.stats["broken_rows"]
    assert message.startswith(f"{tmp_path}/a.csv, line 8: ")
    assert any(message in line for line in built.messages)
    assert not any(b"corp.org" in content for content in [*built.read_files().values(), str(built.messages).encode()])
