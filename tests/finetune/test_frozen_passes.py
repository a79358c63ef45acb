"""What is computed with the frozen encoder before the first step: a new head, and hard negatives."""

import numpy as np
import torch
import transformers
from pytest import approx
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from stillroom.finetune.head_fitting import L2_PENALTY
from stillroom.models.source import ModelSource
from stillroom.training.objective import BuildContext
from testing.synthetic import make_pretrain_job, write_corpus
from tests.synthetic_data import make_pipeline, make_task_model, make_task_section, train_stage

SHORT_RUN = {"steps": 5, "batch_tokens": 700, "schedule": "wsd"}  # `wsd` keeps the initial model


def test_new_output_layer_is_logistic_regression_on_frozen_features(tmp_path):
    pipeline = make_pipeline(tmp_path, make_task_section("one", tmp_path) | SHORT_RUN)
    train_stage(pipeline, "finetune")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/finetune/start")
    tokenizer, train = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert"), pipeline.task_data.dataset.train
    inputs = tokenizer([example.text for example in train], padding=True, return_tensors="pt")
    with torch.no_grad():
        features, probabilities = model.bert(**inputs).pooler_output.numpy(), model(**inputs).logits.softmax(1)
    features = (features - features.mean(0)) / np.sqrt(np.square(features).sum(1).mean())
    features = np.column_stack([features, np.ones(len(features))])
    labels = [model.config.label2id[example.label] for example in train]
    reference = LogisticRegression(alpha=L2_PENALTY, fit_intercept=False, tol=1e-6).fit(features, labels)
    assert probabilities.numpy() == approx(reference.predict_proba(features), abs=5e-3)


def test_trained_output_layer_is_not_refitted(tmp_path):
    source = make_task_model(tmp_path / "tuned", "bert", "classify")
    train_stage(make_pipeline(tmp_path, make_task_section("one", tmp_path) | SHORT_RUN, "tuned"), "finetune")
    start = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/finetune/start")
    assert torch.equal(start.classifier.weight, source.classifier.weight)


def test_hard_negatives_share_steps_and_every_pair_is_read_once_per_epoch(tmp_path):
    pipeline = make_pipeline(tmp_path, make_task_section("embed", tmp_path) | SHORT_RUN | {"hard_negatives": 1})
    job, _ = train_stage(pipeline, "finetune")
    dataset, batches = pipeline.task_data.dataset, job.workload.data.build_batch_source()
    windows = np.concatenate([batches.get_step_batch(step).window_indices for step in range(1, 6)])
    order = (windows[::2] // 2 - len(dataset.validation))[: len(dataset.train)]
    assert sorted(order) == list(range(len(dataset.train)))
    encoder = SentenceTransformer(str(tmp_path / "run/finetune/start"))
    queries, passages = (encoder.encode([dataset.train[index].texts[side] for index in order]) for side in (0, 1))
    similarities = queries @ passages.T
    np.fill_diagonal(similarities, -1)
    ranks = (-similarities).argsort(1).argsort(1)
    adjacent_ranks = np.minimum(ranks.diagonal(1), ranks.diagonal(-1))
    assert (adjacent_ranks < 8).mean() > 0.35  # about 0.2 in a random order


def test_new_language_model_head_learns_while_encoder_stays_unchanged(tmp_path):
    encoder = make_task_model(tmp_path / "encoder", "bert", "embed")
    source, corpus = ModelSource(str(tmp_path / "encoder")), write_corpus(tmp_path / "corpus")
    losses = []
    for steps in (4, 100):  # a run of 4 steps has no head steps
        workload = make_pretrain_job(tmp_path / "run", corpus, source, steps=steps, batch_tokens=300).workload
        torch.manual_seed(0)
        objective = workload.build_objective(BuildContext(torch.device("cpu"), should_load_weights=True))
        batch = workload.data.build_batch_source().get_training_batch(1, 0, 1)
        losses.append(objective(batch)["loss"].item())
    assert losses[1] < 0.98 * losses[0]
    assert all(parameter.requires_grad and parameter.grad is None for parameter in objective.parameters())
    for name, parameter in objective.encoder.model.bert.named_parameters():
        assert torch.equal(parameter, encoder.get_parameter(name))
