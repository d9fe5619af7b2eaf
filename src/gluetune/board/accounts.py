"""Entrants and their tokens: `board invite`, `revoke` and `reissue`."""

import hashlib
import secrets
import unicodedata
from pathlib import Path
from typing import Any, Unpack

from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from gluetune.analysis.submitted.cells import quoted
from gluetune.api.outputs import check_output
from gluetune.board.models import Entrant
from gluetune.board.store import MANIFEST, Board
from gluetune.board.views import one_line
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.reading import read_table
from gluetune.data.tables.writing import check_writable, unescape_cell, write_table
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice
from gluetune.recipes.arguments import Keywords, PathLike, parse


class Invited(BaseModel):
    names: list[str]
    out: str
    warnings: list[Notice]


class Access(BaseModel):
    name: str
    token: str | None


def invite(
    folder: PathLike, roster: Any, *, out: PathLike, overwrite: bool = False, **table: Unpack[TableOptions]
) -> Invited:
    """Give each new name in the `name` column of `roster` a token. `out` is the only copy of the tokens."""
    _, table = parse(Keywords, table)
    target = Path(out)
    check_writable(target)
    check_output(target, [roster, Path(folder, MANIFEST)], overwrite=overwrite)
    names = _read_roster(roster, table)
    with Board(folder) as board, board.writing() as (session, _):
        known = set(session.scalars(select(Entrant.folded_name)))
        tokens = {name: _new_token() for name in names if folded(name) not in known}
        if not tokens:
            raise UsageError(
                "already_invited",
                "Everyone on the roster is already invited. For a lost token, use `gluetune board reissue`.",
            )
        session.add_all(
            Entrant(name=name, folded_name=folded(name), token_hash=_hashed(token))
            for name, token in tokens.items()
        )
        session.flush()
        # Before the commit, so that no account exists whose token was never written down.
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(0o600)
        target.chmod(0o600)  # The table takes this mode, so no other user can ever read it.
        write_table(target, ({"name": name, "token": token} for name, token in tokens.items()))
    message = f"{len(names) - len(tokens):,} of the names were invited before, and keep their tokens."
    warnings = [Notice("already_invited", message)] if len(tokens) < len(names) else []
    return Invited(names=list(tokens), out=str(target), warnings=warnings)


def revoke(folder: PathLike, name: str) -> Access:
    """End an entrant's access. Their submissions stay."""
    return _set_token(folder, name, None)


def reissue(folder: PathLike, name: str) -> Access:
    """Replace an entrant's token. Their submissions and spent quota stay."""
    return _set_token(folder, name, _new_token())


def authenticate(board: Board, token: str | None) -> Entrant:
    with board.reading() as session:
        entrant = session.scalar(select(Entrant).where(Entrant.token_hash == _hashed((token or "").strip())))
    if entrant is None:
        raise bad_token()
    return entrant


def bad_token() -> UsageError:
    return UsageError(
        "bad_token", "The token is missing, mistyped or revoked. The organiser can issue another."
    )


def named(session: Session, name: str) -> Entrant:
    entrants = {entrant.folded_name: entrant for entrant in session.scalars(select(Entrant))}
    if folded(name) not in entrants:
        raise unknown("entrant", name, (entrant.name for entrant in entrants.values()))
    return entrants[folded(name)]


def checked_name(text: str, place: str) -> str:
    try:
        if not folded(name := one_line(text)):
            raise ValueError("it is blank")
    except ValueError as error:
        raise UsageError(
            "bad_name", f"{place}: {text!r:.100} cannot be a name: {error}. Correct it."
        ) from None
    return name


def folded(name: str) -> str:
    visible = "".join(each for each in name if unicodedata.category(each) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def _read_roster(roster: Any, options: TableOptions) -> list[str]:
    table = read_table(roster, options, expect=["name"])
    if table.find("name") is None:
        raise UsageError(
            "missing_column",
            f"{table.name} has no `name` column among {quoted(table.columns)}. Put `name` above the names, "
            "and quote marks around those with a comma, or give the header's row with --header.",
        )
    rows: dict[str, tuple[str, int]] = {}
    for index, cell in enumerate(table.cells("name")):
        if len(table.columns) == 1 and not folded(as_text(cell)):
            continue
        name = checked_name(unescape_cell(as_text(cell)), table.place(index))
        if earlier := rows.get(folded(name)):
            raise UsageError(
                "repeated_name",
                f"{table.place(index)}: {name!r} is also in row {earlier[1]}. Make the names differ.",
            )
        rows[folded(name)] = name, table.row_numbers[index]
    return [name for name, _ in rows.values()]


def _set_token(folder: PathLike, name: str, token: str | None) -> Access:
    with Board(folder) as board, board.writing() as (session, _):
        entrant = named(session, name)
        if entrant.baseline:
            raise UsageError("not_an_entrant", f"{entrant.name!r} is a baseline, and has no token.")
        entrant.token_hash = token and _hashed(token)
    return Access(name=entrant.name, token=token)


def _new_token() -> str:
    # The prefix keeps a spreadsheet from taking it for a number.
    return f"gt_{secrets.token_hex(20)}"


def _hashed(token: str) -> str:
    """160 random bits cannot be guessed, so they need neither salt nor a slow hash."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
