"""The server's routes, in this process."""

import asyncio
import logging
import shutil
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import gluetune
from gluetune import UsageError
from gluetune.recipes.arguments import Runtime
from gluetune.serving.app import application
from gluetune.serving.batching import Batcher, log
from gluetune.serving.model import ServedModel
from gluetune.serving.schemas import Answers, Limits, Refusal
from gluetune.tasks.task import Prediction
from tests.exporting.support import assert_same, card_predict, table

RELEASED = Path(__file__).parents[1] / "released" / "ada8fe7"
SECRET = "Jane Doe owes 40 euros"
TEXTS = ["the invoice is wrong", "the thing is wrong", "", "Zürich 東京 \x00"]


@pytest.fixture
def client():
    with ExitStack() as stack:

        def connect(model, min_confidence=None, names=("models.example",), **limits):
            served = ServedModel(Path(model), Runtime(), min_confidence=min_confidence)
            app = application(served, Limits(**limits), names)
            return stack.enter_context(TestClient(app, base_url="http://127.0.0.1"))

        yield connect


def answers(http, texts):
    reply = http.post("/predict", json={"texts": texts})
    assert reply.status_code == 200, reply.text
    Answers.model_validate_json(reply.content)
    return reply.json()["predictions"]


def test_it_answers_as_the_run_does_with_its_threshold(run, client):
    http, expected = client(run), run.predict(TEXTS)
    found = answers(http, TEXTS)
    assert [Prediction(**each) for each in found] == expected
    assert [each["prediction"] for each in found[:3]] == ["billing", None, None]
    assert answers(http, []) == [] and answers(http, [None]) == found[2:3]
    assert answers(http, TEXTS * 50) == found * 50
    health = http.get("/health").json()
    assert (health["min_confidence"], health["target_accuracy"]) == (run.handoff.min_confidence, 90)
    assert answers(client(run, min_confidence=0), TEXTS)[1]["prediction"]


def test_it_takes_pairs_and_says_so(pairs, client):
    http = client(pairs)
    assert [each["prediction"] for each in answers(http, [["about", "the fee fails"], ["", None]])] == [
        "billing",
        None,
    ]
    for wrong in (["a", "b"], [["a"]], [["a", "b", "c"]]):
        assert "texts[0] is not a list of 2 strings" in http.post("/predict", json={"texts": wrong}).text
    body = http.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"][
        "application/json"
    ]
    assert body["schema"]["properties"]["texts"]["items"]["minItems"] == 2
    assert http.post("/predict", json=body["example"]).status_code == 200
    assert "://" not in http.get("/docs").text


@pytest.mark.parametrize("kind", ["multilabel", "number"])
def test_it_serves_a_network_of_any_kind(train, client, kind):
    run = train(table(kind), kind=kind, steps=1)
    assert_same(answers(client(run), TEXTS[:2]), run.predict(TEXTS[:2]))


@pytest.mark.parametrize("name", ["onnx", "onnx-int8", "transformers"])
def test_an_export_of_the_first_release_is_served(client, tmp_path, monkeypatch, name):
    monkeypatch.setattr("gluetune.training.precision.bf16_is_fast", lambda device: True)
    folder, texts = (
        shutil.copytree(RELEASED / "exports" / name, tmp_path / name),
        ["a good film", "dull " * 9],
    )
    predict = card_predict(folder, monkeypatch)
    for found, text in zip(answers(client(folder), texts), texts, strict=True):
        assert found["probabilities"] == pytest.approx(predict([text])[0]["probabilities"], abs=1e-4)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (f'{{"texts": ["{SECRET}"', 400, "bad_request"),
        (f'{{"texts": "{SECRET}"}}', 400, "bad_request"),
        (f'{{"texts": [], "{SECRET}": 1}}', 400, "bad_request"),
        (f'{{"texts": [["{SECRET}"]]}}', 400, "bad_request"),
        ('{"texts": [5]}', 400, "bad_request"),
        ('{"texts": ["\\ud800"]}', 400, "bad_request"),
        ('{"texts": ["é"]}'.encode("cp1252"), 400, "bad_request"),
        ("[" * 290, 400, "bad_request"),
        (f'{{"texts": ["{SECRET * 3}"]}}', 413, "text_too_long"),
        ('{"texts": ["a", "b", "c", "d"]}', 413, "too_many_texts"),
        (" " * 301, 413, "request_too_large"),
        (iter([b" " * 200] * 2), 413, "request_too_large"),
    ],
)
def test_a_bad_request_is_refused_without_its_text(run, client, body, status, code):
    http = client(run, texts_per_request=3, characters_per_text=50, bytes_per_request=300)
    reply = http.post("/predict", content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code) and "Jane" not in reply.text
    assert http.post("/predict", content='{"texts": ["fee"]}'.encode("utf-8-sig")).status_code == 200


def test_other_sites_and_routes_are_refused(run, client):
    http = client(run)
    names = ("localhost:8000", "[::1]:80", "Models.Example", "other.example")
    assert [http.get("/health", headers={"Host": name}).status_code for name in names] == [200, 200, 200, 403]
    assert (
        http.post("/predict", json={"texts": []}, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    )
    assert (reply := http.get("/predict")).status_code == 405 and "POST /predict" in reply.json()["error"][
        "message"
    ]


def test_what_cannot_be_served_is_refused(train, run, pairs, made_up_data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for model, options, complaint in [
            (tmp_path, {}, "neither a run nor an export"),
            ("openai:gpt", {}, "neither a run nor an export"),
            (run, {"port": taken.getsockname()[1]}, "Cannot listen"),
            (run, {"host": ""}, "--host"),
            (run, {"min_confidence": 90}, "--min-confidence"),
            (pairs, {"max_length": 8}, "Drop --max-length"),
            (train("copa", steps=1, data_dir=made_up_data), {}, "choices or marked words"),
        ]:
            with pytest.raises(UsageError, match=complaint):
                gluetune.serve(model, **{"port": 0} | options)


def while_the_model_is_busy(requests, **limits):
    """Send `requests` while a first one holds the model. Returns their outcomes, and each call's texts."""
    calls, entered, free = [], threading.Event(), threading.Event()

    def model(rows):
        entered.set()
        free.wait()
        calls.append(texts := [text for (text,) in rows])
        if SECRET in texts:
            raise ValueError(f"Cannot read {texts}")
        return list(map(Prediction, texts))

    async def send():
        batcher = Batcher(model, Limits(**limits))
        async with batcher.running():
            first = asyncio.create_task(batcher.predict([["first"]], 1))
            await asyncio.to_thread(entered.wait)
            rest = [asyncio.create_task(batcher.predict([[text] for text in texts], 1)) for texts in requests]
            await asyncio.sleep(0)
            free.set()
            _, *outcomes = await asyncio.gather(first, *rest, return_exceptions=True)
        assert batcher.waiting_texts == 0
        return [
            each.notice.code if isinstance(each, Refusal) else [one.prediction for one in each]
            for each in outcomes
        ]

    return asyncio.run(send()), calls[1:]


def test_waiting_requests_share_a_batch_and_a_large_one_takes_turns():
    requests = [list(map(str, range(100))), ["a"], ["b", "c"]]
    outcomes, calls = while_the_model_is_busy(requests)
    assert outcomes == requests and calls == [[*requests[0][:64], "a", "b", "c"], requests[0][64:]]


def test_a_full_queue_refuses_only_what_does_not_fit():
    outcomes, _ = while_the_model_is_busy([["a", "b"], ["c", "d"], ["e"]], waiting_texts=4)
    assert outcomes == [["a", "b"], "busy", ["e"]]


def test_a_failure_spares_the_other_requests_and_its_message_is_not_logged(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, log.name):
        outcomes, _ = while_the_model_is_busy([["a"], [SECRET], ["b"]])
    assert outcomes == [["a"], "model_failed", ["b"]]
    assert "ValueError" in caplog.text and "Jane" not in caplog.text
