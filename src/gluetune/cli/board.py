"""The `gluetune board` commands, for hosting and entering a leaderboard."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gluetune import board
from gluetune.cli import flags, printing
from gluetune.cli.flags import Flag, Output, command
from gluetune.errors import UsageError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from gluetune.board.schemas import Receipt, Rules, Scores, TaskSummary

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
_ABOUT = {
    "about": Flag(str, "FILE.md", "A description of the task for entrants, in Markdown."),
    "contact": Flag(str, "TEXT", "How to reach the organiser, which every page shows."),
    "members_only": Flag(bool, None, "Show the rankings only to entrants who have signed in."),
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


def _least_gain(source: "Rules | Receipt") -> str:
    from gluetune.board.schemas import format_gain

    return format_gain(source.least_gain or 0, source.higher_is_better)


def _outcome(receipt: "Receipt") -> str:
    """Return the sentences that say whether a submission stands, and what that says about its score."""
    from gluetune.board.schemas import is_unbeatable

    score = _format_scores(receipt)
    if receipt.stands:
        return f"Submission {receipt.number} stands: public score {score}."
    if receipt.standing and receipt.standing > receipt.number:
        return f"Submission {receipt.number} was saved before. Submission {receipt.standing} stands: {score}."
    rule = ""
    if receipt.least_gain:
        rule = f" To be clearly better, it must gain {_least_gain(receipt)} and a standard error."
        if is_unbeatable(receipt.score, receipt.least_gain, receipt.higher_is_better):
            rule += " Even a perfect file cannot gain that much, so choose for yourself which one counts."
    return (
        f"Submission {receipt.number} is saved, but its score is not shown. It may be better or worse than "
        f"your standing {score}.{rule}"
    )


def _what_counts(receipt: "Receipt", url: str) -> list[str]:
    """Return the lines that say which submission counts for the final ranking, and how to change that."""
    if receipt.nominated is None:
        return []
    reason = ", because you nominated it" if receipt.nomination else ""
    lines = [f"Submission {receipt.nominated} will count for the final ranking{reason}."]
    if receipt.nominated != receipt.number:
        choice = "standing" if receipt.stands else receipt.number
        lines.append(
            f"To count submission {receipt.number} instead: gluetune board nominate {shlex.quote(url)} "
            f"{choice}"
        )
    return lines


@app.command()
@command(_CREATE | _ABOUT | flags.METRIC | flags.DATA)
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
        f"A new public score must gain at least {_least_gain(made)} to stand.",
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
        [
            str(row.position),
            "-".join(map(str, dict.fromkeys(row.ranks or ()))),
            row.name,
            *cells(row),
            row.method,
        ]
        for row in ranking.rows
    ]
    human = [["", "", "Human baseline", *cells(ranking.human), ""]] if ranking.human else []
    table = printing.table(
        [["position", "rank", "name", f"{ranking.part} score", *tasks, "method"], *human, *rows]
    )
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
    tasks = [[name, printing.figure(score)] for name, score in receipt.tasks.items()]
    return _output(
        receipt,
        _outcome(receipt),
        *(printing.table(tasks, "  ") if len(tasks) > 1 else []),
        *_what_counts(receipt, url),
        f"Submissions left: {receipt.remaining} today, {receipt.remaining_in_total} in all.",
    )


@app.command()
@command(_ALLOW_HTTP)
def nominate(
    url: _URL,
    number: Annotated[str, _argument("NUMBER|standing", "A submission, or whichever stands at closing.")],
    **given: Any,
) -> Output:
    """Choose which of your submissions counts for the final ranking."""
    if number != "standing" and not (number.isdecimal() and len(number) < 10):
        raise UsageError("bad_option", f"{number!r} is not a submission's number. Give one, or `standing`.")
    account = board.nominate(url, None if number == "standing" else int(number), **given)
    chosen = (
        f"Submission {account.nomination}" if account.nomination else "Whichever submission stands at closing"
    )
    return _output(account, f"{chosen} will count for the final ranking.")


@app.command()
@command(_ABOUT | {"everyone": Flag(bool, None, "Show the rankings to visitors again.")})
def edit(folder: _FOLDER, *, everyone: bool = False, **given: Any) -> Output:
    """Change the description, the contact, or who sees the rankings."""
    if everyone and given.setdefault("members_only", False):
        raise UsageError("bad_option", "Give --members-only or --everyone, not both.")
    rules = board.edit(folder, **given)
    return _output(
        rules,
        f"Description: {f'{len(rules.about):,} characters' if rules.about else 'none'}",
        f"Contact: {rules.contact or 'none'}",
        f"Rankings: shown to {'entrants only' if rules.members_only else 'everyone'}",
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
