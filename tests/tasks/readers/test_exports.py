"""Reading the exports of Label Studio, Prodigy, doccano and Jira."""

import csv
import json
from pathlib import Path

import pytest

from stillroom.common.errors import UserError
from tests.synthetic_data import write_jsonl, write_table
from tests.tasks.dataset_helpers import read_unsplit

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LEEDS = {"start": 8, "end": 13, "text": "Leeds", "labels": ["CITY"]}
LABEL_STUDIO_FORMATS = ["json", "json-min", "csv", "tsv"]


def get_labels(dataset):
    return {example.text: example.label for example in dataset.train}


def write_label_studio(export_format, tasks):
    """`tasks` maps each text to its annotations, oldest first: a value by control name, or None if it was skipped."""
    task_records, rows = [], []
    for task_id, (text, annotations) in enumerate(tasks.items()):
        annotation_records = [
            {
                "created_at": f"2025-01-0{index + 1}T10:00:00Z",
                "was_cancelled": values is None,
                "result": [
                    {"from_name": name, "to_name": "text", "value": value} for name, value in (values or {}).items()
                ],
            }
            for index, values in enumerate(annotations)
        ]
        prediction = {"result": [{"from_name": "topic", "value": {"choices": ["Predicted"]}}]}
        task_records.append(
            {"id": task_id, "annotations": annotation_records, "predictions": [prediction], "data": {"text": text}}
        )
        if not annotations:
            rows.append({"text": text, "id": task_id, "annotator": None, "annotation_id": None})
        for values in reversed([values for values in annotations if values is not None]):
            cells = {name: simplify_result(value) for name, value in values.items()}
            rows.append({"text": text, "id": task_id, **cells, "annotator": 1, "annotation_id": len(rows) + 1})

    path = Path(f"export.{export_format.removesuffix('-min')}")
    if export_format.startswith("json"):
        path.write_text(json.dumps(task_records if export_format == "json" else rows))
        return path.name
    with path.open("w", newline="") as file:
        header = sorted({name for row in rows for name in row})
        writer = csv.DictWriter(file, header, delimiter="," if export_format == "csv" else "\t")
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {key: json.dumps(cell) if isinstance(cell, list | dict) else cell for key, cell in row.items()}
            )
    return path.name


def simplify_result(value):
    if "choices" not in value:
        return [value]
    return value["choices"][0] if len(value["choices"]) == 1 else value


def choose_topics(*names):
    return {"topic": {"choices": list(names)}}


@pytest.mark.parametrize("export_format", LABEL_STUDIO_FORMATS)
def test_label_studio_choices_are_read(export_format):
    tasks = {
        "single": [choose_topics("Billing")],
        "multiple": [choose_topics("Hardware", "Urgent")],
        "none applies": [{}],
        "majority": [choose_topics("Billing"), choose_topics("Billing"), choose_topics("Hardware")],
        "tie": [choose_topics("Billing"), choose_topics("Hardware")],
        "skipped": [None],
        "not annotated": [],
    }
    dataset = read_unsplit(write_label_studio(export_format, tasks))
    assert len(dataset.train) == 5
    assert get_labels(dataset) == {
        "single": ["Billing"],
        "multiple": ["Hardware", "Urgent"],
        "none applies": [],
        "majority": ["Billing"],
        "tie": ["Hardware"],
    }
    assert [example.text for example in dataset.unlabelled] == ["not annotated"]
    assert "Left out (2 rows)" in "".join(dataset.notes)


@pytest.mark.parametrize("export_format", LABEL_STUDIO_FORMATS)
def test_label_studio_control_is_selected_by_task_type(export_format):
    tasks = {
        "Rain in Leeds": [{"ner": LEEDS, **choose_topics("Weather")}],
        "No city": [choose_topics("Other")],
        "Not annotated": [],
    }
    name = write_label_studio(export_format, tasks)
    assert get_labels(read_unsplit(name, "tag")) == {"Rain in Leeds": [(8, 13, "CITY")], "No city": []}
    assert get_labels(read_unsplit(name)) == {"Rain in Leeds": "Weather", "No city": "Other"}


@pytest.mark.parametrize("export_format", LABEL_STUDIO_FORMATS)
def test_label_studio_export_with_several_controls_requires_label(export_format):
    tasks = {
        "first": [{"stars": {"rating": 4}, "area": {"taxonomy": [["IT", "Mail"]]}}],
        "second": [{"stars": {"rating": 2}, "area": {"taxonomy": [["HR"]]}}],
    }
    name = write_label_studio(export_format, tasks)
    with pytest.raises(UserError, match=r"Set `label`.*'stars'"):
        read_unsplit(name)
    assert get_labels(read_unsplit(name, label="stars")) == {"first": "4", "second": "2"}
    assert get_labels(read_unsplit(name, label="area")) == {"first": "IT > Mail", "second": "HR"}


def test_label_studio_ground_truth_wins_and_dotted_names_are_accepted():
    name = write_label_studio(
        "json", {"first": [choose_topics("A"), choose_topics("B")], "second": [choose_topics("B")]}
    )
    tasks = json.loads(Path(name).read_text())
    tasks[0]["annotations"][0]["ground_truth"] = True
    Path(name).write_text(json.dumps(tasks))
    assert get_labels(read_unsplit(name, text="data.text", label="annotations")) == {"first": "A", "second": "B"}


def test_label_studio_answers_are_read():
    annotation = {"result": [{"from_name": "answer", "value": LEEDS}]}
    task = {"data": {"text": "Rain in Leeds", "question": "Where?"}, "annotations": [annotation]}
    Path("a.json").write_text(json.dumps(task))
    assert read_unsplit("a.json", "answer").train[0][:3] == ("Where?", "Rain in Leeds", [(8, 13, "CITY")])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            'ID,Annotator,Annotation ID,Text,Topic\n1,1,1,first,"{""choices"": [""A"", ""B""]}"\n2,1,2,second,A\n',
        ),
        ("a.csv", "text,topic\nfirst,\"{'choices': ['A', 'B']}\"\nsecond,A\n"),
        ("a.jsonl", '{"text": "first", "topic": {"choices": ["A", "B"]}}\n{"text": "second", "topic": "A"}'),
    ],
    ids=["renamed-columns", "deleted-columns", "deleted-keys"],
)
def test_edited_label_studio_export_is_read(name, content):
    Path(name).write_text(content)
    assert get_labels(read_unsplit(name)) == {"first": ["A", "B"], "second": ["A"]}


def write_prodigy(*records):
    return write_jsonl(
        Path("a.jsonl"), [{"_input_hash": len(record["text"]), "answer": "accept"} | record for record in records]
    )


def test_prodigy_keeps_accepted_texts_without_entities_and_drops_the_others():
    city, weather = {"start": 8, "end": 13, "label": "CITY"}, {"start": 0, "end": 4, "label": "WEATHER"}
    name = write_prodigy(
        *({"text": f"No entity {index}", "tokens": [{"text": "No"}]} for index in range(1001)),
        {"text": "Rain in Leeds", "spans": [city]},
        {"text": "Rain in Leeds", "spans": [weather]},
        *({"text": f"Rain in error {index}", "spans": [city], "answer": "reject"} for index in range(100)),
        {"text": "Rain in doubt", "spans": [city], "answer": "ignore"},
        {"text": "Rain in Ghent and Graz", "spans": [city], "_view_id": "ner"},
    )
    dataset = read_unsplit(name, "tag")
    labels, notes = get_labels(dataset), "".join(dataset.notes)
    assert labels.pop("Rain in Leeds") == [(0, 4, "WEATHER"), (8, 13, "CITY")]
    assert list(labels.values()) == [[]] * 1001 and not dataset.unlabelled
    assert "(100 rows), from a.jsonl, line 1004: its Prodigy answer is reject" in notes
    assert "answer is ignore" in notes and "one suggested span" in notes


def test_prodigy_binary_labels_accumulate_and_rejections_are_dropped():
    name = write_prodigy(
        {"text": "both", "label": "A"},
        {"text": "both", "label": "B"},
        {"text": "one", "label": "A", "answer": "Accept "},
        {"text": "one", "label": "B", "answer": "reject"},
        {"text": "unknown", "label": "A", "answer": "reject"},
    )
    assert get_labels(read_unsplit(name)) == {"both": ["A", "B"], "one": ["A"]}


def test_prodigy_rejection_of_the_only_label_is_a_negative_example():
    name = write_prodigy({"text": "rude", "label": "INSULT"}, {"text": "polite", "label": "INSULT", "answer": "reject"})
    assert get_labels(read_unsplit(name)) == {"rude": "INSULT", "polite": "not INSULT"}


def test_prodigy_choices_use_option_text_for_numeric_ids():
    options = [{"id": 0, "text": "Billing"}, {"id": "HW", "text": "Hardware"}]
    name = write_prodigy(
        {"text": "first", "options": options, "accept": [0]},
        {"text": "second", "options": options, "accept": ["HW"]},
        {"text": "third", "options": options, "accept": [0], "answer": "reject"},
    )
    assert get_labels(read_unsplit(name)) == {"first": "Billing", "second": "HW"}


def test_answer_column_of_ordinary_table_is_a_label():
    name = write_table(Path("a.csv"), ["text", "answer"], [("first", "accept"), ("second", "reject")])
    assert get_labels(read_unsplit(name)) == {"first": "accept", "second": "reject"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,text,label,Comments\n1,first,C##Urgent,[]\n2,second,Billing,[]\n"),
        ("a.csv", "id,data,label\n1,first,C##Urgent\n2,second,Billing\n"),
        (
            "a.jsonl",
            '{"id":1,"text":"first","label":["C#","Urgent"],"Comments":[]}\n{"text":"second","label":["Billing"]}',
        ),
        (
            "a.jsonl",
            '{"id":1,"text":"first","cats":["C#","Urgent"],"Comments":[]}\n{"text":"second","cats":["Billing"]}',
        ),
        ("a.txt", "__label__C# __label__Urgent first\n__label__Billing second\n"),
    ],
)
def test_doccano_classification_is_read(name, content):
    Path(name).write_text(content)
    assert get_labels(read_unsplit(name)) == {"first": ["C#", "Urgent"], "second": ["Billing"]}


@pytest.mark.parametrize(
    "spans",
    [{"label": [[4, 6, "CITY"]]}, {"entities": [{"id": 7, "label": "CITY", "start_offset": 4, "end_offset": 6}]}],
)
def test_doccano_offsets_default_to_utf16(spans):
    name = write_jsonl(Path("a.jsonl"), [{"id": 1, "text": "😡我在北京工作", **spans, "Comments": []}])
    assert read_unsplit(name, "tag").train[0].label == [(3, 5, "CITY")]


def test_jira_repeated_columns_are_joined():
    header = ["Summary", "Issue key", "Labels", "Labels", "Comment", "Comment"]
    rows = [
        ("It fails", "SUP-1", "Hardware", "Urgent", "03/Mar/25 9:12 AM;u1;First; note", "04/Mar/25 17:12;u2;Second"),
        ("Wrong charge", "SUP-2", "Billing", "", "", ""),
    ]
    dataset = read_unsplit(write_table(Path("a.csv"), header, rows), text=["Summary", "Comment"])
    assert get_labels(dataset) == {
        "It fails\n\nFirst; note\n\nSecond": ["Hardware", "Urgent"],
        "Wrong charge": ["Billing"],
    }
