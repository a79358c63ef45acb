import csv
from pathlib import Path

import pytest
import yaml

from stillroom.common.errors import UserError
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.recipe_generation import ENGLISH_MODEL, MULTILINGUAL_MODEL, write_recipe
from stillroom.pretrain.corpus.inputs import check_inputs
from stillroom.pretrain.corpus.settings import CorpusSettings
from tests.log_capture import capture_messages
from tests.synthetic_data import write_table


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_init(*files, encoding=None):
    with capture_messages() as messages:
        write_recipe([str(file) for file in files], Path("recipe.yaml"), encoding)
    text = Path("recipe.yaml").read_text()
    recipe = yaml.safe_load(text)
    check_inputs(CorpusSettings(**recipe["corpus"]))
    return recipe, text, "\n".join(messages)


def test_init_detects_columns_and_previews_cleaning():
    name = "tickets: #1 {a}.csv"
    with Path(name).open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(["Id", "Opened", "Customer", "Subject", "What: happened\nthen", "Category"])
        for index in range(60):
            body = f"The printer \x1b[2Jon floor {index} is not working, write to ann{index}@corp.org"
            writer.writerow([index, f"2 Jan 2024 10:{index:02}", "Ann Lee", f"Printer fails {index}", body, index % 3])
    recipe, text, messages = run_init(name)
    assert recipe["corpus"] == {"files": [name], "text": ["Subject", "What: happened\nthen"]}
    assert recipe["model"] == ENGLISH_MODEL
    assert load_recipe(recipe).task.label == ["Category"] and "pretrain" not in recipe
    assert "ann0@corp.org" in messages
    assert "write to [EMAIL]" in messages
    assert "\x1b" not in messages
    assert "corp.org" not in text


def write_tickets(name, labels):
    rows = [(f"The printer on floor {index} of {name} is not working", label) for index, label in enumerate(labels)]
    return write_table(Path(name), ["text", "label"], rows)


def test_init_holds_out_test_file_and_pretrains_on_unlabelled_text():
    write_table(Path("notes.csv"), ["text"], [[f"The scanner {index} is not working"] for index in range(200)])
    recipe, _, _ = run_init(write_tickets("latest.csv", "ab" * 20), write_tickets("q1-test.csv", "ab" * 5), "notes.csv")
    assert (recipe["task"]["train"], recipe["task"]["test"], recipe["pretrain"]) == (
        ["latest.csv"],
        ["q1-test.csv"],
        {},
    )


def test_init_comments_out_task_that_would_not_run():
    recipe, text, messages = run_init(write_tickets("a.csv", "a" * 40))
    assert "task" not in recipe and "pretrain" in recipe and "# task:" in text and "needs 2 to" in messages


def test_init_previews_changes_far_into_a_document():
    filler = " ".join(f"The printer on floor {index} is not working." for index in range(300))
    write_table(Path("a.csv"), ["text"], [[f"{filler} Write to ann@corp.org about it. {filler}"], ["It is on fire"]])
    lines = run_init("a.csv")[2].splitlines()
    [before], [after] = ([line for line in lines if line.startswith(prefix)] for prefix in ("Before:", "After:"))
    assert "Write to ann@corp.org about" in before and "Write to [EMAIL] about" in after and len(before) < 120


def test_init_selects_multilingual_model_for_german_text():
    Path("a.txt").write_text("Der Drucker druckt nicht mehr\nIch kann mich nicht anmelden\n" * 200)
    recipe, _, _ = run_init("*.txt")
    assert (recipe["model"], recipe["corpus"]) == (MULTILINGUAL_MODEL, {"files": ["*.txt"]})


@pytest.mark.parametrize(
    ("files", "text", "label"),
    [
        ("banking77/train.csv", ["text"], "category"),
        ("gitbugs", ["Summary", "Description"], "Priority"),
        ("chemprot/train.txt", ["text"], "label"),
        ("snli_sample/*.tsv", ["sentence1", "sentence2"], "gold_label"),
    ],
)
def test_init_detects_columns_of_public_datasets(shared_data, files, text, label):
    recipe, _, _ = run_init(shared_data / files)
    assert (recipe["corpus"]["text"], recipe["model"]) == (text, ENGLISH_MODEL)
    assert recipe["task"]["label"] == label and ("pair" in recipe["task"]) == ("snli" in files)


def test_init_repeats_encoding_in_corpus_and_task():
    rows = "".join(f"Принтер номер {index} не работает,{index % 2}\n" for index in range(20))
    Path("a.csv").write_text(f"text,label\n{rows}", "cp1251")
    _, text, messages = run_init("a.csv", encoding="cp1251")
    recipe = load_recipe(yaml.safe_load(text))
    assert recipe.corpus.encoding == recipe.task.encoding == "cp1251" and "Принтер" in messages


def test_init_rejects_existing_recipe():
    Path("recipe.yaml").write_text("mine")
    with pytest.raises(UserError, match="exists already"):
        run_init("a.txt")
    assert Path("recipe.yaml").read_text() == "mine"


def test_init_rejects_table_without_text():
    Path("a.csv").write_text("x,y\n1,2\n3,4\n")
    with pytest.raises(UserError, match=r"No column of a\.csv holds text"):
        run_init("a.csv")


def test_init_rejects_single_document():
    Path("a.txt").write_text("It is all on one line. " * 100)
    with pytest.raises(UserError, match=r"a\.txt is one document"):
        run_init("a.txt")


def test_init_lists_skipped_files():
    Path("in").mkdir()
    Path("in/a.txt").write_text("It fails\nIt works\n" * 200)
    Path("in/b.pdf").write_text("%PDF")
    assert "Not read: in/b.pdf" in run_init("in")[2]
