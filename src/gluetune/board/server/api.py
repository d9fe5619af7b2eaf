"""The JSON API. It takes a token only in a header, which a form on another site cannot send."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request
from fastapi.responses import FileResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from gluetune.board import submissions
from gluetune.board.models import Entrant
from gluetune.board.schemas import Account, Details, Failure, Ranking, Receipt, Rules
from gluetune.board.server.receiving import read_details, receive_upload
from gluetune.board.server.security import read_form
from gluetune.board.server.state import Server, ServerState
from gluetune.errors import UsageError

router = APIRouter(responses={"4XX": {"model": Failure}, "503": {"model": Failure}})

_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_UPLOAD: dict[str, Any] = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": {"type": "string", "format": "binary", "description": "A table of predictions, or a zip."},
        **Details.model_json_schema()["properties"],
        "key": {
            "type": "string",
            "description": "Sending the same file with the same key again counts only once.",
        },
    },
}
_RENAMING: dict[str, Any] = {
    "type": "object",
    "required": ["method"],
    "properties": {"method": _UPLOAD["properties"]["method"]},
}


def _form_body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Describe a form for OpenAPI. Routes parse their forms themselves, after checking the token."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


class Health(BaseModel):
    status: Literal["ok"] = "ok"


async def _bearer(server: Server, credentials: _Credentials) -> Entrant:
    return await server.entrant(credentials.credentials if credentials else None)


Bearer = Annotated[Entrant, Depends(_bearer)]


async def _may_see_rankings(server: Server, credentials: _Credentials) -> None:
    """Require a token if the board shows its rankings only to members."""
    if (await asyncio.to_thread(server.board.state)).members_only:
        await _bearer(server, credentials)


#: The empty alternative says that the token is needed only on some boards.
_RANKING_ROUTE: dict[str, Any] = {
    "dependencies": [Depends(_may_see_rankings)],
    "openapi_extra": {"security": [{}]},
}


def download_response(server: ServerState) -> FileResponse:
    """Return a response that sends the board's download as `data.zip`."""
    return FileResponse(server.board.download.path, media_type="application/zip", filename="data.zip")


@router.get("/health")
def health(server: Server) -> Health:
    """Check that the server can reach its database."""
    server.board.state()
    return Health()


@router.get("/api/board")
def rules(server: Server) -> Rules:
    """Return the tasks, the quotas, the limits and the deadline."""
    return server.board.rules()


@router.get("/api/ranking", **_RANKING_ROUTE)
def public_ranking(server: Server) -> Ranking:
    """Rank the standing submissions on the public rows, best first."""
    return server.ranking("public")


@router.get("/api/ranking/private", **_RANKING_ROUTE)
def private_ranking(server: Server) -> Ranking:
    """Rank the nominated submissions on the private rows. It is refused until the board has closed."""
    return server.ranking("private")


@router.get(
    "/api/download", response_class=FileResponse, responses={200: {"content": {"application/zip": {}}}}
)
def download(server: Server, _: Bearer) -> FileResponse:
    """Send the training rows and the unlabelled test rows, as a zip."""
    return download_response(server)


@router.post("/api/submissions", openapi_extra=_form_body("multipart/form-data", _UPLOAD))
async def submit(server: Server, request: Request, entrant: Bearer) -> Receipt:
    """Score predictions. A rejected file costs no quota."""
    return await receive_upload(server, request, entrant)


@router.patch(
    "/api/submissions/{number}", openapi_extra=_form_body("application/x-www-form-urlencoded", _RENAMING)
)
async def rename(server: Server, request: Request, entrant: Bearer, number: int) -> Account:
    """Correct the method's name of one of your submissions."""
    async with read_form(request) as form:
        if "method" not in form:
            raise UsageError("bad_form", "The form has no `method`. Send the new name in that field.")
        method = read_details(form).method
    await asyncio.to_thread(submissions.rename, server.board, entrant, number, method)
    return await asyncio.to_thread(server.account, entrant)


@router.get("/api/account")
def account(server: Server, entrant: Bearer) -> Account:
    """Return your submissions, your quota, your nomination and your places in the rankings."""
    return server.account(entrant)


@router.put("/api/nomination/{number}")
def nominate(server: Server, entrant: Bearer, number: int) -> Account:
    """Choose which of your submissions is scored on the private rows."""
    submissions.nominate(server.board, entrant, number)
    return server.account(entrant)


@router.delete("/api/nomination")
def withdraw_nomination(server: Server, entrant: Bearer) -> Account:
    """Go back to the default, which is the submission that stands at closing."""
    submissions.nominate(server.board, entrant, None)
    return server.account(entrant)
