import subprocess
import sys

import httpx
import pytest

from gluetune.board import creation
from tests.support.boards import serving


def test_the_api_page_lists_every_route(served):
    made = served()
    page, paths = made.http.get("/docs").text, made.http.get("/openapi.json").json()["paths"]
    assert len(paths) == 10
    assert all(f"{method.upper()} {path}<" in page for path, methods in paths.items() for method in methods)
    assert made.http.get("/health").json() == {"status": "ok"}


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(contest, database, tmp_path, monkeypatch):
    monkeypatch.setattr(creation, "REJECTIONS_PER_HOUR", 10_000)  # Or most files would never be read.
    made = contest(database=database)
    with serving(made.folder, tmp_path / "log", "--workers", "0") as (url, _):
        with httpx.Client(base_url=url) as http:
            made.send(made.file(), http=http).raise_for_status()
        checks = "not_a_server_error,status_code_conformance,response_schema_conformance,ignored_auth"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", "--checks", checks]
        command += [
            "--header",
            f"Authorization: Bearer {made.tokens['Ada']}",
            "--seed",
            "1",
            "--max-examples",
            "40",
        ]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    log = (tmp_path / "log").read_text()
    assert log.count("POST /api/submissions") > 40
    assert "Traceback" not in log
