"""Splitting, pairing and validating a task's examples."""

from pathlib import Path

import pytest

from stillroom.data.overlap import TextIndex
from stillroom.tasks.types.embedding_dataset import has_similarity_scores
from tests.synthetic_data import write_table
from tests.tasks.dataset_helpers import read_dataset, read_unsplit, write_labels

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_notes_report_label_variants_empty_cells_and_overlap():
    train = write_labels(["Billing", "Billing", "billing ", "Lost card", "lostcard", "Lost card", "", "NA"] * 5)
    test = write_table(
        Path("b.csv"), ["Text", "Label"], [("TEXT 0 of a.csv!", "BILLING"), ("new", "Fraud"), ("", "NA")]
    )
    dataset = read_dataset(train=train, test=test, validation=train)
    notes = "\n".join(dataset.notes)
    assert dataset.config.labels == ["Billing", "Lost card", "NA"]
    assert [example.label for example in dataset.test] == ["Billing", "Fraud"] and len(dataset.unlabelled) == 5
    assert "'Billing' = 'billing' = 'BILLING'" in notes and "'Lost card' = 'lostcard'" in notes
    assert "5 rows of task.train have an empty label" in notes and "'Fraud' (1)" in notes
    assert "1 of the 2 test texts also occur in training" in notes and "1 rows of task.test have no text" in notes
    assert len(read_unsplit(train, merge_labels=False).config.labels) == 5


def test_splits_are_stratified_group_duplicates_and_ignore_row_order():
    rows = [(f"text {index % 900}", f"label {index % 9}") for index in range(1000)] + [("alone", "rare")]
    first, second = (
        read_dataset(train=write_table(Path("a.csv"), ["text", "y"], items)) for items in (rows, rows[::-1])
    )
    texts = [{example.text for example in split} for split in (first.train, first.validation, first.test)]
    assert sum(map(len, texts)) == 901 and "alone" in texts[0] and sorted(first.test) == sorted(second.test)
    assert len(first.test) == pytest.approx(100, abs=2) and len({example.label for example in first.validation}) == 9


def test_text_index_matches_sentences_lines_and_columns():
    texts = TextIndex(["The printer fails at once", "Smoke\n\nIt smokes for a while. Then it stops", "Thanks,", "?!"])
    assert (
        len(texts.find_matches("Hello. the printer  FAILS at once\nSmoke: it smokes for a while.\nThen it stops.")) == 2
    )
    assert all(map(texts.find_matches, ["It smokes for a while. Then it stops", "thanks", "?!"]))
    assert not any(map(texts.find_matches, ["The printer fails at once more", "Hello\n\nThanks!", "..."]))


def test_embedding_pairs_use_only_training_texts_as_partners():
    dataset = read_dataset("embed", train=write_labels([f"topic {index % 4}" for index in range(100)]))
    trained = {example.text for example in dataset.train}
    assert all(example.pair in trained and example.pair != example.text for example in dataset.test + dataset.train)
    assert all(int(example.text.split()[1]) % 4 == int(example.pair.split()[1]) % 4 for example in dataset.train)
    assert len({example.label for example in dataset.train}) == 4
    Path("a.txt").write_text("".join(f"line {index} has a few more words in it\n" for index in range(50)))
    assert all(
        {*example.text.split()} <= {*example.pair.split()} for example in read_dataset("embed", train="a.txt").train
    )


@pytest.mark.parametrize(
    ("task_type", "name", "examples", "labels"),
    [
        ("tag", "ncbi_disease/test.txt", 940, 3),
        ("tag", "ud_english_ewt/en_ewt-ud-dev.conllu", 2001, 17),
        ("answer", "xquad/xquad.zh.json", 1190, 0),
        ("classify", "chemprot/dev.txt", 2427, 12),
    ],
)
def test_public_datasets_have_expected_example_and_label_counts(shared_data, task_type, name, examples, labels):
    dataset = read_dataset(task_type, train=str(shared_data / name))
    assert sum(dataset.split_sizes.values()) == examples and len(dataset.config.labels) == labels


def test_embedding_dataset_drops_constant_scores_and_pairs_unlabelled_texts():
    def write_pairs(name, scores):
        return write_table(
            Path(name),
            ["text", "b", "label"],
            [(f"{name} {index}", f"b {index}", score) for index, score in enumerate(scores)],
        )

    dataset = read_dataset(
        "embed", pair="b", train=write_pairs("a.csv", [1] * 30), test=write_pairs("b.csv", [0, 4, 2.5])
    )
    assert dataset.config.label_type == "one" and len({example.label for example in dataset.train}) == len(
        dataset.train
    )
    assert [example.label for example in dataset.test] == [0.0, 4.0, 2.5] and has_similarity_scores(dataset.test)
    assert [
        len(example.texts) for example in read_dataset("embed", train=write_labels(["a", "b", "a", ""] * 9)).unlabelled
    ] == [2] * 9
