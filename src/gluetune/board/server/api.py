"""The JSON API. It takes a token only in a header, which a form on another site cannot send."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request
from fastapi.responses import FileResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from gluetune.board import submissions
from gluetune.board.models import Entrant
from gluetune.board.schemas import Account, Details, Failure, Ranking, Receipt, Rules
from gluetune.board.server.receiving import receive_upload
from gluetune.board.server.state import Server, ServerState
from gluetune.board.store import DOWNLOAD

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
            "description": "Sending the same file with the same key again only repeats its receipt.",
        },
    },
}


class Health(BaseModel):
    status: Literal["ok"] = "ok"


async def _bearer(server: Server, credentials: _Credentials) -> Entrant:
    return await server.entrant(credentials.credentials if credentials else None)


Bearer = Annotated[Entrant, Depends(_bearer)]


def download_response(server: ServerState) -> FileResponse:
    """Return a response that sends the board's download as `data.zip`."""
    return FileResponse(server.board.folder / DOWNLOAD, media_type="application/zip", filename="data.zip")


@router.get("/health")
def health(server: Server) -> Health:
    """Check that the server can reach its database."""
    server.board.state()
    return Health()


@router.get("/api/board")
def rules(server: Server) -> Rules:
    """Return the tasks, the quotas, the limits and the deadline."""
    return server.board.rules()


@router.get("/api/ranking")
def public_ranking(server: Server) -> Ranking:
    """Rank the standing submissions on the public rows, best first."""
    return server.ranking("public")


@router.get("/api/ranking/private")
def private_ranking(server: Server) -> Ranking:
    """Rank the nominated submissions on the private rows. It is refused until the board has closed."""
    return server.ranking("private")


@router.get(
    "/api/download", response_class=FileResponse, responses={200: {"content": {"application/zip": {}}}}
)
def download(server: Server, _: Bearer) -> FileResponse:
    """Send the training rows and the unlabelled test rows, as a zip."""
    return download_response(server)


@router.post(
    "/api/submissions",
    openapi_extra={
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _UPLOAD}}}
    },
)
async def submit(server: Server, request: Request, entrant: Bearer) -> Receipt:
    """Score predictions. A rejected file costs no quota."""
    return await receive_upload(server, request, entrant)


@router.get("/api/account")
def account(server: Server, entrant: Bearer) -> Account:
    """Return your submissions, your quota and your nomination."""
    return submissions.account(server.board, entrant)


@router.put("/api/nomination/{number}")
def nominate(server: Server, entrant: Bearer, number: int) -> Account:
    """Choose which of your submissions is scored on the private rows."""
    return submissions.nominate(server.board, entrant, number)


@router.delete("/api/nomination")
def withdraw_nomination(server: Server, entrant: Bearer) -> Account:
    """Go back to the default, which is the submission that stands at closing."""
    return submissions.nominate(server.board, entrant, None)
