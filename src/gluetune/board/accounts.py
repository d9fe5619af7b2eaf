"""Manage entrants and their tokens, for `board invite`, `revoke` and `reissue`."""

import hashlib
import re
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
from gluetune.board.schemas import clean_name
from gluetune.board.store import MANIFEST, Board
from gluetune.data.tables.cells import as_text
from gluetune.data.tables.options import TableOptions
from gluetune.data.tables.reading import read_table
from gluetune.data.tables.writing import check_writable, unescape_cell, write_table
from gluetune.errors import UsageError, unknown
from gluetune.messages import Notice
from gluetune.recipes.arguments import Keywords, PathLike, parse


class Invited(BaseModel):
    """The names that `invite` added, and the file that holds their tokens."""

    names: list[str]
    out: str
    warnings: list[Notice]


class Access(BaseModel):
    """An entrant's name and their new token, which is None once it is revoked."""

    name: str
    token: str | None


def invite(
    folder: PathLike, roster: Any, *, out: PathLike, overwrite: bool = False, **table: Unpack[TableOptions]
) -> Invited:
    """Add the roster's new names as entrants, and write their tokens to a file.

    Args:
        folder: The board's folder.
        roster: A table, as a path or in memory, with a `name` column.
        out: The file for the names and tokens. It is the only copy, because the board stores hashes.
        overwrite: Replace `out` if it exists.
        **table: Options for reading the roster, such as `sheet`.

    Returns:
        The names that were added. Those invited before keep their tokens.
    """
    _, table = parse(Keywords, table)
    target = Path(out)
    check_writable(target)
    check_output(target, [roster, Path(folder, MANIFEST)], overwrite=overwrite)
    names = _read_roster(roster, table)
    with Board(folder) as board, board.writing() as (session, _):
        known = set(session.scalars(select(Entrant.folded_name)))
        tokens = {name: _new_token() for name in names if fold_name(name) not in known}
        if not tokens:
            raise UsageError(
                "already_invited",
                "Everyone on the roster is already invited. For a lost token, use `gluetune board reissue`.",
            )
        session.add_all(
            Entrant(name=name, folded_name=fold_name(name), token_hash=_hashed(token))
            for name, token in tokens.items()
        )
        session.flush()
        # The tokens are written before the commit, so that no account exists whose token is lost.
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(0o600)
        target.chmod(0o600)  # write_table keeps this mode, so no other user can ever read the file.
        write_table(target, ({"name": name, "token": token} for name, token in tokens.items()))
    message = f"{len(names) - len(tokens):,} of the names were invited before, and keep their tokens."
    warnings = [Notice("already_invited", message)] if len(tokens) < len(names) else []
    return Invited(names=list(tokens), out=str(target), warnings=warnings)


def revoke(folder: PathLike, name: str) -> Access:
    """End the access of the entrant `name` to the board in `folder`. Their submissions stay."""
    return _set_token(folder, name, None)


def reissue(folder: PathLike, name: str) -> Access:
    """Replace the token of the entrant `name`, and return the new one. Submissions and spent quota stay."""
    return _set_token(folder, name, _new_token())


def authenticate(board: Board, token: str | None) -> Entrant:
    """Return the entrant who holds `token`, or raise a `bad_token` error."""
    with board.reading() as session:
        entrant = session.scalar(select(Entrant).where(Entrant.token_hash == _hashed((token or "").strip())))
    if entrant is None:
        raise bad_token()
    return entrant


def token_in(pasted: str) -> str:
    """Return the token in pasted text, which may bring along a name, quote marks or invisible characters."""
    found = set(re.findall(r"gt_[0-9a-f]{40}", pasted))
    return found.pop() if len(found) == 1 else pasted.strip()


def bad_token() -> UsageError:
    """Return the error for a token that belongs to no entrant."""
    return UsageError(
        "bad_token", "The token is missing, mistyped or revoked. The organiser can issue another."
    )


def find_entrant(session: Session, name: str) -> Entrant:
    """Return the entrant or baseline called `name`, ignoring letter case and spacing."""
    entrants = {entrant.folded_name: entrant for entrant in session.scalars(select(Entrant))}
    if fold_name(name) not in entrants:
        raise unknown("entrant", name, (entrant.name for entrant in entrants.values()))
    return entrants[fold_name(name)]


def validate_name(text: str, place: str) -> str:
    """Return `text` as a clean name, or refuse it with a message that starts with `place`."""
    try:
        if not fold_name(name := clean_name(text)):
            raise ValueError("it is blank")
    except ValueError as error:
        raise UsageError(
            "bad_name", f"{place}: {text!r:.100} cannot be a name: {error}. Correct it."
        ) from None
    return name


def fold_name(name: str) -> str:
    """Normalise a name's case, spacing and invisible characters, so that look-alikes compare equal."""
    visible = "".join(each for each in name if unicodedata.category(each) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def _read_roster(roster: Any, options: TableOptions) -> list[str]:
    """Return the roster's names in order, refusing a blank or repeated one."""
    table = read_table(roster, options, expect=["name"])
    if table.find("name") is None:
        raise UsageError(
            "missing_column",
            f"{table.name} has no `name` column among {quoted(table.columns)}. Put `name` above the names, "
            "and quote marks around those with a comma, or give the header's row with --header.",
        )
    rows: dict[str, tuple[str, int]] = {}
    for index, cell in enumerate(table.cells("name")):
        if len(table.columns) == 1 and not fold_name(as_text(cell)):
            continue
        name = validate_name(unescape_cell(as_text(cell)), table.place(index))
        if earlier := rows.get(fold_name(name)):
            raise UsageError(
                "repeated_name",
                f"{table.place(index)}: {name!r} is also in row {earlier[1]}. Make the names differ.",
            )
        rows[fold_name(name)] = name, table.row_numbers[index]
    return [name for name, _ in rows.values()]


def _set_token(folder: PathLike, name: str, token: str | None) -> Access:
    """Store the hash of an entrant's new token, or remove their token if it is None."""
    with Board(folder) as board, board.writing() as (session, _):
        entrant = find_entrant(session, name)
        if entrant.baseline:
            raise UsageError("not_an_entrant", f"{entrant.name!r} is a baseline, and has no token.")
        entrant.token_hash = token and _hashed(token)
    return Access(name=entrant.name, token=token)


def _new_token() -> str:
    # The prefix keeps a spreadsheet from taking it for a number.
    return f"gt_{secrets.token_hex(20)}"


def _hashed(token: str) -> str:
    """Return a token's SHA-256. Its 160 random bits need neither a salt nor a slow hash."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
