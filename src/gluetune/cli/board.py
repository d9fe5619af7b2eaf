"""The `gluetune board` commands, for hosting and entering a leaderboard."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from gluetune import board
from gluetune.cli import flags, printing
from gluetune.cli.flags import Flag, Output, command
from gluetune.errors import UsageError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from gluetune.board.schemas import Rules, Scores, TaskSummary

app = typer.Typer(help="Host or enter a leaderboard over hidden test labels.", no_args_is_help=True)


def _argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


_FOLDER = Annotated[str, _argument("FOLDER", "The board's folder.")]
_NAME = Annotated[str, _argument("NAME", "The name that the ranking shows.")]
_URL = Annotated[str, _argument("URL", "The board's address. Your token is in GLUETUNE_TOKEN.")]
_FILE = Annotated[str, _argument("FILE", "A table of predictions or, for several tasks, a zip or a folder.")]
_TIME_HELP = "With a time zone: '2031-03-01 17:00 Europe/Berlin'."
_CREATE = {
    "split": Flag(str, "NAME", "The split to hide. By default, your test split, or else validation."),
    "private": Flag(
        float,
        "SHARE",
        "The fraction of the hidden rows that counts only for the final ranking. By default, 0.7.",
    ),
    "closes": Flag(str, "TIME", f"The deadline. {_TIME_HELP}"),
    "per_day": Flag(int, "N", "An entrant's scored submissions in any 24 hours. By default, 5."),
    "total": Flag(int, "N", "An entrant's scored submissions in all. By default, 50."),
    "database": Flag(str, "URL", "An empty PostgreSQL database, in place of SQLite in the folder."),
    "title": Flag(str, "TEXT", "The pages' heading."),
    "max_upload_mb": Flag(int, "N", "The largest upload. By default, it follows the test rows' size."),
}
_SERVE = {
    "host": Flag(str, "H", "The address to listen on. By default, 127.0.0.1: this machine only."),
    "port": Flag(int, "N", "The port to listen on. By default, 8000."),
    "workers": Flag(int, "N", "Processes that score uploads. By default, 2 to 4."),
}
_DETAILS = {
    "method": Flag(str, "NAME", "The method's name."),
    "paper": Flag(str, "URL", "A link to the paper."),
    "code": Flag(str, "URL", "A link to the code."),
    "extra_data": Flag(bool, None, "Data beyond the training rows was used."),
}
_ALLOW_HTTP = {"allow_http": Flag(bool, None, "Send your token unencrypted to another machine.")}
_CORRECT = {
    "task": Flag(str, "NAME", "The task, if the board has several."),
    "split": Flag(str, "NAME", "For MNLI, test_matched or test_mismatched."),
    "own_ids": Flag(bool, None, "The ids are those of your own file, not the download's."),
}
_READING = {name: flags.DATA[name] for name in ("sheet", "encoding", "separator", "header")}


def _scored_by(task: "TaskSummary") -> str:
    return ", ".join(task.metrics) + ("" if task.positive is None else f" (positive class {task.positive})")


def _output(result: "BaseModel", *lines: str) -> Output:
    return Output(result.model_dump(mode="json"), "\n".join(lines))


def _format_scores(scores: "Scores") -> str:
    span = " to ".join(map(printing.figure, scores.interval or ()))
    return printing.figure(scores.score) + (f" (95% interval {span})" if span else "")


def _closing(rules: "Rules") -> str:
    """Return a sentence that says when the board closes or closed."""
    from gluetune.board.deadlines import format_time

    if rules.closes is None:
        return "The board has no deadline."
    return (
        f"The board {'closed' if rules.closed else 'closes'} on {format_time(rules.closes, rules.time_zone)}."
    )


@app.command()
@command(_CREATE | flags.METRIC | flags.DATA)
def create(
    folder: _FOLDER,
    tasks: Annotated[list[str], _argument("TASK...|SUITE", "Labelled tasks, or glue or superglue.")],
    **given: Any,
) -> Output:
    """Make a board, and hide its test labels."""
    made = board.create(folder, tasks, **given)
    printing.warn(made.warnings)
    rows = [[each.name, f"{each.rows:,}", f"{each.public_rows:,}", _scored_by(each)] for each in made.tasks]
    return _output(
        made,
        *printing.table([["task", "hidden rows", "public", "scored by"], *rows]),
        _closing(made),
        f"Next: gluetune board invite {folder} ROSTER --out tokens.csv, then gluetune board serve {folder}",
    )


@app.command()
@command(
    {"out": Flag(str, "TOKENS.csv", "A new file, for names and tokens.", required=True)}
    | flags.OVERWRITE_FILE
    | _READING
)
def invite(
    folder: _FOLDER,
    roster: Annotated[str, _argument("ROSTER", "A table with a `name` column.")],
    *,
    out: str,
    **given: Any,
) -> Output:
    """Give entrants their tokens."""
    invited = board.invite(folder, roster, out=out, **given)
    printing.warn(invited.warnings)
    return _output(invited, f"Invited {len(invited.names):,}. {out} has the only copy of their tokens.")


@app.command()
@command(_SERVE)
def serve(folder: _FOLDER, **given: Any) -> Output:
    """Serve the pages and the API until interrupted."""
    return Output({"url": board.serve(folder, **given)}, "")


@app.command()
@command({})
def close(folder: _FOLDER) -> Output:
    """End submissions now, and show the private ranking."""
    rules = board.close(folder)
    return _output(
        rules, _closing(rules), f"Next: gluetune board results {folder} --private --out grades.csv"
    )


@app.command()
@command(
    {
        "private": Flag(bool, None, "The final ranking, once the board has closed."),
        "out": Flag(str, "FILE", "Write a table of grades, with a row for everyone who was invited."),
        **flags.OVERWRITE_FILE,
    }
)
def results(folder: _FOLDER, **given: Any) -> Output:
    """Print the ranking."""
    ranking = board.results(folder, **given)
    tasks = list(dict.fromkeys(task for row in ranking.rows for task in row.tasks))
    tasks = tasks if len(tasks) > 1 else []

    def cells(scores: "Scores") -> list[str]:
        return [
            _format_scores(scores),
            *(printing.figure(scores.tasks[task]) if task in scores.tasks else "" for task in tasks),
        ]

    rows = [
        ["-".join(map(str, dict.fromkeys(row.ranks or ()))), row.name, *cells(row), row.method]
        for row in ranking.rows
    ]
    human = [["", "Human baseline", *cells(ranking.human), ""]] if ranking.human else []
    table = printing.table([["rank", "name", f"{ranking.part} score", *tasks, "method"], *human, *rows])
    return _output(ranking, *(table if rows else ["Nobody has submitted."]))


@app.command()
@command(
    {
        "out": Flag(str, "FOLDER", "The folder to write the files into.", required=True),
        "overwrite": Flag(bool, None, "Replace files in --out that differ from the board's."),
        **_ALLOW_HTTP,
    }
)
def download(url: _URL, *, out: str, **given: Any) -> Output:
    """Fetch the training rows and the unlabelled test rows."""
    from gluetune.board.client import next_steps

    got = board.download(url, out=out, **given)
    files = (printing.plain(f"{out}/{file}") for file in got.files)
    steps = (f"  {printing.plain(step)}" for step in next_steps(got, url, out))
    return _output(got, *files, _closing(got), "Next:", *steps)


@app.command()
@command(_DETAILS | _ALLOW_HTTP)
def submit(url: _URL, file: _FILE, **given: Any) -> Output:
    """Send predictions for the test rows."""
    receipt = board.submit(url, file, **given)
    outcome = (
        "stands: public score" if receipt.stands else "is saved, but not clearly better than your standing"
    )
    tasks = [[name, printing.figure(score)] for name, score in receipt.tasks.items()]
    return _output(
        receipt,
        f"Submission {receipt.number} {outcome} {_format_scores(receipt)}.",
        *(printing.table(tasks, "  ") if len(tasks) > 1 else []),
        f"Submissions left: {receipt.remaining} today, {receipt.remaining_in_total} in all.",
    )


@app.command()
@command(_DETAILS)
def baseline(folder: _FOLDER, name: _NAME, file: _FILE, **given: Any) -> Output:
    """Add or replace a baseline."""
    scores = board.baseline(folder, name, file, **given)
    return _output(scores, f"The baseline's public score is {_format_scores(scores)}.")


@app.command()
@command({"undo": Flag(bool, None, "Put the entry back on the rankings.")})
def hide(folder: _FOLDER, name: _NAME, **given: Any) -> Output:
    """Take an entry off the rankings."""
    entry = board.hide(folder, name, **given)
    return _output(entry, f"{entry.name} is {'hidden' if entry.hidden else 'shown'}.")


@app.command()
@command({"reopen": Flag(bool, None, "Reopen a board that has closed and shown its private scores.")})
def deadline(folder: _FOLDER, time: Annotated[str, _argument("TIME", _TIME_HELP)], **given: Any) -> Output:
    """Set or move the deadline."""
    rules = board.deadline(folder, time, **given)
    return _output(rules, _closing(rules))


@app.command()
@command(_CORRECT)
def correct(
    folder: _FOLDER,
    labels: Annotated[list[str], _argument("ID=LABEL...", "A test row's id in the download, and its label.")],
    **given: Any,
) -> Output:
    """Correct hidden labels, and score every submission again."""
    if malformed := [pair for pair in labels if "=" not in pair]:
        raise UsageError("bad_option", f"{malformed[0]!r} is not ID=LABEL. Write it like 17=positive.")
    done = board.correct(folder, dict(pair.split("=", 1) for pair in labels), **given)
    rows = [[each.id, each.own_id, each.old, each.new] for each in done.changes]
    table = printing.table([["id", "your id", "was", "is"], *rows])
    return _output(done, *table, f"Submissions scored again: {done.rescored:,}.")


@app.command()
@command({})
def revoke(folder: _FOLDER, name: _NAME) -> Output:
    """End an entrant's access."""
    access = board.revoke(folder, name)
    return _output(access, f"The token of {access.name} no longer works.")


@app.command()
@command({})
def reissue(folder: _FOLDER, name: _NAME) -> Output:
    """Replace an entrant's token, and print the new one."""
    access = board.reissue(folder, name)
    return _output(access, str(access.token))
