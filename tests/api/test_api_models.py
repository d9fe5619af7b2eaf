import socket
import threading
import time
import zipfile
from collections import Counter

import pytest

import gluetune
from gluetune import RunError, UsageError
from tests.support.chat_server import completion, failure, question, serving
from tests.support.tiny import GOOD, SEPARABLE

pytestmark = pytest.mark.slow

MODEL, KEY = "openai:mock", "sk-a-key-that-stays-secret"


def right(body):
    return "Great." if any(word in question(body).rpartition("Text:")[2] for word in GOOD) else "terrible"


def evaluate(server, **options):
    return gluetune.evaluate(MODEL, SEPARABLE, base_url=server.url, **options)


def test_rate_limits_errors_timeouts_and_empty_replies_are_outlasted(capsys):
    faults, tries = [failure(429), failure(500), None, "", (200, {"choices": []}, {})], Counter()

    def flaky(body):
        tries[question(body)] += 1
        fault = list(tries).index(question(body))
        return faults[fault] if tries[question(body)] == 1 and fault < len(faults) else right(body)

    with serving(flaky) as server:
        result = evaluate(server, request_timeout=1)
    assert (result.score, result.unparsed) == (100, 0)
    assert len(server.requests) >= 13
    assert dict(result.usage) == {"requests": 10, "cached": 0, "prompt_tokens": 90, "completion_tokens": 18}
    log = capsys.readouterr().err
    assert log.index("Sending 8 requests") < log.index("90 prompt tokens")


def test_a_broken_run_resumes_without_paying_twice():
    with serving(lambda body: right(body) if len(server.requests) <= 5 else failure(503)) as server:
        with pytest.raises(RunError, match="repeat the command"):
            evaluate(server, concurrency=1)
        server.reply, answered = right, list(map(question, server.requests[:5]))
        server.requests.clear()
        result = evaluate(server)
        assert (result.score, result.usage.requests, result.usage.cached) == (100, 3, 5)
        assert not set(answered) & set(map(question, server.requests))
        assert evaluate(server).usage.requests == 0
        assert gluetune.evaluate("openai:other", SEPARABLE, base_url=server.url).usage.requests == 8
        assert len(gluetune.cache(clear=True).memos) == 2
        assert evaluate(server).usage.requests == 8


def test_requests_run_together():
    everyone = threading.Barrier(7, timeout=20)

    def together(body):
        if len(server.requests) > 1:
            everyone.wait()
        return right(body)

    with serving(together) as server:
        assert evaluate(server, concurrency=7).score == 100


def test_requests_keep_to_the_rate_and_wait_as_long_as_they_are_told():
    times = []

    def limited(body):
        times.append(time.monotonic())
        return failure(429, wait_ms=1100) if len(times) == 1 else right(body)

    with serving(limited) as server:
        evaluate(server, requests_per_minute=1200)
    assert times[1] - times[0] >= 1.1 and times[-1] - times[1] >= 6 * 0.05


def test_a_refused_row_or_an_exhausted_reply_is_wrong_and_not_asked_again():
    def mixed(body):
        if "superb" in question(body):
            return failure(400, code="content_filter")
        return completion(None, "length") if "dull" in question(body) else right(body)

    with serving(mixed) as server:
        result = evaluate(server)
        rows = gluetune.predict(MODEL, SEPARABLE, classes="great,terrible", base_url=server.url).rows
    assert (result.score, result.unparsed, len(server.requests)) == (75, 2, 8)
    assert [row["prediction"] for row in rows] == [*["great"] * 3, None, *["terrible"] * 3, None]


def test_rows_that_got_nothing_are_asked_about_again_by_the_next_command():
    too_long = failure(400, "This model's maximum context length is 2048 tokens.", code=400)

    def ailing(body):
        return "" if "superb" in question(body) else too_long if "good" in question(body) else right(body)

    with serving(lambda _: too_long) as server:
        with pytest.raises(UsageError, match="maximum context length"):
            evaluate(server)
        server.reply = ailing
        assert evaluate(server).unparsed == 2
        server.reply = right
        result = evaluate(server)
    assert (result.score, result.usage.requests) == (100, 2)


def test_a_reply_may_come_in_parts():
    def in_parts(body):
        return completion([{"type": "thinking", "text": "great"}, {"type": "text", "text": right(body)}])

    with serving(in_parts) as server:
        assert evaluate(server).score == 100


def test_a_reasoning_model_is_asked_in_its_own_terms():
    def strict(body):
        refused = [name for name in ("max_tokens", "temperature") if name in body]
        return failure(400, param=refused[0]) if refused else f"<think>Terrible?</think>{right(body)}"

    with serving(strict) as server:
        assert evaluate(server, max_new_tokens=77).score == 100
    assert len(server.requests) == 10 and server.requests[-1]["max_completion_tokens"] == 77


def test_the_key_is_sent_and_never_kept_or_shown(monkeypatch, tmp_path, home, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    with serving(lambda _: f"Your key is {KEY}") as server:
        evaluate(server, out=tmp_path / "run")
        server.reply = lambda _: failure(401, f"{KEY} is wrong")
        with pytest.raises(UsageError, match="OPENAI_API_KEY") as refusal:
            evaluate(server, shots=1)
    assert server.keys == {f"Bearer {KEY}"} and len(server.requests) == 9
    files = [file.read_bytes() for top in (tmp_path, home) for file in top.rglob("*") if file.is_file()]
    assert len(files) > 2 and not any(KEY.encode() in content for content in files)
    assert KEY not in str(refusal.value) + capsys.readouterr().err


def test_a_stored_run_does_not_choose_the_address(tmp_path):
    with serving(right) as server:
        evaluate(server, out=tmp_path / "run")
        with pytest.raises(UsageError, match="--base-url"):
            gluetune.load(tmp_path / "run").predict("a fine book")
        assert len(server.requests) == 8
        assert (
            gluetune.load(tmp_path / "run", base_url=server.url).predict("a fine book")[0].prediction
            == "great"
        )


@pytest.mark.parametrize("suite", ["glue", "superglue"])
def test_a_suite_can_be_compared_and_submitted(made_up_data, tmp_path, suite):
    def any_answer(body):
        return "2.5" if "number" in question(body) else "Yes" if len(question(body)) % 2 else "Hmm"

    with serving(any_answer) as server:
        given = {"base_url": server.url, "data_dir": made_up_data}
        result = gluetune.evaluate(MODEL, suite, shots=1, limit=4, out=tmp_path / "runs", **given)
        assert result.usage.requests == len(server.requests) and 0 < result.unparsed < result.n
        submitted = gluetune.submission(suite, tmp_path / "runs", out=tmp_path / "test.zip", **given)
    assert {len(body["messages"]) for body in server.requests} == {3}
    assert {file.arm for file in submitted.files} == {"1-shot"}
    assert len(zipfile.ZipFile(tmp_path / "test.zip").namelist()) == len(submitted.files) >= 10
    assert "unparsed" in {warning.code for warning in submitted.warnings}


def test_a_wrong_address_is_reported_after_one_row():
    for page in ("<html>Welcome</html>", {"status": "ok"}):
        with serving(lambda _, page=page: (200, page, {})) as server:
            with pytest.raises(RunError, match="/v1"):
                evaluate(server)
            assert len(server.requests) == 1
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match="Connection error"):
            gluetune.evaluate(MODEL, SEPARABLE, base_url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1")


@pytest.mark.parametrize(
    ("model", "options", "code"),
    [
        ("openai:", {}, "unknown_model"),
        (MODEL, {"answer_by": "likelihood"}, "bad_option"),
        (MODEL, {"chat": "off"}, "bad_option"),
        (MODEL, {"base_url": "127.0.0.1:9"}, "bad_url"),
        (MODEL, {"base_url": "http://me:secret@127.0.0.1:9/v1"}, "bad_url"),
    ],
)
def test_refusals(model, options, code):
    with pytest.raises(UsageError) as refusal:
        gluetune.evaluate(model, SEPARABLE, **options)
    assert refusal.value.code == code


def test_a_failure_for_good_ends_the_other_requests_waits():
    def reply(body):
        count = len(server.requests)
        return right(body) if count == 1 else failure(500, wait_ms=250_000) if count == 2 else failure(401)

    with serving(reply) as server, pytest.raises(UsageError, match="401"):
        evaluate(server, concurrency=2)
    assert len(server.requests) < 8


def test_several_labels_and_numbers_are_read_from_replies(tmp_path):
    rows = [
        {"text": row["text"], "labels": [row["label"], "short"][: 1 + at % 2]}
        for at, row in enumerate(SEPARABLE)
    ]
    replies = {row["text"]: ", ".join(row["labels"]) for row in rows} | {"good good": "Hmm"}

    def reply(body):
        text = question(body).rpartition("Text: ")[2].partition("\n")[0]
        return f"{len(text)}." if "a number" in question(body) else replies[text]

    with serving(reply) as server:
        several = gluetune.evaluate(MODEL, rows, base_url=server.url, out=tmp_path / "run")
        lengths = [{"text": text, "label": len(text)} for text in replies]
        numbers = gluetune.evaluate(MODEL, lengths, kind="number", metric="mae", base_url=server.url)
    assert (several.metrics["accuracy"], several.unparsed, numbers.score) == (87.5, 1, 0)
    gluetune.report(several.run)
