"""How much an entrant who knows nothing gains from a board's scores.

    python benchmarks/board_vote.py

The entrant submits 49 random files and then their vote, in which each file counts for or against by how far
its score was from 50. The board has 3,000 binary rows, of which 900 are public. With every score shown the
same vote is scored directly. On the board, every file goes through its reader, its quota and its database.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import norm

from gluetune import board
from gluetune.board import deadlines, submissions
from gluetune.board.accounts import authenticate
from gluetune.board.schemas import Details
from gluetune.board.store import Board
from gluetune.board.uploads import read_upload
from gluetune.messages import log

ROWS, PUBLIC, PROBES, MOST_GAIN = 3000, 900, 49, 4
CLASSES = np.array(["no", "yes"])


def vote(files: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights @ (2 * files - 1) > 0


def likely_gain(standing: float) -> float:
    """Not standing tells something too: the file's mean gain, given that it missed the bar."""
    deviation = 50 / np.sqrt(PUBLIC)
    bar = standing / deviation + np.sqrt(2)
    return -deviation * norm.pdf(bar) / norm.cdf(bar)


def trial(seed: int, folder: Path) -> list[float]:
    """Points over 50: on the board in public and in private, and in public with every score shown."""
    generator = np.random.default_rng(seed)
    rows = [
        {"text": f"row {row}", "label": str(label)}
        for row, label in enumerate(generator.choice(CLASSES, ROWS))
    ]
    board.create(folder, rows, per_day=PROBES + 1, seed=seed)
    board.invite(folder, [{"name": "voter"}], out=folder / "tokens.csv")
    files = generator.integers(2, size=(PROBES, ROWS))
    with Board(folder) as opened:
        entrant = authenticate(opened, board.reissue(folder, "voter").token)

        def submit(answers: np.ndarray) -> tuple[float, bool]:
            path = folder / "answers.csv"
            lines = (f"{row},{label}\n" for row, label in enumerate(CLASSES[answers.astype(int)]))
            path.write_text("id,prediction\n" + "".join(lines))
            upload = submissions.Upload(entrant, deadlines.now(), Details())
            receipt = submissions.record(opened, upload, read_upload(opened, path, path.name))
            return receipt.score - 50, receipt.stands

        shown = np.array([gain if stands else likely_gain(gain) for gain, stands in map(submit, files)])
        public_gain, _ = submit(vote(files, shown))
        hidden = opened.hidden_test()[1].tasks[0].rows["test"]
    board.close(folder)

    gold, public = np.array([(row.label == "yes", row.public) for row in hidden]).T
    assert public.sum() == PUBLIC
    every_score = 100 * (files == gold)[:, public].mean(axis=1) - 50
    undefended = 100 * (vote(files, every_score) == gold)[public].mean() - 50
    return [public_gain, board.results(folder, private=True).rows[0].score - 50, undefended]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=40)
    trials = parser.parse_args().trials
    log.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        gains = np.array([trial(seed, Path(scratch, str(seed))) for seed in range(trials)])
    print(f"Points over chance, as the mean of {trials} trials ± its standard error:")
    names = ("on the board, public", "on the board, private", "with every score shown, public")
    for name, column in zip(names, gains.T, strict=True):
        print(f"  {name:32}{column.mean():5.2f} ± {column.std(ddof=1) / np.sqrt(trials):.2f}")
    raise SystemExit(int(gains[:, 0].mean() >= MOST_GAIN))


if __name__ == "__main__":
    main()
