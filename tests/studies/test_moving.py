from pathlib import Path

from gluetune.studies.moving import moved


def test_the_longest_path_moves_and_only_once():
    moves = {Path("/a"): Path("/b"), Path("/a/model"): Path("/c"), Path("/b"): Path("/d")}
    record = {"paths": ["/a/rows.csv", "/a/model", "/about", "/x/a"], "said": "See /b.", "seed": 1}
    expected = {"paths": ["/b/rows.csv", "/c", "/about", "/x/a"], "said": "See /d.", "seed": 1}
    assert moved(record, moves) == expected
