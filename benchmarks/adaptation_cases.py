"""The data and the recipes of `benchmarks.adaptation`.

Each case has labelled training examples, a development split that is cut from the public training data and on which
settings are chosen, and a test split. Neither is in the case's corpus.
"""

import csv
import json
from collections import Counter
from random import Random

DEVELOPMENT_SIZE = 1000
TICKET_COUNT = 1500


def read_csv(path):
    """Return the rows of the CSV file `path` as dictionaries."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_jsonl(path):
    """Return the records of the JSON Lines file `path`."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_conll(path):
    """Return the sentences of the CoNLL file `path`, with `tokens` and `tags`."""
    blocks = ([line.split() for line in block.splitlines()] for block in path.read_text().split("\n\n"))
    sentences = [rows for rows in blocks if rows and rows[0][0] != "-DOCSTART-"]
    return [{"tokens": [row[0] for row in rows], "tags": [row[-1] for row in rows]} for rows in sentences]


def shuffle_records(records):
    """Return `records` in a fixed random order."""
    return Random(0).sample(records, len(records))


def take_per_label(records, count):
    """Return the first `count` of `records` for each `label`."""
    seen = Counter()
    return [record for record in records if seen.update([record["label"]]) or seen[record["label"]] <= count]


def load_banking77(data_directory):
    """Return the training and test records of banking77 in `data_directory`."""
    tables = (read_csv(data_directory / f"banking77/{split}.csv") for split in ("train", "test"))
    return [[{"text": row["text"], "label": row["category"]} for row in table] for table in tables]


def load_half_banking77(data_directory):
    """Return the records of banking77 in `data_directory` that have one of its first 38 labels, in sorted order."""
    splits = load_banking77(data_directory)
    labels = set(sorted({record["label"] for record in splits[0]})[:38])
    return [[record for record in records if record["label"] in labels] for records in splits]


def load_chemprot(data_directory):
    """Return the training (with the published development file) and test records of chemprot in `data_directory`."""
    train, dev, test = (read_jsonl(data_directory / f"chemprot/{split}.txt") for split in ("train", "dev", "test"))
    return [[{"text": row["text"], "label": row["label"]} for row in rows] for rows in (train + dev, test)]


def load_ncbi_disease(data_directory):
    """Return the training and test sentences of ncbi_disease in `data_directory`."""
    return [read_conll(data_directory / f"ncbi_disease/{split}.txt") for split in ("train", "test")]


def load_gitbugs(data_directory):
    """Return the training and test (summary, description) pairs of gitbugs in `data_directory`."""
    rows = [row for path in sorted(data_directory.glob("gitbugs/*.csv")) for row in read_csv(path)]
    pairs = {row["Summary"]: row["Description"] for row in rows if row["Description"].strip()}
    records = shuffle_records([{"text": summary, "pair": description} for summary, description in pairs.items()])
    return records[343:], records[:343]


def load_tickets(data_directory):
    """Return Hadoop's reports in `data_directory`, labelled with their priority, as training and test."""
    rows = shuffle_records(read_csv(data_directory / "gitbugs/hadoop_bugs.csv"))
    records = [{"text": f"{row['Summary']}\n\n{row['Description']}", "label": row["Priority"]} for row in rows]
    return records[500:], records[:500]


CLASSIFY, TAG = {"kind": "classify"}, {"kind": "tag"}
EMBED, RERANK = {"kind": "embed", "pair": "pair"}, {"kind": "rerank", "pair": "pair"}
CASES = {
    # name: (loader, task keys, development size, function that selects the labelled records)
    "banking77": (load_banking77, CLASSIFY, DEVELOPMENT_SIZE, list),
    "banking77-few": (load_banking77, CLASSIFY, DEVELOPMENT_SIZE, lambda records: take_per_label(records, 10)),
    "banking38-few": (load_half_banking77, CLASSIFY, DEVELOPMENT_SIZE, lambda records: take_per_label(records, 10)),
    "chemprot": (load_chemprot, CLASSIFY, DEVELOPMENT_SIZE, lambda records: records[:4000]),
    "chemprot-few": (load_chemprot, CLASSIFY, DEVELOPMENT_SIZE, lambda records: records[:400]),
    "ncbi-few": (load_ncbi_disease, TAG, DEVELOPMENT_SIZE, lambda records: records[:300]),
    "embed": (load_gitbugs, EMBED, 343, list),
    "embed-few": (load_gitbugs, EMBED, 343, lambda records: records[:200]),
    "rerank": (load_gitbugs, RERANK, 343, lambda records: records[:1000]),
    "tickets": (load_tickets, CLASSIFY, 500, lambda records: records[:TICKET_COUNT]),
}


def write_case(name, data_directory, directory):
    """Write the splits and the corpus of the case `name` from `data_directory` into `directory`.

    Returns:
        The `corpus` and `task` sections of a recipe, and the path of the test split. `task.test` is the development
        split.
    """
    load_records, task_keys, development_size, select_labelled = CASES[name]
    train, test = load_records(data_directory)
    train = shuffle_records(train)
    development, train = train[:development_size], train[development_size:]
    corpus = [{"text": _format_document(record)} for record in train]
    directory.mkdir(parents=True, exist_ok=True)
    paths = {}
    for split, records in {"train": select_labelled(train), "dev": development, "test": test, "corpus": corpus}.items():
        paths[split] = str(directory / f"{split}.jsonl")
        (directory / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    task = task_keys | {"train": paths["train"], "test": paths["dev"], "folds": 0}
    return {"corpus": {"files": paths["corpus"]}, "task": task}, paths["test"]


def _format_document(record):
    if "tokens" in record:
        return " ".join(record["tokens"])
    return "\n\n".join(record[key] for key in ("text", "pair") if key in record)
