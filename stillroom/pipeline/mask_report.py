"""The report's section on language models: their held-out metrics, and predictions for a few masked examples."""

from dataclasses import asdict, replace
from typing import Any

from stillroom.common.storage import StoragePath
from stillroom.inference.loading import load_predictor
from stillroom.models.source import ModelSource
from stillroom.pipeline.artifacts import RunArtifacts
from stillroom.pipeline.inputs import Inputs
from stillroom.pipeline.pretraining_objective import was_contrastive
from stillroom.report.measurement import FLOAT32_BYTES, MIN_LATENCY_MEASUREMENTS, measure_model_cost
from stillroom.report.probe import LATENCY_TOKENS, MaskExample, build_held_out_examples, probe_model
from stillroom.tasks.examples import Example
from stillroom.tasks.types.fill_mask import MASK_PLACEHOLDER
from stillroom.training.job import StepMetrics


def build_mask_report(artifacts: RunArtifacts, evaluations: dict[str, list[StepMetrics]]) -> dict[str, Any]:
    """Return the report's entries for the models in `artifacts`. `evaluations` has each stage's evaluation rows."""
    inputs = artifacts.inputs
    examples = _get_mask_examples(artifacts.recipe.report.examples, artifacts.output / "corpus", inputs)
    models, top_tokens, latency_tokens = {}, {}, min(LATENCY_TOKENS, inputs.max_length)
    pretrain_directory = artifacts.stage_directories.get("pretrain")
    is_sentence_encoder = pretrain_directory is not None and was_contrastive(pretrain_directory)
    for role, (source, metrics) in _collect_models(artifacts, evaluations).items():
        if source is None:  # a run from scratch has no base model
            continue
        if is_sentence_encoder:
            predictor = load_predictor(source.pinned_name)
            models[role] = {
                "metrics": metrics,
                **measure_model_cost(predictor, _build_latency_examples(latency_tokens)),
            }
            continue
        probe = probe_model(source, examples, inputs.max_length)
        if any(probe.top_tokens):  # a discriminator predicts no tokens
            top_tokens[role] = probe.top_tokens
        models[role] = {
            "metrics": metrics,
            "parameters": probe.parameter_count,
            "bytes": FLOAT32_BYTES * probe.parameter_count,
            "latency_ms": probe.latency_ms,
        }
    if artifacts.recipe.export:
        models["exported"] = _measure_bundle(artifacts, latency_tokens)
    example_rows = [
        asdict(example) | {"guesses": {role: tokens[index] for role, tokens in top_tokens.items()}}
        for index, example in enumerate(examples)
    ]
    return {"models": models, "latency_tokens": latency_tokens, "examples": example_rows if top_tokens else []}


def fill_mask_examples(
    model: ModelSource, texts: list[str], corpus_directory: StoragePath, inputs: Inputs
) -> list[dict[str, str]]:
    """Return the top tokens of `model` for `texts`, or else for held-out documents in `corpus_directory`.

    `inputs` provides the maximum length, and whether the model is a decoder.
    """
    examples = _get_mask_examples(texts, corpus_directory, inputs)
    top_tokens = probe_model(model, examples, inputs.max_length).top_tokens
    return [
        {"text": example.text, "guesses": ", ".join(tokens)}
        for example, tokens in zip(examples, top_tokens, strict=True)
    ]


def _collect_models(
    artifacts: RunArtifacts, evaluations: dict[str, list[StepMetrics]]
) -> dict[str, tuple[ModelSource | None, StepMetrics]]:
    """Return each role's model and held-out metrics."""
    models: dict[str, tuple[ModelSource | None, StepMetrics]] = {}
    if rows := evaluations.get("pretrain"):
        models["base"] = artifacts.inputs.model, _extract_eval_metrics(rows[0])
        models["teacher"] = artifacts.get_model("pretrain"), _extract_eval_metrics(rows[-1])
    if rows := evaluations.get("distill"):
        models.setdefault("teacher", (artifacts.inputs.model, _extract_eval_metrics(rows[-1], for_teacher=True)))
        models["student"] = artifacts.get_model("distill"), _extract_eval_metrics(rows[-1])
    return models


def _measure_bundle(artifacts: RunArtifacts, latency_tokens: int) -> dict[str, Any]:
    bundle = load_predictor((artifacts.output / "export").uri)
    cost = measure_model_cost(bundle, _build_latency_examples(latency_tokens))
    return {"metrics": {"agreement": bundle.bundle_metadata["agreement"]}, **cost, **artifacts.read_bundle_metadata()}


def _build_latency_examples(token_count: int) -> list[Example]:
    text = MASK_PLACEHOLDER + " a" * (token_count - 3)  # the mask and two special tokens complete the length
    return [Example(text)] * MIN_LATENCY_MEASUREMENTS


def _get_mask_examples(texts: list[str], corpus_directory: StoragePath, inputs: Inputs) -> list[MaskExample]:
    examples = [MaskExample(text) for text in texts] or build_held_out_examples(corpus_directory)
    if not inputs.dimensions.causal:
        return examples
    return [
        replace(example, text=example.text.partition(MASK_PLACEHOLDER)[0] + MASK_PLACEHOLDER) for example in examples
    ]


def _extract_eval_metrics(row: StepMetrics, for_teacher: bool = False) -> StepMetrics:
    """Return the `eval/` metrics of the trained model in `row`, or those of its teacher, without their prefixes."""
    metrics = {}
    for key, value in row.items():
        is_teacher_metric = key.rpartition("/")[2].startswith("teacher_")
        if key.startswith("eval/") and key != "eval/score" and is_teacher_metric == for_teacher:
            metrics[key.removeprefix("eval/").replace("teacher_", "")] = value
    return metrics
