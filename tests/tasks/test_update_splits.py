"""Folds, rare labels, replay, and the splits of an update."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stillroom.common.storage import StoragePath
from stillroom.data.cleaning.cleaner import Cleaner
from stillroom.data.cleaning.settings import CleaningSettings
from stillroom.tasks.balancing import repeat_rare_examples
from stillroom.tasks.cross_validation import get_default_fold_count
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.dataset_update import build_update_dataset
from stillroom.tasks.examples import Example
from stillroom.tasks.replay import mix_update_examples
from stillroom.tasks.settings import SPLITS, TaskSettings
from stillroom.tasks.splitting import assign_folds, get_single_label
from stillroom.tasks.types import load_trainable_task
from stillroom.tasks.update_splits import UpdateSplitter
from testing.synthetic import write_tokenizer
from tests.synthetic_data import write_jsonl, write_table
from tests.tasks.dataset_helpers import read_dataset

EXAMPLES = st.lists(st.builds(Example, st.integers(0, 60).map("text {}".format), st.none(), st.sampled_from("abc")))


def make_examples(counts):
    return [Example(f"{label} {index}", label=label) for label, count in counts.items() for index in range(count)]


def get_text(example):
    return example.text


def update_dataset(earlier, kind, **settings):
    settings = TaskSettings(kind=kind, **settings)
    return build_update_dataset(settings, Cleaner(CleaningSettings()), 64, earlier.config, earlier)


@given(EXAMPLES, st.integers(2, 5))
def test_duplicates_share_a_fold_whatever_the_row_order(examples, fold_count):
    def map_folds(ordered):
        return set(
            zip(map(get_text, ordered), assign_folds(ordered, fold_count, get_text, get_single_label), strict=True)
        )

    assert len(map_folds(examples)) == len(set(map(get_text, examples)))
    assert map_folds(examples) == map_folds(examples[::-1])


def test_folds_are_stratified():
    examples = make_examples({"a": 30, "b": 4, "c": 3})
    counts = Counter(
        zip(assign_folds(examples, 3, get_text, get_single_label), map(get_single_label, examples), strict=True)
    )
    assert [sorted(counts[fold, label] for fold in range(3)) for label in "abc"] == [[10, 10, 10], [1, 1, 2], [1, 1, 1]]


@pytest.mark.parametrize(
    ("label_count", "per_label", "missing", "expected"),
    [
        (4, 40, ["test", "validation"], 3),
        (4, 40, ["validation"], 3),
        (4, 100, ["validation"], 0),
        (4, 200, ["test", "validation"], 0),
        (77, 10, ["test", "validation"], 3),
        (77, 10, ["validation"], 0),
        (500, 10, ["test", "validation"], 0),
        (4, 10, [], 0),
    ],
)
def test_cross_validation_is_default_only_for_few_labels(label_count, per_label, missing, expected):
    examples = make_examples(dict.fromkeys(map(str, range(label_count)), per_label))
    assert get_default_fold_count(examples, missing) == expected


def test_only_rare_labels_are_repeated():
    counts = Counter(map(get_single_label, repeat_rare_examples(make_examples({"a": 1000, "b": 188, "c": 12}))))
    assert counts == {"a": 1000, "b": 188, "c": 12 * 6}  # the mean is 400, and the square root of 400 / 12 is 5.8
    tagged = [Example("x", label=[(0, 1, "PER")])] * 99 + [Example("y", label=[(0, 1, "PER"), (0, 1, "LAW")])]
    assert Counter(map(get_text, repeat_rare_examples(tagged))) == {"x": 99, "y": 7}


def test_update_repeats_new_examples_and_replays_each_label_in_proportion():
    examples = make_examples({"a": 6000, "b": 3000, "new": 200})
    settings = TaskSettings(kind="classify", train="unused", balance=False)
    mix = mix_update_examples(examples, 9000, 4, settings, seed=0)
    assert Counter(map(get_single_label, mix)) == {"new": 800, "a": 1600, "b": 800}
    assert len(set(mix)) == 200 + 2400 and mix == mix_update_examples(examples, 9000, 4, settings, seed=0)
    assert len(mix_update_examples(examples, 9000, 4, settings.model_copy(update={"replay": 0}), seed=0)) == 800


@given(EXAMPLES, EXAMPLES, EXAMPLES)
def test_text_never_leaves_its_split_in_an_update(earlier_examples, new_train, new_validation):
    earlier = {name: [] for name in SPLITS}
    for example in earlier_examples:
        earlier[SPLITS[int(example.text.split()[1]) % 3]].append(example)
    texts = {name: set(map(get_text, examples)) for name, examples in earlier.items()}
    splitter = UpdateSplitter({"train": new_train, "validation": new_validation, "test": []}, earlier, get_text, [])
    splitter.reconcile_examples()
    splitter.hold_out_examples(["test"], known_labels="ab")
    joined = {name: set(map(get_text, examples)) for name, examples in splitter.join_splits().items()}
    assert all(texts[name] <= joined[name] for name in SPLITS)
    assert not joined["test"] & joined["train"] and not texts["test"] & joined["validation"]
    assert not texts["validation"] & joined["train"]
    assert set(map(get_text, new_train)) <= set().union(*joined.values())


def test_update_adds_entity_type_and_merges_spelling_into_known_one(tmp_path):
    def write_tagged(name, tag):
        records = [{"tokens": [f"{name}{index}", "x"], "tags": [tag, "O"]} for index in range(20)]
        return write_jsonl(tmp_path / f"{name}.jsonl", records)

    earlier = read_dataset("tag", train=write_tagged("a", "B-Product"))
    dataset = update_dataset(earlier, "tag", train=[write_tagged("b", "B-PRODUCT"), write_tagged("c", "B-Error")])
    assert dataset.config.labels == ["O", "B-Product", "I-Product", "B-Error", "I-Error"]


def test_earlier_examples_are_redacted_by_current_rules_before_they_are_compared(tmp_path):
    rows = [(f"write to ann{index}@example.com about order {index}", "ab"[index % 2]) for index in range(40)]
    earlier = read_dataset(train=write_table(tmp_path / "old.csv", ["text", "label"], rows))
    for name in SPLITS:  # as if they had been stored without that rule
        setattr(
            earlier,
            name,
            [row._replace(text=row.text.replace("[EMAIL]", "bob@example.com")) for row in getattr(earlier, name)],
        )
    train = write_table(tmp_path / "new.csv", ["text", "label"], [*rows, ("something else", "a")])
    dataset = update_dataset(earlier, "classify", train=train)
    assert not any("@" in example.text for name in SPLITS for example in getattr(dataset, name))
    assert len(dataset.train) == len(earlier.train) + 1


@pytest.mark.parametrize("has_stored_names", [True, False])
def test_labelled_texts_of_embedding_update_join_their_earlier_groups(tmp_path, has_stored_names):
    def write_texts(name, topics):
        rows = [(f"{topic} {topic} problem {name}{index}", topic) for topic in topics for index in range(15)]
        return write_table(tmp_path / f"{name}.csv", ["text", "label"], rows)

    earlier = read_dataset("embed", train=write_texts("old", ["printer", "network"]), label="label")
    if not has_stored_names:
        earlier.group_names = {}
    dataset = update_dataset(earlier, "embed", train=write_texts("new", ["printer"]), label="label")
    for examples in (dataset.train, dataset.test):
        assert len({(example.text.split()[0], example.label) for example in examples}) == 2
        assert all(example.text.split()[0] == example.pair.split()[0] for example in examples)


@pytest.mark.parametrize("task_type", ["tag", "classify"])
def test_earlier_example_is_no_negative_of_label_that_was_added_later(tmp_path, task_type):
    def write_records(name, label_lists):
        records = [{"text": f"w{index} w{59 - len(name)}", "label": labels} for index, labels in enumerate(label_lists)]
        if task_type == "tag":
            records = [{"tokens": row["text"].split(), "tags": [f"B-{row['label'][-1]}", "O"]} for row in records]
        return write_jsonl(tmp_path / f"{name}.jsonl", records)

    earlier = read_dataset(task_type, train=write_records("old", [["a"], ["a", "b"]] * 15))
    label_type = {"label_type": "several"} if task_type == "classify" else {}
    updated = update_dataset(earlier, task_type, train=write_records("newer", [["a"], ["b"], ["c"]] * 10), **label_type)
    updated.save(StoragePath.parse(tmp_path / "stored"))
    dataset = TaskDataset.load(StoragePath.parse(tmp_path / "stored"))
    write_tokenizer(tmp_path / "tokenizer", 64)
    task = load_trainable_task(dataset.config, tmp_path / "tokenizer")

    def get_new_label_gradient(example):
        targets = torch.from_numpy(task.build_targets([example], task.encode([example]))).float()
        logits = torch.zeros(len(targets), len(task.config.labels), requires_grad=True)
        task.compute_loss(logits, targets, None).backward()
        return logits.grad[-2 if task_type == "tag" else 0, -1]  # of the last word

    new_negative = next(example for example in reversed(dataset.train) if example.label_names == ["a"])
    assert get_new_label_gradient(dataset.train[0]) <= 0 < get_new_label_gradient(new_negative)
    for example, is_correct in ((dataset.train[0], True), (new_negative, False)):
        spans = [*example.label, (4, 7, "c")] if task_type == "tag" else []
        entities = [{"start": start, "end": end, "label": name} for start, end, name in spans]
        prediction = {"labels": [*example.label_names, "c"], "entities": entities, "score": 1}
        assert task.compute_metrics([example], [prediction]).is_correct[0] == is_correct
