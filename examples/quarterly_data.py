"""Writes the files of docs/updating.md: one-line descriptions of functions, to be routed to their library.

python examples/quarterly_data.py            q1.csv, inbox.csv (unlabelled) and gate.csv, in the current directory
python examples/quarterly_data.py FILE       fills in the `library` column of FILE, with 5% of the labels wrong

The texts are docstrings of Stillroom's installed dependencies. wandb occurs only in the second quarter.
"""

import ast
import csv
import random
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

OLD_LIBRARIES = ("matplotlib", "sklearn", "ray", "huggingface_hub", "pyarrow")
NEW_LIBRARY = "wandb"
FILES_PER_LIBRARY = 150
ROWS_PER_LIBRARY = {"q1.csv": 160, "gate.csv": 60, "inbox.csv": 150}
MISLABELLED_FRACTION = 0.05


def read_descriptions(library):
    """Return the distinct first lines, of 5 to 25 words, of the docstrings in a fixed sample of `library`."""
    root = Path(find_spec(library).origin).parent
    paths = [path for path in sorted(root.rglob("*.py")) if not {"vendor", "thirdparty_files"} & {*path.parts}]
    descriptions = set()
    for path in random.Random(0).sample(paths, min(len(paths), FILES_PER_LIBRARY)):
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(path.read_bytes()))
        docstrings = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef))
        descriptions |= {text.splitlines()[0] for text in docstrings if text}
    return sorted(text for text in descriptions if 5 <= len(text.split()) <= 25)


def build_tables():
    """Return the (description, library) rows of each file."""
    rng, tables = random.Random(0), {name: [] for name in ROWS_PER_LIBRARY}
    for library in (*OLD_LIBRARIES, NEW_LIBRARY):
        descriptions = read_descriptions(library)
        rng.shuffle(descriptions)
        for name, count in ROWS_PER_LIBRARY.items():
            if (name, library) != ("q1.csv", NEW_LIBRARY):
                tables[name] += [(text, library) for text in descriptions[:count]]
                descriptions = descriptions[count:]
    return {name: rng.sample(rows, len(rows)) for name, rows in tables.items()}


def write_rows(path, header, rows):
    """Write `header` and `rows` to the CSV file `path`."""
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def fill_labels(path, libraries):
    """Replace the CSV file `path` by its descriptions and their `libraries`, as a labeller who makes mistakes would."""
    with Path(path).open(newline="") as file:
        rows = [[row["description"], libraries[row["description"]]] for row in csv.DictReader(file)]
    rng = random.Random(0)
    for row in rng.sample(rows, round(MISLABELLED_FRACTION * len(rows))):
        row[1] = rng.choice([library for library in OLD_LIBRARIES if library != row[1]])
    write_rows(path, ("description", "library"), rows)


def main():
    """Write the files, or label the one that the command line names."""
    tables = build_tables()
    if len(sys.argv) > 1:
        fill_labels(sys.argv[1], dict(tables["inbox.csv"]))
        return
    write_rows("inbox.csv", ("description",), [row[:1] for row in tables.pop("inbox.csv")])
    for name, rows in tables.items():
        write_rows(name, ("description", "library"), rows)


if __name__ == "__main__":
    main()
