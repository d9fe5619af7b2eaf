"""What a board says about its task, and who may see its rankings."""

import html

import pytest

from gluetune import UsageError, board
from gluetune.board import glossary
from gluetune.board.server.task_page import markdown
from gluetune.tasks.catalog import SUITES
from gluetune.tasks.metrics import METRICS
from tests.support.boards import write_splits


def test_markdown_is_rendered_and_raw_html_stays_text():
    page = markdown(
        "# Tickets\n\n**Sort** them <script>alert(1)</script>\n\n<div onclick=x>\n\n[a](javascript:alert(1)) "
        "[b](https://example.org) ![a chart](https://example.org/c.png)\n\n| n |\n|--:|\n| 1 |\n"
    )
    for kept in (
        "<h2>Tickets</h2>",
        "<strong>Sort</strong>",
        "&lt;script&gt;",
        "&lt;div",
        '<td class="right">',
    ):
        assert kept in page
    assert '<a href="https://example.org/c.png">a chart</a>' in page
    assert not any(each in page for each in ("<script", "<div", "<img", 'href="javascript', "style="))


def test_the_description_and_the_contact_change_while_the_board_is_served(served, cli, tmp_path):
    about = tmp_path / "about.md"
    about.write_text("# Café\n\nSort the *mail*.\n", "utf-8-sig")
    made = served(about=about, contact="<b>Room 4</b>")
    home, rules = made.http.get("/").text, made.http.get("/rules").text
    assert "Sort the <em>mail</em>." in home and "<h2>Café</h2>" in rules
    assert "&lt;b&gt;Room 4" in home

    about.write_text("Sort the pöst.\r\n", "utf-16")
    assert cli("board", "edit", made.folder, "--about", about)[1]["contact"] == "<b>Room 4</b>"
    board.edit(made.folder, contact="help@example.org")
    assert all(each in made.http.get("/").text for each in ("Sort the pöst.", "mailto:help@example.org"))
    assert cli("board", "edit", made.folder, "--about", "", "--contact", "")[1]["about"] == ""
    assert "Give each test row one of 2 labels." in (home := made.http.get("/").text)
    assert "Contact" not in home


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot be read"), (b"a" * 100_001, "past the limit"), (b"PK\3\4\0\0\x81", "not plain text")],
    ids=["missing", "long", "binary"],
)
def test_a_bad_description_leaves_no_board(messages, tmp_path, content, cause):
    if content:
        (tmp_path / "about.md").write_bytes(content)
    with pytest.raises(UsageError, match=f"--about .* {cause}"):
        board.create(tmp_path / "board", messages, about=tmp_path / "about.md")
    assert not (tmp_path / "board").exists()


def test_a_board_for_members_shows_visitors_no_ranking(served, cli):
    made = served(members_only=True)
    made.send(made.file(13), method="Secret sauce")
    board.close(made.folder)
    rankings = ("/", "/public", "/api/ranking", "/api/ranking/private")

    def showing(routes=rankings, **options):
        return [route for route in routes if "Secret sauce" in made.http.get(route, **options).text]

    assert showing((*rankings, "/rules", "/entry", "/docs", "/api/board")) == []
    assert made.http.get("/api/ranking").status_code == 401
    assert showing(headers=made.bearer("Boris")) == ["/api/ranking", "/api/ranking/private"]
    made.http.post("/sign-in", data={"token": made.tokens["Boris"]})
    assert showing() == ["/", "/public"]
    board.revoke(made.folder, "Boris")
    assert showing() == []
    for flags in ([], ["--everyone", "--members-only"]):
        assert cli("board", "edit", made.folder, *flags)[0] == 2
    cli("board", "edit", made.folder, "--everyone")
    assert showing() == list(rankings)
    cli("board", "edit", made.folder, "--members-only")
    assert showing() == []


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_only_entrants_see_training_rows_and_nobody_sees_test_rows(served, tmp_path):
    made = served(write_splits(tmp_path / "tickets"))

    def shown(file):
        pages = "".join(made.http.get(route).text for route in ("/", "/rules", "/api/board"))
        return sorted(row.get("label", "?") for row in made.downloaded(file) if row["text"] in pages)

    assert shown("train.csv") == []
    made.http.post("/sign-in", data={"token": made.tokens["Ada"]})
    assert (shown("train.csv"), shown("test.csv")) == (["billing", "returns", "shipping"], [])


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_benchmarks_describe_themselves(served, made_up_data, suite):
    made = served(suite.name, data_dir=made_up_data)
    page = html.unescape(made.http.get("/rules").text)
    assert page.count('<table class="examples">') == len(suite.benchmarks)
    for task, benchmark in zip(made.created.tasks, (*suite.benchmarks, *suite.diagnostics), strict=True):
        meanings = glossary.label_meanings(task)
        assert tuple(meanings) == task.classes
        assert all(words in page for words in (benchmark.summary, *meanings.values()))


def test_every_metric_is_explained():
    assert glossary.METRICS.keys() == METRICS.keys()


def test_a_logo_or_a_badge_does_not_open_the_ranking_or_lead_nowhere(served, tmp_path):
    (about := tmp_path / "about.md").write_text(
        "![logo](logo.png)\n\n[![badge](https://example.org/b.svg)](https://example.org/repo)\n\n"
        "Sort the mail."
    )
    made = served(about=about)
    assert '<p class="lead">Sort the mail. ' in made.http.get("/").text
    rules = made.http.get("/rules").text
    assert "<p>logo</p>" in rules and '<p><a href="https://example.org/repo">badge</a></p>' in rules
