"""The `rerank` task. The references are scikit-learn's metrics and sentence-transformers' `CrossEncoder`."""

import random

import httpx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sentence_transformers import CrossEncoder
from sklearn.metrics import ndcg_score
from tokenizers import Tokenizer, models

import stillroom
from stillroom.common.errors import UserError
from stillroom.tasks.config import TaskConfig
from stillroom.tasks.examples import Example
from stillroom.tasks.types import create_task
from tests.distributed_helpers import read_metric_curve
from tests.synthetic_data import make_pipeline, make_task_model, make_words, run_driver_stage, train_stage, write_table
from tests.tasks.dataset_helpers import read_unsplit

ROWS = [
    ("printer offline", "restart the printer spooler"),
    ("printer offline", "check the printer cable"),
    ("spooler stuck", "Restart the printer spooler"),
    ("paper jam", "open the printer tray"),
    ("forgot password", "use the reset link"),
]


def test_negatives_are_most_similar_passages_without_duplicates_of_relevant_ones(tmp_path):
    path = write_table(tmp_path / "a.csv", ["text", "answer"], ROWS)
    dataset = read_unsplit(path, "rerank", pair="answer", hard_negatives=1)

    def list_negatives(examples):
        return [example.pair for example in examples if example.text == "printer offline" and example.label == 0]

    assert list_negatives(dataset.train) == ["open the printer tray"]
    assert list_negatives(dataset.test) == ["open the printer tray", "use the reset link"]


def test_given_negatives_are_kept_and_grades_are_scaled(tmp_path):
    rows = [(*row, grade) for row, grade in zip(ROWS, (2, 0, 1, 2, 2), strict=True)]
    dataset = read_unsplit(write_table(tmp_path / "a.csv", ["text", "answer", "label"], rows), "rerank", pair="answer")
    assert [example.label for example in dataset.train if example.text == "printer offline"] == [1, 0]
    assert [example.label for example in dataset.train if example.text == "spooler stuck"] == [0.5, 0, 0]


@pytest.mark.parametrize(
    ("label", "settings", "message"),
    [
        (1, {}, "task.pair is missing"),
        (-1, {"pair": "answer"}, "range from -1 to -1"),
        (1, {"pair": "answer", "hard_negatives": 0}, "no wrong passage"),
    ],
)
def test_unusable_examples_are_refused(tmp_path, label, settings, message):
    path = write_table(tmp_path / "a.csv", ["text", "answer", "label"], [(*row, label) for row in ROWS])
    with pytest.raises(UserError, match=message):
        read_unsplit(path, "rerank", **settings)


@given(st.lists(st.lists(st.sampled_from([0, 0.5, 1]), min_size=2, max_size=14).filter(any), min_size=1, max_size=4))
def test_ndcg_matches_scikit_learn(relevance_lists):
    config = TaskConfig(kind="classify", variant="rerank", max_length=16, label_type="number", apply_sigmoid=True)
    task, rng = create_task(config, Tokenizer(models.WordLevel())), np.random.default_rng(0)
    score_lists = [rng.random(len(relevances)) for relevances in relevance_lists]
    examples = [Example(str(query), "", label) for query, labels in enumerate(relevance_lists) for label in labels]
    result = task.compute_metrics(examples, [{"value": score} for score in np.concatenate(score_lists)])
    rankings = zip(relevance_lists, score_lists, strict=True)
    expected = [ndcg_score([labels], [scores], k=10) for labels, scores in rankings]
    assert result.score == approx(np.mean(expected))


@pytest.mark.slow
def test_published_cross_encoder_starts_finetuning_with_its_own_scores(tmp_path):
    name, rows = "cross-encoder/ms-marco-MiniLM-L6-v2", ROWS * 4
    path = write_table(tmp_path / "a.csv", ["text", "answer"], rows)
    task = {"kind": "rerank", "pair": "answer", "steps": 2, "schedule": "wsd"}  # `wsd` keeps the initial model
    task |= dict.fromkeys(("train", "validation", "test"), path)
    train_stage(make_pipeline(tmp_path, task, model=name), "finetune")
    expected = CrossEncoder(name).predict(ROWS, activation_fn=torch.nn.Sigmoid())
    start, trained = (stillroom.load(tmp_path / "run/finetune" / directory)(ROWS) for directory in ("start", "model"))
    assert [prediction["value"] for prediction in start] == approx(expected, abs=1e-4)
    assert trained != start


def test_cross_encoder_is_finetuned_distilled_and_served(tmp_path):
    make_task_model(tmp_path / "encoder", "distilbert", "embed")
    CrossEncoder(str(tmp_path / "encoder"), num_labels=1).save(str(tmp_path / "source"), create_model_card=False)
    rng = random.Random(0)
    rows = [(" ".join(words[:2]), " ".join(words)) for words in (make_words(rng, 6) for _ in range(40))]
    task = {"kind": "rerank", "train": write_table(tmp_path / "a.csv", ["text", "answer"], rows), "pair": "answer"}
    distill = {"steps": 2, "augment": 1, "student": {"layers": 1, "hidden": 16}}
    sections = {"distill": distill, "export": {"precision": "fp32"}, "wandb": {"mode": "disabled"}}
    pipeline = make_pipeline(tmp_path, task | {"steps": 2, "dropout": 0.0}, "source", **sections)
    job, _ = train_stage(pipeline, "finetune")

    dataset, batch = pipeline.task_data.dataset, job.workload.data.build_batch_source().get_training_batch(1, 0, 1)
    examples = [dataset.train[index - len(dataset.validation)] for index in batch.window_indices]
    probabilities = CrossEncoder(str(tmp_path / "source")).predict([example.texts for example in examples])
    labels = torch.tensor([example.label for example in examples])
    expected_loss = torch.nn.functional.binary_cross_entropy(torch.from_numpy(probabilities), labels)
    assert read_metric_curve(job)[0] == approx(float(expected_loss), abs=1e-4)

    train_stage(pipeline, "distill")
    for name in ("export", "report"):
        run_driver_stage(pipeline, name)
    report = (pipeline.output / "report.json").read_json()
    assert report["task"]["metric"] == "ndcg@10" and report["baselines"]["tfidf"]["metrics"]["recall@1"] > 0.7
    query, passages = rows[0][0], [passage for _, passage in rows[:5]]
    expected = CrossEncoder(str(tmp_path / "run/distill/model")).predict([(query, passage) for passage in passages])
    with stillroom.serve(tmp_path / "run/export") as url:
        ranking = httpx.post(f"{url}/rerank", json={"query": query, "texts": passages}).json()
    assert [row["score"] for row in ranking] == approx(sorted(expected, reverse=True), abs=1e-5)
    assert [row["index"] for row in ranking] == np.argsort(-expected).tolist()
