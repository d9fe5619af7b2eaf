"""The HTML pages and their forms. Signing in puts the token in a cookie that scripts cannot read."""

import asyncio
import secrets
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import FormData

from gluetune.board import accounts, submissions
from gluetune.board.models import Entrant
from gluetune.board.schemas import Details
from gluetune.board.server.api import download_response
from gluetune.board.server.errors import status_of
from gluetune.board.server.ranking_page import SortOrder, interval_scale, progress
from gluetune.board.server.receiving import receive_upload
from gluetune.board.server.rendering import render
from gluetune.board.server.security import check_csrf_token, check_same_origin, csrf_token, read_form
from gluetune.board.server.state import Server, ServerState
from gluetune.board.uploads import ACCEPTED
from gluetune.errors import UsageError

router = APIRouter(include_in_schema=False)
_form_route = partial(router.post, dependencies=[Depends(check_same_origin)])

_STYLE = (files(__package__) / "templates" / "board.css").read_text(encoding="utf-8")


def _cookie(server: ServerState) -> str:
    # Browsers share cookies between ports, where other boards may be.
    return f"gluetune_{server.board.id}"


def _token(server: ServerState, request: Request) -> str:
    return request.cookies.get(_cookie(server), "")


async def _signed_in(server: Server, request: Request) -> Entrant:
    return await server.entrant(_token(server, request))


SignedIn = Annotated[Entrant, Depends(_signed_in)]


@router.get("/board.css")
async def style() -> Response:
    return Response(_STYLE, media_type="text/css")


@router.get("/")
@router.get("/public")
def ranking_page(server: Server, request: Request, sort: str = "") -> Response:
    """Show the public ranking or, at `/` after closing, the final one."""
    rules = server.board.rules()
    ranking = server.ranking(
        "private" if rules.closed and not request.url.path.endswith("/public") else "public"
    )
    order = SortOrder(rules, sort)
    return render(
        request,
        "ranking.html",
        rules=rules,
        ranking=ranking,
        order=order,
        rows=order.sorted(ranking.rows),
        bars=interval_scale(ranking),
        chart=progress(ranking.records, rules),
    )


@router.get("/rules")
def rules(server: Server, request: Request) -> Response:
    return render(request, "rules.html", rules=server.board.rules())


@router.get("/docs")
def docs(server: Server, request: Request) -> Response:
    """List the API's routes from its OpenAPI spec. The usual viewers would load scripts from elsewhere."""
    return render(request, "docs.html", rules=server.board.rules(), spec=request.app.openapi())


@router.get("/entry")
def entry(server: Server, request: Request, receipt: str = "") -> Response:
    return _entry(server, request, receipt=receipt)


@router.get("/download")
async def download(server: Server, request: Request) -> Response:
    """Send the data to a signed-in entrant, and anyone else to the sign-in page."""
    try:
        await _signed_in(server, request)
    except UsageError:
        return _to_entry()
    return download_response(server)


@_form_route("/sign-in")
async def sign_in(server: Server, request: Request) -> Response:
    """Check the token that was typed, and keep it in a cookie."""
    async with read_form(request) as form:
        token = str(form.get("token")).strip()
    try:
        await server.entrant(token)
    except UsageError as error:
        return await asyncio.to_thread(_entry, server, request, error)
    response = _to_entry()
    response.set_cookie(_cookie(server), token, httponly=True, secure=request.url.scheme == "https")
    return response


@_form_route("/sign-out")
async def sign_out(server: Server, request: Request) -> Response:
    async with read_form(request) as form:
        check_csrf_token(_token(server, request), form)
    response = _to_entry()
    response.delete_cookie(_cookie(server))
    return response


@_form_route("/submit")
async def submit(server: Server, request: Request, entrant: SignedIn) -> Response:
    """Score an uploaded file and redirect to its receipt, or show the form again with the refusal."""
    typed: dict[str, Any] = {}

    def check(form: FormData) -> None:
        check_csrf_token(_token(server, request), form)
        typed.update({name: form[name] for name in Details.model_fields if name in form})

    try:
        receipt = await receive_upload(server, request, entrant, check)
    except UsageError as error:
        return await asyncio.to_thread(_entry, server, request, error, typed=typed)
    return _to_entry(f"?receipt={receipt.number}")


@_form_route("/nominate")
async def nominate(server: Server, request: Request, entrant: SignedIn) -> Response:
    """Nominate the submission in the form's `number`, or withdraw the nomination if there is none."""
    async with read_form(request) as form:
        check_csrf_token(_token(server, request), form)
        number = str(form.get("number", ""))[:9]
    chosen = int(number) if number.isdecimal() else None
    await asyncio.to_thread(submissions.nominate, server.board, entrant, chosen)
    return _to_entry("#history")


def _to_entry(ending: str = "") -> Response:
    # Every link is relative, so the board also works under a proxy's path.
    return RedirectResponse(f"entry{ending}", HTTPStatus.SEE_OTHER)


def _entry(
    server: ServerState,
    request: Request,
    error: UsageError | None = None,
    *,
    receipt: str = "",
    typed: dict[str, Any] | None = None,
) -> Response:
    """Render the entrant's page, or the sign-in page. `typed` refills the form after a refusal."""
    page = partial(
        render,
        request,
        status=status_of(error) if error else HTTPStatus.OK,
        rules=server.board.rules(),
        error=error,
    )
    try:
        account = submissions.account(
            server.board, accounts.authenticate(server.board, _token(server, request))
        )
    except UsageError:
        return page("sign_in.html")
    return page(
        "entry.html",
        account=account,
        receipt=next((each for each in account.submissions if str(each.number) == receipt), None),
        typed=typed or dict(account.submissions[0] if account.submissions else ()),
        secret=csrf_token(_token(server, request)),
        key=secrets.token_hex(16),
        accepted=ACCEPTED,
    )
