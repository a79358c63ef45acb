"""Held-out loss of one student size under different distillation settings, at equal steps.

python -m benchmarks.distillation DATA mixes      the loss mixes, on Ubuntu chat: used to select the default
python -m benchmarks.distillation DATA ablation   the default against no teacher and a random start, on bug reports
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import stillroom

TEACHER = "distilbert/distilbert-base-uncased"
STUDENT = {"layers": 2, "hidden": 256}
ZERO_WEIGHTS = {"logits": 0, "hidden": 0, "relations": 0, "mlm": 0}
BASE_WEIGHTS = ZERO_WEIGHTS | {"logits": 1, "mlm": 0.5}
LOSS_MIXES = {
    name: {"losses": BASE_WEIGHTS, "learning_rate": 6.12e-4} | overrides
    for name, overrides in {
        "logits + mlm": {},
        "logits + mlm + hidden": {"losses": BASE_WEIGHTS | {"hidden": 1}},
        "logits + mlm + relations": {"losses": BASE_WEIGHTS | {"relations": 1}},
        "logits + mlm, temperature 2": {"temperature": 2},
        "logits + mlm, 3 times the learning rate": {"learning_rate": 1.8e-3},
        "logits alone": {"losses": ZERO_WEIGHTS | {"logits": 1}},
        "mlm alone": {"losses": ZERO_WEIGHTS | {"mlm": 1}},
    }.items()
}
ABLATIONS = {
    "distilled from the teacher's weights (default)": {},
    "distilled from random weights": {"student": STUDENT | {"start": "random"}},
    "no teacher, from the teacher's weights": {"losses": ZERO_WEIGHTS | {"mlm": 1}},
}


def main():
    """Distil a student for each variant of the experiment, and print its held-out metrics."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("experiment", choices=["mixes", "ablation"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--teacher-steps", type=int, default=100)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    chat = {"files": str(arguments.data / "ubuntu_irc/2012*.raw.txt")}
    bugs = {"files": str(arguments.data / "gitbugs/*.csv"), "text": ["Summary", "Description"]}
    corpus, variants = (chat, LOSS_MIXES) if arguments.experiment == "mixes" else (bugs, ABLATIONS)
    training = {"batch_tokens": 1024, "eval_tokens": 16384, "eval_every": 100_000}
    with tempfile.TemporaryDirectory() as output:
        recipe = {
            "output": output,
            "model": TEACHER,
            "corpus": corpus | {"max_length": 128},
            "wandb": {"mode": "disabled"},
        }
        recipe["pretrain"] = training | {"steps": arguments.teacher_steps}
        print("| Student | Held-out loss | Accuracy | Agreement with the teacher |\n|---|---|---|---|")
        for name, overrides in variants.items():
            recipe["distill"] = training | {"student": STUDENT, "steps": arguments.steps} | overrides
            with contextlib.redirect_stdout(io.StringIO()):
                models = stillroom.run(recipe, arguments.overrides, overwrite=True).report["models"]
            metrics = models["student"]["metrics"]
            print(
                f"| {name} | {metrics['loss']:.3f} | {metrics['accuracy']:.1%} | {metrics['agreement']:.1%} |",
                flush=True,
            )
        print({role: models[role]["metrics"] for role in ("base", "teacher")})


if __name__ == "__main__":
    main()
