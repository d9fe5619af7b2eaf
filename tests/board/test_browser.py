"""An entrant's paths through a board, in Chromium, on a desktop and on a phone.

Each test leaves screenshots in its temporary folder. To look at them, run pytest with `--basetemp FOLDER`.
"""

import gzip
import re
from zipfile import ZipFile

import pytest

from gluetune import board
from gluetune.board import creation
from tests.support.boards import as_csv, as_zip, read_csv, write_messages, write_splits

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect
pytestmark = pytest.mark.slow

SCREENS = {
    "desktop": {"viewport": {"width": 1200, "height": 800}},
    "phone": {"viewport": {"width": 360, "height": 740}, "has_touch": True},
}
MARKUP = "<img src=x onerror=alert(1)>" + "W" * 40
ABOUT = """# Support tickets

Route each ticket to **the team that should answer it**. <script>alert(1)</script>

| Label | Meaning | Rows |
|---|---|--:|
| `billing` | Charges and invoices | 34 |
| `returns` | Sending an item back | 31 |
"""
# Lists what sticks out of its card, unless it is inside something that scrolls.
SPILLING = """[...document.querySelectorAll('section *, .message *')].filter(each =>
    each.checkVisibility() && !each.closest('.scroll, .prose table, svg') &&
    each.getBoundingClientRect().right > each.closest('section, .message').getBoundingClientRect().right
).map(each => each.outerHTML)"""


class Visitor:
    """One person's browser tab."""

    def __init__(self, page, screenshots):
        self.page, self._screenshots = page, screenshots
        self.alert, self.status = page.get_by_role("alert"), page.get_by_role("status")
        self.is_on_phone = page.viewport_size["width"] < 500

    def sign_in(self, made, name="Ada"):
        self.page.goto(f"{made.url}/entry")
        self.page.get_by_label("Token").fill(made.tokens[name])
        self.press("Sign in")
        expect(self.page.get_by_role("heading", name=name)).to_be_visible()

    def upload(self, content, name="mine.csv", method=""):
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
        self.page.get_by_label("Predictions").set_input_files(file)
        self.page.get_by_label("Method", exact=True).fill(method)
        self.press("Submit")

    def press(self, button):
        with self.page.expect_navigation():
            self.page.get_by_role("button", name=button).click()

    def back(self):
        self.page.go_back(wait_until="commit")

    def sees(self, *texts):
        for text in texts:
            expect(self.page.locator("body")).to_contain_text(text, use_inner_text=True)

    def look(self, name):
        """Check that the page fits the screen and its cards, and take a screenshot."""
        self.page.screenshot(path=self._screenshots / f"{name}.png", full_page=True)
        assert self.page.evaluate("document.documentElement.scrollWidth") <= self.page.viewport_size["width"]
        assert self.page.evaluate(SPILLING) == []


@pytest.fixture(params=SCREENS)
def visitor(request, browser, tmp_path):
    """A tab that must meet no script, no breach of the content security policy and no other host."""
    troubles = []
    with browser.new_context(**SCREENS[request.param]) as context:
        page = context.new_page()
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or troubles.append(sent.url))
        page.on("dialog", troubles.append)
        page.on("console", lambda message: "Content Security" in message.text and troubles.append(message))
        yield Visitor(page, tmp_path)
    assert not troubles


def test_a_contest_from_invitation_to_grades(online, visitor, tmp_path):
    made, page = online(closes="2999-01-01 12:00 Europe/Berlin", per_day=3), visitor.page
    (tmp_path / "base.csv").write_bytes(made.file(50, 116))
    board.baseline(made.folder, "Guessing", tmp_path / "base.csv")
    page.goto(made.url)
    visitor.sees("Closes 1 Jan 2999, 12:00 Europe/Berlin")

    # By keyboard alone: the skip link, the ranking, the rules, and then the entrant's page.
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_label("Token").fill(made.tokens["Ada"])
    page.keyboard.press("Enter")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the data").click()
    assert ZipFile(download.value.path()).namelist() == ["test.csv"]
    assert page.evaluate("document.cookie") == ""

    visitor.upload(made.file(10, 70), method=MARKUP)
    expect(visitor.status).to_contain_text("Submission 1 stands, with a public score of 90.00")
    visitor.upload(made.file(8, 0), method="Careful")
    page.reload()
    expect(page.locator(".figures")).to_contain_text("Left today1of 3")
    visitor.press("Nominate submission 2")
    expect(page.get_by_role("row").filter(has_text="Careful")).to_contain_text("nominated")

    page.goto(made.url)
    expect(page.get_by_role("rowheader")).to_contain_text([MARKUP, "Guessing"])
    expect(page.get_by_role("img", name="best public score")).to_be_visible()
    page.get_by_role("link", name="Score").press("Enter")
    expect(page.get_by_role("rowheader").first).to_contain_text("Guessing")
    for route in ("", "docs"):
        page.goto(f"{made.url}/{route}")
        visitor.look(route or "ranking")

    board.hide(made.folder, "Guessing")
    board.correct(made.folder, {made.public[0].id: made.answers(1)[made.public[0].id]})
    page.goto(made.url)
    expect(page.locator("tbody tr")).to_have_text([re.compile("91.00")])
    board.close(made.folder)
    page.reload()
    expect(page.get_by_role("heading", name="Final ranking")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"Careful\s+100.00")])
    page.get_by_role("link", name="Your entry").click()
    visitor.sees("The board has closed")
    visitor.press("Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    board.results(made.folder, private=True, out=tmp_path / "grades.csv")
    assert read_csv(tmp_path / "grades.csv")[0]["score"] == "100"


def test_wrong_files_are_refused_for_their_cause_and_cost_nothing(online, visitor, tmp_path, monkeypatch):
    monkeypatch.setattr(creation, "REJECTIONS_PER_HOUR", 7)
    made = online(write_splits(tmp_path / "tickets"))
    validation = as_csv({row["id"]: row["label"] for row in made.downloaded("validation.csv")})
    uploads = [
        ("mine.csv", validation, "holds the ids of validation.csv"),
        ("mine.zip", as_zip({"mine.csv": validation}), "holds the ids of validation.csv"),
        ("shot.png", b"\x89PNG\r\n\x1a\n", "shot.png is a picture"),
        ("ids.csv", b"id\n0\n1\n2\n", "has no prediction column"),
        ("mine.csv.gz", gzip.compress(validation), "is compressed with gzip"),
        ("data.zip", (made.folder / "download.zip").read_bytes(), "is the board's download"),
        ("mine.csv", as_csv({row.id: 1 for row in made.rows}), "has class numbers, such as '1'"),
    ]
    visitor.sign_in(made)
    for name, content, cause in uploads:
        visitor.upload(content, name)
        expect(visitor.alert).to_contain_text(cause)
        if name == "mine.zip":
            visitor.look("refused")
    expect(visitor.page.locator(".figures")).to_contain_text("Left today5of 5")
    visitor.sees(re.compile(r"You can try again after \d+ \w+ \d+, \d\d:\d\d UTC, in (1 hour|59 minutes)"))
    visitor.look("rate-limit")


def test_every_receipt_says_what_counts_and_one_click_changes_it(online, visitor, tmp_path):
    made = online(write_messages(tmp_path / "small.csv", 103))
    visitor.sign_in(made)
    visitor.upload(made.file(14))
    expect(visitor.status).to_contain_text("Submission 1 will count for the final ranking")
    visitor.upload(made.file(13))
    for words in ("may be better or worse", "at least 16.1 points", "Submission 1 will count"):
        expect(visitor.status).to_contain_text(words)
    expect(visitor.status).not_to_contain_text("Even a perfect file")
    visitor.look("not-shown")
    visitor.press("Count submission 2 instead")
    expect(visitor.status).to_contain_text("Submission 2 will count")

    visitor.upload(made.file(0))
    for words in (
        "Submission 3 stands",
        "Submission 2 will count for the final ranking, because you nominated",
    ):
        expect(visitor.status).to_contain_text(words)
    visitor.look("old-nomination")
    visitor.page.get_by_role("link", name="Your entry").click()
    visitor.sees("the older submission 2 will count")
    visitor.back()
    visitor.press("Count submission 3 instead")
    expect(visitor.status).to_contain_text("Submission 3 will count")
    assert made.account()["nomination"] is None
    visitor.page.get_by_role("link", name="Task and rules").click()
    visitor.sees("by at least 16.1 points, which is 5 of the 31 public rows")


def test_a_score_that_can_never_move_says_so(online, visitor, tmp_path):
    made = online(write_messages(tmp_path / "small.csv", 103))
    made.send(made.file(4, 9))
    visitor.sign_in(made)
    visitor.upload(made.file())
    for words in ("Your public score is 87.10", "16.1 points", "Even a perfect file cannot gain that much"):
        expect(visitor.status).to_contain_text(words)
    visitor.look("unbeatable")
    visitor.press("Count submission 2 instead")
    board.close(made.folder)
    assert board.results(made.folder, private=True).rows[0].score == 100


def test_the_pages_say_what_the_task_is(online, visitor, tmp_path):
    (tmp_path / "about.md").write_text(ABOUT)
    settings = {"about": tmp_path / "about.md", "contact": "course@example.org", "members_only": True}
    made, page = online(write_splits(tmp_path / "tickets"), metric="macro_f1", **settings), visitor.page
    made.send(as_csv({row.id: row.label for row in made.rows}), "Boris")
    page.goto(made.url)
    visitor.sees("Only entrants see this board's rankings")
    expect(page.get_by_text("Boris")).to_have_count(0)
    visitor.look("members-only")
    page.get_by_role("link", name="task and rules", exact=True).click()
    expect(page.get_by_role("heading", name="Support tickets")).to_be_visible()
    visitor.sees(
        "<script>alert(1)</script>", "Charges and invoices", "The mean of each label's F1", "Sign in to see"
    )
    expect(page.get_by_role("contentinfo").get_by_role("link")).to_have_attribute(
        "href", "mailto:course@example.org"
    )

    visitor.sign_in(made)
    page.get_by_role("link", name="See an example").click()
    visitor.sees(made.downloaded("train.csv")[0]["text"])
    visitor.look("task")
    # The sample is the start of a file that the board accepts.
    sample = page.locator(".sample").inner_text()
    rest = "".join(f"{row.id},billing\n" for row in made.rows[3:])
    assert made.send((sample + rest).encode()).status_code == 200
    page.goto(made.url)
    visitor.sees("Route each ticket to the team that should answer it.", "Boris")


def test_an_entrant_finds_their_place_and_their_history(online, visitor):
    names = ["Ada", "Boris", "Chen", "Team Stochastic Parrots", "Emil"]
    made, page = online(names=names), visitor.page
    for name, errors in zip(names[1:], (4, 9, 22, 45), strict=True):
        made.send(made.file(errors, 2 * errors), name, method="TF-IDF")
    long_name = "predictions_roberta_base_lr2e-5_epochs3_seed42_final_v2.csv"
    made.send(made.file(40), filename=long_name, method=MARKUP, paper="https://example.org", extra_data="on")
    made.send(made.file(39))
    visitor.sign_in(made)
    visitor.upload(made.file(12, 0), "second try.csv", "LoAR")
    row = page.get_by_role("row").filter(has_text="second try.csv")
    row.get_by_text("Rename the method").click()
    row.get_by_label("Name for submission 3").fill("LoRA")
    visitor.sees(long_name)
    visitor.look("history")
    visitor.press("Save")

    low, high = next(each["ranks"] for each in made.ranking()["rows"] if each["name"] == "Ada")
    page.reload()
    expect(page.locator(".figures")).to_contain_text(f"Public rank3of 5, range {low}–{high}")
    page.goto(made.url)
    visitor.sees("You are number 3 of 5, with 88.00")
    expect(page.locator("tr[aria-current]")).to_contain_text(
        f"3 {low}–{high} Ada you LoRA", use_inner_text=True
    )
    expect(page.locator("tbody .rank b")).to_have_text(["1", "2", "3", "4", "5"])
    visitor.look("ranking")

    board.close(made.folder)
    page.get_by_role("link", name="Your entry").click()
    expect(page.locator(".figures").first).to_contain_text(
        re.compile(r"Final score100\.00.*Final rank1of 5", re.DOTALL)
    )
    visitor.look("closed")


def test_no_path_ends_on_a_raw_error_page(online, visitor):
    made, page = online(max_upload_mb=1), visitor.page
    posts = []
    page.on("request", lambda sent: sent.method == "POST" and posts.append(sent.url))
    for route in ("submit", "sign-in"):
        page.goto(f"{made.url}/{route}")
        expect(page.get_by_label("Token")).to_be_visible()
    page.get_by_label("Token").fill("gt_wrong")
    visitor.press("Sign in")
    expect(visitor.alert).to_contain_text("mistyped")
    visitor.sign_in(made)

    visitor.upload(b"id,prediction\n0,eggs\n", method="First try")
    page.get_by_role("link", name="Task and rules").click()
    sent = len(posts)
    for return_to_it in (visitor.back, page.reload):
        return_to_it()
        expect(visitor.alert).to_contain_text("mine.csv, row 2: Unknown label 'eggs'")
        expect(page.get_by_label("Method")).to_have_value("First try")
    assert len(posts) == sent
    visitor.upload(bytes(8_000_000))
    expect(visitor.alert).to_contain_text("past the limit of 1 MB")

    visitor.upload(made.file(40))
    visitor.upload(made.file(10))
    visitor.back()
    expect(visitor.status).to_contain_text(
        "Submission 1 scored 60.00, and has since been replaced by submission 2"
    )
    visitor.look("old-receipt")

    made.tokens["Ada"] = board.reissue(made.folder, "Ada").token
    visitor.upload(made.file())
    visitor.sees("nothing was saved", "has replaced or revoked the token")
    visitor.look("reissued")
    visitor.sign_in(made)
    for route, heading in (
        ("entry/old", "There is no such page"),
        ("api/account", "This address is for programs"),
    ):
        page.goto(f"{made.url}/{route}")
        expect(page.get_by_role("heading", name=heading)).to_be_visible()
        visitor.look(route.replace("/", "-"))
        page.get_by_role("link", name="Go to your entry").click()
        expect(page.get_by_role("heading", name="Ada")).to_be_visible()


def test_a_suites_ranking_scrolls_under_the_names_and_stays_put_when_sorted(online, visitor, made_up_data):
    made, page = (
        online("glue", data_dir=made_up_data, private=0, names=["Ada", "Team Stochastic Parrots"]),
        visitor.page,
    )
    for name in made.tokens:
        made.send(as_zip(made.suite_files()), name, filename="all.zip", method="RoBERTa with LoRA, rank 8")
    visitor.sign_in(made)
    page.goto(made.url)
    hint, last_task = page.get_by_text("Scroll sideways"), page.get_by_role("link", name="WNLI")
    visitor.look("suite")
    expect(hint).to_be_visible(visible=visitor.is_on_phone)

    def is_uncovered(locator):
        return locator.evaluate(
            "each => { const box = each.getBoundingClientRect();"
            "return each.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2)) }"
        )

    assert is_uncovered(last_task) != visitor.is_on_phone
    for direction in ("descending", "ascending"):
        with page.expect_navigation():
            last_task.click()
        expect(page.get_by_role("columnheader", name="WNLI")).to_have_attribute("aria-sort", direction)
        assert is_uncovered(last_task) and is_uncovered(page.get_by_role("rowheader", name="Ada"))
    visitor.look("suite-sorted")

    page.get_by_role("link", name="Task and rules", exact=True).click()
    page.get_by_text("Does the premise entail the hypothesis, contradict it, or neither?").click()
    visitor.sees("The first text leaves open whether the second is true.", "MNLI-mm.tsv", "premise:")
    visitor.look("suite-tasks")
