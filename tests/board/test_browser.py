"""The organiser's and an entrant's whole paths, in Chromium, on a desktop and on a phone."""

import shutil
from zipfile import ZipFile

import pytest

from gluetune import board
from tests.support.boards import read_csv, serving, wait_for

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")]

MARKUP = "<img src=x onerror=alert(1)>" + "W" * 40


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_page(viewport={"width": 1200, "height": 800})
        browser.close()


def ranking(page, url):
    """The cells of each row, once the rank ranges are in."""
    wait_for(lambda: page.goto(url) and not page.get_by_role("status").count())
    return [row.inner_text().split() for row in page.locator("tbody tr").all()]


def check_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 1200, "height": 800})


def test_a_contest_from_invitation_to_grades(contest, page, tmp_path):
    made = contest(closes="2999-01-01 12:00 Europe/Berlin", per_day=3)
    requests, troubles = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("dialog", troubles.append)
    page.on("console", lambda message: "Content Security" in message.text and troubles.append(message))

    def upload(content, method):
        page.get_by_label("Predictions").set_input_files(
            {"name": "mine.csv", "mimeType": "text/csv", "buffer": content}
        )
        page.get_by_label("Method").fill(method)
        page.get_by_label("Link to the code").fill("https://example.org/code")
        page.get_by_label("Link to the code").press("Enter")

    with serving(made.folder, tmp_path / "log", "--workers", "0") as (url, _):
        (tmp_path / "base.csv").write_bytes(made.file(50, 116))
        board.baseline(made.folder, "Guessing", tmp_path / "base.csv")
        page.goto(url)
        expect(page.get_by_role("banner")).to_contain_text("Closes 1 Jan 2999, 12:00 Europe/Berlin")

        # By keyboard alone: the skip link, the ranking, the rules, and then the entrant's own page.
        for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        page.get_by_label("Token").fill("gt_wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("mistyped")
        page.get_by_label("Token").fill(made.tokens["Ada"])
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Ada")).to_be_visible()
        assert page.evaluate("document.cookie") == ""
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the data").click()
        assert ZipFile(download.value.path()).namelist() == ["test.csv"]

        upload(b"id,prediction\n0,eggs\n", "First try")
        expect(page.get_by_role("alert")).to_contain_text("mine.csv, row 2: Unknown label 'eggs'")
        expect(page.get_by_label("Method")).to_have_value("First try")
        upload(made.file(10, 70), MARKUP)
        expect(page.get_by_role("status")).to_contain_text(
            "Submission 1 stands, with a public score of 90.00"
        )
        upload(made.file(8, 0), "Careful")
        expect(page.get_by_role("status")).to_contain_text("not clearly better")
        page.reload()
        expect(page.locator(".figures")).to_contain_text("Left today1of 3")
        page.get_by_role("button", name="Nominate submission 2").click()
        expect(page.get_by_role("row").filter(has_text="Careful")).to_contain_text("nominated")
        check_fits_a_phone(page)

        assert [row[:2] for row in ranking(page, url)] == [["1", "Ada"], ["2", "Guessing"]]
        expect(page.get_by_text(MARKUP)).to_be_visible()
        expect(page.get_by_role("img", name="best public score")).to_be_visible()
        page.get_by_role("link", name="Score").press("Enter")
        expect(page.get_by_role("rowheader").first).to_contain_text("Guessing")
        for route in ("", "rules", "docs"):
            page.goto(f"{url}/{route}")
            check_fits_a_phone(page)

        board.hide(made.folder, "Guessing")
        board.correct(made.folder, {made.public[0].id: made.answers(1)[made.public[0].id]})
        (ada,) = ranking(page, url)
        assert "91.00" in ada
        board.close(made.folder)
        (ada,) = ranking(page, url)
        expect(page.get_by_role("heading", name="Final ranking")).to_be_visible()
        assert {"Careful", "100.00"} <= set(ada)
        page.get_by_role("link", name="Your entry").click()
        expect(page.get_by_text("The board has closed")).to_be_visible()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()

    assert all(request.startswith(url) for request in requests)
    assert not troubles
    board.results(made.folder, private=True, out=tmp_path / "grades.csv")
    assert read_csv(tmp_path / "grades.csv")[0]["score"] == "100"
