import stat

import pytest
from sqlalchemy import text

from gluetune import UsageError, board
from gluetune.board.store import Board
from tests.support.boards import read_csv


def test_tokens_are_stored_only_as_hashes(contest, database):
    made = contest(database=database)
    assert len(set(made.tokens.values())) == 3
    with Board(made.folder) as opened, opened.reading() as session:
        stored = str(session.execute(text("SELECT * FROM entrants")).all())
    assert "Boris" in stored
    assert not any(token.removeprefix("gt_") in stored for token in made.tokens.values())


@pytest.mark.parametrize(
    "content",
    [
        "name\nZoë Li\n\n=Dora\nada\n".encode(),
        "name\nZoë Li\n\u200b\n'=Dora\nAda\u200b\n".encode(),
        "Course list\r\n\r\nEmail;Name \r\nz@x.org; Zoë  Li\r\nd@x.org;=Dora\r\na@x.org;ADA\r\n".encode(
            "cp1252"
        ),
    ],
)
def test_a_longer_roster_adds_only_the_new_names(contest, tmp_path, content):
    made = contest()
    (tmp_path / "roster.csv").write_bytes(content)
    invited = board.invite(made.folder, tmp_path / "roster.csv", out=tmp_path / "more.csv")
    assert (invited.names, len(invited.warnings)) == (["Zoë Li", "=Dora"], 1)
    assert [row["name"] for row in read_csv(tmp_path / "more.csv")] == ["Zoë Li", "'=Dora"]
    assert stat.S_IMODE((tmp_path / "more.csv").stat().st_mode) == 0o600
    with pytest.raises(UsageError, match="--overwrite"):
        board.invite(made.folder, [{"name": "Emil"}], out=tmp_path / "more.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,email\nDora,a@x.org\ndora,b@x.org\n", "row 3: 'dora' is also in row 2"),
        ("name,email\nDora,a@x.org\n,b@x.org\n", "row 3.*blank"),
        ("name,email\nDo\x1b[2Jra,a@x.org\n", "control characters"),
        (f"name,email\n{'D' * 81},a@x.org\n", "at most 80"),
        ("student,email\nDora,a@x.org\n", "no `name` column"),
        ("name\nAda\n", "already invited"),
    ],
)
def test_a_bad_roster_invites_nobody(contest, tmp_path, content, message):
    made = contest()
    (tmp_path / "roster.csv").write_text(content)
    with pytest.raises(UsageError, match=message):
        board.invite(made.folder, tmp_path / "roster.csv", out=tmp_path / "more.csv")
    assert not (tmp_path / "more.csv").exists()
    with pytest.raises(UsageError, match="Unknown entrant"):
        board.revoke(made.folder, "Dora")


def test_a_token_can_be_revoked_and_reissued_and_the_quota_stays_spent(served):
    made = served()
    assert made.send(made.file()).json()["remaining"] == 4
    board.revoke(made.folder, "ada")
    assert made.send(made.file()).status_code == 401
    old, made.tokens["Ada"] = made.bearer(), board.reissue(made.folder, "Ada").token
    assert made.send(made.file()).json()["remaining"] == 3
    for headers in (old, {}, {"Authorization": "Bearer"}, {"Authorization": "Basic abc"}):
        for route in ("/api/account", "/api/download"):
            assert made.http.get(route, headers=headers).json()["error"]["code"] == "bad_token"
