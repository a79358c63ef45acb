"""/metrics and /info."""

from collections import Counter

import jsonschema
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

import stillroom
from tests.bundle_fixtures import TASK_TYPES, copy_bundle
from tests.serving.server_helpers import post_json
from tests.synthetic_data import LABELS

TEXTS = [f"w{index} w{index // 2} " * (1 + index % 5) for index in range(30)]


def make_object_schema(**properties):
    return {"type": "object", "required": list(properties), "properties": properties}


STRING, COUNT = {"type": "string"}, {"type": "integer", "minimum": 0}
LABEL_MAPS = make_object_schema(id2label={"additionalProperties": STRING}, label2id={"additionalProperties": COUNT})
TEI_INFO_SCHEMA = make_object_schema(
    **dict.fromkeys(["model_id", "model_dtype", "served_model_name", "version"], STRING),
    **dict.fromkeys(["max_concurrent_requests", "max_input_length", "max_batch_tokens"], COUNT),
    **dict.fromkeys(["max_client_batch_size", "tokenization_workers"], COUNT),
    auto_truncate={"type": "boolean"},
    model_type={
        "oneOf": [
            make_object_schema(classifier=LABEL_MAPS),
            make_object_schema(reranker=LABEL_MAPS),
            make_object_schema(embedding=make_object_schema(pooling=STRING)),
        ]
    },
)


def read_samples(url, name, **options):
    """Return the values of the samples called `name`, by the value of their only Prometheus label."""
    families = text_string_to_metric_families(requests.get(url + "/metrics", **options).text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return {next(iter(sample.labels.values()), None): sample.value for sample in samples}


@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_info_has_what_text_embeddings_inference_requires(bundles, task_type):
    with stillroom.serve(bundles / task_type) as url:
        info = requests.get(url + "/info").json()
    jsonschema.validate(info, TEI_INFO_SCHEMA)
    assert info["served_model_name"] == task_type


def test_metrics_count_each_label_and_confidence_once(bundles):
    predictions = stillroom.load(bundles / "classify")(TEXTS)
    scores = [prediction["score"] for prediction in predictions]
    with stillroom.serve(bundles / "classify") as url:
        assert read_samples(url, "stillroom_predicted_labels_total") == dict.fromkeys(LABELS, 0)
        post_json(url + "/predict", inputs=[[text] for text in TEXTS[:20]], raw_scores=True)
        for text in TEXTS[20:]:
            post_json(url, inputs=text, parameters={"top_k": 2})
        assert requests.post(url + "/predict", json={"inputs": ""}).status_code == 400
        label_counts = Counter(read_samples(url, "stillroom_predicted_labels_total"))
        assert label_counts == Counter(prediction["label"] for prediction in predictions)
        assert sum(read_samples(url, "stillroom_label_confidence_total").values()) == approx(sum(scores))
        assert read_samples(url, "stillroom_confidence_sum") == {None: approx(sum(scores))}
        buckets = read_samples(url, "stillroom_confidence_bucket")
        assert buckets == {bound: sum(score <= float(bound) for score in scores) for bound in buckets} != {}


def test_metrics_count_entities_and_several_labels(bundles, tmp_path):
    several = copy_bundle(bundles / "classify", tmp_path / "several", label_type="several")
    for bundle, list_labels in [
        (bundles / "tag", lambda prediction: [entity["label"] for entity in prediction["entities"]]),
        (several, lambda prediction: prediction["labels"]),
    ]:
        expected = Counter(label for prediction in stillroom.load(bundle)(TEXTS) for label in list_labels(prediction))
        with stillroom.serve(bundle) as url:
            post_json(url, inputs=TEXTS)
            assert Counter(read_samples(url, "stillroom_predicted_labels_total")) == expected
            assert read_samples(url, "stillroom_confidence_count") == {None: len(TEXTS)}


def test_label_metrics_need_the_api_key(bundles, monkeypatch):
    monkeypatch.setenv("STILLROOM_API_KEY", "sesame")
    with stillroom.serve(bundles / "classify") as url:
        public_metrics = requests.get(url + "/metrics").text
        assert "te_queue_size" in public_metrics and "stillroom_" not in public_metrics
        assert read_samples(url, "stillroom_predicted_labels_total", headers={"Authorization": "Bearer sesame"})
