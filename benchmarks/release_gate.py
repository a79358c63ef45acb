"""Simulates how often `stillroom evaluate` exits with 3: for equally good models, and when one label is damaged.

python -m benchmarks.release_gate [--trials N]
"""

import argparse

import numpy as np

from stillroom.report.comparison import compare_results
from testing.simulated_predictions import make_result, simulate_predictions

ACCURACY = 0.9
SHARED_FRACTION = 0.5
TEST_SETS = {
    "2 labels x 15": np.repeat(np.arange(2), 15),
    "5 labels x 200": np.repeat(np.arange(5), 200),
    "77 labels x 40": np.repeat(np.arange(77), 40),
    "500 labels, 2 to 300 each": np.repeat(np.arange(500), np.maximum(2, 300 // np.arange(1, 501))),
}
DAMAGES = [(5, 1.0), (10, 1.0), (40, 1.0), (40, 0.5)]
"""The number of examples of a label that is added to 77 others, and the fraction of them that the new model loses."""


def compare_predictions(true_ids, old_ids, new_ids):
    """Return the comparison of two models that both know every label of `true_ids`."""
    return compare_results(make_result(true_ids, old_ids), make_result(true_ids, new_ids), set(map(str, true_ids)))


def main():
    """Print the false-alarm rate on each of `TEST_SETS`, and the detection rate of each of `DAMAGES`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=200)
    trial_count, rng = parser.parse_args().trials, np.random.default_rng(0)
    for name, true_ids in TEST_SETS.items():
        pairs = (simulate_predictions(rng, true_ids, ACCURACY, SHARED_FRACTION) for _ in range(trial_count))
        alarm_count = sum(compare_predictions(true_ids, *pair)["is_regression"] for pair in pairs)
        print(f"{name}, equally good: {alarm_count} of {trial_count} false alarms", flush=True)
    for example_count, lost_fraction in DAMAGES:
        true_ids, caught_count = np.append(TEST_SETS["77 labels x 40"], np.full(example_count, 77)), 0
        for _ in range(trial_count // 4):
            old_ids, new_ids = simulate_predictions(rng, true_ids, ACCURACY, SHARED_FRACTION)
            is_lost = (new_ids == 77) & (rng.random(len(true_ids)) < lost_fraction)
            new_ids[is_lost] = rng.integers(77, size=is_lost.sum())
            caught_count += "77" in compare_predictions(true_ids, old_ids, new_ids)["worse_labels"]
        print(
            f"a label of {example_count} loses {lost_fraction:.0%}: {caught_count} of {trial_count // 4} caught",
            flush=True,
        )


if __name__ == "__main__":
    main()
