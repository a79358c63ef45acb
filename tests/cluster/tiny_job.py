"""A recipe and its corpus, for tests that submit a job or run an installed package."""

import random
from pathlib import Path

RECIPE = """
output: runs/tiny
model: {architecture: bert, layers: 1, hidden: 32}
corpus: {files: [text/*.txt], max_length: 32}
pretrain: {steps: 6, batch_tokens: 256}
"""


def write_tiny_job(directory: Path) -> None:
    """Write recipe.yaml and text/*.txt into `directory`."""
    rng = random.Random(0)
    words = ["".join(rng.choices("aeioubdgklmnprst", k=rng.randint(3, 7))) for _ in range(200)]
    (directory / "text").mkdir()
    for index in range(120):
        (directory / f"text/{index}.txt").write_text(" ".join(rng.choices(words, k=40)) + ".\n")
    (directory / "recipe.yaml").write_text(RECIPE)
