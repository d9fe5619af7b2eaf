"""The application: routes, error handlers and headers around one open board."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from gluetune.board.server import api, failures, pages
from gluetune.board.server.guards import SafeHeaders
from gluetune.board.server.site import Site
from gluetune.board.store import Board
from gluetune.errors import GluetuneError


def application(board: Board, workers: int) -> FastAPI:
    site = Site(board, workers)
    app = FastAPI(
        title=board.description.title,
        summary="A leaderboard over hidden test labels.",
        version="1",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lambda _: site.running(),
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.site = site
    app.include_router(api.router)
    app.include_router(pages.router)
    app.add_middleware(SafeHeaders)
    for kind in (GluetuneError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, failures.answer)
    return app
