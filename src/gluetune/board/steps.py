"""The commands that lead an entrant from the download to a submission."""

import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath

from gluetune.board.views import Description, TaskSummary


def next_steps(board: Description, url: str, download: str) -> Iterator[str]:
    data = shlex.quote(download)
    if board.suite:
        yield _command(f"train TASK --data-dir {data}", board.tasks[0].train_options, "--out runs/TASK")
        yield _command(f"submission {board.suite} runs --data-dir {data} --out mine.zip")
        answer = "mine.zip"
    elif len(board.tasks) == 1:
        answer = "mine.csv"
        yield from _answering(board.tasks[0], download, "run", answer)
    else:
        answer = "mine"
        for task in board.tasks:
            yield from _answering(task, download, f"runs/{task.title}", f"{answer}/{task.title}.csv")
    yield _command("board submit", shlex.join([url, answer]))


def _answering(task: TaskSummary, download: str, run: str, answer: str) -> Iterator[str]:
    if task.is_benchmark:
        training = [task.name, "--data-dir", download]
        test = [*training, "--split", "test"]
    else:
        file = PurePosixPath(download, task.test_files[0])
        training, test = [str(file.parent)], [str(file)]
    if task.has_training_rows:
        yield _command("train", shlex.join(training), task.train_options, shlex.join(["--out", run]))
    yield _command(
        "predict", shlex.join([run if task.has_training_rows else "MODEL", *test, "--out", answer])
    )


def _command(*parts: str) -> str:
    return " ".join(["gluetune", *filter(None, parts)])
