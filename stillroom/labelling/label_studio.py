"""Label Studio's import format: tasks with predictions, and the labelling interface that displays them."""

from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

from stillroom.tasks.examples import Example
from stillroom.tasks.task import Prediction, Task, TrainableTask

UNNAMED_SPAN_LABEL = "Answer"
PLACEHOLDER_LABEL = "Add your labels here"


def build_prediction(
    task: TrainableTask, example: Example, prediction: Prediction, control_name: str, object_name: str
) -> dict[str, Any]:
    """Return the `prediction` of `task` for `example` as results of the control `control_name` on `object_name`."""
    label = task.to_label(prediction)
    if task.output_level == "token":
        result_type = "labels"
        values = [
            {"start": start, "end": end, "text": example.passage[start:end], "labels": [name or UNNAMED_SPAN_LABEL]}
            for start, end, name in label
        ]
    elif task.config.label_type == "number":
        result_type, values = "number", [{"number": label}]
    else:
        result_type, values = "choices", [{"choices": label if isinstance(label, list) else [label]}]
    results = [
        {"from_name": control_name, "to_name": object_name, "type": result_type, "value": value} for value in values
    ]
    return {"result": results} | ({"score": prediction["score"]} if "score" in prediction else {})


def build_interface(task: Task, text_columns: Sequence[str], control_name: str) -> str:
    """Return the XML that shows `text_columns`, and labels the last of them for `task` with `control_name`."""
    view = ElementTree.Element("View")
    for column in text_columns:
        ElementTree.SubElement(view, "Text", name=column, value=f"${column}")
    attributes = {"name": control_name, "toName": text_columns[-1]}
    labels = task.scored_labels if isinstance(task, TrainableTask) else []
    if task.output_level == "token":
        control = ElementTree.SubElement(view, "Labels", attributes)
        for label in labels or [UNNAMED_SPAN_LABEL]:
            ElementTree.SubElement(control, "Label", value=label)
    elif task.config.label_type == "number":
        ElementTree.SubElement(view, "Number", attributes, step="any")
    else:
        choice = "multiple" if task.config.label_type == "several" else "single"
        control = ElementTree.SubElement(view, "Choices", attributes, choice=choice)
        for label in labels or [PLACEHOLDER_LABEL]:
            ElementTree.SubElement(control, "Choice", value=label)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"
