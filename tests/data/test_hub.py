import subprocess
import sys
from dataclasses import replace

import pytest

from gluetune.data.benchmarks import open_benchmark
from gluetune.data.hub import parquet_files, read_rows
from gluetune.errors import UsageError
from gluetune.tasks.catalog import BENCHMARKS
from tests.support.benchmark_files import IN_SUITES, made_up_rows, write_benchmarks
from tests.support.hub_server import parquet, serving_hub

RTE = BENCHMARKS["glue/rte"]
RTE_TRAIN = "rte/train-00000-of-00001.parquet"


@pytest.fixture
def hub(tmp_path):
    with serving_hub(tmp_path / "cache") as server:
        server.publish_benchmark(RTE)
        yield server


def refusal(action):
    with pytest.raises(UsageError) as caught:
        action()
    return caught.value


def rte_train():
    return open_benchmark(RTE).split("train")


@pytest.mark.parametrize("name", IN_SUITES)
def test_the_hub_and_the_official_files_give_the_same_examples(name, hub, tmp_path):
    benchmark = BENCHMARKS[name]
    hub.publish_benchmark(benchmark)
    downloaded, official = open_benchmark(benchmark), open_benchmark(benchmark, write_benchmarks(tmp_path))
    absent = {"glue/ax": {"label": None, "tags": None}, "superglue/axb": {"tags": None}}.get(name, {})
    for split in benchmark.sizes:
        assert downloaded.split(split).examples == [
            replace(example, **absent) for example in official.split(split).examples
        ]
        if "label" not in absent:
            assert downloaded.split(split).fingerprint == official.split(split).fingerprint
    assert [notice.code for notice in downloaded.notices] == (["no_categories"] if absent else [])


@pytest.mark.parametrize("names", [("not_entailment", "entailment"), None])
def test_labels_follow_the_files_own_class_names_or_else_the_hubs_order(names, hub):
    hub.publish(RTE.hub_repo, RTE_TRAIN, parquet(made_up_rows(RTE, "train"), names))
    assert tuple(example.label for example in rte_train().examples[:2]) == (names or RTE.task.classes)


def test_record_entities_may_be_a_list_of_structs(hub):
    record = BENCHMARKS["superglue/record"]
    row = made_up_rows(record, "train")[0]
    row["entity_spans"] = [{"text": "Ada", "start": 27, "end": 30}, {"text": "Boris", "start": 0, "end": 5}]
    hub.publish(record.hub_repo, "record/train-00000-of-00001.parquet", parquet([row]))
    dataset = open_benchmark(record)
    assert dataset.split("train").examples[0].choices == ("Boris", "Ada")
    assert "no files for the test split" in refusal(lambda: dataset.split("test")).message


def test_only_the_split_asked_for_is_downloaded_and_only_once(hub):
    rte_train()
    rte_train()
    assert hub.downloads == [RTE_TRAIN]


def test_the_cache_serves_when_the_hub_is_gone(hub):
    online = rte_train()
    hub.stop()
    assert rte_train() == online
    assert refusal(lambda: open_benchmark(RTE).split("validation")).code == "hub_unreachable"


def test_a_new_process_honours_the_endpoint_and_then_works_offline(hub, monkeypatch):
    script = (
        "from gluetune.data.benchmarks import open_benchmark; from gluetune.tasks.catalog import find;"
        "print(len(open_benchmark(find('rte')).split('train')))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"12"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"12"
    assert hub.downloads == [RTE_TRAIN]


def test_an_unreachable_hub_names_the_address_and_the_way_round(hub, tmp_path):
    hub.stop()
    error = refusal(rte_train)
    assert error.code == "hub_unreachable"
    assert hub.url in error.message
    assert "--data-dir" in error.message
    assert len(open_benchmark(RTE, write_benchmarks(tmp_path)).split("train")) == 12


@pytest.mark.parametrize("fault", ["404", "half delivered", "half stored"])
def test_a_failed_download_leaves_nothing_in_the_cache(fault, hub, tmp_path):
    whole = hub.repos[RTE.hub_repo][RTE_TRAIN]
    if fault == "half delivered":
        hub.cut_short.add(RTE_TRAIN)
    else:
        hub.publish(RTE.hub_repo, RTE_TRAIN, None if fault == "404" else whole[: len(whole) // 2])

    error = refusal(rte_train)
    assert RTE_TRAIN in error.message
    assert "--data-dir" in error.message
    assert not list(tmp_path.glob("cache/hub/*/blobs/*"))

    hub.cut_short.clear()
    hub.publish(RTE.hub_repo, RTE_TRAIN, whole)
    assert len(rte_train()) == 12


@pytest.mark.parametrize(
    ("paths", "config"),
    [
        (("data/train-00000-of-00002-ab12.parquet", "data/train-00001-of-00002-cd34.parquet"), None),
        (("plain/train-00000-of-00002.parquet", "plain/train-00001-of-00002.parquet"), None),
        (("en/short/train/0000.parquet", "en/short/train/0001.parquet"), "en/short"),
        (("train-a.parquet", "train-b.parquet"), "default"),
    ],
)
def test_shards_are_read_in_order_in_each_layout(paths, config, hub):
    for number, path in reversed(list(enumerate(paths))):
        hub.publish("someone/notes", path, parquet([{"number": number}]))
    splits = parquet_files("someone/notes", config)
    assert list(splits) == ["train"]
    assert list(read_rows(splits["train"]())) == [{"number": 0}, {"number": 1}]


@pytest.mark.parametrize(
    ("repo", "config", "code", "said"),
    [
        ("nobody/nothing", None, "unknown_dataset", "nobody/nothing"),
        ("not a name", None, "unknown_dataset", "not a name"),
        ("nyu-mll/glue", "colla", "unknown_config", "Did you mean cola"),
        ("nyu-mll/glue", None, "ambiguous_config", "cola, rte"),
        ("someone/tables", None, "no_parquet", "someone/tables"),
    ],
)
def test_a_wrong_address_is_refused(repo, config, code, said, hub):
    hub.publish_benchmark(BENCHMARKS["glue/cola"])
    hub.publish("someone/tables", "train.csv", b"text,label\n")
    error = refusal(lambda: parquet_files(repo, config))
    assert error.code == code
    assert said in error.message
