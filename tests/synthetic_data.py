"""Small synthetic tasks, tiny models for them, and running a recipe's stages without Ray."""

import csv
import json
import random
from io import StringIO

import torch
import transformers

from stillroom.common.run_layout import OUTPUT_MARKER
from stillroom.pipeline.pipeline import Pipeline
from stillroom.pipeline.recipe import load_recipe
from stillroom.pipeline.run_context import RunContext
from stillroom.pipeline.stages.student_floor import FloorDistillStage
from stillroom.tasks.types import get_task_class
from stillroom.training.tracking.terminal import Terminal
from tests import distributed_helpers

LABELS = ["<b>low</b>", "=middle", "high"]


def make_words(rng, count, start=10):
    """Return `count` random words of the test tokenizer, from `w{start}` on."""
    return [f"w{rng.randrange(start, 59)}" for _ in range(count)]


def make_text(rng, topic):
    """Return random words, of which one identifies `topic`."""
    words = [*make_words(rng, rng.choice([1, 2, 3, 5, 9, 20])), f"w{topic}"]
    rng.shuffle(words)
    return " ".join(words)


def write_table(path, header, rows):
    """Write `header` and `rows` as CSV, and return `path` as a string."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def write_jsonl(path, records):
    """Write `records` as JSON Lines, and return `path` as a string."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def make_task_section(name, directory, size=90):
    """Write `size` examples into `directory`, and return the `task` section that trains on them.

    `name` is one, several, number or pair for `classify`; embed or scored for `embed`; tag; or answer.
    """
    rng, table = random.Random(0), directory / f"{name}.csv"
    examples = [(index % 3, make_text(rng, index % 3)) for index in range(size)]
    if name in ("one", "several", "number"):
        rows = [(text, _make_class_label(name, topic, text)) for topic, text in examples]
        return {"kind": "classify", "train": write_table(table, ["text", "y"], rows)}
    if name in ("pair", "embed", "scored"):
        rows = [
            (text, make_text(rng, topic), LABELS[topic] if name == "pair" else topic / 2) for topic, text in examples
        ]
        header = ["text", "other", "other_label" if name == "embed" else "label"]
        task_type = "classify" if name == "pair" else "embed"
        return {"kind": task_type, "train": write_table(table, header, rows), "pair": "other"}
    if name == "tag":
        tags = {"w0": "B-A", "w1": "B-B", "w2": "B-A"}
        sentences = [text.split() for _, text in examples]
        records = [{"tokens": words, "tags": [tags.get(word, "O") for word in words]} for words in sentences]
        return {"kind": "tag", "train": write_jsonl(directory / "tag.jsonl", records), "max_length": 16}
    records = [
        {
            "question": " ".join(make_words(rng, 2)),
            "context": text,
            "answer": f"w{topic}",
            "answer_start": f"{text} ".index(f"w{topic} "),
        }
        for topic, text in examples
    ]
    return {"kind": "answer", "train": write_jsonl(directory / "answer.jsonl", records), "max_length": 20}


def _make_class_label(label_type, topic, text):
    if label_type == "number":
        return 5e4 + 999.5 * topic
    if label_type == "several" and len(text) % 2:
        return ";".join(LABELS[topic : topic + 2])
    return LABELS[topic]


def make_task_model(directory, model_type, task_type, **options):
    """Save a Hugging Face model with a random head for the task `kind` in `directory`, and return it."""
    config = distributed_helpers.make_hf_model(model_type, **options).config
    if labels := {"classify": LABELS, "tag": ["O", "B-A", "I-A"]}.get(task_type):
        config.update({"id2label": dict(enumerate(labels))})
    model = getattr(transformers, get_task_class(task_type).auto_model_class).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # zero biases and unit norm weights would hide errors
                parameter += 0.1 * torch.randn_like(parameter)
    distributed_helpers.write_model(directory, model)
    return model


def make_pipeline(directory, task, model_type="bert", output="run", **sections):
    """Return the pipeline for `task` and other `sections`. Its model is `directory / model_type`, created if absent."""
    model_directory = directory / model_type
    if not model_directory.exists():
        model = distributed_helpers.make_hf_model(model_type, initializer_range=0.1)
        distributed_helpers.write_model(model_directory, model)
    recipe = {"output": str(directory / output), "model": str(model_directory), "task": {"folds": 0} | task} | sections
    return Pipeline.from_recipe(load_recipe(recipe))


def run_driver_stage(pipeline, name):
    """Run a stage that needs no workers: export, the report, or `task.finetune: false`."""
    pipeline.stages[name].run(RunContext(pipeline.recipe.compute, Terminal(StringIO())))


def begin_stage(pipeline, name):
    """Begin the training stage `name` and return its job."""
    return pipeline.training_stages[name].prepare_job()


def train_stage(pipeline, name, **options):
    """Run the training stage `name` without Ray. Return its job (None if it trains nothing) and rank 0's events."""
    if not pipeline.training_stages[name].has_training:
        run_driver_stage(pipeline, name)
        return None, []
    job = begin_stage(pipeline, name)
    events = distributed_helpers.train_job(job, **options)
    pipeline.training_stages[name]._finish_training()
    if isinstance(stage := pipeline.training_stages[name], FloorDistillStage):
        stage.select_student()  # No larger student follows.
    return job, events


def make_pipeline_with_corpus(directory, **recipe):
    """Return the pipeline for `recipe` with its output in `directory / "run"`, and its corpus already built."""
    if "task" in recipe:
        recipe["task"] = {"folds": 0} | recipe["task"]
    pipeline = Pipeline.from_recipe(load_recipe({"output": str(directory / "run")} | recipe))
    (directory / "run").mkdir(exist_ok=True)
    (directory / "run" / OUTPUT_MARKER).touch()
    pipeline.stage_directories["corpus"].begin({})
    pipeline.corpus_stage.build_corpus()
    pipeline.stage_directories["corpus"].finish()
    return pipeline
