from pathlib import Path

import pytest


def test_the_longest_path_moves_and_only_once():
    pytest.importorskip("ray")
    from gluetune.studies.ray import rewrite_paths

    moves = {Path("/a"): Path("/b"), Path("/a/model"): Path("/c"), Path("/b"): Path("/d")}
    record = {"paths": ["/a/rows.csv", "/a/model", "/about", "/x/a"], "said": "See /b.", "seed": 1}
    expected = {"paths": ["/b/rows.csv", "/c", "/about", "/x/a"], "said": "See /d.", "seed": 1}
    assert rewrite_paths(record, moves) == expected
