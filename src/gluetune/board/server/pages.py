"""The routes for people. Signing in puts the token in a cookie that scripts and other sites cannot use."""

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
from gluetune.board.server import figures
from gluetune.board.server.api import handout
from gluetune.board.server.failures import status_of
from gluetune.board.server.guards import check_form_secret, check_same_origin, form_secret, read_form
from gluetune.board.server.receiving import receive_upload
from gluetune.board.server.rendering import render
from gluetune.board.server.site import Site, TheSite
from gluetune.board.server.sorting import Order
from gluetune.board.uploads import ACCEPTED
from gluetune.board.views import Details, Part
from gluetune.errors import UsageError

router = APIRouter(include_in_schema=False)
_form_route = partial(router.post, dependencies=[Depends(check_same_origin)])

_STYLE = (files(__package__) / "templates" / "board.css").read_text(encoding="utf-8")


def _cookie(site: Site) -> str:
    # Browsers share cookies between ports, where other boards may be.
    return f"gluetune_{site.board.id}"


def _token(site: Site, request: Request) -> str:
    return request.cookies.get(_cookie(site), "")


async def _signed_in(site: TheSite, request: Request) -> Entrant:
    return await site.entrant(_token(site, request))


SignedIn = Annotated[Entrant, Depends(_signed_in)]


@router.get("/board.css")
async def style() -> Response:
    return Response(_STYLE, media_type="text/css")


@router.get("/")
def home(site: TheSite, request: Request, sort: str = "") -> Response:
    return _ranking(site, request, None, sort)


@router.get("/public")
def public(site: TheSite, request: Request, sort: str = "") -> Response:
    return _ranking(site, request, "public", sort)


@router.get("/rules")
def rules(site: TheSite, request: Request) -> Response:
    return render(request, "rules.html", rules=site.board.rules())


@router.get("/docs")
def docs(site: TheSite, request: Request) -> Response:
    """Drawn from the OpenAPI spec here, because the usual viewers load scripts from elsewhere."""
    return render(request, "docs.html", rules=site.board.rules(), spec=request.app.openapi())


@router.get("/entry")
def entry(site: TheSite, request: Request, receipt: str = "") -> Response:
    return _entry(site, request, receipt=receipt)


@router.get("/download")
async def download(site: TheSite, request: Request) -> Response:
    try:
        await _signed_in(site, request)
    except UsageError:
        return _to_entry()
    return handout(site)


@_form_route("/sign-in")
async def sign_in(site: TheSite, request: Request) -> Response:
    async with read_form(request) as form:
        token = str(form.get("token")).strip()
    try:
        await site.entrant(token)
    except UsageError as error:
        return await asyncio.to_thread(_entry, site, request, error)
    response = _to_entry()
    response.set_cookie(_cookie(site), token, httponly=True, secure=request.url.scheme == "https")
    return response


@_form_route("/sign-out")
async def sign_out(site: TheSite, request: Request) -> Response:
    async with read_form(request) as form:
        check_form_secret(_token(site, request), form)
    response = _to_entry()
    response.delete_cookie(_cookie(site))
    return response


@_form_route("/submit")
async def submit(site: TheSite, request: Request, entrant: SignedIn) -> Response:
    typed: dict[str, Any] = {}

    def check(form: FormData) -> None:
        check_form_secret(_token(site, request), form)
        typed.update({name: form[name] for name in Details.model_fields if name in form})

    try:
        receipt = await receive_upload(site, request, entrant, check)
    except UsageError as error:
        return await asyncio.to_thread(_entry, site, request, error, typed=typed)
    return _to_entry(f"?receipt={receipt.number}")


@_form_route("/nominate")
async def nominate(site: TheSite, request: Request, entrant: SignedIn) -> Response:
    async with read_form(request) as form:
        check_form_secret(_token(site, request), form)
        number = str(form.get("number", ""))[:9]
    await asyncio.to_thread(
        submissions.nominate, site.board, entrant, int(number) if number.isdecimal() else None
    )
    return _to_entry("#history")


def _to_entry(ending: str = "") -> Response:
    # Every link is relative, so the board also works under a proxy's path.
    return RedirectResponse(f"entry{ending}", HTTPStatus.SEE_OTHER)


def _ranking(site: Site, request: Request, part: Part | None, sort: str) -> Response:
    rules = site.board.rules()
    ranking = site.ranking(part or ("private" if rules.closed else "public"))
    order = Order(rules, sort)
    return render(
        request,
        "ranking.html",
        rules=rules,
        ranking=ranking,
        order=order,
        rows=order.sorted(ranking.rows),
        bars=figures.interval_scale(ranking),
        chart=figures.progress(ranking.records, rules),
    )


def _entry(
    site: Site,
    request: Request,
    error: UsageError | None = None,
    *,
    receipt: str = "",
    typed: dict[str, Any] | None = None,
) -> Response:
    page = partial(
        render,
        request,
        status=status_of(error) if error else HTTPStatus.OK,
        rules=site.board.rules(),
        error=error,
    )
    try:
        account = submissions.account(site.board, accounts.authenticate(site.board, _token(site, request)))
    except UsageError:
        return page("sign_in.html")
    return page(
        "entry.html",
        account=account,
        receipt=next((each for each in account.submissions if str(each.number) == receipt), None),
        typed=typed or dict(account.submissions[0] if account.submissions else ()),
        secret=form_secret(_token(site, request)),
        key=secrets.token_hex(16),
        accepted=ACCEPTED,
    )
