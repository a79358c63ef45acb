"""The findings at the top of the report, ordered by severity."""

from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from itertools import islice
from typing import Any, NamedTuple

from stillroom.report.analysis import compute_confidence_interval
from stillroom.tasks.task import Array

ROLE_DESCRIPTIONS = {
    "base": "the model before adaptation",
    "teacher": "the teacher",
    "student": "the student",
    "exported": "the bundle",
    "deployed": "the deployed model",
    "tfidf": "TF-IDF with a linear model",
    "untaught": "the student with no teacher",
    "small": "the small model fine-tuned directly",
}
MAX_NAMED_LABELS = 5
MAX_LABEL_CHARACTERS = 60

type ModelEntries = dict[str, dict[str, Any]]


class Severity(IntEnum):
    """In the order of the report. All but `INFORMATION` are warnings."""

    DEFECT = auto()
    """The deployed model does not do what its user would assume."""
    REGRESSION = auto()
    INSIGNIFICANT_GAIN = auto()
    CAVEAT = auto()
    INFORMATION = auto()


class Finding(NamedTuple):
    """One line of the report."""

    severity: Severity
    text: str
    """It must not quote a label or a text, because it is sent to W&B."""
    details: str = ""
    """Follows `text` on the page and in the terminal."""


def serialize_findings(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """Return `findings` in the format of report.json, most severe first."""
    rows = []
    for severity, text, details in sorted(findings, key=lambda finding: finding.severity):
        summary = text[0].upper() + text[1:]
        row = {"is_warning": severity != Severity.INFORMATION, "text": summary}
        rows.append(row | {"text": f"{summary} {details}", "text_without_labels": summary} if details else row)
    return rows


def build_comparison_findings(entries: ModelEntries, samples: dict[str, Array], metric: str) -> Iterator[Finding]:
    """Compare the models in `entries` by `metric`. `samples` has the bootstrap samples of each scored model."""
    final_role = "student" if "student" in samples else "teacher"
    for role, baseline in ((final_role, "tfidf"), (final_role, "small"), ("student", "untaught"), ("teacher", "base")):
        if role in samples and baseline in samples:
            yield _compare_models(role, baseline, entries, samples, metric)
    for role, source in (("student", "teacher"), ("exported", final_role)):
        if role in samples and source in samples:
            yield Finding(Severity.INFORMATION, _describe_speed_tradeoff(role, source, entries, metric))


def _compare_models(role: str, baseline: str, entries: ModelEntries, samples: dict[str, Array], metric: str) -> Finding:
    model_name, baseline_name = ROLE_DESCRIPTIONS[role], ROLE_DESCRIPTIONS[baseline]
    gain = 100 * (entries[role]["metrics"][metric] - entries[baseline]["metrics"][metric])
    low, high = compute_confidence_interval(100 * (samples[role] - samples[baseline]))
    is_significant = not low <= 0 <= high
    margin = f"{abs(gain):.1f} points of {metric}"
    if gain < 0:
        qualifier = "" if is_significant else ", though that is within noise"
        text = f"{baseline_name} beats {model_name} by {margin}{qualifier} (95%: {-high:z.1f} to {-low:z.1f})."
        return Finding(Severity.REGRESSION, text)
    interval = f"(95%: {low:z.1f} to {high:z.1f})"
    if is_significant:
        return Finding(Severity.INFORMATION, f"{model_name} beats {baseline_name} by {margin} {interval}.")
    text = f"the gain of {model_name} over {baseline_name}, {margin}, is within noise {interval}."
    return Finding(Severity.INSIGNIFICANT_GAIN, text)


def _describe_speed_tradeoff(role: str, source_role: str, entries: ModelEntries, metric: str) -> str:
    entry, source, source_name = entries[role], entries[source_role], ROLE_DESCRIPTIONS[source_role]
    score, source_score = entry["metrics"][metric], source["metrics"][metric]
    if score > 0 and source_score > 0:
        quality = f"keeps {score / source_score:.1%} of {source_name}'s {metric}"
    else:
        quality = f"scores {score:.1%} against {source_name}'s {source_score:.1%} {metric}"
    speed = f"{source['latency_ms'] / entry['latency_ms']:.1f} times its speed"
    if entry.get("latency_in") != source.get("latency_in"):
        speed += " (one was timed in torch and the other in ONNX Runtime)"
    return f"{ROLE_DESCRIPTIONS[role]} {quality}, at {speed} and {entry['bytes'] / source['bytes']:.1%} of its size."


def build_label_findings(role: str, unpredicted_labels: dict[str, int]) -> Iterator[Finding]:
    """Report `unpredicted_labels`, the test example count of each label that the model `role` never predicts."""
    model_name = ROLE_DESCRIPTIONS[role]
    if tested := {label: count for label, count in unpredicted_labels.items() if count}:
        names = (f"{quote_label(label)} ({count:,})" for label, count in tested.items())
        text = (
            f"{model_name} never predicts {format_count(len(tested), 'label')} on the test set, so it misses "
            f"{format_count(sum(tested.values()), 'test example')}."
        )
        yield Finding(Severity.DEFECT, text, f"Never predicted: {join_first_names(names, len(tested))}.")
    if untested := [label for label, count in unpredicted_labels.items() if not count]:
        text = (
            f"the test set has no example of {format_count(len(untested), 'label')} that {model_name} never predicts."
        )
        details = f"Not tested: {join_first_names(map(quote_label, untested), len(untested))}."
        yield Finding(Severity.CAVEAT, text, details)


def quote_label(label: str) -> str:
    """Return the start of `label`, quoted, with control characters escaped so that a terminal ignores them."""
    return repr(label[:MAX_LABEL_CHARACTERS])


def join_first_names(names: Iterable[str], name_count: int) -> str:
    """Join the first few of `names`, of which there are `name_count`."""
    joined = ", ".join(islice(names, MAX_NAMED_LABELS))
    return joined if name_count <= MAX_NAMED_LABELS else f"{joined} and {name_count - MAX_NAMED_LABELS:,} more"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or the plural of `noun`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def build_selective_prediction_finding(role: str, selective_result: dict[str, Any]) -> Finding:
    """Describe `selective_result`, the result of `evaluate_selective_prediction` for the model `role`."""
    model_name, status = ROLE_DESCRIPTIONS[role], selective_result["status"]
    target = f"{100 * selective_result['wanted_precision']:g}%"
    validation_size = format_count(selective_result["validation_examples"], "validation example")
    if status == "unreachable":
        text = f"no threshold on the score of {model_name} reaches {target} precision on the {validation_size}."
        return Finding(Severity.CAVEAT, text)
    if status == "too_few_examples":
        text = (
            f"there are too few examples to choose an automation threshold for {target} precision. That takes at least "
            f"{selective_result['required_examples']:,} confident predictions with no error, "
            "or more with a few errors; "
            f"the run has {validation_size} in total."
        )
        return Finding(Severity.CAVEAT, text)
    threshold = f"a score of at least {selective_result['threshold']:.7g}, chosen on {validation_size}"
    if status == "untested":
        return Finding(Severity.CAVEAT, f"no test example reaches the automation threshold ({threshold}).")
    outcome = (
        f"it accepts {selective_result['accepted_examples']:,} test examples ({selective_result['share']:.1%}), "
        f"and {selective_result['precision']:.2%} of those are correct"
    )
    if status == "missed":
        text = f"the automation threshold misses its {target} precision on the test set: {outcome} ({threshold})."
        return Finding(Severity.DEFECT, text)
    text = f"the automation threshold meets its {target} precision on the test set: {outcome} ({threshold})."
    return Finding(Severity.INFORMATION, text)
