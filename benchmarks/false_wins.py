"""Simulate the false positive rate of `compare`: how often it finds a winner between equal methods.

    python benchmarks/false_wins.py

Each trial draws a new evaluation set. A run gets a row right if the row's difficulty for that run is below
a threshold. Difficulties correlate 0.9 between one method's seeds and 0.8 between methods, and each seed's
accuracy is drawn around the common one.
"""

import argparse
import sys

import numpy as np
from scipy.special import ndtri, stdtr

from gluetune.analysis.significance.differences import difference
from gluetune.analysis.significance.paired import paired_bootstrap
from gluetune.analysis.significance.variance import ALPHA, SeedScores, VarianceComponents
from gluetune.tasks.metrics import Answers
from gluetune.tasks.task import Example, Task

#: By the number of rows, as in CB, RTE and SST-2, the accuracy of both methods.
ACCURACY = {56: 85, 277: 78, 872: 92}
SEEDS = (2, 3, 5)
#: Standard deviations of accuracy between seeds, in points, on top of the rows' sampling noise.
SEED_DEVIATIONS = (0, 0.5, 1, 2)
MAX_FALSE_WINS = 6
#: A tenth of what `compare` draws, which makes the test a little noisier here than it really is.
RESAMPLES = 1000
TRIALS_PER_WEIGHTS = 100


def draw_correct(rng: np.random.Generator, n: int, seeds: int, deviation: float) -> np.ndarray:
    """Draw whether each run gets each row right, as `[trials, methods, seeds, rows]`."""
    shapes = [(1, 1, n), (2, 1, n), (2, seeds, n)]
    difficulty = sum(
        variance**0.5 * rng.standard_normal((TRIALS_PER_WEIGHTS, *shape), dtype=np.float32)
        for variance, shape in zip((0.8, 0.1, 0.1), shapes, strict=True)
    )
    accuracy = rng.normal(ACCURACY[n], deviation, (TRIALS_PER_WEIGHTS, 2, seeds, 1))
    return difficulty < ndtri(np.clip(accuracy / 100, 0, 1))


def p_values(rng: np.random.Generator, correct: np.ndarray) -> np.ndarray:
    """Return `[trials, 3]` p-values: gluetune's test, Welch's over seeds, and a bootstrap over rows."""
    *_, seeds, n = correct.shape
    weights = rng.standard_exponential((n, RESAMPLES), dtype=np.float32)
    weights *= 100 / weights.sum(axis=0)
    resampled = (correct.reshape(-1, n).astype(np.float32) @ weights).reshape(-1, 2, seeds, RESAMPLES)
    found = []
    for trial, scores, draws in zip(correct, 100 * correct.mean(axis=-1), resampled, strict=True):
        gap = scores[0].mean() - scores[1].mean()
        noise = VarianceComponents.of(*map(SeedScores, scores, draws), units=n, one_row=100 / n)
        # Seeds with identical predictions count as one run, which only the full test handles.
        ours = from_predictions(trial) if (trial == trial[:, :1]).all(axis=(1, 2)).any() else noise.p(gap)
        welch = t_test(gap, noise.seed_variance, noise.seed_df) if noise.seed_variance else 1
        found.append([ours, welch, t_test(gap, noise.row_variance, n - 1)])
    return np.array(found)


def t_test(gap: float, variance: float, degrees_of_freedom: float) -> float:
    return 2 * stdtr(degrees_of_freedom, -abs(gap) / variance**0.5) if variance else 1


def from_predictions(correct: np.ndarray) -> float:
    """Return one trial's p-value through the full code path of `compare`."""
    _, seeds, n = correct.shape
    task = Task("made up", "class", ("text",), ("accuracy",), ("{text}",), ("no", "yes"))
    examples = [Example(str(row), {}, "yes") for row in range(n)]
    answers = np.where(correct, "yes", "no").reshape(-1, n).tolist()
    runs = paired_bootstrap([[Answers(task, examples, run)] for run in answers])
    return difference(runs[:seeds], runs[seeds:]).p


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3000, help="for each spread of the seeds")
    trials = parser.parse_args().trials
    print(f"False wins (%) in {trials:,} trials, at the worst of the seed deviations {SEED_DEVIATIONS}\n")
    print("| Rows | Seeds | `compare` | Seeds only | Rows only |\n|--:|--:|--:|--:|--:|")
    worst = p_error = 0.0
    for n in ACCURACY:
        for seeds in SEEDS:
            rng = np.random.default_rng([n, seeds])
            rates = []
            for deviation in SEED_DEVIATIONS:
                found = []
                for _ in range(0, trials, TRIALS_PER_WEIGHTS):
                    correct = draw_correct(rng, n, seeds, deviation)
                    found.append(p_values(rng, correct))
                rates.append(100 * (np.vstack(found) < ALPHA).mean(axis=0))
                p_error = max(p_error, abs(from_predictions(correct[0]) - found[-1][0, 0]))
            highest = np.max(rates, axis=0)
            worst = max(worst, highest[0])
            print(f"| {n} | {seeds} | {' | '.join(f'{rate:.1f}' for rate in highest)} |", flush=True)
    print(f"\nOn trials repeated from their predictions, p moved by at most {p_error:.3f}.")
    sys.exit(int(worst > MAX_FALSE_WINS))


if __name__ == "__main__":
    main()
