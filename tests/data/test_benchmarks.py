import json
import subprocess
import sys

import pytest

from gluetune.data.benchmarks import open_benchmark
from gluetune.errors import UsageError
from gluetune.tasks.catalog import BENCHMARKS, find
from gluetune.tasks.templates import render_text
from tests.support.benchmark_files import HUB_CLASSES, IN_SUITES, OTHER_ROWS, TRAIN_ROWS, write_benchmarks

PAIRS = "index\tsentence1\tsentence2\tlabel\n"


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture
def holding(tmp_path):
    """Open a benchmark whose folder holds one file."""

    def write_and_open(name, file_name, content):
        folder = tmp_path / find(name).folder
        folder.mkdir(parents=True)
        (folder / file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_benchmark(find(name), tmp_path)

    return write_and_open


def scored(name, folder):
    return open_benchmark(find(name), folder).splits()[0].examples


@pytest.mark.parametrize("name", IN_SUITES)
def test_every_split_of_every_benchmark_is_read(name, made_up):
    benchmark = BENCHMARKS[name]
    dataset = open_benchmark(benchmark, made_up)
    for split_name, official_size in benchmark.sizes.items():
        split = dataset.split(split_name)
        size = TRAIN_ROWS if split_name == "train" else OTHER_ROWS
        assert [example.id for example in split.examples] == [str(idx) for idx in range(size)]
        assert (split.full_size, split.partial) == (official_size, True)
        assert split.labelled == (split_name in ("train", *benchmark.scored))
    assert dataset.notices == []
    if classes := HUB_CLASSES.get(benchmark.hub_config):
        labels = [example.label for example in dataset.splits()[0].examples]
        assert tuple(dict.fromkeys(labels)) == classes == benchmark.task.classes


def test_groups_and_tags(made_up):
    multirc = scored("multirc", made_up)
    assert [(example.group, example.tags) for example in multirc[1:3]] == [
        ("0", {"question": "100"}),
        ("1", {"question": "101"}),
    ]
    for name in ("record", "axg"):
        assert [example.group for example in scored(name, made_up)] == list("001122")
    for name in ("ax", "axb"):
        assert [example.tags for example in scored(name, made_up)[:3]] == [
            {"logic": "Negation;Conjunction"},
            {"logic": "Negation", "knowledge": "Common sense"},
            None,
        ]


def test_record_has_distinct_entities_in_order_and_every_gold_string(holding):
    entry = {
        "idx": 4,
        "passage": {
            "text": "Zoe Hart met Al. Zoe waved at Al.",
            "entities": [{"start": a, "end": b} for a, b in ((30, 31), (0, 7), (17, 19), (13, 14))],
        },
        "qas": [
            {
                "idx": 9,
                "query": "@placeholder waved.",
                "answers": [{"text": t} for t in ("Zoe Hart", "Zoe") * 2],
            }
        ],
    }
    (example,) = holding("record", "val.jsonl", json.dumps(entry)).split("validation").examples
    assert (example.id, example.group) == ("9", "4")
    assert example.choices == ("Zoe Hart", "Al", "Zoe")
    assert example.label == ("Zoe", "Zoe Hart")


def test_only_tabs_and_line_feeds_have_a_meaning_in_a_tsv(holding):
    texts = ['"An open quote', 'a "" pair"', "a mark \ufeff inside", "breaks \u2028 of \x85 other \r kinds"]
    rows = "".join(f"{idx}\t{text}\tYes.\tentailment\r\n" for idx, text in enumerate(texts))
    split = holding("rte", "dev.tsv", "\ufeff" + PAIRS + rows + "\n").split("validation")
    assert [example.fields["sentence1"] for example in split.examples] == texts


def test_a_subset_keeps_its_official_indexes(holding):
    split = holding("rte", "train.tsv", PAIRS + "71\tA.\tB.\tentailment\n").split("train")
    assert split.examples[0].id == "71"


def test_the_unlabelled_diagnostic_file_serves_when_it_is_the_only_one(holding):
    split = holding("ax", "diagnostic.tsv", "index\tsentence1\tsentence2\n0\tA.\tB.\n").split("test")
    assert split.examples[0].fields == {"premise": "A.", "hypothesis": "B."}
    assert not split.labelled


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("1\tA broken row", "2 columns, not 4"),
        ("1\tC.\tD.\t-", "label '-' is none of"),
        ("1\tC.\tD.\t", "no label"),
        ("0\tC.\tD.\tentailment", "earlier row has the id 0"),
    ],
)
def test_a_malformed_tsv_row_is_skipped_and_reported(line, reason, holding):
    dataset = holding("rte", "dev.tsv", f"{PAIRS}0\tA.\tB.\tentailment\n{line}\n2\tE.\tF.\tentailment\n")
    assert [example.id for example in dataset.split("validation").examples] == ["0", "2"]
    (notice,) = dataset.notices
    assert notice.code == "malformed_rows"
    for part in ("Skipped 1 ", "dev.tsv", "line 3", reason):
        assert part in notice.message


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"idx": 1, "premise": "cut sh', "not valid JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"idx": 1, "premise": "C.", "label": "neutral"}', "lacks 'hypothesis'"),
        ('{"idx": 1, "premise": null, "hypothesis": "D.", "label": "neutral"}', "not text"),
    ],
)
def test_a_malformed_json_line_is_skipped_and_reported(line, reason, holding):
    sound = '{"idx": 0, "premise": "A.", "hypothesis": "B.", "label": "neutral"}'
    dataset = holding("cb", "val.jsonl", f"{sound}\n{line}\n")
    assert len(dataset.split("validation")) == 1
    assert "line 2" in dataset.notices[0].message
    assert reason in dataset.notices[0].message


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("rte", "", "no usable rows"),
        ("rte", "<html>Not Found</html>\n", "no column for sentence1 or sentence2"),
        ("rte", PAIRS.encode() + "0\tCafé.\tB.\tentailment\n".encode("latin-1"), "Line 2"),
        ("stsb", "sentence1\tsentence2\tscore\nA.\tB.\tnan\nC.\tD.\t7\n", "outside 0 to 5"),
    ],
)
def test_an_unusable_file_is_refused(name, content, said, holding):
    with pytest.raises(UsageError, match=said) as caught:
        holding(name, "dev.tsv", content).split("validation")
    assert "dev.tsv" in caught.value.message


def test_more_rows_than_the_official_split_are_noted(holding):
    dataset = holding("wnli", "dev.tsv", PAIRS + "".join(f"{idx}\tA.\tB.\t1\n" for idx in range(72)))
    dataset.splits()
    assert [notice.code for notice in dataset.notices] == ["extra_rows"]


@pytest.mark.parametrize(
    ("text", "noun", "pronoun", "marked"),
    [
        (
            "The cat told owls that she won",
            (0, "The cat"),
            (5, "she"),
            "* The cat * told owls that # she # won",
        ),
        ("The cat hid it, then slept.", (0, "the cat."), (3, "it"), "* The cat * hid # it #, then slept."),
        ("Al's dog bit him", (0, "Al"), (3, "him"), "* Al *'s dog bit # him #"),
        ("The cat wants to use it", (0, "The\ncat"), (4, "it"), "* The cat * wants to use # it #"),
        ("He saw the hen and he ran", (2, "the hen"), (5, "he"), "He saw * the hen * and # he # ran"),
        ("She won, said Mo", (3, "Mo"), (0, "She"), "# She # won, said * Mo *"),
    ],
)
def test_wsc_spans_are_aligned(text, noun, pronoun, marked, holding):
    dataset = holding("wsc", "test.jsonl", wsc_line(text, noun, pronoun))
    assert render_text("{text|marked}", dataset.split("test").examples[0]) == marked
    assert dataset.notices == []


def test_a_wsc_phrase_that_is_not_in_the_text_is_reported_and_its_row_kept(holding):
    dataset = holding("wsc", "test.jsonl", wsc_line("Al met Bo and they ate", (0, "Al and Bo"), (4, "they")))
    assert render_text("{text|marked}", dataset.split("test").examples[0]) == "* Al met Bo * and # they # ate"
    assert [notice.code for notice in dataset.notices] == ["unaligned_spans"]


def wsc_line(text, noun, pronoun):
    keys = ("span1_index", "span1_text", "span2_index", "span2_text")
    return json.dumps({"idx": 0, "text": text, "target": dict(zip(keys, noun + pronoun, strict=True))})


def test_the_option_beats_the_variable_and_errors_name_which_was_used(made_up, tmp_path, monkeypatch):
    monkeypatch.setenv("GLUETUNE_DATA", str(made_up))
    assert len(open_benchmark(find("cb"), None).split("train")) == TRAIN_ROWS
    with pytest.raises(UsageError, match=r"\(from --data-dir\) has no folder superglue/CB"):
        open_benchmark(find("cb"), tmp_path)
    monkeypatch.setenv("GLUETUNE_DATA", str(tmp_path / "absent"))
    with pytest.raises(UsageError, match=r"absent \(from GLUETUNE_DATA\) is not a folder"):
        open_benchmark(find("cb"), None)


def test_a_missing_file_stops_only_its_own_split(holding):
    dataset = holding("rte", "dev.tsv", PAIRS + "0\tA.\tB.\tentailment\n")
    assert len(dataset.split("validation")) == 1
    with pytest.raises(UsageError, match=r"train\.tsv, which does not exist"):
        dataset.split("train")


def test_official_files_need_no_heavy_import(made_up):
    script = (
        "import sys; from gluetune.data.benchmarks import open_benchmark, Path;"
        "from gluetune.tasks.catalog import find; open_benchmark(find('cb'), Path(sys.argv[1])).splits();"
        "print(sorted({'torch', 'pyarrow', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, made_up]).strip() == b"[]"
