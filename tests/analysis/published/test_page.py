"""The HTML form, with markup where a user can put text."""

import base64
import re
import shutil

import pytest

import gluetune
from gluetune.runs.record import PinnedModel
from tests.analysis.published.made_up_runs import scored_run

MARKUP = "\"'></td><script>window.ran=1</script><img src=absent.png onerror=window.ran=1>"


@pytest.fixture(scope="module")
def page_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    run = scored_run(folder / "run", "glue/sst2", right=800, arm=MARKUP, backbone=PinnedModel(id=MARKUP))
    gluetune.published(with_=run, out=folder / "page.html")
    return folder / "page.html"


def test_the_page_is_self_contained_and_escaped(page_file):
    page = page_file.read_text(encoding="utf-8")
    assert (page.count("<script"), page.count("<img"), page.count("<tr class=")) == (1, 1, 122)
    (chart,) = re.findall(r' src="([^"]*)"', page)
    drawn = base64.b64decode(chart.removeprefix("data:image/svg+xml;base64,")).decode()
    for word in ("Year", "2018", "sst-test", "people", "yours"):
        assert f">{word}<" in drawn


def test_a_page_with_no_rows_says_so(tmp_path):
    gluetune.published("cb", out=tmp_path / "page.html")
    assert "No published result matches" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on PATH")
def test_the_table_sorts_from_the_keyboard(page_file):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(page_file.as_uri())

        def column(name):
            names = [text.strip() for text in page.locator("th").all_text_contents()]
            cells = page.locator(f"td:nth-child({names.index(name) + 1})")
            return cells.evaluate_all("cells => cells.map(cell => cell.dataset.key)")

        page.get_by_role("button", name="Method").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        scores = list(map(float, column("Score")))
        assert scores == sorted(scores)
        page.keyboard.press("Space")
        assert list(map(float, column("Score"))) == scores[::-1]
        assert page.locator("th[aria-sort=descending]").all_text_contents() == ["Score"]

        page.get_by_role("button", name="ε").click()
        assert (column("ε")[0], column("ε")[28], column("ε")[29]) == ("1.0", "6.0", "")
        assert MARKUP in column("Method")
        assert not page.evaluate("'ran' in window")
