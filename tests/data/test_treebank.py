import os
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import gluetune
from gluetune.data import treebank
from gluetune.data.sources import open_dataset
from gluetune.tasks.trees import balanced, parsed

TREES = [
    "(4 (2 a) (3 (3 fine) (2 film)))",
    "(2 (2 a) (2 trip))",
    "(0 (2 -LRB-) (1 (1 dull) (2 8\xa01\\/2)))",
    "(1 (2 a) (1 dull))",
]


def write(folder, lines=TREES, ending="\n", encoding="utf-8"):
    (folder / "sst-trees").mkdir(exist_ok=True)
    for name in ("train", "dev", "test"):
        (folder / "sst-trees" / f"{name}.txt").write_bytes(ending.join(lines).encode(encoding))
    return folder


def pack(file):
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("train", "dev", "test"):
            archive.writestr(f"trees/{name}.txt", "\n".join(TREES))


def rows(name, folder, split="train"):
    return [
        (row.fields["sentence"], row.label)
        for row in open_dataset(name, data_dir=folder).split(split).examples
    ]


def test_sentences_phrases_and_grades(tmp_path):
    write(tmp_path)
    sentences = [("a fine film", "positive"), ("( dull 8\xa01/2", "negative"), ("a dull", "negative")]
    assert rows("sst/binary", tmp_path) == rows("sst/binary", tmp_path, "test") == sentences
    assert [label for _, label in rows("sst/fine", tmp_path)] == [
        "very_positive",
        "neutral",
        "very_negative",
        "negative",
    ]
    further = {
        ("fine", "positive"),
        ("fine film", "positive"),
        ("dull", "negative"),
        ("dull 8\xa01/2", "negative"),
    }
    assert sorted(rows("sst/binary", tmp_path, "phrases")) == sorted({*sentences, *further})
    tree = parsed(open_dataset("sst/binary", data_dir=tmp_path).split("train").examples[0].parse)
    assert tree == (["a", "fine", "film"], [(1, 2), (0, 3)], [2, 1, 2, 1, 1])


def test_the_makers_zip_and_a_file_from_windows_give_the_same_rows(tmp_path):
    for name in ("clean", "zipped", "windows"):
        (tmp_path / name).mkdir()
    pack(tmp_path / "zipped" / treebank.ARCHIVE)
    write(tmp_path / "windows", [*TREES, "", ""], "\r\n", "utf-8-sig")
    assert (
        rows("sst/fine", write(tmp_path / "clean"))
        == rows("sst/fine", tmp_path / "zipped")
        == rows("sst/fine", tmp_path / "windows")
    )


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("(3 (2 a) (2 b)", "do not balance"),
        ("(3 (2 a) (2 b)))", "do not balance"),
        ("(3 (2 a) (2 b) (2 c))", "neither one word nor two phrases"),
        ("(NP (2 a) (2 b))", "'NP', where a label belongs"),
        ("(7 (2 a) (2 b))", "grade 7"),
        ("(", "where a label belongs"),
    ],
)
def test_a_broken_tree_is_refused_with_its_line(tmp_path, line, fault):
    with pytest.raises(gluetune.UsageError, match=f"Line 5 of .*train.txt is no tree: .*{fault}"):
        rows("sst/fine", write(tmp_path, [*TREES, line]))


def test_the_download_is_cached_and_half_a_file_is_not(tmp_path, monkeypatch):
    monkeypatch.delenv("GLUETUNE_DATA", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(treebank, "ADDRESS", f"http://127.0.0.1:{server.server_port}/trees.zip")
        pack(whole := tmp_path / "whole.zip")
        for content in (None, whole.read_bytes()[:200]):
            if content:
                (tmp_path / "trees.zip").write_bytes(content)
            with pytest.raises(gluetune.UsageError, match="Could not download"):
                rows("sst/fine", None)
        whole.replace(tmp_path / "trees.zip")
        first = rows("sst/fine", None)
        server.shutdown()
    assert rows("sst/fine", None) == first != []


def test_a_tree_model_trains_on_phrases_and_is_scored_on_the_test_split(train, tmp_path):
    run = train("sst/binary", "tree-lstm", data_dir=write(tmp_path), train_split="phrases")
    assert run.protocol.available_rows == 7 and "balanced_trees" not in [
        warning.code for warning in run.warnings
    ]
    assert gluetune.evaluate(run, "sst/binary", split="test", data_dir=tmp_path).n == 3
    with pytest.raises(gluetune.UsageError, match="names the scored rows"):
        train("sst/binary", "cnn", out="other", data_dir=tmp_path, train_split="validation")


@pytest.mark.parametrize("words", [1, 2, 5, 1000])
def test_a_balanced_tree_is_shallow_and_uses_each_node_once(words):
    tree = balanced(words)
    assert sorted(node for pair in tree.children for node in pair) == list(range(2 * words - 2))
    assert max(tree.heights) == (words - 1).bit_length()


@pytest.mark.skipif("GLUETUNE_DATA" not in os.environ, reason="needs the real benchmark files")
@pytest.mark.parametrize("name", ["sst/binary", "sst/fine"])
def test_the_real_splits_are_whole(name):
    split = open_dataset(name).split("validation")
    assert len(split) == split.full_size


def test_grades_become_classes_however_the_brackets_are_spaced(tmp_path):
    write(tmp_path, ["(1(2 a)(1 dull))", "( 3 ( 2 a ) ( 4 7 ) )"])
    assert rows("sst/binary", tmp_path) == [("a dull", "negative"), ("a 7", "positive")]


def test_a_damaged_zip_is_refused(tmp_path):
    with zipfile.ZipFile(file := tmp_path / treebank.ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name := "trees/train.txt", "\n".join(TREES))
    content = bytearray(file.read_bytes())
    content[30 + len(name)] = 0xFF  # The first byte after the member's header.
    file.write_bytes(content)
    with pytest.raises(gluetune.UsageError, match="cannot be read"):
        rows("sst/fine", tmp_path)
