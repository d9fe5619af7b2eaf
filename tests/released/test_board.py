"""A board that the release made keeps its entrants, their tokens and their submissions."""

import pytest

from gluetune import board
from tests.released import observing
from tests.released.expecting import approximately, assert_holds, expected

pytest.importorskip("sqlalchemy", reason="needs the board extra")


def test_a_board_ranks_as_it_did(changeable):
    assert observing.ranking(board.results(changeable / "board")) == approximately(
        expected("board")["public"]
    )


def test_closing_a_board_ranks_the_nominated_submissions(changeable):
    board.close(changeable / "board")
    results = board.results(changeable / "board", private=True, out=changeable / "grades.csv")
    assert observing.ranking(results) == approximately(expected("board")["private"])
    grades = {row["name"]: row["status"] for row in observing.read_csv(changeable / "grades.csv")}
    assert grades == {"north": "ranked", "south": "ranked", "west": "no submission", "majority": "baseline"}


@pytest.mark.slow
def test_a_served_board_accepts_the_stored_tokens(changeable):
    tokens = {row["name"]: row["token"] for row in observing.read_csv(changeable / "board-tokens.csv")}
    with observing.served_board(changeable / "board") as url:
        account = observing.call_board("GET", f"{url}/api/account", tokens["north"])
        downloaded = board.download(url, out=changeable / "download", token=tokens["west"])
        receipt = board.submit(url, changeable / "tables/board-answers.csv", token=tokens["south"])
    assert_holds(account, expected("board")["account"])
    assert "test.csv" in downloaded.files
    assert (receipt.number, receipt.stands, receipt.score) == (2, True, 100)
