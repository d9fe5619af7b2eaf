"""A board behind nginx with TLS, on loopback, set up as the docs say."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from gluetune import RunError, board
from tests.support.boards import as_csv, serving, wait_for

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(NGINX is None, reason="nginx is not on PATH")]


def documented_server():
    page = (Path(__file__).parents[2] / "docs" / "board.md").read_text("utf-8")
    return re.search(r"```nginx\n(.*?)```", page, re.DOTALL)[1]


def accepts(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def tls_proxy(folder, upstream):
    """Run nginx in front of `upstream` with a throwaway certificate, and yield its address."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=board"
    request += " -addext subjectAltName=IP:127.0.0.1 -keyout board.key -out board.crt"
    subprocess.run(request.split(), cwd=folder, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = documented_server()
    here = {
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/ssl/": f"{folder}/",
        "http://127.0.0.1:8000": upstream,
    }
    for documented, local in here.items():
        assert documented in server
        server = server.replace(documented, local)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid nginx.pid; events {{}} http "
        f"{{ access_log off; {scratch} {server} }}"
    )
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_for(lambda: process.poll() is not None or accepts(port))
            assert process.poll() is None
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()


def test_an_entrant_signs_in_and_uploads_through_a_tls_proxy(contest, browser, tmp_path, monkeypatch):
    made = contest(members_only=True, max_upload_mb=3)
    with (
        serving(made.folder, tmp_path / "log", "--workers", "1") as (upstream, _),
        tls_proxy(tmp_path, upstream) as url,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        page, visited = context.new_page(), []
        page.on("request", lambda request: visited.append(request.url))
        page.goto(url)
        page.get_by_label("Token").fill(made.tokens["Ada"])
        page.get_by_role("button", name="Sign in").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the data").click()
        assert download.value.path().read_bytes() == (made.folder / "download.zip").read_bytes()
        flags = {(each["secure"], each["httpOnly"], each["sameSite"]) for each in context.cookies()}
        assert flags == {(True, True, "Lax")}

        def upload(content):
            page.get_by_label("Predictions").set_input_files(
                {"name": "a.csv", "mimeType": "text/csv", "buffer": content}
            )
            with page.expect_navigation():
                page.get_by_role("button", name="Submit").click()

        upload(as_csv({"0": "eggs"}))
        expect(page.get_by_role("alert")).to_contain_text("Unknown label 'eggs'")
        upload(bytes(8_000_000))
        expect(page.get_by_role("alert")).to_contain_text("past the limit of 3 MB")
        # This is larger than the megabyte that nginx allows by default.
        padded = "".join(f"{key},{label},{'x' * 5000}\n" for key, label in made.answers(20).items())
        upload(f"id,prediction,notes\n{padded}".encode())
        expect(page.get_by_role("status")).to_contain_text(
            "Submission 1 stands, with a public score of 80.00"
        )
        page.get_by_role("link", name="Task and rules").click()
        expect(page.get_by_text(f"gluetune board download {url} ")).to_be_visible()
        assert all(address.startswith(url) for address in visited)

        # The command line verifies the certificate.
        monkeypatch.setenv("GLUETUNE_TOKEN", made.tokens["Boris"])
        with pytest.raises(RunError, match="CERTIFICATE_VERIFY_FAILED"):
            board.download(url, out=tmp_path / "data")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "board.crt"))
        assert board.download(url, out=tmp_path / "data").files == ["test.csv"]
        (tmp_path / "mine.csv").write_bytes(made.file(10))
        assert board.submit(url, tmp_path / "mine.csv").score == 90
        page.goto(url)
        expect(page.get_by_text("You are number 2 of 2")).to_be_visible()
