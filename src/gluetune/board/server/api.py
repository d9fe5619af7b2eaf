"""The routes for programs. They take a token only in a header, which no other site can have sent."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request
from fastapi.responses import FileResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from gluetune.board import submissions
from gluetune.board.models import Entrant
from gluetune.board.server.receiving import receive_upload
from gluetune.board.server.site import Site, TheSite
from gluetune.board.store import DOWNLOAD
from gluetune.board.views import Account, Details, Failure, Ranking, Receipt, Rules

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


async def _bearer(site: TheSite, credentials: _Credentials) -> Entrant:
    return await site.entrant(credentials.credentials if credentials else None)


Bearer = Annotated[Entrant, Depends(_bearer)]


def handout(site: Site) -> FileResponse:
    return FileResponse(site.board.folder / DOWNLOAD, media_type="application/zip", filename="data.zip")


@router.get("/health")
def health(site: TheSite) -> Health:
    """Whether the server can reach its database."""
    site.board.state()
    return Health()


@router.get("/api/board")
def rules(site: TheSite) -> Rules:
    """The tasks, the quotas, the limits and the deadline."""
    return site.board.rules()


@router.get("/api/ranking")
def public_ranking(site: TheSite) -> Ranking:
    """The standing submissions on the public rows, best first."""
    return site.ranking("public")


@router.get("/api/ranking/private")
def private_ranking(site: TheSite) -> Ranking:
    """The nominated submissions on the private rows. It is refused until the board has closed."""
    return site.ranking("private")


@router.get(
    "/api/download", response_class=FileResponse, responses={200: {"content": {"application/zip": {}}}}
)
def download(site: TheSite, _: Bearer) -> FileResponse:
    """The training rows and the unlabelled test rows, as a zip."""
    return handout(site)


@router.post(
    "/api/submissions",
    openapi_extra={
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _UPLOAD}}}
    },
)
async def submit(site: TheSite, request: Request, entrant: Bearer) -> Receipt:
    """Score predictions. A rejected file costs no quota."""
    return await receive_upload(site, request, entrant)


@router.get("/api/account")
def account(site: TheSite, entrant: Bearer) -> Account:
    """Your submissions, your quota and your nomination."""
    return submissions.account(site.board, entrant)


@router.put("/api/nomination/{number}")
def nominate(site: TheSite, entrant: Bearer, number: int) -> Account:
    """Choose which of your submissions is scored on the private rows."""
    return submissions.nominate(site.board, entrant, number)


@router.delete("/api/nomination")
def withdraw_nomination(site: TheSite, entrant: Bearer) -> Account:
    """Go back to the default, which is the submission that stands at closing."""
    return submissions.nominate(site.board, entrant, None)
