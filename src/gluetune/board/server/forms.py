"""Handle the pages' forms. Each one ends in a redirect, so Back and Reload never send it again."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import FormData

from gluetune.board import accounts, submissions
from gluetune.board.models import Entrant
from gluetune.board.schemas import MAX_LINK, Details
from gluetune.board.server import sessions
from gluetune.board.server.receiving import read_details, receive_upload
from gluetune.board.server.security import check_csrf_token, check_same_origin, read_form
from gluetune.board.server.sessions import Refusal, cookie_name, session_token, to_entry
from gluetune.board.server.state import Server
from gluetune.board.store import Board
from gluetune.errors import UsageError


class _FormRoute(APIRoute):
    """A route that refuses other sites' forms, and turns any other refusal into a redirect that shows it."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def redirecting(request: Request) -> Response:
            check_same_origin(request)
            request.state.typed = {}
            board = request.app.state.server.board
            try:
                response = await handle(request)
            except UsageError as error:
                response = await asyncio.to_thread(_to_refusal, board, request, error)
            sessions.expire_earlier_pages(board, request, response)
            return response

        return redirecting


def _to_refusal(board: Board, request: Request, error: UsageError) -> Response:
    """Redirect to the entrant's page, with an address that makes it show `error`."""
    if (entrant := sessions.viewer(board, request)) is None:
        return to_entry("?problem=signed_out")
    if error.code == "cross_site":
        return to_entry("?problem=stale_form")
    refusal = Refusal(code=error.code, message=error.message, typed=request.state.typed)
    sessions.save_refusal(board, entrant, refusal)
    return to_entry(f"?refusal={refusal.id}")


router = APIRouter(include_in_schema=False, route_class=_FormRoute)


async def _signed_in(server: Server, request: Request) -> Entrant:
    return await server.entrant(session_token(server.board, request))


SignedIn = Annotated[Entrant, Depends(_signed_in)]


@router.post("/sign-in")
async def sign_in(server: Server, request: Request) -> Response:
    """Check the token that was typed, and keep it in the session's cookie."""
    try:
        async with read_form(request) as form:
            token = accounts.token_in(str(form.get("token")))
        await server.entrant(token)
    except UsageError:
        return to_entry("?problem=wrong_token")
    response = to_entry()
    sessions.set_cookie(request, response, cookie_name(server.board), token)
    return response


@router.post("/sign-out")
async def sign_out(server: Server, request: Request) -> Response:
    """Remove the session's cookie."""
    async with read_form(request) as form:
        check_csrf_token(session_token(server.board, request), form)
    response = to_entry()
    response.delete_cookie(cookie_name(server.board))
    return response


@router.post("/submit")
async def submit(server: Server, request: Request, entrant: SignedIn) -> Response:
    """Score an uploaded file, and redirect to its receipt."""

    def check(form: FormData) -> None:
        check_csrf_token(session_token(server.board, request), form)
        request.state.typed = {name: str(form.get(name, ""))[:MAX_LINK] for name in Details.model_fields}

    receipt = await receive_upload(server, request, entrant, check)
    return to_entry(f"?receipt={receipt.number}")


@router.post("/nominate")
async def nominate(server: Server, request: Request, entrant: SignedIn) -> Response:
    """Nominate the submission in the form's `number`, or withdraw the nomination if there is none."""
    async with read_form(request) as form:
        check_csrf_token(session_token(server.board, request), form)
        number, receipt = _number(form, "number"), _number(form, "receipt")
    await asyncio.to_thread(submissions.nominate, server.board, entrant, number)
    return to_entry(f"?receipt={receipt}" if receipt else "#history")


@router.post("/rename")
async def rename(server: Server, request: Request, entrant: SignedIn) -> Response:
    """Correct the method's name of the submission in the form's `number`."""
    async with read_form(request) as form:
        check_csrf_token(session_token(server.board, request), form)
        number, method = _number(form, "number") or 0, read_details(form).method
    await asyncio.to_thread(submissions.rename, server.board, entrant, number, method)
    return to_entry(f"#submission-{number}")


def _number(form: FormData, field: str) -> int | None:
    text = str(form.get(field, ""))[:9]
    return int(text) if text.isdecimal() else None
