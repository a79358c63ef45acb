"""Measures `labels suggest` against random labelling, and `labels audit` against cleanlab, on banking77.

python -m benchmarks.labelling DATA [--model NAME] [--seeds N] [--cache DIRECTORY]

The learner is a logistic regression on the model's frozen embeddings. cleanlab is compared if it can be imported.
"""

import argparse
import csv
import importlib.util
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from stillroom.labelling import selection
from stillroom.labelling.features import compute_lexical_features, join_features, load_encoder
from stillroom.labelling.out_of_fold import FOLD_COUNT, REGULARIZATION, score_given_labels
from stillroom.models.source import ModelSource
from stillroom.tasks.examples import Example
from stillroom.tasks.splitting import assign_folds, get_single_label

ROUND_SIZE = 200
LABEL_BUDGET = 1000
FLIP_RATE = 0.05


def load_split(arguments, split):
    """Return the examples of `split` and their embeddings, from the cache directory in `arguments` if it has them."""
    with (arguments.data / f"banking77/{split}.csv").open(newline="") as file:
        examples = [Example(row["text"], label=row["category"]) for row in csv.DictReader(file)]
    if arguments.cache and (arguments.cache / f"{split}.npy").exists():
        return examples, np.load(arguments.cache / f"{split}.npy")
    encoder = load_encoder(ModelSource.from_name(arguments.model))
    embeddings = np.array([prediction["embedding"] for prediction in encoder.predict_cleaned(examples)])
    if arguments.cache:
        arguments.cache.mkdir(parents=True, exist_ok=True)
        np.save(arguments.cache / f"{split}.npy", embeddings)
    return examples, embeddings


def fit_learner(embeddings, labels):
    """Return a classifier for `labels` from `embeddings`."""
    return LogisticRegression(alpha=REGULARIZATION, tol=1e-3).fit(embeddings, labels)


def choose_labels(embeddings, labels, diversity_features, seed):
    """Return the indices that rounds of suggestions choose with `seed`, comparing texts by `diversity_features`.

    The first round has no classifier, and each later one uses the learner on the `labels` and `embeddings` so far.
    """
    candidates = np.random.default_rng(seed).permutation(len(labels))[: selection.count_candidates(ROUND_SIZE, False)]
    chosen = candidates[
        selection.select_representatives(embeddings[candidates], np.ones(len(candidates)), ROUND_SIZE, seed)
    ]
    while len(chosen) < LABEL_BUDGET:
        pool = np.setdiff1d(np.arange(len(labels)), chosen)
        scores = np.sort(fit_learner(embeddings[chosen], labels[chosen]).predict_proba(embeddings[pool]))
        uncertainties = selection.compute_margin_uncertainty(scores[:, -1], scores[:, -2])
        order = np.argsort(-uncertainties)[: selection.count_candidates(ROUND_SIZE, True)]
        indices = selection.select_representatives(
            diversity_features[pool[order]], uncertainties[order], ROUND_SIZE, seed
        )
        chosen = np.append(chosen, pool[order][indices])
    return chosen


def measure_audit(examples, embeddings, lexical_features, seed):
    """Flip labels of `examples` with `seed`, and return each ranking's fraction of flipped labels in as many rows."""
    rng = np.random.default_rng(seed)
    names, label_ids = np.unique([example.label for example in examples], return_inverse=True)
    flipped = rng.choice(len(examples), round(FLIP_RATE * len(examples)), replace=False)
    label_ids[flipped] = (label_ids[flipped] + rng.integers(1, len(names), len(flipped))) % len(names)
    noisy = [example._replace(label=str(names[index])) for example, index in zip(examples, label_ids, strict=True)]
    folds = np.array(assign_folds(noisy, FOLD_COUNT, lambda example: example.text, get_single_label))
    features = join_features([lexical_features, embeddings])
    scores = {
        "audit": score_given_labels(features, label_ids, folds).scores,
        "audit, without an encoder": score_given_labels(lexical_features, label_ids, folds).scores,
    }
    if importlib.util.find_spec("cleanlab"):
        from cleanlab.rank import get_label_quality_scores

        for name, peer_features in (("embeddings", embeddings), ("the audit's features", features)):
            probabilities = np.zeros((len(examples), len(names)))
            for fold in range(FOLD_COUNT):
                learner = fit_learner(peer_features[folds != fold], label_ids[folds != fold])
                probabilities[folds == fold] = learner.predict_proba(peer_features[folds == fold])
            scores[f"cleanlab, on {name}"] = -get_label_quality_scores(label_ids, probabilities)
    return {name: np.isin(np.argsort(-values)[: len(flipped)], flipped).mean() for name, values in scores.items()}


def main():
    """Print the test accuracy of each way to choose labels, and the precision of each audit."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="keeps the embeddings of one model")
    arguments = parser.parse_args()
    (train, train_vectors), (test, test_vectors) = (load_split(arguments, split) for split in ("train", "test"))
    embeddings, test_embeddings = (
        normalize(vectors - train_vectors.mean(0)) for vectors in (train_vectors, test_vectors)
    )
    labels, lexical_features = np.array([example.label for example in train]), compute_lexical_features(train)
    results = defaultdict(list)
    for seed in range(arguments.seeds):
        shuffled = np.random.default_rng(seed).permutation(len(train))
        choices = {
            "random": shuffled[:LABEL_BUDGET],
            "random, twice as many": shuffled[: 2 * LABEL_BUDGET],
            "suggested": choose_labels(embeddings, labels, embeddings, seed),
            "suggested, compared by words": choose_labels(embeddings, labels, lexical_features, seed),
        }
        for name, indices in choices.items():
            accuracy = fit_learner(embeddings[indices], labels[indices]).score(
                test_embeddings, [row.label for row in test]
            )
            results[f"accuracy with {len(indices):,} labels, {name}"].append(accuracy)
        for name, precision in measure_audit(train, embeddings, lexical_features, seed).items():
            results[f"precision of {name}"].append(precision)
    for name, values in results.items():
        print(f"{name}: {np.mean(values):.2%} ({', '.join(f'{value:.1%}' for value in values)})")


if __name__ == "__main__":
    main()
