"""Keep an entrant signed in with a cookie, and carry a refused form's message over to the next page."""

import secrets
from contextlib import suppress
from http import HTTPStatus

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from gluetune.board import accounts
from gluetune.board.models import Entrant
from gluetune.board.store import Board
from gluetune.errors import UsageError


class Refusal(BaseModel):
    """A form that was refused, kept in the database so that any server can show it after the redirect.

    Attributes:
        id: Goes into the page's address, so that the message shows on that page only.
        typed: What the entrant had typed, to fill the form in again.
    """

    id: str = Field(default_factory=lambda: secrets.token_hex(4))
    code: str
    message: str
    typed: dict[str, str] = {}


def cookie_name(board: Board) -> str:
    """Return the session cookie's name. It has the board's id, since browsers share cookies between ports."""
    return f"gluetune_{board.id}"


def session_token(board: Board, request: Request) -> str:
    """Return the token in the request's cookie, or an empty string."""
    return request.cookies.get(cookie_name(board), "")


def set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    """Set a cookie that scripts cannot read, and that stays on TLS if the request came that way."""
    response.set_cookie(name, value, httponly=True, secure=request.url.scheme == "https")


def expire_earlier_pages(board: Board, request: Request, response: Response) -> None:
    """Make Back load earlier pages afresh, so that an old receipt does not say that it still stands.

    Chromium keeps even `no-store` pages in its back/forward cache, until one of the site's cookies changes.
    """
    set_cookie(request, response, f"{cookie_name(board)}_changed", secrets.token_hex(4))


def viewer(board: Board, request: Request) -> Entrant | None:
    """Return the entrant who is signed in, or None for a visitor or a token that no longer works."""
    if token := session_token(board, request):
        with suppress(UsageError):
            return accounts.authenticate(board, token)
    return None


def to_entry(ending: str = "") -> Response:
    """Redirect to the entrant's page. The address is relative, so that it also holds behind a proxy."""
    return RedirectResponse(f"entry{ending}", HTTPStatus.SEE_OTHER)


def save_refusal(board: Board, entrant: Entrant, refusal: Refusal) -> None:
    """Store an entrant's latest refusal, in place of the one before."""
    with board.writing() as (session, _):
        session.get_one(Entrant, entrant.id).refusal = refusal.model_dump()


def load_refusal(board: Board, entrant: Entrant, refusal_id: str) -> Refusal | None:
    """Return the refusal with this id, unless a later refusal or submission has replaced it."""
    with board.reading() as session:
        stored = session.get_one(Entrant, entrant.id).refusal
    return Refusal(**stored) if stored and stored["id"] == refusal_id else None
