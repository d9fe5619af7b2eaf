"""The HTML pages: the rankings, the task and its rules, an entrant's page and the list of API routes."""

import secrets
from http import HTTPStatus
from importlib.resources import files

from fastapi import APIRouter, Request, Response

from gluetune.board.diagnosis import ACCEPTED
from gluetune.board.server import sessions, task_page
from gluetune.board.server.api import download_response
from gluetune.board.server.errors import status_of
from gluetune.board.server.ranking_page import SortOrder, interval_scale, progress
from gluetune.board.server.rendering import render
from gluetune.board.server.security import csrf_token
from gluetune.board.server.sessions import Refusal
from gluetune.board.server.state import Server, ServerState

router = APIRouter(include_in_schema=False)

_STYLE = (files(__package__) / "templates" / "board.css").read_text(encoding="utf-8")
#: Refusals that need no stored message, by the word in the page's address.
_PROBLEMS = {
    "wrong_token": Refusal(
        code="bad_token",
        message="That token is mistyped, or is no longer valid. Paste all of it, starting with gt_, or ask "
        "the organiser for a new one.",
    ),
    "signed_out": Refusal(
        code="bad_token", message="You are no longer signed in, so nothing was saved. Sign in, and try again."
    ),
    "stale_form": Refusal(
        code="cross_site", message="That page was out of date, so nothing was saved. Try again on this one."
    ),
}


@router.get("/board.css")
async def style() -> Response:
    return Response(_STYLE, media_type="text/css")


@router.get("/")
@router.get("/public")
def ranking_page(server: Server, request: Request, sort: str = "") -> Response:
    """Show the public ranking or, at `/` after closing, the final one."""
    rules, entrant = server.board.rules(), sessions.viewer(server.board, request)
    if rules.members_only and entrant is None:
        return _sign_in_page(server, request, for_ranking=True)
    ranking = server.ranking(
        "private" if rules.closed and not request.url.path.endswith("/public") else "public"
    )
    order = SortOrder(rules, sort)
    return render(
        request,
        "ranking.html",
        rules=rules,
        ranking=ranking,
        lead=task_page.lead(rules),
        mine=next((row for row in ranking.rows if entrant and row.name == entrant.name), None),
        order=order,
        rows=order.sorted(ranking.rows),
        bars=interval_scale(ranking),
        chart=progress(ranking.records, rules),
    )


@router.get("/rules")
def rules(server: Server, request: Request) -> Response:
    """Describe the task and the rules. Like the download, the organiser's rows are only for entrants."""
    rules, signed_in = server.board.rules(), sessions.viewer(server.board, request) is not None
    guides = [task_page.guide(server.board.download, task, signed_in=signed_in) for task in rules.tasks]
    return render(request, "rules.html", rules=rules, about=task_page.markdown(rules.about), guides=guides)


@router.get("/docs")
def docs(server: Server, request: Request) -> Response:
    """List the API's routes from its OpenAPI spec. The usual viewers would load scripts from elsewhere."""
    return render(request, "docs.html", rules=server.board.rules(), spec=request.app.openapi())


@router.get("/entry")
def entry(
    server: Server, request: Request, receipt: str = "", refusal: str = "", problem: str = ""
) -> Response:
    """Show the entrant's page, with the receipt or the refusal that the address names."""
    if (entrant := sessions.viewer(server.board, request)) is None:
        return _sign_in_page(server, request, _PROBLEMS.get(problem))
    error = sessions.load_refusal(server.board, entrant, refusal) if refusal else None
    if problem == "stale_form":
        error = _PROBLEMS[problem]
    account = server.account(entrant)
    return render(
        request,
        "entry.html",
        status=status_of(error.code) if error else HTTPStatus.OK,
        rules=server.board.rules(),
        error=error,
        account=account,
        receipt=next((each for each in account.submissions if str(each.number) == receipt), None),
        typed=(error and error.typed) or dict(account.submissions[0] if account.submissions else ()),
        secret=csrf_token(sessions.session_token(server.board, request)),
        key=secrets.token_hex(16),
        accepted=ACCEPTED,
    )


@router.get("/download")
def download(server: Server, request: Request) -> Response:
    """Send the data to a signed-in entrant, and anyone else to the sign-in page."""
    return download_response(server) if sessions.viewer(server.board, request) else sessions.to_entry()


@router.get("/sign-in")
@router.get("/sign-out")
@router.get("/submit")
@router.get("/nominate")
@router.get("/rename")
async def form_address() -> Response:
    """Send someone who opens a form's address, from a bookmark or by guessing, to the page with the form."""
    return sessions.to_entry()


def _sign_in_page(
    server: ServerState, request: Request, error: Refusal | None = None, *, for_ranking: bool = False
) -> Response:
    """Render the sign-in form. A cookie that is still there holds a token that was reissued or revoked."""
    return render(
        request,
        "sign_in.html",
        status=status_of(error.code) if error else HTTPStatus.OK,
        rules=server.board.rules(),
        error=error,
        replaced=bool(sessions.session_token(server.board, request)),
        for_ranking=for_ranking,
    )
