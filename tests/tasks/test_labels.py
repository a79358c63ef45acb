"""Inferring and parsing the labels in table cells."""

from pathlib import Path

import pytest

from stillroom.common.errors import UserError
from stillroom.tasks.config import TaskConfig
from tests.synthetic_data import write_jsonl, write_table
from tests.tasks.dataset_helpers import read_dataset, read_unsplit, write_labels

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    ("cells", "settings", "label_type", "first_label"),
    [
        (["0", "1.0", "2"], {}, "one", "0"),
        ([str(index % 30) for index in range(90)], {}, "one", "0"),
        (["1", "0"], {"names": ["no", "yes"]}, "one", "yes"),
        (["1.5", "2", "-3e2"], {}, "number", 1.5),
        (["－１．５", "−2", "3"], {}, "number", -1.5),
        (["1,5", "2", "3,25"], {}, "number", 1.5),
        (["1", "5", "3"], {"label_type": "number"}, "number", 1.0),
        (["a; b", "a", "b", ""], {}, "several", ["a", "b"]),
        (["['a', 'b']", "['a']", "['b']"], {}, "several", ["a", "b"]),
        (["['a, b', 'c']", "['c' 'd']"], {}, "several", ["a, b", "c"]),
        (["a;b", "b;c", "c;a"], {}, "several", ["a", "b"]),
        (["NA", "1.5", "2"], {}, "number", 1.5),
        (["-1", "1", "0"], {"names": ["no", "yes"]}, "one", "yes"),
        (["a|b", "c|d"], {"label_type": "several"}, "several", ["a", "b"]),
        (["a/b", "c"], {"separator": "/"}, "several", ["a", "b"]),
        (["Cards, lost", "Cards, new", "Loans"], {}, "one", "Cards, lost"),
    ],
)
def test_label_type_is_inferred_from_cells(cells, settings, label_type, first_label):
    dataset = read_unsplit(write_labels(cells), **settings)
    assert (dataset.config.label_type, dataset.train[0].label) == (label_type, first_label)


def test_several_labels_are_read_from_lists_and_indicator_columns():
    list_file = write_jsonl(Path("a.jsonl"), [{"text": "x", "labels": ["a, b", "c"]}, {"text": "y", "labels": []}])
    assert [example.label for example in read_unsplit(list_file).train] == [["a, b", "c"], []]
    columns = write_table(Path("a.csv"), ["text", "a", "b"], [("x", "1E+00", "TRUE"), ("y", "", "1.0")])
    assert [example.label for example in read_unsplit(columns, label=["a", "b"]).train] == [["a", "b"], ["b"]]


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (["a"] * 5, {}, "needs 2 to"),
        ([f"id{index}" for index in range(50)], {}, "a label of its own"),
        ([str(7 * index) for index in range(50)], {}, "Set task.label_type"),
        (["1,200", "3,400"], {"label_type": "number"}, "decimals or thousands"),
        (["1.5", "2 kg"], {"label_type": "number"}, "'2 kg' is not a number"),
        (["0.5", "1,200.5", "1.5", "2"], {}, "'1,200.5' is not a number"),
        (["0", "1", "2", "1,2", "0,1"], {}, "lists or decimals"),
        (["", ""], {}, "has both a text and a label"),
        (["a", "b"], {"label": "lable"}, "Did you mean 'label'"),
    ],
)
def test_invalid_or_ambiguous_labels_are_rejected(cells, settings, message):
    with pytest.raises(UserError, match=message):
        read_unsplit(write_labels(cells), **settings)


def test_labels_map_to_model_labels_without_finetuning():
    model_config = TaskConfig(kind="classify", max_length=64, labels=["NEGATIVE", "POSITIVE"])
    for cells in (["positive", "Negative"], ["1", "0"]):
        dataset = read_unsplit(write_labels(cells), model_config=model_config, finetune=False)
        assert [example.label for example in dataset.test] == ["POSITIVE", "NEGATIVE"]
    with pytest.raises(UserError, match="no label 'neutral'"):
        read_unsplit(write_labels(["neutral", "positive"]), model_config=model_config, finetune=False)


def test_id_column_and_unnamed_tag_numbers_are_not_used_as_labels():
    test = write_table(Path("b.csv"), ["id", "text"], [(1, "a"), (2, "b")])
    with pytest.raises(UserError, match="has no column 'label'"):
        read_dataset(train=write_labels(["0.5", "1.5"] * 9), test=test)
    numbered_file = write_jsonl(Path("a.jsonl"), [{"tokens": ["a", "b"], "ner_tags": [0, 1]}])
    with pytest.raises(UserError, match=r"task\.names"):
        read_unsplit(numbered_file, "tag")
    assert read_unsplit(numbered_file, "tag", names=["O", "B-X"]).train[0].label == [(2, 3, "X")]


def test_class_with_thousands_separator_is_not_merged_with_one():
    assert read_unsplit(write_labels(["1", "1,000", "more", "2,0"] * 3), label_type="one").config.labels == [
        "1",
        "1,000",
        "2",
        "more",
    ]


def test_json_list_items_are_not_split_at_separators():
    rows = [
        {"text": f"text {index}", "label": items}
        for index, items in enumerate([["Shipping, returns"], ["Fees", "Cards"]] * 3)
    ]
    dataset = read_unsplit(write_jsonl(Path("a.jsonl"), rows), label_type="several")
    assert dataset.config.labels == ["Cards", "Fees", "Shipping, returns"]


@pytest.mark.parametrize(
    "format_vector",
    [
        str,
        lambda vector: str([float(item) for item in vector]),
        lambda vector: str([bool(item) for item in vector]),
        lambda vector: f"[{'. '.join(map(str, vector))}.]",
        lambda vector: " ".join(map(str, vector)),
        lambda vector: ",".join(map(str, vector)),
    ],
    ids=["list", "floats", "booleans", "numpy", "spaces", "commas"],
)
def test_one_hot_cells_give_class_indices(format_vector):
    name = write_labels([format_vector(vector) for vector in ([0, 1, 0], [1, 0, 0], [0, 0, 1])])
    assert [example.label for example in read_unsplit(name).train] == ["1", "0", "2"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([[0, 1, 0], [1, 0, 0], [0, 0, 1]], ["b", "a", "c"]),
        ([[0, 1], [1, 0]], ["b", "a"]),
        ([[True, False, True], [False, False, False]], [["a", "c"], []]),
        ([[0, 1], [1], [0, 2]], [["a", "b"], ["b"], ["a", "c"]]),
    ],
    ids=["one-hot", "two-classes", "multi-hot", "indices"],
)
def test_json_vectors_and_index_lists_map_to_names(labels, expected):
    name = write_jsonl(Path("a.jsonl"), [{"text": f"text {label}", "label": label} for label in labels])
    assert [example.label for example in read_unsplit(name, names=["a", "b", "c"]).train] == expected


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (["[0.2, 0.8]", "[0.9, 0.1]"], {}, "lists of probabilities"),
        (["[0, 1, 0]", "[1, 0]"], {}, "some have 2 items and some 3"),
        (["[0, 1, 1]", "[1, 0, 0]"], {"label_type": "one"}, "has 2 labels"),
    ],
)
def test_invalid_vectors_are_rejected(cells, settings, message):
    with pytest.raises(UserError, match=message):
        read_unsplit(write_labels(cells), **settings)


@pytest.mark.parametrize("cells", [["1.1", "1.10", "2.0", "2.1"], ["3.10", "3.11", "3.9"], ["1.0", "1.2", "1.2.3"]])
def test_version_labels_keep_their_spelling(cells):
    dataset = read_unsplit(write_labels(cells))
    assert (dataset.config.label_type, dataset.config.labels) == ("one", cells)


@pytest.mark.parametrize("cells", [["1.10", "1.25", "2.00"], ["3.50", "4.5", "1"], ["0.1", "0.25", "1.0"]])
def test_decimals_are_read_as_numbers_with_a_note(cells):
    dataset = read_unsplit(write_labels(cells))
    assert [example.label for example in dataset.train] == [float(cell) for cell in cells]
    assert "label_type: one" in "".join(dataset.notes)


def test_invisible_and_typographic_label_variants_are_merged():
    dataset = read_unsplit(
        write_labels(["card", "card.", "ｃａｒｄ", "card\u200b", "can't pay", "can’t\xa0pay", "C", "C#"])
    )
    assert dataset.config.labels == ["C", "C#", "can't pay", "card"]
    assert "'card' = 'card.'" in "".join(dataset.notes)


def test_hash_separates_labels_that_also_occur_alone():
    dataset = read_unsplit(write_labels(["C#", "Java", "C##Java", "Java#C#"]))
    assert [example.label for example in dataset.train] == [["C#"], ["Java"], ["C#", "Java"], ["Java", "C#"]]


def test_uncertain_separator_is_reported():
    dataset = read_unsplit(write_labels(["Billing", "Hardware", "Hardware#Urgent"]))
    assert dataset.config.label_type == "one" and "set task.separator" in "".join(dataset.notes)


def test_totals_row_is_not_an_example():
    name = write_table(Path("a.csv"), ["text", "score"], [("good", 4.5), ("poor", 1.5), ("Total", 6)])
    dataset = read_unsplit(name)
    assert [example.label for example in dataset.train] == [4.5, 1.5]
    assert "a.csv, line 4: it is a totals row" in "".join(dataset.notes)
