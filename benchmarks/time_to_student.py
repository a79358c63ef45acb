"""The time to distil a student to the KL divergence that the Trainer reaches with an online teacher."""

import shutil
import tempfile
import time

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

import stillroom
from benchmarks.finetune_peer import make_trainer
from benchmarks.results import BenchmarkResult, measure_in_subprocess, run_recipe
from benchmarks.student import STUDENT, build_teacher_recipe
from stillroom.common.storage import StoragePath
from stillroom.tasks.dataset import TaskDataset
from stillroom.tasks.task import softmax

CASES = ["banking77"]
PEER_EPOCHS, TEMPERATURE = 4, 2
TRIALS = [(0, 1), (0, 1.5), (0, 2), (1, 1.5), (2, 1.5), (3, 2)]  # (distill.augment, distill.epochs)


def run_measurement(run_directory):
    """Return the Trainer's seconds to distil the first two layers of the teacher in `run_directory`."""
    start, teacher_directory = time.perf_counter(), f"{run_directory}/finetune/model"
    teacher = AutoModelForSequenceClassification.from_pretrained(teacher_directory).eval()
    student = AutoModelForSequenceClassification.from_pretrained(teacher_directory, num_hidden_layers=2)

    def compute_loss(model, inputs, **_):
        labels = inputs.pop("labels")
        with torch.no_grad():
            teacher_probabilities = (teacher(**inputs).logits / TEMPERATURE).softmax(1)
        logits = model(**inputs).logits
        soft_loss = F.cross_entropy(logits / TEMPERATURE, teacher_probabilities) * TEMPERATURE**2
        return soft_loss + 0.2 * F.cross_entropy(logits, labels)

    with tempfile.TemporaryDirectory() as directory:
        options = {"max_steps": -1, "num_train_epochs": PEER_EPOCHS, "learning_rate": 6e-4, "warmup_steps": 0.1}
        trainer = make_trainer(run_directory, student, "length-grouped", directory, **options)
        trainer.compute_loss = compute_loss
        trainer.train()
    shutil.copytree(teacher_directory, f"{run_directory}/peer", dirs_exist_ok=True)
    student.save_pretrained(f"{run_directory}/peer")
    return time.perf_counter() - start


def predict_probabilities(model_directory, examples):
    """Return the label probabilities of the model in `model_directory` for `examples`."""
    predictor = stillroom.load(model_directory)
    windows = [window for (window,) in predictor.task.encode(examples)]
    return softmax(np.array(predictor.backend.run_windows(windows)))


def generate_results(context, _case):
    """Yield the time of the first of `TRIALS` that reaches the peer's divergence in `context`, or of the last."""
    recipe, output = build_teacher_recipe(context), context.output_directory / "quick"
    run_recipe(recipe, "--until", "finetune")
    examples = TaskDataset.load(StoragePath.parse(output / "finetune/examples")).validation
    teacher = predict_probabilities(output / "finetune/model", examples)

    def compute_divergence(model_directory):
        return float((teacher * np.log(teacher / predict_probabilities(model_directory, examples))).sum(1).mean())

    peer_seconds = measure_in_subprocess("time_to_student", run_directory=output)
    peer_divergence = compute_divergence(output / "peer")
    print(f"Peer: {peer_divergence:.3f} in {peer_seconds:.0f} s", flush=True)
    for augment, epochs in TRIALS:
        for name in ("distill", "finetune/teachings"):
            StoragePath.parse(output / name).delete()
        start = time.perf_counter()
        run_recipe(recipe | {"distill": STUDENT | {"augment": augment, "epochs": epochs}}, "--until", "distill")
        seconds, divergence = time.perf_counter() - start, compute_divergence(output / "distill/model")
        print(f"augment={augment}, epochs={epochs}: {divergence:.3f} in {seconds:.0f} s", flush=True)
        if divergence <= peer_divergence:
            break
    peer_name = f"Trainer, live teacher, whose divergence is {peer_divergence:.3f} to our {divergence:.3f}"
    result = BenchmarkResult.from_durations(
        "To an equally good student, banking77", seconds, peer_seconds, peer_name, 3
    )
    yield result._replace(is_target_met=result.is_target_met and divergence <= peer_divergence)
