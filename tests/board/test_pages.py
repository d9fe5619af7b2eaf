import asyncio
import re

import pytest
from fastapi import Request

from gluetune import UsageError, board
from gluetune.board.server.security import read_form
from tests.support.boards import as_csv, write_csv

MARKUP = '<img src=x onerror="alert(1)">'


def sign_in(made, name="Ada"):
    page = made.http.post("/sign-in", data={"token": f" {made.tokens[name]}\n"})
    return re.search(r'name="secret" value="(\w+)"', page.text)[1]


def test_names_methods_links_and_errors_stay_text(served):
    made = served(names=[MARKUP], title=MARKUP)
    made.send(made.file(), MARKUP, method=MARKUP, paper='https://x.org/"><img/src=x>')
    secret = sign_in(made, MARKUP)
    pages = [made.http.get(route) for route in ("/", "/rules", "/entry", "/docs", f"/?sort={MARKUP}")]
    pages.append(made.http.get("/a/<img>", headers={"accept": "text/html"}))
    bad = {"file": ("<img>.csv", b"id,prediction\n0,<img>\n")}
    pages.append(made.http.post("/submit", data={"secret": secret, "method": MARKUP}, files=bad))
    assert [page.status_code for page in pages] == [200] * 5 + [404, 400]
    for page in pages:
        assert "<img" not in page.text
        assert "&lt;img" in page.text
        assert page.headers["content-security-policy"].startswith("default-src 'none'")


def test_forms_from_other_sites_do_nothing(served):
    made = served()
    token = {"token": made.tokens["Ada"]}
    for headers in ({"origin": "http://elsewhere.test"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        assert made.http.post("/sign-in", data=token, headers=headers).status_code == 403
    theirs = sign_in(made, "Boris")
    cookie = made.http.post("/sign-in", data=token, follow_redirects=False).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    secret, file = sign_in(made), {"file": ("a.csv", made.file())}
    for route in ("/submit", "/nominate", "/sign-out"):
        files = file if route == "/submit" else None
        for data, headers in [({}, {}), ({"secret": theirs}, {}), ({"secret": secret}, {"origin": "null"})]:
            assert made.http.post(route, data=data, files=files, headers=headers).status_code == 403
    assert made.http.post("/api/submissions", files=file).status_code == 401
    assert made.account()["remaining"] == 5
    accepted = made.http.post(
        "/submit", data={"secret": secret}, files=file, headers={"origin": "http://testserver"}
    )
    assert "Submission 1 stands" in accepted.text


def test_revoking_a_token_signs_its_holder_out(served):
    made = served()
    sign_in(made)
    assert made.http.get("/download").headers["content-type"] == "application/zip"
    board.revoke(made.folder, "Ada")
    assert "Sign in" in made.http.get("/download").text


def test_no_path_reaches_the_boards_files(served):
    made = served()
    for name in ("board.json", "board.sqlite", "download.zip"):
        for start in ("/", "/static/", "/api/download/", "/board.css/..%2f", "/%2e%2e/", f"{made.folder}/"):
            assert made.http.get(start + name, headers=made.bearer()).status_code == 404


def test_the_ranking_sorts_by_any_column(served):
    made = served()
    for name, errors in (("Chen", 20), ("Ada", 30), ("Boris", 10)):
        made.send(made.file(errors), name)

    def order(sort):
        return "".join(
            re.findall(r'<th scope="row"><bdi>(\w)', made.http.get("/", params={"sort": sort}).text)
        )

    sorts = ("", "-score", "name", "-name", "submitted", "nonsense")
    assert list(map(order, sorts)) == ["BCA", "ACB", "ABC", "CBA", "BAC", "BCA"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_absurd_numbers_break_no_page(served, made_up_data):
    made = served("stsb", data_dir=made_up_data, metric="rmse", private=0)
    for name, value in (("Ada", 1e308), ("Boris", 1e150), ("Chen", 2)):
        content = "id,prediction\n" + "".join(f"{row.id},{value}\n" for row in made.rows)
        assert made.send(content.encode(), name).status_code == 200
    assert [row["name"] for row in made.ranking()["rows"]] == ["Chen", "Boris", "Ada"]
    assert made.ranking()["rows"][0]["ranks"][0] == 1
    assert made.http.get("/").status_code == 200


def test_an_endless_body_is_cut_off_while_it_streams():
    chunks = [b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n']

    async def receive():
        chunks.append(bytes(100_000))
        return {"type": "http.request", "body": chunks[-2], "more_body": True}

    async def upload():
        scope = {"type": "http", "headers": [(b"content-type", b"multipart/form-data; boundary=b")]}
        async with read_form(Request(scope, receive), file_bytes=500_000):
            pass

    with pytest.raises(UsageError, match=r"limit of 0\.5 MB"):
        asyncio.run(upload())
    assert len(chunks) < 10


def test_every_form_ends_in_a_redirect_and_any_server_shows_its_refusal(served, connect):
    made = served()
    secret = sign_in(made)
    forms = [
        ("/sign-in", {"token": "gt_wrong"}, None),
        ("/submit", {"secret": "old"}, None),
        ("/nominate", {"secret": secret, "number": "7"}, None),
        ("/rename", {"secret": secret, "number": "7"}, None),
        ("/submit", {"secret": secret, "method": "Zoë\0"}, {"file": ("a.csv", made.file())}),
        ("/submit", {"secret": secret, "method": "First try"}, {"file": ("a.csv", b"id,prediction\n0,eggs")}),
    ]
    for route, data, files in forms:
        reply = made.http.post(route, data=data, files=files, follow_redirects=False)
        assert reply.status_code == 303
    address, other = f"/{reply.headers['location']}", connect(made.folder)
    other.post("/sign-in", data={"token": made.tokens["Boris"]})
    assert "eggs" not in other.get(address).text
    other.post("/sign-in", data={"token": made.tokens["Ada"]})
    assert all(words in other.get(address).text for words in ("eggs", 'value="First try"'))
    made.send(made.file())
    assert "eggs" not in other.get(address).text


def test_a_token_may_be_pasted_with_what_stood_around_it(served):
    made = served()
    ada, boris = made.tokens["Ada"], made.tokens["Boris"]
    for pasted in (f"{ada} {boris}", ada[:-1]):
        assert "That token is mistyped" in made.http.post("/sign-in", data={"token": pasted}).text
    for pasted in (f"Ada,{ada}", f'"{ada}"', f"{ada}\u200b", f"Your token: {ada}."):
        made.http.cookies.clear()
        assert "<bdi>Ada</bdi>" in made.http.post("/sign-in", data={"token": pasted}).text


def test_a_files_name_keeps_its_quote_marks_and_a_late_file_is_said_not_to_count(served):
    made = served()
    made.send(made.file(), filename='my "best".csv')
    assert made.account()["submissions"][0]["filename"] == 'my "best".csv'
    board.close(made.folder)
    assert made.send(made.file()).json()["error"]["message"].endswith("Nothing was saved.")


def test_an_error_that_overflows_is_not_blamed_on_a_correlation(served, tmp_path):
    rows = [(f"text {number**5:x}", number / 7) for number in range(30)]
    made = served(write_csv(tmp_path / "stars.csv", ("text", "label"), rows), kind="number", metric="rmse")
    made.send(as_csv({row.id: 1e200 for row in made.rows}))
    sign_in(made)
    assert "none: its numbers are too large to score" in made.http.get("/entry?receipt=1").text
    assert "with no score." in made.http.get("/").text
